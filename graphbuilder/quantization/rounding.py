"""Rounds weights to 4 or 8 bits: weight = (code - middle) * scale, where the middle code is 8 or 128."""

from dataclasses import dataclass
from functools import cache

import numpy as np
from numpy.typing import NDArray

from graphbuilder.core.weights import BLOCK_SIZES, Floats, Rounded, Storage

Codes = NDArray[np.uint8]
# The width of the Hadamard rotation, and a multiple of every block size. Ranks cut rows at multiples of it.
GRID = 64
# Blocks that are searched together: few enough to stay in the processor's cache.
_BATCH = 4096
# How far a fitted scale may stray from the one tried. One important column could otherwise take it far enough
# to spoil the rest of its block.
_MOST_REFIT = 0.05


@dataclass(frozen=True)
class Scheme:
    """Each `block_size` numbers of a row share a scale. With None, the row is rotated, and has one scale.

    `reaches` are the codes, counted from the middle, that are tried for a block's largest number.
    """

    bits: int
    block_size: int | None
    reaches: tuple[float, ...]
    has_zeros: bool = False

    @property
    def middle(self) -> int:
        return 1 << (self.bits - 1)

    def enclosing(self, columns: range) -> range:
        """Weights are quantized before they are sharded, so a rank keeps each block that it touches."""
        size = self.block_size or GRID
        return range(columns.start // size * size, -(-columns.stop // size) * size)


# No zero points: they cost the CPU's decode kernel a fifth of its speed. A scale may be negative instead,
# which gives the one extra code to the side that needs it.
SCHEMES: dict[Storage, Scheme] = {
    "int4": Scheme(4, BLOCK_SIZES[4], (-8.0, -8.9, -8.45, -7.6, -7.2, 7.0)),
    "int8": Scheme(8, BLOCK_SIZES[8], (127.0,)),
    "int8-rotated": Scheme(8, None, (127.0,)),
    # Only for the codes that a checkpoint brings.
    "int4-asymmetric": Scheme(4, BLOCK_SIZES[4], (), has_zeros=True),
    "int8-asymmetric": Scheme(8, BLOCK_SIZES[8], (), has_zeros=True),
}


@cache
def hadamard() -> Floats:
    """It spreads an outlier over GRID channels. It is symmetric, and its own inverse."""
    matrix = np.ones((1, 1), np.float32)
    while len(matrix) < GRID:
        matrix = np.block([[matrix, matrix], [matrix, -matrix]])
    return matrix / np.float32(GRID**0.5)


def quantize(rows: Floats, scheme: Scheme, importance: Floats | None = None) -> Rounded:
    """`importance` says how much an error in each column matters.

    Each row's result depends on that row alone.
    """
    filling = len(scheme.enclosing(range(rows.shape[1]))) - rows.shape[1]
    rows = np.pad(rows, ((0, 0), (0, filling)))
    if (size := scheme.block_size) is None:
        rotated = (rows.reshape(-1, GRID) @ hadamard()).reshape(rows.shape)
        scales = np.maximum(np.abs(rotated).max(axis=1, keepdims=True), np.float32(1e-30)) / np.float32(127)
        return Rounded((np.rint(rotated / scales) + scheme.middle).astype(np.uint8), scales)
    # With blocks along the last axis, every reduction runs over contiguous memory.
    weights = np.ones(rows.shape[1], np.float32) if importance is None else np.pad(importance, (0, filling))
    weights = weights.reshape(-1, size).T[:, None]
    codes, scales = np.empty(rows.shape, np.uint8), np.empty((len(rows), rows.shape[1] // size), np.float32)
    count = max(1, _BATCH // scales.shape[1])
    for part in (slice(first, first + count) for first in range(0, len(rows), count)):
        blocks = rows[part].reshape(-1, scales.shape[1], size).transpose(2, 0, 1).copy()
        scales[part] = best_scales(blocks, scheme, weights)
        codes[part] = (
            (steps(blocks, scales[part], scheme) + scheme.middle)
            .transpose(1, 2, 0)
            .reshape(-1, rows.shape[1])
        )
    return Rounded(codes, scales)


def best_scales(blocks: Floats, scheme: Scheme, weights: Floats) -> Floats:
    """Each block lies along axis 0. Tries each reach, fits the scale to its codes, and keeps the closest."""
    low, high = blocks.min(axis=0), blocks.max(axis=0)
    peak = np.where(high > -low, high, low)
    if len(scheme.reaches) == 1:
        return np.asarray(peak / np.float32(scheme.reaches[0]))
    weighted, best, scales = blocks * weights, np.full_like(peak, -1), np.zeros_like(peak)
    for reach in scheme.reaches:
        nominal = peak / np.float32(reach)
        tried = steps(blocks, nominal, scheme)
        overlap = np.einsum("k...,k...->...", tried, weighted)
        power = np.einsum("k...,k...->...", np.square(tried, out=tried), weights)
        leeway = np.abs(nominal) * np.float32(_MOST_REFIT)
        scale = np.clip(overlap / np.maximum(power, np.float32(1e-30)), nominal - leeway, nominal + leeway)
        error_removed = scale * (2 * overlap - scale * power)
        better = error_removed > best
        best, scales = np.where(better, error_removed, best), np.where(better, scale, scales)
    return np.asarray(scales)


def steps(values: Floats, scales: Floats, scheme: Scheme) -> Floats:
    """The nearest codes, counted from the middle."""
    nearest: Floats = values * np.reciprocal(np.where(np.abs(scales) > 1e-36, scales, np.float32(np.inf)))
    return np.rint(nearest, out=nearest).clip(-scheme.middle, scheme.middle - 1, out=nearest)


def pack(codes: Codes, bits: int) -> Codes:
    """Two 4-bit codes a byte along the last axis, the first in the low half."""
    return codes if bits == 8 else (codes[..., ::2] | (codes[..., 1::2] << 4)).astype(np.uint8, copy=False)
