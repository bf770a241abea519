"""Reads the numbers that a graph really stores, decoding quantized ones.

It shares nothing with the quantizer.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import lru_cache, partial
from pathlib import Path

import ml_dtypes
import numpy as np
import onnx
import onnx_ir as ir

from graphbuilder.core.dtypes import FLOATS, DType
from graphbuilder.core.graphs import stored_bytes, stored_numbers
from graphbuilder.core.weights import Floats
from graphbuilder.reference.interface import Array
from graphbuilder.util.errors import DamageError

_WHOLE_ROW = 1 << 30
# Tensors of these dtypes hold bytes of unsigned codes.
_PACKING = (np.uint8, np.int32)
_FOUR_BITS = (onnx.TensorProto.UINT4, onnx.TensorProto.INT4)


@dataclass(frozen=True, eq=False)
class StoredMatrix:
    """A matrix in a graph: floats of `dtype`, or codes of `bits` with a scale for each `block_size`.

    A `block_size` of None stands for scales that several rows share.
    """

    name: str
    shape: tuple[int, int]
    read: Callable[[int, int], Floats]
    dtype: DType | None = None
    bits: int | None = None
    block_size: int | None = None
    # Where the weight was changed before it was rounded: that change, for whole rows of the source, and its
    # inverse, for the columns that are held.
    prepare: Callable[[Floats], Floats] = lambda rows: rows
    restore: Callable[[Floats], Floats] = lambda rows: rows

    @property
    def resolution(self) -> tuple[float, float]:
        """The gap between neighbouring floats as a fraction of their size, and the gap at zero."""
        limits = ml_dtypes.finfo(self.dtype)  # type: ignore[no-untyped-call]
        return float(limits.eps), float(limits.smallest_subnormal)


@dataclass(frozen=True)
class WeightShard:
    """`matrix`, from its `first_row` on, holds these rows and columns of the source's `weight`."""

    weight: str
    rows: range
    columns: range
    matrix: StoredMatrix
    first_row: int
    rank: int | None = None
    # A tied weight may be stored twice: as a table to look tokens up in, and as a matrix to multiply by.
    is_table: bool = True
    is_factor: bool = True

    def stored(self, start: int, stop: int) -> Floats:
        """The numbers that stand for these rows of the source's weight, which must be among those held."""
        offset = self.first_row - self.rows.start
        return self.matrix.read(start + offset, stop + offset)

    def read(self, start: int, stop: int) -> Floats:
        """These rows as the source would have them, with any rotation or centring undone."""
        return self.matrix.restore(self.stored(start, stop))[:, : len(self.columns)]


class Initializers:
    def __init__(self, graph: onnx.GraphProto, folder: Path) -> None:
        self.protos = {tensor.name: tensor for tensor in graph.initializer}
        self._folder = folder
        self._unpacked = lru_cache(maxsize=4)(self._unpack)

    def __contains__(self, name: str) -> bool:
        return name in self.protos

    def dtype(self, name: str) -> DType:
        return onnx.helper.tensor_dtype_to_np_dtype(self.protos[name].data_type)

    def array(self, name: str) -> Array:
        """A tensor's numbers, mapped from the file where they can be, so that only what is used is read."""
        if name not in self.protos:
            raise DamageError(f"the graph has no tensor '{name}'")
        tensor = self.protos[name]
        if tensor.data_type in _FOUR_BITS:
            return self._unpacked(name)
        return stored_numbers(ir.serde.deserialize_tensor(tensor, self._folder))

    def floats(self, name: str, *, transposed: bool = False, stacked: bool = False) -> StoredMatrix | None:
        """A float tensor as a matrix, or None. A vector is a column, and `stacked` ones lie in a pile."""
        if self.dtype(name) not in FLOATS:
            return None
        height, *rest = list(self.protos[name].dims) or [1]
        shape = (height * rest[0], rest[1]) if stacked else (height, math.prod(rest))

        def read(start: int, stop: int) -> Floats:
            whole = self.array(name).reshape(shape)
            return np.array((whole.T if transposed else whole)[start:stop], np.float32)

        return StoredMatrix(name, shape[::-1] if transposed else shape, read, self.dtype(name))

    def blockwise(
        self, codes: str, scales: str, zeros: str | None, *, rows: int, bits: int, block_size: int
    ) -> StoredMatrix:
        """A matrix in MatMulNBits' layout: bytes of one code or two, and zeros that default to the middle."""
        blocks = math.prod(self.protos[scales].dims) // rows

        def integers(name: str, start: int, stop: int, count: int) -> Array:
            part = self.array(name).reshape(rows, -1)[start:stop]
            if self.dtype(name) in _PACKING:
                part = _halves(part.view(np.uint8)) if bits == 4 else part.view(np.uint8)
            return part[:, :count]

        def read(start: int, stop: int) -> Floats:
            values = integers(codes, start, stop, blocks * block_size).astype(np.float32)
            values = np.pad(values, ((0, 0), (0, blocks * block_size - values.shape[1]))).reshape(
                -1, blocks, block_size
            )
            if zeros:
                # Beside signed codes, a float zero point still counts from the lowest code.
                is_shifted = self.dtype(zeros) in FLOATS and self.dtype(codes) not in _PACKING
                values -= integers(zeros, start, stop, blocks)[..., None] - (
                    2 ** (bits - 1) if is_shifted else 0
                )
            elif self.dtype(codes) in _PACKING:
                values -= 2 ** (bits - 1)
            values *= self.array(scales).reshape(rows, blocks, 1)[start:stop].astype(np.float32)
            return values.reshape(stop - start, -1)

        return StoredMatrix(codes, (rows, blocks * block_size), read, None, bits, block_size)

    def affine(
        self, codes: str, scales: str, zeros: str | None, *, axis: int, block_size: int, transposed: bool
    ) -> StoredMatrix:
        """A matrix in DequantizeLinear's layout: one scale, or one for each entry or block of `axis`."""
        height, width = self.protos[codes].dims[:: -1 if transposed else 1]
        along_rows = axis % 2 == int(transposed)

        def spread(name: str, start: int, stop: int) -> Array:
            values = self.array(name)
            if values.size == 1:
                return values.astype(np.float32).reshape(1, 1)
            if values.ndim == 1:
                return (values[start:stop, None] if along_rows else values[None]).astype(np.float32)
            values = values.T if transposed else values
            if along_rows:
                return values[np.arange(start, stop) // block_size].astype(np.float32)
            return values[start:stop].astype(np.float32).repeat(block_size, axis=1)[:, :width]

        def read(start: int, stop: int) -> Floats:
            whole = self.array(codes)
            values = (whole.T if transposed else whole)[start:stop].astype(np.float32)
            result: Floats = (values - (spread(zeros, start, stop) if zeros else 0)) * spread(
                scales, start, stop
            )
            return result

        many = math.prod(self.protos[scales].dims) > 1
        within_row = (block_size or None) if not along_rows else width if many and not block_size else None
        bits = 4 if self.protos[codes].data_type in _FOUR_BITS else 8
        return StoredMatrix(codes, (height, width), read, None, bits, within_row)

    def rotated(self, codes: str, scales: str, rotation: str) -> StoredMatrix:
        """Transposed bytes with one scale a row, of a weight whose blocks were multiplied by `rotation`."""
        turn = np.array(self.array(rotation), np.float32)
        if not np.allclose(turn @ turn.T, np.eye(len(turn)), atol=1e-5):
            raise DamageError(f"'{rotation}' is not a rotation")
        width, height = self.protos[codes].dims

        def read(start: int, stop: int) -> Floats:
            values: Floats = (self.array(codes)[:, start:stop].T.astype(np.float32, "C") - 128) * self.array(
                scales
            )[start:stop, None]
            return values

        return rotated_by(turn, StoredMatrix(codes, (height, width), read, None, 8))

    def centred(self, matrix: StoredMatrix, column_scales: str, mean_row: str) -> StoredMatrix:
        """The matrix of a weight that is matrix * column_scales + mean_row."""
        scales, mean = (np.array(self.array(name), np.float32) for name in (column_scales, mean_row))
        return replace(
            matrix,
            prepare=lambda rows: (rows - mean) / scales,
            restore=lambda rows: rows[:, : len(mean)] * scales + mean,
        )

    def _unpack(self, name: str) -> Array:
        tensor = self.protos[name]
        packed = stored_bytes(ir.serde.deserialize_tensor(tensor, self._folder))
        codes = _halves(packed)[: math.prod(tensor.dims)].astype(np.int8)
        signed = tensor.data_type == onnx.TensorProto.INT4
        return ((codes ^ 8) - 8 if signed else codes).reshape(tuple(tensor.dims))


def rotated_by(turn: Array, matrix: StoredMatrix) -> StoredMatrix:
    """The matrix, of a weight whose blocks were multiplied by `turn`, and whose rows have one scale each."""

    def times(rows: Floats, factor: Floats) -> Floats:
        padded = np.pad(rows, ((0, 0), (0, -rows.shape[1] % len(turn))))
        return (padded.reshape(-1, len(turn)) @ factor).reshape(len(rows), -1)

    return replace(
        matrix,
        block_size=_WHOLE_ROW,
        prepare=partial(times, factor=turn),
        restore=partial(times, factor=turn.T),
    )


def _halves(packed: Array) -> Array:
    """Two codes from each byte, the low half first."""
    return np.stack([packed & 15, packed >> 4], axis=-1).reshape(*packed.shape[:-1], -1)
