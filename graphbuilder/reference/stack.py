"""What the references of decoders and encoders share.

All passages' tokens stacked, and a record of each step.
"""

from collections.abc import Sequence

import numpy as np

from graphbuilder.core.specs import AttentionSpec
from graphbuilder.core.weights import Weights
from graphbuilder.reference.attention import attention
from graphbuilder.reference.dense import unstack
from graphbuilder.reference.interface import Arithmetic, Array, Expected, Passage


class Stack:
    def __init__(self, passages: Sequence[Passage], arithmetic: Arithmetic, inside: bool) -> None:
        self._passages, self._arithmetic, self._records = passages, arithmetic, inside
        self.lengths = [len(passage.tokens) for passage in passages]
        self.tokens = [token for passage in passages for token in passage.tokens]
        self._insides: list[dict[tuple[int | None, str], Array]] = [{} for _ in passages]

    def attend(self, spec: AttentionSpec, weights: Weights, x: Array, layer: int) -> Array:
        results = attention(spec, weights, unstack(x, self.lengths), self._passages, self._arithmetic, layer)
        for inside, steps in zip(self._insides, results, strict=True) if self._records else ():
            inside |= {(layer, step): values for step, values in steps.items()}
        return np.concatenate([steps["output"] for steps in results])

    def recorded(self, layer: int | None, step: str, x: Array) -> Array:
        for inside, part in (
            zip(self._insides, unstack(x, self.lengths), strict=True) if self._records else ()
        ):
            inside[layer, step] = part
        return x

    def expected(self, outputs: Array) -> list[Expected]:
        starts = (passage.start for passage in self._passages)
        return list(map(Expected, unstack(outputs, self.lengths), starts, self._insides))
