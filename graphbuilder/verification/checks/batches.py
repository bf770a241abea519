"""A ragged batch against each of its rows alone, with padding on each side that the graph takes."""

from contextlib import suppress
from dataclasses import replace
from itertools import pairwise

import numpy as np

from graphbuilder.core.signature import Role, Task
from graphbuilder.verification.checks.definition import Finding, check
from graphbuilder.verification.context import VerifyContext
from graphbuilder.verification.instruments.samples import BATCH_ROWS
from graphbuilder.verification.report import relative_error
from graphbuilder.verification.under_test.base import (
    CannotRunError,
    Mode,
    ModelUnderTest,
    Run,
    Trace,
    feed_in_steps,
)


class RaggedBatch:
    """Rows that all differ, with what the model gives for each of them alone."""

    def __init__(self, context: VerifyContext, model: ModelUnderTest, mode: Mode) -> None:
        sample, traits, n = context.sample, model.traits, len(context.sample.short)
        # How many tokens each row gets in each step.
        steps = [np.clip([n // 5, n // 2, *range(1, BATCH_ROWS - 1)], 1, n)]
        if traits.has_cache and n >= 16:
            later = [[1, 1, 1], [3, 0, 2], [0, 1, 1]] if traits.takes_any_batch else [[1], [1]]
            steps += [np.resize(counts, BATCH_ROWS) for counts in later]
        self._context, self._ends = context, np.cumsum([0 * steps[0], *steps], axis=0)
        self.rows = [
            (sample.short if index == 1 else np.roll(sample.other, 3 * index, axis=0))[:length]
            for index, length in enumerate(self._ends[-1])
        ]
        cuts = self._ends[-1:] if traits.gives_every_position else self._ends
        self._alone = [
            context.counted(feed_in_steps(model.start(mode), row, own.tolist()))
            for row, own in zip(self.rows, cuts.T, strict=True)
        ]
        self._near_ties = context.near_ties(self.rows)

    def error(self, run: Run) -> float:
        """How far the batch is from the rows alone."""
        fed = [
            run.feed([row[a:b] for row, a, b in zip(self.rows, *span, strict=True)])
            for span in pairwise(self._ends)
        ]
        batched = [
            self._context.counted(Trace.of_steps(ends[1:].tolist(), outputs))
            for ends, outputs in zip(self._ends.T, zip(*fed, strict=True), strict=True)
        ]
        return max(map(Trace.error_from, batched, self._alone, self._near_ties))


@check("batching")
def batching(context: VerifyContext) -> Finding:
    return batch_against_rows(context, Mode.EXACT)


def batch_against_rows(context: VerifyContext, mode: Mode) -> Finding:
    model, detail = context.model, f"a ragged batch of {BATCH_ROWS} against each row alone"
    batch = RaggedBatch(context, model, mode)
    if not model.traits.may_pad_left:
        return Finding(batch.error(model.start(mode, BATCH_ROWS)), context.self_tolerance, detail)
    # Other tools' graphs differ in the side on which they expect padding, and do not say which.
    errors = {"left": batch.error(model.start(mode, BATCH_ROWS, pad_left=True))}
    # A pruned head gives nothing for a row that is padded on the right.
    with suppress(CannotRunError):
        errors["right"] = batch.error(model.start(mode, BATCH_ROWS))
    if len(sides := [side for side, error in errors.items() if error <= context.self_tolerance]) == 1:
        detail += f"; it holds only with padding on the {sides[0]}"
    return Finding(min(errors.values()), context.self_tolerance, detail)


def _takes_a_mask(context: VerifyContext) -> bool:
    return context.is_build and not context.is_function and Role.ATTENTION_MASK in context.build.graph.inputs


def _runs_in_a_plain_session(context: VerifyContext) -> bool:
    signature = context.signature
    takes_only_tokens = signature.takes_tokens and not (signature.is_conditioned or signature.embedding_size)
    is_free = context.is_build and not context.build.manifest.options.shapes
    return _takes_a_mask(context) and context.world.size == 1 and takes_only_tokens and is_free


def unreached_padding(context: VerifyContext) -> list[str]:
    is_missed = _takes_a_mask(context) and not _runs_in_a_plain_session(context)
    return ["padding on the left, which our runtime never gives this build"] if is_missed else []


@check("padding", applies=_runs_in_a_plain_session)
def padding(context: VerifyContext) -> Finding:
    """The graph as other runtimes drive it. transformers.js pads a batch on the left."""
    tolerance, graph = context.self_tolerance, context.build.as_exported(context.known_source)
    batch = RaggedBatch(context, graph, Mode.EXACT)
    right, run = (
        batch.error(graph.start(Mode.EXACT, BATCH_ROWS)),
        graph.start(Mode.EXACT, BATCH_ROWS, pad_left=True),
    )
    left = _encoders_error(context, batch, run) if context.signature.task == Task.EMBED else batch.error(run)
    return Finding(max(left, right), tolerance, "a batch padded on each side, in a plain session")


def _encoders_error(context: VerifyContext, batch: RaggedBatch, run: Run) -> float:
    """A left-padded batch against the reference. BERT's positions count padding, so a lone row differs."""
    longest, outputs = max(map(len, batch.rows)), np.concatenate(run.feed(batch.rows))
    inputs = [
        replace(context.layer_inputs.for_reference(row), left_padding=longest - len(row))
        for row in batch.rows
    ]
    expected = np.concatenate([each.expected.outputs for each in context.expect(inputs)])
    # Of a classifier, the session gives only the logits, which come last.
    return relative_error(outputs, expected[:, -outputs.shape[1] :], float(np.abs(expected).max()))
