"""The checks against a reference that the user wrote, which gives only a whole sequence's outputs."""

import math

import numpy as np

from graphbuilder.reference.interface import Array
from graphbuilder.util.errors import summary
from graphbuilder.verification.checks.definition import Finding, check
from graphbuilder.verification.context import VerifyContext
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
    return Finding(error, TOLERANCES["fp32"], "the same model, built in float32, against the reference")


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
    return Finding(compared.error_from(expected), tolerance, f"{length:,} tokens, against the reference")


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
