"""Rounds weights to 4 or 8 bits: weight = (code - middle) * scale, where the middle code is 8 or 128."""

from functools import cache

import numpy as np
from numpy.typing import NDArray

from graphbuilder.core.weights import Floats, Rounded
from graphbuilder.quantization.formats import GRID, WeightFormat

Codes = NDArray[np.uint8]
# Blocks that are searched together: few enough to stay in the processor's cache.
_BATCH = 4096
# How far a fitted scale may stray from the one tried. One important column could otherwise take it far enough
# to spoil the rest of its block.
_MOST_REFIT = 0.05


@cache
def hadamard() -> Floats:
    """The rotation that spreads an outlier over GRID channels. It is symmetric, and its own inverse."""
    matrix = np.ones((1, 1), np.float32)
    while len(matrix) < GRID:
        matrix = np.block([[matrix, matrix], [matrix, -matrix]])
    return matrix / np.float32(GRID**0.5)


def quantize(rows: Floats, scheme: WeightFormat, importance: Floats | None = None) -> Rounded:
    """Rounds each row by itself. `importance` says how much an error in each column matters."""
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
        scales[part] = with_half_precision(best_scales(blocks, scheme, weights))
        codes[part] = (
            (steps(blocks, scales[part], scheme) + scheme.middle)
            .transpose(1, 2, 0)
            .reshape(-1, rows.shape[1])
        )
    return Rounded(codes, scales)


def best_scales(blocks: Floats, scheme: WeightFormat, weights: Floats) -> Floats:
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


def with_half_precision(scales: Floats) -> Floats:
    """Scales with fp16's digits and fp32's range, so that our kernels, which keep 16 bits, lose nothing."""
    fraction, exponent = np.frexp(scales)
    return np.asarray(np.ldexp(fraction.astype(np.float16).astype(np.float32), exponent))


def steps(values: Floats, scales: Floats, scheme: WeightFormat) -> Floats:
    """The nearest codes, counted from the middle."""
    nearest: Floats = values * np.reciprocal(np.where(np.abs(scales) > 1e-36, scales, np.float32(np.inf)))
    return np.rint(nearest, out=nearest).clip(-scheme.middle, scheme.middle - 1, out=nearest)


def pack(codes: Codes, bits: int) -> Codes:
    """Two 4-bit codes a byte along the last axis, the first in the low half."""
    return codes if bits == 8 else (codes[..., ::2] | (codes[..., 1::2] << 4)).astype(np.uint8, copy=False)
