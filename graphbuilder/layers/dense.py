"""The layers that treat each token alone: Linear, Norm and MLP."""

from collections.abc import Sequence
from functools import partial

import numpy as np

from graphbuilder import ops
from graphbuilder.core.weights import Purpose, Weight, Weights
from graphbuilder.ops.arithmetic import ACTIVATIONS
from graphbuilder.ops.moe import clamped_gating
from graphbuilder.ops.projections import is_quantized
from graphbuilder.ops.taps import record_step
from graphbuilder.quantization.formats import GRID
from graphbuilder.specs.models import MLPSpec, NormSpec
from graphbuilder.tracing.graph import current_graph
from graphbuilder.tracing.tensor import Tensor


class Linear:
    """`x @ weight.T + bias`, from `weight` [out, in] and `bias` [out].

    With `rows` it gives only those outputs. With `columns` it takes only those inputs, and sums the result
    over the tensor-parallel ranks.
    """

    def __init__(
        self,
        weights: Weights,
        in_size: int,
        out_size: int,
        *,
        bias: bool = False,
        rows: range | None = None,
        columns: range | None = None,
        purpose: Purpose = "projection",
    ) -> None:
        rows = range(out_size) if rows is None else rows
        self._path = weights.path
        self._weight = weights.take("weight", (out_size, in_size), purpose).rows(rows)
        self._bias = weights.take("bias", (out_size,)).rows(rows) if bias else None
        self._columns, self._first_row = columns, rows.start

    def __call__(self, x: Tensor) -> Tensor:
        with current_graph().scope(self._path):
            y = ops.linear(x, self._weight, columns=self._columns)
            if self._columns is not None:
                y = ops.all_reduce(y, x.graph.mesh.group("tp"))
            # After the sum, or it would be added once for every rank.
            y = y if self._bias is None else y + ops.parameter(self._bias, y.dtype)
            record_step(self._path, y, first_channel=self._first_row)
            return y

    def partial_sum(self, x: Tensor) -> Tensor:
        """What these `columns` add to the result. The first rank adds the bias."""
        y = ops.linear(x, self._weight, columns=self._columns)
        return y if self._bias is None or x.graph.mesh.index("tp") else y + ops.parameter(self._bias, y.dtype)


def packed(x: Tensor, linears: Sequence[Linear]) -> list[Tensor]:
    """Several projections of one input, as one matrix."""
    results = ops.split(packed_whole(x, linears), [linear._weight.shape[0] for linear in linears])
    for linear, y in zip(linears, results, strict=True):
        record_step(linear._path, y, first_channel=linear._first_row)
    return results


def packed_whole(x: Tensor, linears: Sequence[Linear]) -> Tensor:
    """The results of `packed`, end to end."""
    weights = [linear._weight for linear in linears]
    y = ops.linear(x, Weight.stack("+".join(weight.name for weight in weights), weights))
    if any(linear._bias for linear in linears):
        biases = [lin._bias or Weight.from_array("", np.zeros(lin._weight.shape[0])) for lin in linears]
        y = y + ops.parameter(Weight.stack("+".join(bias.name for bias in biases), biases), y.dtype)
    return y


class Norm:
    """RMS norm or layer norm over the last axis."""

    def __init__(self, spec: NormSpec, weights: Weights, size: int) -> None:
        self._path, self._eps, self._kind = weights.path, spec.eps, spec.kind
        names = ["weight", "bias"] if spec.has_bias else ["weight"]
        self._weights = [weights.take(name, (size,)) for name in names]

    def __call__(self, x: Tensor) -> Tensor:
        with current_graph().scope(self._path):
            weight, *bias = (ops.parameter(weight, x.dtype) for weight in self._weights)
            if self._kind == "layer":
                shift = bias[0] if bias else ops.constant([0] * int(weight.shape[0]), x.dtype)
                y = ops.layer_norm(x, weight, shift, eps=self._eps)
            else:
                y = ops.rms_norm(x, weight, eps=self._eps)
            record_step(self._path, y)
            return y


class MLP:
    """A feed-forward layer, of whose inner channels each tensor-parallel rank holds a share."""

    def __init__(self, spec: MLPSpec, weights: Weights) -> None:
        hidden, inner = spec.hidden_size, spec.inner_size
        share = current_graph().mesh.tp_share(inner, "MLP channels", multiple=GRID)
        widen = partial(Linear, in_size=hidden, out_size=inner, bias=spec.bias, rows=share, purpose="mlp")
        self._path, self._activation = weights.path, ACTIVATIONS[spec.activation]
        self._clamped = spec.clamped
        self._gate = widen(weights.scope("gate_proj")) if spec.gated else None
        self._up = widen(weights.scope("up_proj"))
        self._down = Linear(
            weights.scope("down_proj"), inner, hidden, bias=spec.bias, columns=share, purpose="mlp"
        )

    def __call__(self, x: Tensor) -> Tensor:
        with current_graph().scope(self._path):
            y = self._down(self._inner(x))
            record_step(self._path, y)
            current_graph().probe(y, "mlp")
            return y

    def partial_sum(self, x: Tensor) -> Tensor:
        """This rank's part of the result, for a caller that sums over the ranks itself."""
        with x.graph.scope(self._path):
            return self._down.partial_sum(self._inner(x))

    def _inner(self, x: Tensor) -> Tensor:
        if self._gate is None:
            return self._activation(self._up(x))
        # Packed, quantized matmuls round their input once. In floats, packing only adds a copy.
        gate, up = (
            packed(x, [self._gate, self._up])
            if is_quantized(self._up._weight)
            else (self._gate(x), self._up(x))
        )
        return clamped_gating(gate, up, self._clamped) if self._clamped else self._activation(gate) * up
