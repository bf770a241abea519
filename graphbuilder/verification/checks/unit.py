"""The form that every check has."""

from collections.abc import Callable
from dataclasses import dataclass

from graphbuilder.verification.examination import Examination
from graphbuilder.verification.report import StepError


@dataclass(frozen=True)
class Finding:
    """It passes if `error` is within `tolerance`. `place` is where a fault begins, if the check can tell."""

    error: float
    tolerance: float
    detail: str
    place: StepError | None = None


@dataclass(frozen=True)
class Unit:
    """`run` raises CannotRunError to be skipped.

    One that `compares` holds the outputs against the source's.
    """

    name: str
    applies: Callable[[Examination], object]
    run: Callable[[Examination], Finding]
    compares: bool = False


def check(
    name: str, *, applies: Callable[[Examination], object] = lambda _: True, compares: bool = False
) -> Callable[[Callable[[Examination], Finding]], Unit]:
    return lambda run: Unit(name, applies, run, compares)
