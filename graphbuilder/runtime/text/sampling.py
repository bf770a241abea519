"""Choosing each row's next token from its logits."""

import math
from numbers import Integral, Real

import numpy as np
from numpy.typing import NDArray

from graphbuilder.core.errors import NumericError, OptionError


class Sampler:
    """Greedy, unless an option asks for chance. Temperature applies first, then top-k, then top-p.

    Row `i` draws from its own stream of random numbers, so the other rows cannot change its tokens.
    """

    def __init__(
        self,
        temperature: float | None = None,
        top_k: int | None = None,
        top_p: float | None = None,
        seed: int | None = None,
        first_row: int = 0,
    ) -> None:
        if temperature is not None and not (_is(temperature, Real) and 0 <= temperature < math.inf):
            raise OptionError(f"temperature must be a finite number from 0 up, not {temperature!r}")
        if top_k is not None and not (_is(top_k, Integral) and top_k >= 1):
            raise OptionError(f"top_k must be a whole number from 1 up, not {top_k!r}")
        if top_p is not None and not (_is(top_p, Real) and 0 < top_p <= 1):
            raise OptionError(f"top_p must be above 0 and at most 1, not {top_p!r}")
        if seed is not None and not (_is(seed, Integral) and seed >= 0):
            raise OptionError(f"seed must be a whole number from 0 up, not {seed!r}")
        if temperature is None:
            temperature = 0.0 if top_k is None and top_p is None else 1.0
        self._temperature = float(temperature)
        self._top_k = top_k
        self._top_p = top_p
        self._seed, self._first_row = seed, first_row
        self._streams: list[np.random.Generator] = []

    @property
    def greedy(self) -> bool:
        return self._temperature == 0

    def pick(self, logits: NDArray[np.float32]) -> NDArray[np.int64]:
        """[batch, vocab] to [batch]. A logit of -inf rules its token out."""
        # argmax stops at a NaN, so looking at its choice checks the whole row.
        best: NDArray[np.int64] = logits.argmax(axis=1)
        if not all(math.isfinite(logits.item(*place)) for place in enumerate(best.tolist())):
            raise NumericError("the logits hold NaN or infinity, so no token can be chosen")
        if self.greedy:
            return best
        for row in range(len(self._streams), len(logits)):
            self._streams.append(
                np.random.default_rng(np.random.SeedSequence(self._seed, spawn_key=(self._first_row + row,)))
            )
        return np.array(
            [self._draw(row, self._streams[i].random()) for i, row in enumerate(logits)], np.int64
        )

    def _draw(self, logits: NDArray[np.float32], chance: float) -> int:
        """The token that lies `chance` of the way through the distribution."""
        tokens = np.arange(len(logits))
        if self._top_k is not None and self._top_k < len(logits):
            tokens = _ranked(logits, floor=np.partition(logits, -self._top_k)[-self._top_k])[: self._top_k]
            logits = logits[tokens]

        with np.errstate(over="ignore"):  # a tiny temperature sends the losers to -inf, as it should
            odds = np.exp((logits.astype(np.float64) - logits.max()) / self._temperature)

        if self._top_p is not None and self._top_p < 1:
            total = odds.sum()
            # Tokens under this floor hold less than 1 - top_p between them, so they need no sorting.
            ranked = _ranked(odds, floor=(1 - self._top_p) * total / len(odds))
            nucleus = ranked[: np.searchsorted(odds[ranked].cumsum(), self._top_p * total) + 1]
            tokens, odds = tokens[nucleus], odds[nucleus]

        running = odds.cumsum()
        return int(tokens[np.searchsorted(running, chance * running[-1], side="right")])


def _ranked(values: NDArray[np.floating], floor: float) -> NDArray[np.intp]:
    """Where the values from `floor` up are, largest first. Ties go to the lower index, as in argmax."""
    kept = np.flatnonzero(values >= floor)
    return kept[np.argsort(-values[kept], kind="stable")]


def _is(value: object, kind: type) -> bool:
    return isinstance(value, kind) and not isinstance(value, bool)
