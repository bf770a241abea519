"""Lowers the logits of tokens that would repeat."""

from collections.abc import Sequence

import numpy as np

from graphbuilder.core.source import Penalties
from graphbuilder.core.weights import Floats


def penalized(logits: Floats, penalties: Penalties, prompt: Sequence[int], answer: Sequence[int]) -> Floats:
    logits, tokens = logits.copy(), np.array([*prompt, *answer])
    factor, seen = np.float32(penalties.repetition_penalty), logits[tokens]
    with np.errstate(over="ignore"):
        logits[tokens] = np.where(seen < 0, seen * factor, seen / factor)
        written, counts = np.unique(tokens[len(prompt) :], return_counts=True)
        logits[written] -= penalties.presence_penalty + penalties.frequency_penalty * counts
    if 0 < (size := penalties.no_repeat_ngram_size) <= len(tokens):
        runs = np.lib.stride_tricks.sliding_window_view(tokens, size)
        logits[runs[(runs[:, :-1] == tokens[len(tokens) - size + 1 :]).all(axis=1), -1]] = -np.inf
    return logits
