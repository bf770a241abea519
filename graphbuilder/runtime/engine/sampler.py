"""Picks a sequence's next token from its logits."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from graphbuilder.core.source import Penalties
from graphbuilder.core.weights import Floats
from graphbuilder.runtime.engine.sampling_params import SamplingParams
from graphbuilder.util.errors import NumericError


@dataclass(frozen=True)
class Logprob:
    """A token's log-probability before penalties and temperature. `top` has those of the likeliest tokens."""

    token: int
    logprob: float
    top: dict[int, float]

    @staticmethod
    def of(token: int, logits: Floats, count: int) -> "Logprob":
        shifted = logits - logits.max()
        logs = shifted - np.log(np.exp(shifted).sum(dtype=np.float64))
        best = np.argpartition(-logs, min(count, len(logs) - 1))[:count]
        top = {int(index): float(logs[index]) for index in best[np.argsort(-logs[best])]}
        return Logprob(token, float(logs[token]), top)


class Sampler:
    """One sequence's sampler, which applies temperature, then top-k, then top-p, then min-p.

    Each `index` draws from its own stream of the seed's random numbers, so no other row changes its tokens.
    """

    def __init__(self, params: SamplingParams, index: int = 0) -> None:
        self._top_k, self._top_p, self._min_p = params.top_k, params.top_p, params.min_p
        # An option that cuts nothing off, such as top_p=1, does not ask for sampling.
        usual = 1.0 if params.top_k or params.min_p or (params.top_p or 1) < 1 else 0.0
        self._temperature = usual if params.temperature is None else params.temperature
        self._random = np.random.default_rng(np.random.SeedSequence(params.seed, spawn_key=(index,)))

    @property
    def greedy(self) -> bool:
        return self._temperature == 0

    def pick(self, logits: Floats) -> int:
        """A token for logits [vocab], in which -inf rules a token out."""
        best = likeliest(logits)
        return best if self.greedy else self._draw(logits, self._random.random())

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

        if self._min_p:
            odds = np.where(odds >= self._min_p * odds.max(), odds, 0)

        running = odds.cumsum()
        return int(tokens[np.searchsorted(running, chance * running[-1], side="right")])


def _ranked(values: NDArray[np.floating], floor: float) -> NDArray[np.intp]:
    """Where the values from `floor` up are, largest first. Ties go to the lower index, as in argmax."""
    kept = np.flatnonzero(values >= floor)
    return kept[np.argsort(-values[kept], kind="stable")]


def likeliest(logits: Floats) -> int:
    """The token with the largest logit."""
    # argmax stops at a NaN, so looking at its choice checks them all.
    if not math.isfinite(logits[best := int(logits.argmax())]):
        raise NumericError("the logits hold NaN or infinity, so no token can be chosen")
    return best


def penalized(logits: Floats, penalties: Penalties, sequence: Sequence[int], prompt_length: int) -> Floats:
    """The logits, lowered for the tokens that would repeat."""
    logits, tokens = logits.copy(), np.array(sequence)
    factor, seen = np.float32(penalties.repetition_penalty), logits[tokens]
    with np.errstate(over="ignore"):
        logits[tokens] = np.where(seen < 0, seen * factor, seen / factor)
        generated, counts = np.unique(tokens[prompt_length:], return_counts=True)
        logits[generated] -= penalties.presence_penalty + penalties.frequency_penalty * counts
    return logits


def repeating(text: Sequence[int], tokens: Sequence[int], size: int) -> list[int]:
    """The tokens that, put after `tokens`, would repeat an n-gram of this size from `text`."""
    if not 0 < size <= min(len(text), len(tokens) + 1):
        return []
    ngrams = np.lib.stride_tricks.sliding_window_view(text, size)
    return list(ngrams[(ngrams[:, :-1] == tokens[len(tokens) - size + 1 :]).all(axis=1), -1])


def without(logits: Floats, banned: list[int]) -> Floats:
    """The logits with these tokens ruled out, unless that leaves none, as it may under a grammar."""
    rest = logits.copy()
    rest[[token for token in banned if 0 <= token < len(rest)]] = -np.inf
    return logits if rest.max() == -np.inf else rest
