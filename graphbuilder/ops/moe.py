"""A mixture of experts. Where the target can, it computes only the experts that each token chose."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial, reduce
from operator import add
from typing import Any

from graphbuilder.core.dtypes import FLOAT32, INT64, DType
from graphbuilder.core.regions import Kind
from graphbuilder.core.sharding import consecutive
from graphbuilder.core.target import INT8_ARITHMETIC, MICROSOFT, Capability, Feature
from graphbuilder.core.weights import Weight
from graphbuilder.ops.arithmetic import (
    ACTIVATIONS,
    cast,
    matmul,
    maximum,
    minimum,
    sigmoid,
    softmax,
    top_k,
    where,
)
from graphbuilder.ops.checks import graph_of
from graphbuilder.ops.control import Entry, branch, fold
from graphbuilder.ops.parameters import parameter, quantized, stacked_parameter
from graphbuilder.ops.projections import linear, unpacked
from graphbuilder.ops.shapes import expand, gather, pad, reshape, size, split, transpose, unsqueeze
from graphbuilder.quantization.formats import FORMATS, WeightFormat
from graphbuilder.specs.models import ClampedGate, ExpertsSpec
from graphbuilder.tracing.graph import Graph, current_graph
from graphbuilder.tracing.tensor import Tensor
from graphbuilder.util.errors import OptionError

# CUDA's QMoE fails at its first step on other widths.
_CUDA_TILE = 64


@dataclass(frozen=True)
class StackedLinear:
    """One projection of every expert: `weight` [experts * out, in] and `bias` [experts * out].

    Its input has only the channels `columns`.
    """

    weight: Weight
    bias: Weight | None
    columns: range

    @property
    def scheme(self) -> WeightFormat | None:
        ((_, storage),) = self.weight.runs(current_graph().quantize or "float")
        return None if storage == "float" else FORMATS[storage]

    @property
    def held(self) -> range:
        return self.scheme.enclosing(self.columns) if self.scheme else self.columns

    def tensors(self, count: int, dtype: DType) -> dict[str, Tensor]:
        """The weights, and any scales, zero points and bias. Each has the experts on its first axis."""
        if self.scheme:
            matrix = quantized(self.weight, self.held, self.scheme, dtype, stacked=count)
            tensors = {"weights": matrix.codes, "scales": matrix.scales}
            tensors |= {} if matrix.zeros is None else {"zeros": matrix.zeros}
        else:
            tensors = {"weights": cast(stacked_parameter(self.weight.columns(self.columns), count), dtype)}
        if self.bias:
            tensors["bias"] = reshape(parameter(self.bias, dtype), (count, -1))
        return tensors

    def apply(self, x: Tensor, own: dict[str, Tensor]) -> Tensor:
        """One expert's projection of x, given its entries of `tensors`."""
        weights, scheme = own["weights"], self.scheme
        weights = unpacked(weights, own["scales"], own.get("zeros"), scheme) if scheme else weights
        x = pad(x, -1, len(self.held), before=self.columns.start - self.held.start)
        return matmul(x, weights, transpose_b=True) + own.get("bias", 0)


def mixture(
    x: Tensor, logits: Tensor, spec: ExpertsSpec, gate_up: StackedLinear, down: StackedLinear
) -> Tensor:
    """Each token's experts with the largest `logits`, weighed by the softmax of just those.

    The rows of `gate_up` alternate between the gate and the up projection.
    """
    graph = graph_of("mixture", x)
    reason = _why_not_fused(graph, spec, gate_up, down)
    if not reason:
        way = _fused
    elif not graph.target.has(Capability.CONTROL_FLOW):
        way = _densely
    elif not graph.target.is_gpu:
        way = _in_a_loop
    else:
        raise OptionError(f"these experts cannot be built for --target {graph.target.name}: {reason}")
    # A CPU has kernels for them only in float32.
    dtype = x.dtype if graph.target.has(Capability.HALF_KERNELS) else FLOAT32
    with graph.mixing_tokens():
        tokens, logits = (reshape(cast(each, dtype), (-1, each.shape[-1])) for each in (x, logits))
        y = way(tokens, logits, spec, gate_up, down)
        return cast(reshape(y, x.shape), x.dtype)


def _why_not_fused(
    graph: Graph, spec: ExpertsSpec, gate_up: StackedLinear, down: StackedLinear
) -> str | None:
    if not (graph.target.has(Capability.CONTRIB_OPS) and graph.target.has(Feature.EXPERTS)):
        return "the runtime has no kernel for them"
    if spec.mlp.activation != "silu":
        return f"the kernel has no gated {spec.mlp.activation}"
    if any(each.held != each.columns for each in (gate_up, down)):
        return "quantized, the hidden size and each rank's share of an expert must be whole blocks"
    if gate_up.scheme != down.scheme or (down.scheme and down.scheme.zero_points):
        return "the kernel takes one format for both matrices, without zero points"
    if (
        not graph.target.has(Capability.EXPERTS_OF_ANY_WIDTH)
        and down.scheme
        and any(len(each.columns) % _CUDA_TILE for each in (gate_up, down))
    ):
        return f"quantized, the hidden size and each rank's share of an expert must divide by {_CUDA_TILE}"
    return None


def _fused(
    x: Tensor, logits: Tensor, spec: ExpertsSpec, gate_up: StackedLinear, down: StackedLinear
) -> Tensor:
    graph, scheme = graph_of("mixture", x), down.scheme
    # QMoE normalizes whatever this attribute says, so callers scale the result themselves.
    options: dict[str, Any] = {"k": spec.chosen, "normalize_routing_weights": 1}
    options |= {
        "activation_type": "swiglu",
        "swiglu_fusion": 1,
        "activation_alpha": 1.0,
        "activation_beta": 0.0,
    }
    if clamped := spec.clamped:
        options |= {"activation_alpha": clamped.alpha, "activation_beta": 1.0, "swiglu_limit": clamped.limit}
    if scheme:
        options |= {
            "expert_weight_bits": scheme.bits,
            "block_size": scheme.block_size,
            "weights_prepacked": 0,
        }
        options |= {
            "accuracy_level": INT8_ARITHMETIC if graph.target.has(Capability.INT8_ARITHMETIC) else None
        }
    order = ("weights", "scales", "bias") if scheme else ("weights", "bias")
    operands = [each.tensors(spec.count, x.dtype).get(name) for each in (gate_up, down) for name in order]
    op = "QMoE" if scheme else "MoE"
    return graph.emit(
        op, [x, logits, *operands], x.dtype, x.shape, domain=MICROSOFT, needs=[Feature.EXPERTS], **options
    )


def _in_a_loop(
    x: Tensor, logits: Tensor, spec: ExpertsSpec, gate_up: StackedLinear, down: StackedLinear
) -> Tensor:
    """`mixture` as a loop over the experts. An expert that no token chose is never read."""
    graph = graph_of("mixture", x)
    first, second = (each.tensors(spec.count, x.dtype) for each in (gate_up, down))

    def add_expert(entries: Sequence[Entry], total: Tensor) -> Tensor:
        shares = entries[0]()
        found = graph.emit("NonZero", [shares > 0], INT64, (1, "routed"))

        def with_its_tokens() -> list[Tensor]:
            rows, own = reshape(found, ("routed",)), [entry() for entry in entries[1:]]
            both = gate_up.apply(gather(x, rows), dict(zip(first, own, strict=False)))
            y = down.apply(_gated(both, spec), dict(zip(second, own[len(first) :], strict=True)))
            y = gather(total, rows) + y * unsqueeze(gather(shares, rows), 1)
            return [graph.emit("ScatterND", [total, unsqueeze(rows, 1), y], total.dtype, total.shape)]

        return branch(size("routed") > 0, with_its_tokens, lambda: [total])[0]

    shares = transpose(_shares(logits, spec), (1, 0))
    # A region finds x among the loop's inputs.
    y = fold(add_expert, x * 0, shares, *first.values(), *second.values())
    bits = [each.scheme.bits for each in (gate_up, down) if each.scheme and each.held == each.columns]
    # Our kernel rounds activations, as a portable graph's other products do not.
    if len(bits) < 2 or spec.mlp.activation != "silu" or not graph.target.has(Capability.CONTRIB_OPS):
        return y
    operands = {f"{index} {name}": x for index, own in enumerate((first, second)) for name, x in own.items()}
    clamped = spec.clamped and {"alpha": spec.clamped.alpha, "beta": 1.0, "limit": spec.clamped.limit}
    parameters: dict[str, Any] = {"bits": bits, "top_k": spec.chosen, "gate": clamped or {}}
    return graph.region(Kind.EXPERT_LOOP, y, {"x": x, "logits": logits, **operands}, **parameters)


def _densely(
    x: Tensor, logits: Tensor, spec: ExpertsSpec, gate_up: StackedLinear, down: StackedLinear
) -> Tensor:
    """`mixture` without a branch: every expert takes every token, and those not chosen count for nothing."""
    both = linear(x, gate_up.weight) + (parameter(gate_up.bias, x.dtype) if gate_up.bias else 0)
    inner = reshape(_gated(both, spec), (x.shape[0], spec.count, -1))
    shares = _shares(logits, spec)
    # Not the product alone, since an expert that was not chosen may overflow.
    weighted = where(unsqueeze(shares > 0, 2), inner, 0) * unsqueeze(shares, 2)
    inputs = split(reshape(weighted, (x.shape[0], -1)), [len(down.columns)] * spec.count)
    matrices = map(down.weight.rows, consecutive([down.weight.height // spec.count] * spec.count))
    y = reduce(add, map(partial(linear, columns=down.columns), inputs, matrices))
    return y + matmul(shares, reshape(parameter(down.bias, x.dtype), (spec.count, -1))) if down.bias else y


def _shares(logits: Tensor, spec: ExpertsSpec) -> Tensor:
    """Each token's weight for each expert, which is 0 unless it chose that one."""
    best, chosen = top_k(logits, spec.chosen)
    inputs = [_zeros(logits), chosen, softmax(best)]
    return logits.graph.emit("ScatterElements", inputs, logits.dtype, logits.shape, axis=1)


def _zeros(like: Tensor) -> Tensor:
    return expand(like.graph.constant([[0]], like.dtype), like.shape)


def _gated(both: Tensor, spec: ExpertsSpec) -> Tensor:
    shape = (both.shape[0], int(both.shape[1]) // 2)
    gate, up = (reshape(half, shape) for half in split(reshape(both, (*shape, 2)), [1, 1]))
    if (clamped := spec.clamped) is None:
        return ACTIVATIONS[spec.mlp.activation](gate) * up
    return clamped_gating(gate, up, clamped)


def clamped_gating(gate: Tensor, up: Tensor, clamped: ClampedGate) -> Tensor:
    gate, up = minimum(gate, clamped.limit), maximum(minimum(up, clamped.limit), -clamped.limit)
    return gate * sigmoid(gate * clamped.alpha) * (up + 1)
