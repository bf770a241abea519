"""How far one model's next-token distributions are from another's."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np

from graphbuilder.reference.interface import Array

_ROWS_AT_ONCE = 64
_PLOTTED_POINTS = 64


@dataclass
class Comparison:
    """Gathers figures over windows of a text.

    Each list has one array for each window, with an entry a token.
    """

    divergences: list[Array] = field(default_factory=list)
    agreements: list[Array] = field(default_factory=list)
    losses: list[Array] = field(default_factory=list)
    baseline_losses: list[Array] = field(default_factory=list)

    def add(self, ids: Array, logits: Array, baseline: Array) -> None:
        parts = []
        for start in range(0, len(ids), _ROWS_AT_ONCE):
            ours, theirs = (_log_probabilities(x[start : start + _ROWS_AT_ONCE]) for x in (logits, baseline))
            following = ids[start + 1 : start + 1 + len(ours)]
            chosen = (np.arange(len(following)), following)
            divergence = np.einsum("tv,tv->t", np.exp(theirs), theirs - ours)
            parts.append(
                (divergence, ours.argmax(axis=1) == theirs.argmax(axis=1), -ours[chosen], -theirs[chosen])
            )
        kept = (self.divergences, self.agreements, self.losses, self.baseline_losses)
        for windows, columns in zip(kept, zip(*parts, strict=True), strict=True):
            windows.append(np.concatenate(columns))

    def figures(self) -> dict[str, Any]:
        """`kl_by_position` pairs a position in the window with the mean divergence from there to the next."""
        divergences = np.concatenate(self.divergences)
        positions = np.concatenate([np.arange(len(window)) for window in self.divergences])
        width = -(-len(self.divergences[0]) // _PLOTTED_POINTS)
        means = np.bincount(positions // width, divergences) / np.bincount(positions // width)
        with np.errstate(over="ignore", invalid="ignore"):
            perplexities = [
                float(np.exp(sum(map(np.sum, x)) / max(sum(map(len, x)), 1)))
                for x in (self.losses, self.baseline_losses)
            ]
        return {
            "kl_divergence": float(np.nan_to_num(divergences.mean(), nan=np.inf, posinf=np.inf)),
            "top1_agreement": float(np.concatenate(self.agreements).mean()),
            "tokens": len(divergences),
            "perplexity": perplexities[0],
            "baseline_perplexity": perplexities[1],
            "kl_by_position": [(index * width, float(mean)) for index, mean in enumerate(means)],
        }


def _log_probabilities(logits: Array) -> Array:
    with np.errstate(invalid="ignore"):
        shifted = logits.astype(np.float64) - logits.max(axis=1, keepdims=True)
        result: Array = shifted - np.log(np.exp(shifted).sum(axis=1, keepdims=True))
    return result
