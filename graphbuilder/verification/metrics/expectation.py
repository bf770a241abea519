"""What the reference expects of a row, and how far from that rounding can take a correct graph."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from graphbuilder.core.dtypes import FLOAT32, PRECISIONS
from graphbuilder.core.weights import Weights
from graphbuilder.reference.interface import (
    EXACT,
    Arithmetic,
    Array,
    Expected,
    Reference,
    ReferenceInput,
    Router,
)
from graphbuilder.verification.report import StepError, relative_error
from graphbuilder.verification.under_test.base import Activation, Tapped, Trace, Traits

# What a user calls each step, in the order of blame. Wrong values in the cache mean a wrong write, and wrong
# keys alone a wrong rotation.
STEP_NAMES = {
    "embedding": "embedding",
    "q": "projection",
    "k": "projection",
    "v": "projection",
    "values": "cache",
    "keys": "rotary",
    "chosen": "choice of keys",
    "probabilities": "attention",
    "attended": "attention",
    "output": "output projection",
    "cross attention": "cross attention",
    "mlp": "MLP",
}
# A tolerance is this many times the error of the rounded reference, and at least the second number. float32
# gets more room, since there the order of a sum matters as much as the rounding of its result.
_MARGINS = {"fp32": (12, 1e-5), "fp16": (4, 2e-3), "bf16": (4, 1.6e-2)}
# Other experts for one token reach the later tokens through attention. They may be this many times as far off
# as when every near tie goes the other way.
_FLIP_MARGIN = 2
# Rounding that explains more than this has ruined the model anyway.
_MOST_TOLERANCE = 0.5
Step = tuple[int | None, str]


@dataclass(frozen=True)
class Expectation:
    """The reference's results for one row, and the tolerances of its outputs and of each step inside.

    `near_ties` marks the tokens whose experts or keys rounding may change. It is None if nothing is chosen.
    """

    expected: Expected
    tolerance: float
    step_tolerances: dict[Step, float]
    near_ties: Array | None = None

    def error_of(self, trace: Trace) -> float:
        return trace.error_from(self.expected.outputs, self.near_ties)

    def step_errors(self, activations: Sequence[Activation | Tapped]) -> list[StepError]:
        """Each rank's worst error at each step."""
        worst: dict[tuple[int | None, str, int | None], StepError] = {}
        for activation in (each for each in activations if isinstance(each, Activation)):
            if (step := (activation.layer, activation.step)) not in self.expected.inside or not len(
                activation.positions
            ):
                continue
            whole, rows = self.expected.inside[step], activation.positions - self.expected.start
            channels = slice(activation.first_channel, activation.first_channel + activation.values.shape[1])
            sizes = token_sizes(whole)[rows]
            near_ties = None if self.near_ties is None else self.near_ties[rows]
            error = relative_error(activation.values / sizes, whole[rows, channels] / sizes, 1, near_ties)
            found = StepError(
                activation.rank,
                activation.layer,
                STEP_NAMES[activation.step],
                error,
                self.step_tolerances[step],
            )
            key = (found.layer, found.step, found.rank)
            worst[key] = max(worst.get(key, found), found, key=excess)
        return list(worst.values())


def expect(
    reference: Reference, weights: Weights, inputs: Sequence[ReferenceInput], traits: Traits
) -> list[Expectation]:
    """Runs the reference in float64, and again with the graph's own rounding, to measure what that does.

    A model with experts runs a third time, with every choice that is within that rounding made the other way.
    """
    exact = reference.run(weights, inputs, EXACT)
    if reference.is_opaque:
        return [Expectation(expected, traits.usual_tolerance, {}) for expected in exact]
    angles = FLOAT32 if traits.has_float32_angles else EXACT.angle_dtype
    arithmetic = Arithmetic(FLOAT32, PRECISIONS[traits.precision], angles, traits.has_int8_cache)
    if traits.is_on_webgpu and traits.precision == "fp16":
        # Its quantized shaders add eight terms at once.
        arithmetic = replace(arithmetic, terms_per_rounding=8 if traits.bits else 1)
    with np.errstate(all="ignore"):
        rounded = flipped = reference.run(weights, inputs, arithmetic)
        margin, _ = _margin(traits)
        if nudges := {router: margin * _router_noise(exact, rounded, router) for router in exact[0].routing}:
            flipped = reference.run(weights, inputs, Arithmetic(FLOAT32, router_nudges=nudges))
    return [_with_tolerances(*runs, nudges, traits) for runs in zip(exact, rounded, flipped, strict=True)]


def excess(step: StepError) -> float:
    return step.error / step.tolerance


def in_order(steps: Sequence[StepError]) -> list[StepError]:
    """The steps in the order in which the model computes them."""
    names = list(STEP_NAMES.values())
    return sorted(steps, key=lambda s: (-1 if s.layer is None else s.layer, names.index(s.step), s.rank or 0))


def first_fault(steps: Sequence[StepError]) -> StepError | None:
    """The earliest step that is out of tolerance, on the rank where it is worst."""
    wrong = [step for step in in_order(steps) if excess(step) > 1]
    return max(
        (s for s in wrong if (s.layer, s.step) == (wrong[0].layer, wrong[0].step)), key=excess, default=None
    )


def _margin(traits: Traits) -> tuple[float, float]:
    return _MARGINS["fp16" if traits.has_int8_cache else traits.precision]


def _router_noise(exact: Sequence[Expected], rounded: Sequence[Expected], router: Router) -> float:
    """How far rounding moves a typical token's most affected merit."""
    pairs = zip(exact, rounded, strict=True)
    moved = [np.abs(a.routing[router].merits - b.routing[router].merits).max(axis=1) for a, b in pairs]
    return float(np.median(np.concatenate(moved)))


def _with_tolerances(
    exact: Expected, rounded: Expected, flipped: Expected, nudges: Mapping[Router, float], traits: Traits
) -> Expectation:
    margin, least = _margin(traits)
    # Kernels sum over the cached keys in turn, and a synthetic cache repeats them, so that errors add up.
    least += exact.start * float(np.finfo(np.float32).eps) / 2
    # A tie can come from rounding alone, or from a flip at an earlier token or layer.
    changes = [
        (chosen != own.chosen).any(axis=1)
        for router, own in exact.routing.items()
        for chosen in (
            own.nudged(nudges[router]),
            rounded.routing[router].chosen,
            flipped.routing[router].chosen,
        )
    ]
    near_ties = np.any(changes, axis=0) if changes else None

    def tolerance(expected: Array, after_rounding: Array, after_flips: Array, sizes: Array | float) -> float:
        rounding, flips = (
            relative_error(values / sizes, expected / sizes, 1, near_ties)
            for values in (after_rounding, after_flips)
        )
        return min(max(margin * rounding, _FLIP_MARGIN * flips, least), _MOST_TOLERANCE)

    so_far, by_layer = 0.0, {}
    for step, values in exact.inside.items():
        # One step's error is a matter of chance, so each layer takes the worst up to its end.
        own = tolerance(values, rounded.inside[step], flipped.inside[step], token_sizes(values))
        so_far = by_layer[step[0]] = max(so_far, own)
    largest = float(np.abs(exact.outputs).max(initial=0)) or 1
    of_outputs = tolerance(exact.outputs, rounded.outputs, flipped.outputs, largest)
    return Expectation(exact, of_outputs, {step: by_layer[step[0]] for step in exact.inside}, near_ties)


def token_sizes(values: Array) -> Array:
    """The size by which each token's error is divided. One token's outliers can dwarf all the others."""
    sizes = np.abs(values).max(axis=1, keepdims=True)
    result: Array = np.maximum(sizes, np.median(sizes) or sizes.max() or 1)
    return result
