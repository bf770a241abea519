"""Fills a cache to any length without running the tokens, so that forgetting any part of it shows."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from graphbuilder.reference.interface import Array, Expected, by_head
from graphbuilder.reference.rotary import multiply_pairs, turns
from graphbuilder.specs.layers import AttentionSpec

# The tokens that are run on top of a synthetic cache.
NEW_TOKENS = 4
MAX_SYNTHETIC_BYTES, MAX_SYNTHETIC_TOKENS = 1 << 30, 1 << 18
# Each shorter cache is about this many times shorter than the last.
_LADDER = 3.3


@dataclass(frozen=True)
class SyntheticCache:
    """A cache of `length` tokens, made of the first `tokens` of the sample.

    Each of those fills an equal stretch of what a layer can see, with its key rotated as if it had just been
    read. So the model attends as it would on real text, to its first token most of all, and every stretch
    holds something that no other does. Random numbers would not do: a model that finds nothing familiar to
    attend to magnifies every rounding error.
    """

    layers: Sequence[AttentionSpec]
    sample: Expected
    tokens: int
    length: int

    def __call__(self, index: int) -> tuple[Array, Array]:
        layer = self.layers[index]
        keys, values = (
            by_head(self.sample.inside[index, step][: self.tokens], size)
            for step, size in (("keys", layer.head_dim), ("values", layer.value_dim))
        )
        if layer.rotary:
            turn = turns(layer.rotary, layer.head_dim, np.array([self.length - self.tokens]))
            keys = multiply_pairs(layer.rotary, keys, turn / np.abs(turn))
        visible = min(self.length, layer.window - 1) if layer.window else self.length
        shown = min(self.tokens, visible)
        # What a window must hide is the first token's key with its value reversed, so that seeing it shows
        # too.
        order = np.full(self.length, self.tokens)
        order[self.length - visible :] = self.tokens - shown + np.arange(visible) * shown // max(visible, 1)
        keys, values = (
            np.concatenate([x, sign * x[:, :1]], 1, dtype=np.float32) for x, sign in ((keys, 1), (values, -3))
        )
        return keys.take(order, axis=1), values.take(order, axis=1)


def synthetic_caches(
    layers: Sequence[AttentionSpec], sample: Expected, max_length: int
) -> list[SyntheticCache]:
    """Caches of several lengths. The first reaches the last slot, or as far as memory allows."""
    if (tokens := len(sample.outputs) - NEW_TOKENS) <= 0:
        return []
    # The reference also holds one layer's scores, several times over and in float64.
    per_token = max(
        sum(8 * layer.kv_heads * layer.head_dim for layer in layers), 64 * NEW_TOKENS * layers[0].heads
    )
    lengths = [
        max(min(max_length, MAX_SYNTHETIC_TOKENS, MAX_SYNTHETIC_BYTES // per_token) - NEW_TOKENS, tokens)
    ]
    while (shorter := int(lengths[-1] / _LADDER)) > 2 * tokens:
        lengths.append(shorter)
    return [SyntheticCache(layers, sample, tokens, length) for length in lengths]
