"""Hyper-connections, as in Qwen4: several residual streams, side by side in one tensor."""

from graphbuilder import ops
from graphbuilder.core.weights import Weights
from graphbuilder.layers.dense import Linear
from graphbuilder.specs.models import DecoderSpec
from graphbuilder.tracing.tensor import Tensor


class Streams:
    """One part's connection to the streams `x` [batch, tokens, count * hidden].

    Its weights are `hc_norm`, `input_mix_weight_{down,up}` and `block_inject_weight`.
    """

    def __init__(self, spec: DecoderSpec, weights: Weights, x: Tensor) -> None:
        assert spec.streams is not None
        self._count, self._rank, self._weights, self._x = spec.streams.count, spec.streams.rank, weights, x
        gains = ops.parameter(weights.take("hc_norm.weight", (int(x.shape[2]),)), x.dtype)
        unit = ops.rms_norm(self._apart(x), ops.constant([1] * spec.hidden_size, x.dtype), eps=spec.norm.eps)
        self._normed = unit.reshape(x.shape) * gains

    def read(self) -> Tensor:
        """The part's input: the mean of the gated streams."""
        narrow = ops.silu(self._linear("input_mix_weight_down", self._normed, self._rank) / self._count)
        gates = ops.sigmoid(self._linear("input_mix_weight_up", narrow, int(self._x.shape[2])))
        return self._apart(gates * self._normed).mean(2)

    def added(self, y: Tensor) -> Tensor:
        """The streams, each with its share of the part's output."""
        shares = 2 * ops.sigmoid(self._linear("block_inject_weight", self._normed, self._count) / self._count)
        return self._x + (shares[..., None] * y[:, :, None]).reshape(self._x.shape)

    def _apart(self, x: Tensor) -> Tensor:
        return x.reshape(*x.shape[:2], self._count, -1)

    def _linear(self, name: str, x: Tensor, size: int) -> Tensor:
        return Linear(self._weights.scope(name), int(x.shape[2]), size, purpose="gate")(x)
