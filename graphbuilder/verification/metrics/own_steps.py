"""Holds the steps inside a model of one's own to its reference's, and finds the one at which a fault begins.

A port may rightly differ from its reference inside a layer, as when it orders rotary pairs otherwise. So a
step that differs is blamed only if the difference reaches the end of its layer.
"""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from graphbuilder.core.annotations import Tap, layer_number
from graphbuilder.reference.interface import Array
from graphbuilder.reference.users import Steps
from graphbuilder.verification.metrics.expectation import token_sizes
from graphbuilder.verification.report import StepError, relative_error
from graphbuilder.verification.under_test.base import Tapped

LAYER_OUTPUT = "layer output"
# A score past this stands for a hidden key, which each side may spell in its own way.
_HIDDEN = 1e8
# Beside an error in the outputs, a step's error this many times smaller is more likely rounding.
_MOST_GROWTH = 100


@dataclass(frozen=True)
class OwnStep:
    """A step's error on one rank. `place` sorts the steps in the order in which the model computes them."""

    place: tuple[float, int]
    error: StepError
    is_marked: bool

    def differs(self, least: float = 0) -> bool:
        return self.error.error > max(self.error.tolerance, least)


def compare_steps(
    tapped: Iterable[Tapped], expected: Steps, tokens: range, tolerance: float
) -> list[OwnStep]:
    """Each rank's worst error at each step that the reference has too. Its steps have these `tokens`."""
    worst: dict[tuple[int, int], OwnStep] = {}
    latest = defaultdict[int, float](lambda: -1)
    for each in tapped:
        tap, key = each.tap, (each.rank, each.order)
        # A step outside the layers comes after the last one that its rank has run.
        layer = (
            worst[key].place[0]
            if key in worst
            else latest[each.rank] + 0.5
            if tap.layer is None
            else tap.layer
        )
        latest[each.rank] = latest[each.rank] if tap.layer is None else tap.layer
        pairs = filter(None, (_aligned(each, whole, tokens) for whole in _candidates(tap, expected)))
        if (error := min((_error(*pair) for pair in pairs), default=None)) is not None:
            step = OwnStep(
                (layer, each.order),
                StepError(each.rank, tap.layer, _short_name(tap), error, tolerance),
                tap.is_marked,
            )
            worst[key] = max(worst.get(key, step), step, key=lambda step: step.error.error)
    return list(worst.values())


def harmless(steps: Sequence[OwnStep]) -> set[str]:
    """The names of the steps that differ in some layer whose last step agrees on every rank."""
    by_layer = defaultdict(list)
    for step in steps:
        by_layer[step.place[0]].append(step)
    return {
        step.error.step
        for own in by_layer.values()
        for last in [max(step.place for step in own)]
        if not any(step.differs() for step in own if step.place == last)
        for step in own
        if step.differs()
    }


def first_divergence(steps: Sequence[OwnStep], output_error: float) -> StepError | None:
    """The earliest step to blame for an error in the outputs, on the rank where it is worst."""
    excused = harmless(steps)
    for least in (min(output_error, 1) / _MOST_GROWTH, 0):
        if wrong := [step for step in steps if step.differs(least) and step.error.step not in excused]:
            return min(wrong, key=lambda step: (step.place, -step.error.error)).error
    return None


def as_steps(tapped: Iterable[Tapped], first: int) -> Steps:
    """The steps of a run on one rank, as a reference would give them, from position `first` on."""
    by_order: dict[int, list[Tapped]] = defaultdict(list)
    for each in tapped:
        by_order[each.order].append(each)
    steps: Steps = defaultdict(list)
    for parts in by_order.values():
        tap, values = parts[0].tap, parts[-1].values
        if tap.token_axis is not None:
            values = np.concatenate([each.values[np.asarray(each.positions) >= first] for each in parts])
            values = np.moveaxis(values, 0, tap.token_axis - tap.has_batch)
        if tap.first_channel:
            unknown = np.full((*values.shape[:-1], tap.first_channel), np.nan, np.float32)
            values = np.concatenate([unknown, values], axis=-1)
        steps[f"{tap.layer}.{tap.name}"].append(values)
    return dict(steps)


def _candidates(tap: Tap, expected: Mapping[str, list[Array]]) -> list[Array]:
    """The reference's arrays of a step's name, or else of the one name that differs only by a prefix."""
    names = [f"{tap.layer}.{tap.name}", f"layers.{tap.layer}.{tap.name}", tap.name]
    names += [f"layers.{tap.layer}", str(tap.layer)] if _short_name(tap) == LAYER_OUTPUT else []
    if (name := next((name for name in names if name in expected), None)) is not None:
        return expected[name]
    similar = [
        name
        for name in expected
        if (name.endswith(f".{tap.name}") or tap.name.endswith(f".{name}"))
        and layer_number(name) == tap.layer
    ]
    return expected[similar[0]] if len(similar) == 1 else []


def _short_name(tap: Tap) -> str:
    """A step's name within its layer."""
    parts = tap.name.split(".")
    if str(tap.layer) not in parts:
        return tap.name
    return ".".join(parts[parts.index(str(tap.layer)) + 1 :]) or LAYER_OUTPUT


def _aligned(tapped: Tapped, whole: Array, tokens: range) -> tuple[Array, Array] | None:
    """A rank's values and the same entries of the reference's, or None if their shapes do not go together."""
    tap, own = tapped.tap, tapped.values
    if tap.has_batch and whole.shape[:1] == (1,) and whole.ndim > min(own.ndim, 2):
        whole = whole[0]
    if tap.token_axis is not None and tapped.positions is not None:
        axes = [axis for axis, size in enumerate(whole.shape) if size == len(tokens)]
        if not axes:
            return None
        usual, kept = tap.token_axis - tap.has_batch, tapped.positions >= tokens.start
        own, whole = (
            own[kept],
            np.moveaxis(whole, usual if usual in axes else axes[0], 0)[tapped.positions[kept] - tokens.start],
        )
    if own.ndim != whole.ndim:
        if not (own.size and whole.ndim and own.ndim) or (len(own) != len(whole) and own.size != whole.size):
            return None
        own, whole = own.reshape(len(own), -1), whole.reshape(len(own), -1)
    if tap.first_channel is not None and own.ndim:
        whole = whole[..., tap.first_channel :][..., : own.shape[-1]]
    # A cache has spare slots, and a context has padding.
    own = np.atleast_1d(own[tuple(map(slice, whole.shape))]).astype(np.float64)
    whole = np.atleast_1d(whole).astype(np.float64)
    shares = [axis for axis in range(own.ndim) if own.shape[axis] < whole.shape[axis]]
    if len(shares) > 1 or not own.size or np.isnan(whole).all():
        return None
    return own, _nearest(own, whole, shares[0]) if shares else whole


def _nearest(own: Array, whole: Array, axis: int) -> Array:
    """The entries of an axis that are most like a rank's, which holds an unknown share of them."""
    ours, theirs = (
        np.moveaxis(np.where(np.abs(x) < _HIDDEN, x, 0), axis, 0).reshape(x.shape[axis], -1)
        for x in (own, whole)
    )
    nearest: Array = ((theirs**2).sum(axis=1) - 2 * ours @ theirs.T).argmin(axis=1)
    return whole.take(nearest, axis)


def _error(own: Array, expected: Array) -> float:
    own, expected = (np.where(np.abs(expected) < _HIDDEN, x, 0).reshape(len(x), -1) for x in (own, expected))
    sizes = token_sizes(expected)
    return relative_error(own / sizes, expected / sizes, 1)
