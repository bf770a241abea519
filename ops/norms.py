"""RMS norm and layer norm over the last axis. Their statistics are computed in float32."""

from graphbuilder.core.dtypes import FLOAT32
from graphbuilder.core.target import MICROSOFT, Feature
from graphbuilder.core.tensor import Tensor
from graphbuilder.ops.arithmetic import cast, reduce_mean, sqrt
from graphbuilder.ops.checks import fixed, require, require_type


def rms_norm(x: Tensor, weight: Tensor, *, eps: float = 1e-5) -> Tensor:
    _check("rms_norm", x, weight)
    graph = x.graph
    if graph.target.has(Feature.RMS_NORM):
        options = {"axis": -1, "epsilon": float(eps), "needs": [Feature.RMS_NORM]}
        return graph.emit("RMSNormalization", [x, weight], x.dtype, x.shape, **options)
    # onnxruntime fuses exactly this pattern into one kernel.
    wide = cast(x, FLOAT32)
    squares = graph.emit("Pow", [wide, graph.constant(2, FLOAT32)], FLOAT32, x.shape)
    return weight * cast(wide / sqrt(reduce_mean(squares) + eps), x.dtype)


def layer_norm(x: Tensor, weight: Tensor, bias: Tensor, *, eps: float = 1e-5) -> Tensor:
    _check("layer_norm", x, weight, bias)
    return x.graph.emit(
        "LayerNormalization", [x, weight, bias], x.dtype, x.shape, axis=-1, epsilon=float(eps)
    )


def add_norm(
    x: Tensor, residual: Tensor, weight: Tensor, bias: Tensor | None = None, *, eps: float = 1e-5
) -> tuple[Tensor, Tensor]:
    """The norm of `x + residual`, and that sum. It is a layer norm if there is a bias, else an RMS norm."""
    parameters = [weight] if bias is None else [weight, bias]
    _check("add_norm", x, *parameters)
    graph = require_type("add_norm", x, residual)
    require("add_norm", x.shape == residual.shape, "the shapes differ", x, residual)
    # On a GPU the fused kernel may sum squares in half precision, which large activations overflow.
    if graph.target.fused and x.rank == 3 and (x.dtype == FLOAT32 or not graph.target.gpu):
        op = "SkipSimplifiedLayerNormalization" if bias is None else "SkipLayerNormalization"
        kind = (x.dtype, x.shape)
        normed, both = graph.emit_many(
            op, [x, residual, *parameters], [kind, None, None, kind], domain=MICROSOFT, epsilon=float(eps)
        )
        return normed, both
    both = x + residual
    return rms_norm(both, weight, eps=eps) if bias is None else layer_norm(both, weight, bias, eps=eps), both


def _check(op: str, x: Tensor, *parameters: Tensor) -> None:
    require_type(op, x, *parameters)
    width = fixed(op, x, -1)
    require(op, all(p.shape == (width,) for p in parameters), f"parameters must be [{width}]", x, *parameters)
