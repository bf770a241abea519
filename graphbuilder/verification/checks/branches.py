"""Takes the graph through both arms of every branch and two turns of every loop, as far as inputs can."""

from collections.abc import Iterator

import numpy as np

from graphbuilder.folder.protos import read_model
from graphbuilder.reference.interface import Array
from graphbuilder.verification.checks.batches import batch_against_rows
from graphbuilder.verification.checks.definition import Finding, check, worst_of
from graphbuilder.verification.context import VerifyContext
from graphbuilder.verification.instruments.control_flow import count_control_flow
from graphbuilder.verification.under_test.base import CannotRunError, Mode

# A rank's share of a long step is a little more than one tile of queries.
_TOKENS_A_RANK, _MOST_STEP_TOKENS, _SHORT_STEP = 132, 1200, 32
# Vectors this many times as large make scores whose exponentials underflow, which has a branch of its own.
_LOUDNESS = 16


def _count(context: VerifyContext) -> int:
    """The most branches and loops that any process finds in the graphs that it can read."""
    own = sum(count_control_flow(read_model(path)) for path in context.model.graph_files().values())
    return max(context.world.exchange("counting branches", own))


@check("branches", applies=_count)
def branches(context: VerifyContext) -> Finding:
    findings, paths = [], {}
    for finding in _ever_harder_inputs(context):
        findings.append(finding)
        everyones = context.world.exchange("comparing the branches taken", context.model.paths.reached)
        paths = {path: reached for own in everyones for path, reached in own.items()}
        if paths and all(paths.values()):
            break
    missed = [
        f"{path} on rank {rank}" if rank else path for (rank, path), reached in paths.items() if not reached
    ]
    if paths:
        context.coverage.append(f"branches and loops: {len(paths) - len(missed)} of {len(paths)} paths")
    else:
        context.unreached.append(
            f"perhaps some paths of {_count(context)} branches and loops, which were not counted"
        )
    if missed:
        context.unreached.append(
            ", ".join(missed[:3]) + f" and {len(missed) - 3} more paths" * (len(missed) > 3)
        )
    if not findings:
        raise CannotRunError("there is nothing to compare its outputs with")
    return worst_of(findings)


def _ever_harder_inputs(context: VerifyContext) -> Iterator[Finding]:
    signature, traits, source, short = (
        context.signature,
        context.traits,
        context.source_info,
        context.sample.short,
    )
    is_comparable = traits.has_cache or source.has_reference
    if is_comparable:
        yield _compared(context, short, len(short) - traits.has_cache, "the sample")
    try:
        yield batch_against_rows(context, Mode.INSIDE)
    except CannotRunError as reason:
        context.unreached.append(f"a ragged batch, since {reason}")
    if not is_comparable:
        return
    step = min(_TOKENS_A_RANK * context.model.sequence_ranks, _MOST_STEP_TOKENS, signature.max_length)
    length = min(2 * step, signature.max_length) if traits.has_cache else step
    row = context.sample.long[np.arange(length) % len(context.sample.long)]
    yield _compared(context, row, step, f"{length} tokens in steps of {step}")
    if not (signature.causal or signature.takes_tokens or source.is_opaque) and traits.precision == "fp32":
        yield _compared(context, row * _LOUDNESS, length, "vectors that make huge scores")


def _compared(context: VerifyContext, row: Array, cut: int, detail: str) -> Finding:
    """The row, fed up to the cut and then to its end, against the reference or else against short steps."""
    trace = context.feed(row, [cut, len(row)], Mode.INSIDE)
    try:
        expectation = context.expectation_of(row)
    except CannotRunError:
        in_short_steps = context.feed(row, [*range(0, len(row), _SHORT_STEP), len(row)], Mode.INSIDE)
        return Finding(
            trace.error_from(in_short_steps), context.self_tolerance, f"{detail}, against other steps"
        )
    return Finding(expectation.error_of(trace), expectation.tolerance, f"{detail}, against the reference")
