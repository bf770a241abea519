"""Runs a subject through every trial and keeps what it gave, to be judged once the model is closed."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from itertools import pairwise
from typing import Any

import numpy as np
from numpy.typing import NDArray

from graphbuilder.core.errors import DeviceError, Error
from graphbuilder.verification.subjects import CannotRunError, Piece, Row, Run, Seed

Outputs = NDArray[Any]
Start = Callable[[int], Run]
TRIAL_TOKENS, FAR_TOKENS, _DECODE_STEPS, _PROBED_TOKENS = 40, 4, 6, 24


@dataclass(frozen=True)
class Far:
    """`row` follows `start` tokens that were never run: `past` is put in the cache for them."""

    start: int
    past: Seed
    row: Row


@dataclass(frozen=True)
class Plan:
    """`row` is the main input, and `other` a different one of at least the trials' length."""

    row: Row
    other: Row
    causal: bool
    # A later feed has something to reuse: a KV cache, or a context's K and V.
    stateful: bool
    # Whether rows may bring several tokens, or none, after the first step.
    free_batches: bool
    far: Far | None = None

    @property
    def short(self) -> Row:
        return self.row[:TRIAL_TOKENS]


@dataclass
class Observations:
    """Outputs by trial. A trial that gave none has its reason in `skipped` or `failed`."""

    outputs: dict[str, list[Outputs]] = field(default_factory=dict)
    skipped: dict[str, str] = field(default_factory=dict)
    failed: dict[str, str] = field(default_factory=dict)
    pieces: list[Piece] = field(default_factory=list)
    far_pieces: list[Piece] = field(default_factory=list)

    @contextmanager
    def trial(self, name: str) -> Iterator[list[Outputs]]:
        outputs: list[Outputs] = []
        try:
            yield outputs
        except CannotRunError as reason:
            self.skipped[name] = str(reason)
        except DeviceError:
            raise
        except Error as error:
            self.failed[name] = str(error)
        else:
            self.outputs[name] = outputs


def run_trials(seen: Observations, plan: Plan, starts: Sequence[Start]) -> None:
    """`starts` has one way to start a run for each way of padding. The first serves all other trials."""
    start, row, n = starts[0], plan.short, len(plan.short)
    with seen.trial("prefill") as outputs:
        outputs += start(1).feed([plan.row])
    if plan.causal:
        with seen.trial("decode") as outputs:
            outputs.append(_in_steps(start(1), row, [0, *range(max(n - _DECODE_STEPS, 1), n + 1)]))
        with seen.trial("chunking") as outputs:
            outputs.append(_in_steps(start(1), row, [0, n // 8, n // 8 + 1, n // 2, n - 2, n]))
            outputs.append(_in_steps(start(1), row, range(n + 1)))
        with seen.trial("causality") as outputs:
            changed = np.concatenate([row[: n // 2 + 1], plan.other[n // 2 + 1 : n]])
            outputs += [start(1).feed([tokens])[0][: n // 2 + 1] for tokens in (row, changed)]
    elif plan.stateful:
        with seen.trial("decode") as outputs:
            run = start(1)
            run.feed([plan.other])
            outputs += run.feed([row])
    with seen.trial("batching") as outputs:
        outputs += _ragged(plan, starts)
    if plan.far:
        with seen.trial("far positions") as outputs:
            outputs.append(_far(start(1), plan.far, seen.far_pieces))


def run_quantized(seen: Observations, plan: Plan, start: Start) -> None:
    """The whole row, through both the prefill and the decode kernels."""
    n = len(plan.row)
    with seen.trial("quantization") as outputs:
        outputs.append(_in_steps(start(1), plan.row, [0, *range(n - _DECODE_STEPS * plan.causal, n + 1)]))


def run_probed(seen: Observations, plan: Plan, start: Start) -> None:
    """A prefill and two decode steps, and the far trial again, looking inside."""
    with seen.trial("layers"):
        run, n = start(1), min(len(plan.row), _PROBED_TOKENS)
        _in_steps(
            run, plan.row, [0, max(n - 2, 0), n - 1, n] if plan.causal else [0, len(plan.row)], seen.pieces
        )
        if plan.far and "far positions" in seen.outputs:
            seen.far_pieces.clear()
            _far(start(1), plan.far, seen.far_pieces)


def _in_steps(run: Run, row: Row, cuts: Sequence[int], pieces: list[Piece] | None = None) -> Outputs:
    outputs = []
    for first, last in pairwise(sorted({max(cut, 0) for cut in cuts})):
        outputs += run.feed([row[first:last]])
        if pieces is not None:
            pieces += run.pieces()
    return np.concatenate(outputs)


def _far(run: Run, far: Far, pieces: list[Piece]) -> Outputs:
    run.seed(far.start, far.past)
    return _in_steps(run, far.row, [0, len(far.row) - 1, len(far.row)], pieces)


def _ragged(plan: Plan, starts: Sequence[Start]) -> list[Outputs]:
    """The rows alone, and then as one batch for each way of padding."""
    n = len(plan.short)
    steps = [(max(n // 5, 1), max(n // 2, 1), 1)]
    if plan.causal and n >= 16:
        steps += [(1, 1, 1), (3, 0, 2), (0, 1, 1)] if plan.free_batches else [(1, 1, 1), (1, 1, 1)]
    ends = np.cumsum([(0, 0, 0), *steps], axis=0)
    rows = [row[:end] for row, end in zip((plan.other, plan.row, plan.other[::-1]), ends[-1], strict=True)]
    results = [np.concatenate([starts[0](1).feed([row])[0] for row in rows])]
    for start in starts:
        run = start(len(rows))
        fed = [run.feed([row[a:b] for row, a, b in zip(rows, *span, strict=True)]) for span in pairwise(ends)]
        results.append(np.concatenate([step[index] for index in range(len(rows)) for step in fed]))
    return results
