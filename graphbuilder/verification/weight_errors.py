"""Holds stored weights against the source's: every number must be within what its rounding can explain."""

import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from graphbuilder.core.weights import Floats, Weight, Weights
from graphbuilder.verification.stored import Holding, StoredMatrix

# Rounding to a grid errs by a twelfth of a squared step on average, and by a quarter at most, which is 1.7
# times as much. Quantizers that clip outliers, or that leave a bit unused, need a little more.
_ROUNDING_MARGIN = 2.5
# Calibration moves a number by up to two steps before rounding it, to make up for the others' errors.
_CALIBRATED_MARGIN = 10.0
EMBEDDING, HEAD = "embed_tokens.weight", "lm_head.weight"


@dataclass(frozen=True)
class Judged:
    """`excess` is the worst error as a multiple of what is allowed. It is in the weight's `row`."""

    holding: Holding
    excess: float
    row: int


def judge(holdings: Sequence[Holding], source: Weights, *, calibrated: bool) -> list[Judged]:
    peaks: dict[StoredMatrix, float] = defaultdict(float)
    for held in holdings:
        if held.matrix.bits and held.matrix.block_size is None:
            largest = max(float(np.abs(chunk).max()) for chunk in source.entries[held.weight].chunks())
            peaks[held.matrix] = max(peaks[held.matrix], largest)
    return [_judge(held, source.entries[held.weight], peaks[held.matrix], calibrated) for held in holdings]


def _judge(held: Holding, weight: Weight, peak: float, calibrated: bool) -> Judged:
    """`peak` is the largest number that shares a scale with these, if rows share one."""
    if (
        held.rows.stop > weight.height
        or held.columns.stop > weight.width
        or held.first_row + len(held.rows) > held.matrix.shape[0]
    ):
        return Judged(held, math.inf, held.rows.start)
    margin = _margin(held.matrix.bits, calibrated)
    worst, power, overlap, noise = Judged(held, 0, held.rows.start), 0.0, 0.0, 0.0
    for chunk in weight.rows(held.rows).chunk_ranges():
        start, stop = held.rows.start + chunk.start, held.rows.start + chunk.stop
        whole, stored = (
            held.matrix.prepare(weight.read(start, stop).reshape(len(chunk), -1)),
            held.stored(start, stop),
        )
        # A rotation spreads a last, partial block over its filling too.
        stop_column = (
            held.columns.stop if whole.shape[1] == weight.width else held.columns.start + stored.shape[1]
        )
        true = whole[:, held.columns.start : stop_column]
        stored = stored[:, : true.shape[1]]
        # A scale for a whole row depends on the columns that other ranks hold.
        peaks = (
            np.abs(whole).max(axis=1, keepdims=True)
            if (held.matrix.block_size or 0) >= whole.shape[1]
            else np.float32(peak)
        )
        if np.array_equal(stored, true):
            continue
        with np.errstate(all="ignore"):
            errors = _error_in_roundings(stored - true, true, held.matrix, peaks)
            excess = np.nan_to_num(errors, nan=np.inf).max(axis=1) / margin
            power, overlap = power + float(np.vdot(true, true)), overlap + float(np.vdot(true, stored))
            noise += float(np.vdot(stored - true, stored - true))
        if excess.max() > worst.excess:
            worst = Judged(held, float(excess.max()), start + int(excess.argmax()))
    if held.matrix.bits and power and worst.excess <= 1:
        # Scales that are all a few percent off hide in the rounding of each block, but not in the sum of
        # them.
        share = noise / power
        allowed = 2 * share + 6 * math.sqrt(share / (len(held.rows) * len(held.columns))) + 2e-3
        return replace(worst, excess=max(worst.excess, abs(overlap / power - 1) / allowed))
    return worst


def _margin(bits: int | None, calibrated: bool) -> float:
    if bits is None:
        return 1
    return _CALIBRATED_MARGIN if calibrated and bits == 4 else _ROUNDING_MARGIN


def _error_in_roundings(
    error: Floats, true: Floats, matrix: StoredMatrix, peak: Floats | np.float32
) -> Floats:
    """For each number, or each block of a quantized matrix."""
    if matrix.bits is None:
        relative, absolute = matrix.resolution
        allowed = np.abs(true) * relative + absolute
        return (np.abs(error) / allowed).astype(np.float32)
    # The step comes from the source, so that a stored scale cannot excuse itself.
    starts = np.arange(0, true.shape[1], matrix.block_size or true.shape[1])
    step = 2 * np.maximum(np.maximum.reduceat(np.abs(true), starts, axis=1), peak) / (2**matrix.bits - 1)
    mean_square = np.add.reduceat(error * error, starts, axis=1) / np.diff(starts, append=true.shape[1])
    step = np.maximum(step, step.mean(axis=1, keepdims=True) / 2) + 1e-7
    result: Floats = np.sqrt(12 * mean_square) / step
    return result


def as_stored(source: Weights, judged: Sequence[Judged]) -> Weights:
    """The source with each soundly quantized part replaced by what the graph holds.

    With these, the reference should match the graph as closely as it would an unquantized one.
    """
    holdings: dict[str, list[Holding]] = defaultdict(list)
    for held in (each.holding for each in judged if each.excess <= 1 and each.holding.matrix.bits):
        holdings[held.weight].append(held)
    entries = {name: _overlaid(weight, holdings[name]) for name, weight in source.entries.items()}
    if EMBEDDING in entries and HEAD not in entries:
        tied = source.entries[EMBEDDING]
        entries[EMBEDDING] = _overlaid(tied, [held for held in holdings[EMBEDDING] if held.is_table])
        entries[HEAD] = _overlaid(tied, [held for held in holdings[EMBEDDING] if held.is_factor])
    return Weights(entries)


def _overlaid(weight: Weight, holdings: Sequence[Holding]) -> Weight:
    def read(start: int, stop: int) -> Floats:
        values = weight.read(start, stop).copy()
        for held in holdings:
            if (first := max(start, held.rows.start)) < (last := min(stop, held.rows.stop)):
                values[first - start : last - start, held.columns.start : held.columns.stop] = held.read(
                    first, last
                )
        return values

    return replace(weight, read=read) if holdings else weight
