"""The graph against itself, which needs no reference."""

from itertools import pairwise

import numpy as np

from graphbuilder.verification.checks.unit import Finding, check
from graphbuilder.verification.examination import Examination
from graphbuilder.verification.report import TOLERANCES
from graphbuilder.verification.subject import CannotRunError, Mode, Trace

_SINGLE_TOKENS = 12


@check("chunking", applies=lambda exam: exam.signature.causal)
def chunking(exam: Examination) -> Finding:
    row, n = exam.sample.short, len(exam.sample.short)
    cuts = ([n // 8, n // 8 + 1, n // 2, n - 2, n], [*range(min(_SINGLE_TOKENS, n)), n])
    error = max(exam.feed(row, each).error_from(exam.whole) for each in cuts)
    return Finding(error, exam.self_tolerance, "whole against chunked against token by token")


@check("batching")
def batching(exam: Examination) -> Finding:
    sample, traits, n = exam.sample, exam.traits, len(exam.sample.short)
    # How many tokens each of three rows gets in each step.
    steps = [(max(n // 5, 1), max(n // 2, 1), 1)]
    if traits.has_cache and n >= 16:
        steps += [(1, 1, 1), (3, 0, 2), (0, 1, 1)] if traits.takes_any_batch else [(1, 1, 1), (1, 1, 1)]
    ends = np.cumsum([(0, 0, 0), *steps], axis=0)
    rows = [sample.other, sample.short, sample.other[::-1]]
    alone = [
        exam.feed(row, ends[-1 if traits.gives_every_position else 0 :, i].tolist())
        for i, row in enumerate(rows)
    ]
    errors = []
    for start in exam.subject.starts(Mode.EXACT):
        run = start(len(rows))
        fed = [run.feed([row[a:b] for row, a, b in zip(rows, *span, strict=True)]) for span in pairwise(ends)]
        batched = [
            exam.counted(Trace.of_steps(ends[1:, i].tolist(), [step[i] for step in fed]))
            for i in range(len(rows))
        ]
        if all(len(trace.positions) for trace in batched):
            errors.append(max(trace.error_from(own) for trace, own in zip(batched, alone, strict=True)))
    return Finding(min(errors), exam.self_tolerance, "a ragged batch against each row alone")


@check("causality", applies=lambda exam: exam.signature.causal)
def causality(exam: Examination) -> Finding:
    if not exam.traits.gives_every_position:
        raise CannotRunError("the graph gives only the last token's logits")
    row, kept = exam.sample.short, len(exam.sample.short) // 2 + 1
    changed = exam.feed(np.concatenate([row[:kept], exam.sample.other[kept:]]), [len(row)])
    # Both runs do the same arithmetic on the same numbers, so no precision excuses a difference.
    error = changed.error_from(exam.whole.outputs[:kept])
    return Finding(error, TOLERANCES["fp32"], "later tokens leave earlier outputs alone")


@check("finite")
def finite(exam: Examination) -> Finding:
    if not exam.outputs_seen:
        raise CannotRunError("the graph gave no outputs")
    return Finding(exam.not_finite, 0, f"NaN or infinity among {exam.outputs_seen:,} outputs")
