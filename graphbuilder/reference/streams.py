"""The reference's hyper-connections."""

import numpy as np

from graphbuilder.core.weights import Weights
from graphbuilder.reference.dense import activate, linear, sigmoid
from graphbuilder.reference.interface import Arithmetic, Array
from graphbuilder.specs.models import DecoderSpec


class Streams:
    """One part's connection to the residual streams `x` [tokens, count * hidden]."""

    def __init__(self, spec: DecoderSpec, weights: Weights, x: Array, arithmetic: Arithmetic) -> None:
        assert spec.streams is not None
        self._spec, self._weights, self._arithmetic = spec.streams, weights, arithmetic
        self._x = x.reshape(len(x), spec.streams.count, -1)
        unit = self._x / np.sqrt(np.mean(self._x**2, axis=2, keepdims=True) + spec.norm.eps)
        gains = arithmetic.round(weights.take("hc_norm.weight", x.shape[1:]).numpy())
        self._normed = arithmetic.round(unit.reshape(x.shape) * gains)

    def read(self) -> Array:
        narrow = self._linear("input_mix_weight_down", self._normed, self._spec.rank) / self._spec.count
        gates = sigmoid(self._linear("input_mix_weight_up", activate("silu", narrow), self._normed.shape[1]))
        return self._arithmetic.round((gates * self._normed).reshape(self._x.shape).mean(axis=1))

    def added(self, y: Array) -> Array:
        shares = 2 * sigmoid(
            self._linear("block_inject_weight", self._normed, self._spec.count) / self._spec.count
        )
        return self._arithmetic.round((self._x + np.einsum("ts,tc->tsc", shares, y)).reshape(len(y), -1))

    def _linear(self, name: str, x: Array, size: int) -> Array:
        return linear(self._weights.scope(name), x, size, self._arithmetic)
