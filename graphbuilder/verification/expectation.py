"""What the reference expects of a passage, and how far from that rounding can take a correct graph."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from graphbuilder.core.dtypes import FLOAT32, PRECISIONS
from graphbuilder.core.weights import Weights
from graphbuilder.reference.interface import EXACT, Arithmetic, Array, Expected, Passage, Reference
from graphbuilder.verification.report import StepError, relative_error
from graphbuilder.verification.subject import Piece, Traits

# What a user calls each step, in the order of blame. Wrong values in the cache mean a wrong write, and wrong
# keys alone a wrong rotation.
STEP_NAMES = {
    "embedding": "embedding",
    "q": "projection",
    "k": "projection",
    "v": "projection",
    "values": "cache",
    "keys": "rotary",
    "probabilities": "attention",
    "attended": "attention",
    "output": "output projection",
    "mlp": "MLP",
}
# A tolerance is this many times the error of the rounded reference, and at least the second number. float32
# gets more room, since there the order of a sum matters as much as the rounding of its result.
_MARGINS = {"fp32": (12, 1e-5), "fp16": (4, 2e-3), "bf16": (4, 1.6e-2)}
# Rounding that explains more than this has ruined the model anyway.
_MOST_TOLERANCE = 0.5
Step = tuple[int | None, str]


@dataclass(frozen=True)
class Expectation:
    expected: Expected
    tolerance: float
    step_tolerances: dict[Step, float]

    def step_errors(self, pieces: Sequence[Piece]) -> list[StepError]:
        """Each rank's worst error at each step."""
        worst: dict[tuple[int | None, str, int | None], StepError] = {}
        for piece in pieces:
            if (step := (piece.layer, piece.step)) not in self.expected.inside or not len(piece.positions):
                continue
            whole, rows = self.expected.inside[step], piece.positions - self.expected.start
            channels = slice(piece.first_channel, piece.first_channel + piece.values.shape[1])
            sizes = _token_sizes(whole)[rows]
            error = relative_error(piece.values / sizes, whole[rows, channels] / sizes, 1)
            found = StepError(
                piece.rank, piece.layer, STEP_NAMES[piece.step], error, self.step_tolerances[step]
            )
            key = (found.layer, found.step, found.rank)
            worst[key] = max(worst.get(key, found), found, key=excess)
        return list(worst.values())


def expect(
    reference: Reference, weights: Weights, passages: Sequence[Passage], traits: Traits
) -> list[Expectation]:
    """Runs the reference in float64, and again with the graph's own rounding, to measure what that does."""
    exact = reference.run(weights, passages, EXACT)
    if reference.is_opaque:
        return [Expectation(expected, traits.usual_tolerance, {}) for expected in exact]
    angles = FLOAT32 if traits.is_foreign else EXACT.angle_dtype
    with np.errstate(all="ignore"):
        rounded = reference.run(
            weights,
            passages,
            Arithmetic(FLOAT32, PRECISIONS[traits.precision], angles, traits.has_int8_cache),
        )
    return [_with_tolerances(*pair, traits) for pair in zip(exact, rounded, strict=True)]


def excess(step: StepError) -> float:
    return step.error / step.tolerance


def in_order(steps: Sequence[StepError]) -> list[StepError]:
    """As the model computes them."""
    names = list(STEP_NAMES.values())
    return sorted(steps, key=lambda s: (-1 if s.layer is None else s.layer, names.index(s.step), s.rank or 0))


def first_fault(steps: Sequence[StepError]) -> StepError | None:
    """The earliest step that is out of tolerance, on the rank where it is worst."""
    wrong = [step for step in in_order(steps) if excess(step) > 1]
    return max(
        (s for s in wrong if (s.layer, s.step) == (wrong[0].layer, wrong[0].step)), key=excess, default=None
    )


def _with_tolerances(exact: Expected, rounded: Expected, traits: Traits) -> Expectation:
    margin, least = _MARGINS["fp16" if traits.has_int8_cache else traits.precision]
    # Kernels sum over the cached keys one after another, and a seeded cache repeats them, so that errors add
    # up.
    least += exact.start * float(np.finfo(np.float32).eps) / 2

    def tolerance(noise: float) -> float:
        return min(max(margin * noise, least), _MOST_TOLERANCE)

    noise, by_layer = 0.0, {}
    for (layer, name), values in exact.inside.items():
        sizes = _token_sizes(values)
        # One step's error is a matter of chance, so each layer takes the worst up to its end.
        noise = by_layer[layer] = max(
            noise, relative_error(rounded.inside[layer, name] / sizes, values / sizes, 1)
        )
    steps = {step: tolerance(by_layer[step[0]]) for step in exact.inside}
    return Expectation(exact, tolerance(relative_error(rounded.outputs, exact.outputs)), steps)


def _token_sizes(values: Array) -> Array:
    """Each token is judged by its own size: one token's outliers can dwarf all the others."""
    sizes = np.abs(values).max(axis=1, keepdims=True)
    result: Array = np.maximum(sizes, np.median(sizes) or sizes.max() or 1)
    return result
