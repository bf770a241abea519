"""Holds stored weights against the source's: every number must be within what its rounding can explain."""

import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from graphbuilder.core.weights import Floats, Weight, Weights
from graphbuilder.verification.weights.stored import StoredMatrix, WeightShard

# Rounding to a grid errs by a twelfth of a squared step on average, and by a quarter at most, which is 1.7
# times as much. Quantizers that clip outliers, or that leave a bit unused, need a little more.
_ROUNDING_MARGIN = 2.5
# Calibration moves a number by up to two steps before rounding it, to make up for the others' errors.
_CALIBRATED_MARGIN = 10.0
EMBEDDING, HEAD = "embed_tokens.weight", "lm_head.weight"


@dataclass(frozen=True)
class WeightError:
    """A shard's worst error, as a multiple of what rounding explains, and the weight's row that has it."""

    shard: WeightShard
    excess: float
    row: int


def compare_weights(shards: Sequence[WeightShard], source: Weights, *, calibrated: bool) -> list[WeightError]:
    peaks: dict[StoredMatrix, float] = defaultdict(float)
    for shard in shards:
        if shard.matrix.bits and shard.matrix.block_size is None:
            largest = max(float(np.abs(chunk).max()) for chunk in source.entries[shard.weight].chunks())
            peaks[shard.matrix] = max(peaks[shard.matrix], largest)
    return [
        _weight_error(shard, source.entries[shard.weight], peaks[shard.matrix], calibrated)
        for shard in shards
    ]


def _weight_error(shard: WeightShard, weight: Weight, peak: float, calibrated: bool) -> WeightError:
    """The shard's worst error. `peak` is the largest number that shares its scale, if rows share one."""
    if (
        shard.rows.stop > weight.height
        or shard.columns.stop > weight.width
        or shard.first_row + len(shard.rows) > shard.matrix.shape[0]
    ):
        return WeightError(shard, math.inf, shard.rows.start)
    margin = _margin(shard.matrix.bits, calibrated)
    worst, power, overlap, noise = WeightError(shard, 0, shard.rows.start), 0.0, 0.0, 0.0
    for chunk in weight.rows(shard.rows).chunk_ranges():
        start, stop = shard.rows.start + chunk.start, shard.rows.start + chunk.stop
        whole, stored = (
            shard.matrix.prepare(weight.read(start, stop).reshape(len(chunk), -1)),
            shard.stored(start, stop),
        )
        # A rotation spreads a last, partial block over its filling too.
        stop_column = (
            shard.columns.stop if whole.shape[1] == weight.width else shard.columns.start + stored.shape[1]
        )
        true = whole[:, shard.columns.start : stop_column]
        stored = stored[:, : true.shape[1]]
        # A scale for a whole row depends on the columns that other ranks hold.
        peaks = (
            np.abs(whole).max(axis=1, keepdims=True)
            if (shard.matrix.block_size or 0) >= whole.shape[1]
            else np.float32(peak)
        )
        if np.array_equal(stored, true):
            continue
        with np.errstate(all="ignore"):
            errors = _error_in_roundings(stored - true, true, shard.matrix, peaks)
            excess = np.nan_to_num(errors, nan=np.inf).max(axis=1) / margin
            power, overlap = power + float(np.vdot(true, true)), overlap + float(np.vdot(true, stored))
            noise += float(np.vdot(stored - true, stored - true))
        if excess.max() > worst.excess:
            worst = WeightError(shard, float(excess.max()), start + int(excess.argmax()))
    if shard.matrix.bits and power and worst.excess <= 1:
        # Scales that are all a few percent off hide in the rounding of each block, but not in the sum of
        # them.
        share = noise / power
        allowed = 2 * share + 6 * math.sqrt(share / (len(shard.rows) * len(shard.columns))) + 2e-3
        return replace(worst, excess=max(worst.excess, abs(overlap / power - 1) / allowed))
    return worst


def _margin(bits: int | None, calibrated: bool) -> float:
    if bits is None:
        return 1
    return _CALIBRATED_MARGIN if calibrated and bits == 4 else _ROUNDING_MARGIN


def _error_in_roundings(
    error: Floats, true: Floats, matrix: StoredMatrix, peak: Floats | np.float32
) -> Floats:
    """The error of each number, or of each quantized block, as a multiple of its rounding."""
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


def as_stored(source: Weights, errors: Sequence[WeightError]) -> Weights:
    """The source with each soundly quantized part replaced by what the graph holds.

    With these, the reference should match the graph as closely as it would an unquantized one.
    """
    shards: dict[str, list[WeightShard]] = defaultdict(list)
    for shard in (each.shard for each in errors if each.excess <= 1 and each.shard.matrix.bits):
        shards[shard.weight].append(shard)
    entries = {name: _overlaid(weight, shards[name]) for name, weight in source.entries.items()}
    if EMBEDDING in entries and HEAD not in entries:
        tied = source.entries[EMBEDDING]
        entries[EMBEDDING] = _overlaid(tied, [shard for shard in shards[EMBEDDING] if shard.is_table])
        entries[HEAD] = _overlaid(tied, [shard for shard in shards[EMBEDDING] if shard.is_factor])
    return Weights(entries)


def _overlaid(weight: Weight, shards: Sequence[WeightShard]) -> Weight:
    def read(start: int, stop: int) -> Floats:
        values = weight.read(start, stop).copy()
        for shard in shards:
            if (first := max(start, shard.rows.start)) < (last := min(stop, shard.rows.stop)):
                values[first - start : last - start, shard.columns.start : shard.columns.stop] = shard.read(
                    first, last
                )
        return values

    return replace(weight, read=read) if shards else weight
