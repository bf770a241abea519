"""The graph against itself, which needs no reference."""

import numpy as np

from graphbuilder.verification.checks.definition import Finding, check
from graphbuilder.verification.context import VerifyContext
from graphbuilder.verification.report import TOLERANCES
from graphbuilder.verification.under_test.base import CannotRunError

_SINGLE_TOKENS = 12


@check("chunking", applies=lambda context: context.signature.causal)
def chunking(context: VerifyContext) -> Finding:
    row, n = context.sample.short, len(context.sample.short)
    (near_ties,) = context.near_ties([row])
    cuts = ([n // 8, n // 8 + 1, n // 2, n - 2, n], [*range(min(_SINGLE_TOKENS, n)), n])
    error = max(context.feed(row, each).error_from(context.whole, near_ties) for each in cuts)
    return Finding(error, context.self_tolerance, "whole against chunked against token by token")


@check("causality", applies=lambda context: context.signature.causal)
def causality(context: VerifyContext) -> Finding:
    if not context.traits.gives_every_position:
        raise CannotRunError("the graph gives only the last token's logits")
    row, kept = context.sample.short, len(context.sample.short) // 2 + 1
    changed = context.feed(np.concatenate([row[:kept], context.sample.other[kept:]]), [len(row)])
    # Both runs do the same arithmetic on the same numbers, so no precision excuses a difference.
    error = changed.error_from(context.whole.outputs[:kept])
    return Finding(error, TOLERANCES["fp32"], "later tokens leave earlier outputs alone")


@check("finite")
def finite(context: VerifyContext) -> Finding:
    if not context.outputs_seen:
        raise CannotRunError("the graph gave no outputs")
    return Finding(context.not_finite, 0, f"NaN or infinity among {context.outputs_seen:,} outputs")
