"""RMS norm and layer norm over the last axis. Their statistics are computed in float32."""

from graphbuilder.core.dtypes import FLOAT32
from graphbuilder.core.target import MICROSOFT, Capability, Feature
from graphbuilder.ops.arithmetic import cast, reduce_mean, sqrt
from graphbuilder.ops.checks import fixed, graph_of, require, require_type
from graphbuilder.tracing.graph import Graph
from graphbuilder.tracing.origins import addends
from graphbuilder.tracing.tensor import Tensor


def rms_norm(x: Tensor, weight: Tensor, *, eps: float = 1e-5) -> Tensor:
    """RMS norm over the last axis: `x / sqrt(mean(x ** 2) + eps) * weight`, with the mean in fp32."""
    graph = _check("rms_norm", x, weight)
    if (fused := _fused_with_sum(x, [weight], eps)) is not None:
        return fused
    if graph.target.has(Feature.RMS_NORM):
        options = {"axis": -1, "epsilon": float(eps), "needs": [Feature.RMS_NORM]}
        return graph.emit("RMSNormalization", [x, weight], x.dtype, x.shape, **options)
    # onnxruntime fuses exactly this pattern into one kernel.
    wide = cast(x, FLOAT32)
    return weight * cast(wide / sqrt(reduce_mean(wide**2) + eps), x.dtype)


def layer_norm(x: Tensor, weight: Tensor, bias: Tensor, *, eps: float = 1e-5) -> Tensor:
    """Layer norm over the last axis: `(x - mean) / sqrt(variance + eps) * weight + bias`."""
    _check("layer_norm", x, weight, bias)
    if (fused := _fused_with_sum(x, [weight, bias], eps)) is not None:
        return fused
    return x.graph.emit(
        "LayerNormalization", [x, weight, bias], x.dtype, x.shape, axis=-1, epsilon=float(eps)
    )


def add_norm(
    x: Tensor, residual: Tensor, weight: Tensor, bias: Tensor | None = None, *, eps: float = 1e-5
) -> tuple[Tensor, Tensor]:
    """The norm of `x + residual`, and that sum. It is a layer norm if there is a bias, else an RMS norm."""
    require_type("add_norm", x, residual)
    require("add_norm", x.shape == residual.shape, "the shapes differ", x, residual)
    both = x + residual
    return rms_norm(both, weight, eps=eps) if bias is None else layer_norm(both, weight, bias, eps=eps), both


def _fused_with_sum(x: Tensor, parameters: list[Tensor], eps: float) -> Tensor | None:
    """Where `x` is a residual sum, one kernel gives both its norm and the sum itself."""
    graph, terms = graph_of("norm", x), addends(x)
    if terms is None or not graph.target.has(Capability.CONTRIB_OPS) or x.rank != 3:
        return None
    # Large activations overflow a sum of squares in half precision.
    if x.dtype != FLOAT32 and not graph.target.has(Capability.HALF_SKIP_NORM):
        return None
    op = "SkipSimplifiedLayerNormalization" if len(parameters) == 1 else "SkipLayerNormalization"
    kind = (x.dtype, x.shape)
    normed, total = graph.emit_many(
        op, [*terms, *parameters], [kind, None, None, kind], domain=MICROSOFT, epsilon=float(eps)
    )
    graph.replace_from_now_on(x, total)
    return normed


def _check(op: str, x: Tensor, *parameters: Tensor) -> Graph:
    graph = require_type(op, x, *parameters)
    width = fixed(op, x, -1)
    require(op, all(p.shape == (width,) for p in parameters), f"parameters must be [{width}]", x, *parameters)
    return graph
