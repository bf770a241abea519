"""The form that every check has."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass

from graphbuilder.verification.context import VerifyContext
from graphbuilder.verification.report import StepError


@dataclass(frozen=True)
class Finding:
    """A measurement that passes within `tolerance`. `place` is where a fault begins, if that is known."""

    error: float
    tolerance: float
    detail: str
    place: StepError | None = None


@dataclass(frozen=True)
class CheckDefinition:
    """A check. `run` raises CannotRunError to skip it. One that `compares` holds outputs to the source's."""

    name: str
    applies: Callable[[VerifyContext], object]
    run: Callable[[VerifyContext], Finding]
    compares: bool = False


def check(
    name: str, *, applies: Callable[[VerifyContext], object] = lambda _: True, compares: bool = False
) -> Callable[[Callable[[VerifyContext], Finding]], CheckDefinition]:
    """Makes a function into a check, which runs wherever `applies` gives something true."""
    return lambda run: CheckDefinition(name, applies, run, compares)


def worst_of(findings: Iterable[Finding]) -> Finding:
    """The finding that is nearest to its tolerance, or furthest past it."""
    return max(findings, key=lambda finding: finding.error / finding.tolerance)
