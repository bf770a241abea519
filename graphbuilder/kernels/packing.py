"""Lays weights out in the panels that csrc/matmul.h draws."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from enum import IntEnum
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from graphbuilder.util.cores import on_all_cores

Array = NDArray[Any]
# The inputs in a block of 4-bit codes, and the most in one of 8-bit codes.
INT4_BLOCK, MAX_INT8_BLOCK = 32, 256
_PANEL, _FLOAT_BLOCK, _HEADER_WORDS, _CACHE_LINE = 16, 16, 16, 64
# An output's largest block scale is brought to this power of two, which leaves fp16 the most room below it.
_SCALE_EXPONENT = 15
_CHECKED_AT_ONCE = 1 << 16


class Format(IntEnum):
    INT4 = 0
    INT8 = 1
    BFLOAT16 = 2
    FLOAT16 = 3
    FLOAT32 = 4


@dataclass(frozen=True)
class Numbers:
    """A matrix's numbers. Each array has one row for each output of each matrix in the stack.

    `weights` are floats, or codes in uint32 words. `scales` and `zero_points` have a column for each block.
    """

    weights: Array
    scales: Array | None = None
    zero_points: Array | None = None
    output_scales: Array | float = 1.0
    bias: Array | None = None


@dataclass(frozen=True)
class Matrix:
    """A stack of matrices [outputs, inputs] that is yet to be packed. `read` is called only then."""

    format: Format
    outputs: int
    inputs: int
    read: Callable[[], Numbers]
    block: int = _FLOAT_BLOCK
    stack: int = 1
    has_zero_points: bool = False
    is_rotated: bool = False
    # The names of the tensors that it stands for, and whether the first is [inputs, outputs].
    weights: str = ""
    bias: str = ""
    is_transposed: bool = False

    @property
    def blocks(self) -> int:
        return math.ceil(self.inputs / self.block)

    @property
    def bits(self) -> int:
        return {Format.INT4: 4, Format.INT8: 8, Format.FLOAT32: 32}.get(self.format, 16)


def float_format(flat: Array) -> Format:
    """The smallest format that holds these float32 numbers exactly."""
    parts = [flat[start : start + _CHECKED_AT_ONCE] for start in range(0, len(flat), _CHECKED_AT_ONCE)]
    if not any(np.bitwise_or.reduce(part.view(np.uint32)) & 0xFFFF for part in parts):
        return Format.BFLOAT16
    with np.errstate(over="ignore"):
        fits_fp16 = all((part.astype(np.float16) == part).all() for part in parts)
    return Format.FLOAT16 if fits_fp16 else Format.FLOAT32


def pack_all(matrices: Sequence[Matrix]) -> list[NDArray[np.uint8]]:
    """Each matrix as bytes. They share one allocation, so that small ones lie on huge pages too."""
    layouts = list(map(_layout, matrices))
    starts = np.cumsum([0, *(layout.itemsize + -layout.itemsize % _CACHE_LINE for layout in layouts)])
    memory = np.zeros(starts[-1] + _CACHE_LINE, np.uint8)
    starts += -memory.ctypes.data % _CACHE_LINE
    packed = [memory[start:][: layout.itemsize] for start, layout in zip(starts, layouts, strict=False)]
    records = map(np.ndarray.view, packed, layouts)
    list(on_all_cores(partial(_pack, *each) for each in zip(matrices, records, strict=True)))
    return packed


def pack(matrix: Matrix) -> NDArray[np.uint8]:
    record = np.zeros(1, _layout(matrix))
    _pack(matrix, record)
    return record.view(np.uint8)


def _layout(matrix: Matrix, width: int = _PANEL) -> np.dtype[Any]:
    block: list[tuple[Any, ...]]
    if matrix.bits >= 16:
        block = [("weights", np.uint16 if matrix.bits == 16 else np.float32, (matrix.block, width))]
    else:
        block = [("scales", np.float16, width)]
        block += [("offsets", np.float16, width)] if matrix.has_zero_points else []
        block += [("weights", np.uint32, (matrix.block * matrix.bits // 32, width))]
    panel = [("scales", np.float32, width), ("bias", np.float32, width), ("blocks", block, (matrix.blocks,))]
    panels = (matrix.stack, math.ceil(matrix.outputs / width))
    return np.dtype([("header", np.uint32, _HEADER_WORDS), ("panels", panel, panels)])


def _pack(matrix: Matrix, record: Array) -> None:
    numbers, panels = matrix.read(), record["panels"][0]
    header = (matrix.format, matrix.stack, matrix.outputs, matrix.inputs, matrix.block)
    record["header"][0, :7] = (*header, matrix.has_zero_points, matrix.is_rotated)

    def fill(field: Array, rows: Array) -> None:
        _fill(field, rows.reshape(matrix.stack, matrix.outputs, -1))

    weights = numbers.weights
    output_scales = np.broadcast_to(np.float32(numbers.output_scales), len(weights))
    if matrix.format == Format.BFLOAT16:
        weights = weights[..., None].view(np.uint16)[..., -1]
    elif matrix.format == Format.FLOAT16:
        weights = weights.astype(np.float16).view(np.uint16)
    fill(panels["blocks"]["weights"], weights)
    if numbers.scales is not None:
        exponents = np.frexp(np.abs(numbers.scales).max(axis=1))[1] - _SCALE_EXPONENT
        fill(panels["blocks"]["scales"], np.ldexp(numbers.scales, -exponents[:, None]))
        output_scales = np.ldexp(output_scales, exponents)
    elif matrix.bits < 16:
        panels["blocks"]["scales"] = 1
    if numbers.zero_points is not None:
        fill(panels["blocks"]["offsets"], (1 << matrix.bits - 1) - numbers.zero_points.astype(np.float32))
    fill(panels["scales"], output_scales)
    if numbers.bias is not None:
        fill(panels["bias"], numbers.bias)


def _fill(field: Array, rows: Array) -> None:
    """Writes rows [stack, outputs, columns] to a field [stack, panels, ..., width], cut or padded to fit."""
    stack, panels, *inner, width = field.shape
    rows = rows[..., : math.prod(inner)]
    missing = [(0, 0), (0, panels * width - rows.shape[1]), (0, math.prod(inner) - rows.shape[2])]
    if np.any(missing):
        rows = np.pad(rows, missing)
    field[...] = np.moveaxis(rows.reshape(stack, panels, width, *inner), 2, -1)
