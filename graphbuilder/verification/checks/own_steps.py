"""Places a fault of a model of one's own, by its steps: against its reference's, or its own on one rank."""

from collections.abc import Sequence
from dataclasses import replace

from graphbuilder.reference.interface import Array, Expected
from graphbuilder.verification.checks.definition import Finding
from graphbuilder.verification.context import VerifyContext
from graphbuilder.verification.metrics.own_steps import OwnStep, compare_steps, first_divergence, harmless
from graphbuilder.verification.report import StepError
from graphbuilder.verification.under_test.base import Mode, ModelUnderTest, Tapped, feed_in_steps


def steps_of(model: ModelUnderTest, row: Array, expected: Expected, tolerance: float) -> list[OwnStep]:
    """The errors at the steps of this process's ranks, for a prompt and then two tokens."""
    seen: list[object] = []
    feed_in_steps(
        model.start(Mode.INSIDE), row, range(len(row) - 2 * model.traits.has_cache, len(row) + 1), seen
    )
    tapped = (each for each in seen if isinstance(each, Tapped))
    return compare_steps(tapped, expected.named, range(expected.start, len(row)), tolerance)


def on_every_rank(context: VerifyContext, own: list[OwnStep]) -> list[OwnStep]:
    """The steps of every process."""
    return [step for steps in context.world.exchange("comparing the ranks' steps", own) for step in steps]


def in_the_build(context: VerifyContext, of_twin: Sequence[OwnStep]) -> list[OwnStep]:
    """Steps of a copy on one rank, each on the first rank of the build that holds its layer."""
    return [
        replace(step, error=replace(step.error, rank=context.build.rank_of(step.error.layer)))
        for step in of_twin
    ]


def located(context: VerifyContext, finding: Finding, steps: Sequence[OwnStep]) -> Finding:
    """A finding about the outputs, with the step at which they begin to differ. The report gets the steps."""
    place: StepError | None = None
    if finding.error > finding.tolerance:
        place, excused = first_divergence(steps, finding.error), harmless(steps)
    else:
        excused = {step.error.step for step in steps if step.differs()}
    if excused:
        context.unreached.append(
            f"the steps {', '.join(sorted(excused))}, which differ without changing their layers"
        )
    if place or not context.steps:
        ordered = sorted(steps, key=lambda step: (step.place, step.error.rank))
        context.steps = [step.error for step in ordered if step.error.step not in excused]
    return replace(finding, place=place or finding.place)


def judged(context: VerifyContext, outputs: Finding, steps: Sequence[OwnStep]) -> Finding:
    """The finding about the steps themselves. On one rank, those that the user marked must always agree."""
    marked = [step for step in steps if step.is_marked and step.differs() and context.world.size == 1]
    place = located(context, outputs, steps).place
    place = place or (min(marked, key=lambda step: step.place).error if marked else None)
    worst = place or max(context.steps, key=lambda step: step.error, default=StepError(None, None, "", 0))
    return Finding(worst.error, outputs.tolerance, f"{len(steps)} steps inside the model", place)
