"""The checks against a reference that the user wrote."""

import math

import numpy as np

from graphbuilder.reference.interface import Array
from graphbuilder.util.errors import summary
from graphbuilder.verification.checks.definition import Finding, check
from graphbuilder.verification.checks.own_steps import in_the_build, judged, located, on_every_rank, steps_of
from graphbuilder.verification.context import VerifyContext
from graphbuilder.verification.metrics.own_steps import OwnStep
from graphbuilder.verification.report import TOLERANCES
from graphbuilder.verification.under_test.base import CannotRunError, Mode, Trace, feed_in_steps

# The long prompt has about so many scores in a layer, and at most so many numbers in its outputs.
_SCORES, _OUTPUTS = 1 << 26, 1 << 26
# Positions are spread out from the last, so that about so many numbers are compared.
_COMPARED = 1 << 23
# It runs so far past every window, up to windows of the second number.
_PAST_A_WINDOW, _LONGEST_WINDOW = 64, 1 << 14


@check(
    "wiring", applies=lambda context: context.source_info.is_opaque and context.traits.is_lossy, compares=True
)
def wiring(context: VerifyContext) -> Finding:
    """Rounding would hide a mistake in the model, so the model is built again in float32."""
    row = context.sample.short
    error = _float_trace(context, row).error_from(context.source_output(row))
    finding = Finding(error, TOLERANCES["fp32"], "the same model, built in float32, against the reference")
    return _located_in_floats(context, finding, row) if error > finding.tolerance else finding


@check("layers", applies=lambda context: context.source_info.is_opaque and _has_steps(context))
def layers(context: VerifyContext) -> Finding:
    """Holds each step to the reference's. A quantized build's are held to those of its copy in floats."""
    expectation, row = context.expectation, context.sample.short
    steps = on_every_rank(context, steps_of(context.model, row, expectation.expected, expectation.tolerance))
    if not steps:
        context.unreached.append(
            "the steps inside, since no name in the reference is that of a scope or a tap"
        )
    trace = context.feed(row, range(len(row) - 2 * context.traits.has_cache, len(row) + 1), Mode.INSIDE)
    return judged(context, Finding(expectation.error_of(trace), expectation.tolerance, ""), steps)


def _has_steps(context: VerifyContext) -> bool:
    return context.is_build and bool(context.expectation.expected.named)


def _located_in_floats(context: VerifyContext, finding: Finding, row: Array) -> Finding:
    def work() -> list[OwnStep]:
        return steps_of(context.unrounded, row, context.users_steps(row), finding.tolerance)

    return located(context, finding, in_the_build(context, context.on_first_process(work)))


@check("long prompt", applies=lambda context: context.source_info.is_opaque)
def long_prompt(context: VerifyContext) -> Finding:
    """A window that only one side has shows nowhere before its end."""
    length, long = _long_length(context), context.sample.long
    row = long[np.arange(length) % len(long)]
    try:
        expected = context.source_output(row)
    except (ValueError, LookupError, RuntimeError, MemoryError) as error:
        context.unreached.append(f"a prompt of {length:,} tokens")
        raise CannotRunError(f"the reference fails on {length:,} tokens: {summary(error):.100}") from None
    trace = _float_trace(context, row) if context.traits.is_lossy else context.feed(row, _cuts(context, row))
    context.coverage.append(f"positions run: 0 to {length - 1:,}")
    if length < context.signature.max_length and not context.signature.any_length:
        context.unreached.append(f"positions from {length:,} on, which would take the reference too long")
    # The reference may compute its rotary angles in float32.
    tolerance = TOLERANCES["fp32"] + length * float(np.finfo(np.float32).eps)
    spread = slice(None, None, -math.ceil(trace.outputs.size / _COMPARED))
    compared = Trace(trace.positions[spread], trace.outputs[spread])
    finding = Finding(compared.error_from(expected), tolerance, f"{length:,} tokens, against the reference")
    if (
        finding.error <= tolerance
        or math.isinf(finding.error)
        or not context.is_build
        or context.steps_are_blamed
    ):
        return finding
    # A row that ends at the worst token shows where that went wrong.
    worst = int(
        compared.positions[np.abs(compared.outputs - expected[compared.positions]).max(axis=1).argmax()]
    )
    row = row[: worst + 1] if context.signature.causal else row
    if context.traits.is_lossy:
        return _located_in_floats(context, finding, row)
    steps = steps_of(
        context.model, row, context.on_first_process(lambda: context.users_steps(row)), tolerance
    )
    return located(context, finding, on_every_rank(context, steps))


def _long_length(context: VerifyContext) -> int:
    signature, heads, reach = context.signature, context.model.query_heads, context.model.longest_reach
    if reach > _LONGEST_WINDOW:
        context.left_uncompared.append(f"what lies past its window of {reach + 1:,} tokens")
        reach = 0
    affordable = min(math.isqrt(_SCORES // heads), _OUTPUTS // context.whole.outputs.shape[1])
    return min(max(affordable, reach) + _PAST_A_WINDOW, signature.max_length)


def _float_trace(context: VerifyContext, row: Array) -> Trace:
    return context.on_first_process(
        lambda: feed_in_steps(context.unrounded.start(Mode.EXACT), row, _cuts(context, row))
    )


def _cuts(context: VerifyContext, row: Array) -> list[int]:
    return [len(row) - 1, len(row)] if context.traits.has_cache else [len(row)]
