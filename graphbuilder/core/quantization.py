"""Rounds weights to 4 or 8 bits, in blocks along each row."""

import math
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from graphbuilder.core.options import Quantization
from graphbuilder.core.weights import Floats

Codes = NDArray[np.uint8]
# The CPU's kernels pay for each block, so that blocks of 64 are a fifth faster than blocks of 32.
BLOCK = 64
# Blocks that are searched together: few enough to stay in the processor's cache.
_BATCH = 2048


@dataclass(frozen=True)
class Scheme:
    """weight = (code - zero) * scale. `ranges` are the fractions of a block's range that are tried."""

    bits: int
    ranges: tuple[float, ...]


def enclosing_blocks(columns: range) -> range:
    """Weights are quantized before they are sharded, so a rank keeps each block that it touches."""
    return range(columns.start // BLOCK * BLOCK, math.ceil(columns.stop / BLOCK) * BLOCK)


SCHEMES: dict[Quantization, Scheme] = {
    "int8": Scheme(8, (1.0,)),
    "int4": Scheme(4, (1.04, 1.0, 0.97, 0.94, 0.91, 0.87)),
}


@dataclass(frozen=True)
class Rounded:
    codes: Codes  # [rows, blocks, block]
    scales: Floats  # [rows, blocks]
    zeros: Codes  # [rows, blocks]

    def values(self) -> Floats:
        centred = self.codes.astype(np.float32) - self.zeros[..., None]
        return (centred * self.scales[..., None]).reshape(len(self.codes), -1)


def quantize(rows: Floats, scheme: Scheme) -> Rounded:
    """Each block's result depends on that block alone. A last, partial block is filled with zeros."""
    blocks = np.pad(rows, ((0, 0), (0, -rows.shape[1] % BLOCK))).reshape(-1, BLOCK)
    # With blocks as columns, every reduction runs along contiguous memory.
    parts = [_search(blocks[i : i + _BATCH].T.copy(), scheme) for i in range(0, len(blocks), _BATCH)]
    codes, scales, zeros = (np.concatenate(column) for column in zip(*parts, strict=True))
    shape = (len(rows), -1)
    return Rounded(codes.reshape(*shape, BLOCK), scales.reshape(shape), zeros.reshape(shape))


def _search(x: Floats, scheme: Scheme) -> tuple[Codes, Floats, Codes]:
    """Tries each range, fits the scale to its codes by least squares, and keeps the closest."""
    top = 2**scheme.bits - 1
    low, high = np.minimum(x.min(axis=0), 0), np.maximum(x.max(axis=0), 0)
    width = np.maximum(high - low, np.float32(1e-30))
    best, steps, scales, zeros = (
        np.full_like(low, -1),
        np.zeros_like(x),
        np.zeros_like(low),
        np.zeros_like(low),
    )
    for fraction in scheme.ranges:
        step = width * np.float32(fraction / top)
        zero = np.clip(np.rint(top / 2 - (high + low) / 2 / step), 0, top)
        tried = np.minimum(np.maximum(np.rint(x / step), -zero), top - zero)
        overlap = (tried * x).sum(axis=0)
        scale = overlap / np.maximum((tried * tried).sum(axis=0), 1)
        better = overlap * scale > best
        for kept, found in ((best, overlap * scale), (steps, tried), (scales, scale), (zeros, zero)):
            np.copyto(kept, found, where=better)
    return (steps + zeros).astype(np.uint8).T, scales, zeros.astype(np.uint8)


def pack(codes: Codes, bits: int) -> Codes:
    """Two 4-bit codes a byte along the last axis, the first in the low half."""
    if bits == 8:
        return codes
    even = np.pad(codes, [(0, 0)] * (codes.ndim - 1) + [(0, codes.shape[-1] % 2)])
    return (even[..., ::2] | (even[..., 1::2] << 4)).astype(np.uint8, copy=False)
