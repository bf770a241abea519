"""A GGUF file's tensors as weights, which keep their codes wherever one of our formats holds them."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from gguf import quants
from gguf.constants import GGML_QUANT_SIZES
from gguf.constants import GGMLQuantizationType as Kind
from numpy.typing import NDArray

from graphbuilder.core.weights import Floats, Rounded, Rounding, Segment, Storage, Weight
from graphbuilder.quantization.rounding import with_half_precision
from graphbuilder.util.errors import SourceError

Bytes = NDArray[np.uint8]
Order = NDArray[np.intp]
FLOATS = (Kind.F32, Kind.F16, Kind.BF16)
READABLE = frozenset(Kind) - {
    Kind.Q8_1,
    Kind.Q8_K,
    Kind.Q1_0,
    Kind.I8,
    Kind.I16,
    Kind.I32,
    Kind.I64,
    Kind.F64,
}
_BLOCK = 32
# Added to a 5-bit code, this brings its middle to that of 8 bits.
_TO_8_BITS = 128 - 16
# Our kernels hold a zero point in fp16.
_FARTHEST_ZERO = 1 << 15


@dataclass(frozen=True)
class Tensor:
    """A tensor whose rows are of its last axis, or in a vector, one number each. `raw` gives their bytes."""

    name: str
    kind: Kind
    shape: tuple[int, ...]
    raw: Callable[[int, int], Bytes]
    # Which of the stored columns each column is.
    column_order: Order | None = None

    @staticmethod
    def of_floats(name: str, shape: tuple[int, ...], read: Callable[[int, int], Floats]) -> "Tensor":
        def raw(start: int, stop: int) -> Bytes:
            return (
                np.ascontiguousarray(read(start, stop), np.float32).reshape(stop - start, -1).view(np.uint8)
            )

        return Tensor(name, Kind.F32, shape, raw)

    @property
    def height(self) -> int:
        return math.prod(self.shape[:-1] or self.shape)

    def numpy(self) -> Floats:
        return self._floats(0, self.height).reshape(self.shape)

    def vector(self, change: Callable[[Floats], Floats] = np.asarray) -> "Tensor":
        """All of its numbers in a row, after any `change`."""
        shape = (math.prod(self.shape),)
        return Tensor.of_floats(
            self.name, shape, lambda start, stop: change(self.numpy().ravel())[start:stop]
        )

    def rows(self, order: Order) -> "Tensor":
        """The tensor whose row `i` is this one's `order[i]`."""

        def raw(start: int, stop: int) -> Bytes:
            own = order[start:stop]
            first = int(own.min())
            return self.raw(first, int(own.max()) + 1)[own - first]

        return replace(self, shape=(len(order), *self.shape[1:][-1:]), raw=raw)

    def alternated(self, other: "Tensor") -> "Tensor":
        """A row of this tensor, and then one of the other, in turn."""
        if self.shape != other.shape:
            raise SourceError(f"'{self.name}' and '{other.name}' differ in shape")
        if self.kind != other.kind:
            first, second = (Tensor.of_floats(x.name, x.shape, x._floats) for x in (self, other))
            return first.alternated(second)

        def raw(start: int, stop: int) -> Bytes:
            pairs = np.stack([each.raw(start // 2, -(-stop // 2)) for each in (self, other)], axis=1)
            rows: Bytes = pairs.reshape(-1, pairs.shape[2])
            return rows[start % 2 :][: stop - start]

        return replace(self, shape=(2 * self.height, *self.shape[1:][-1:]), raw=raw)

    def weight(self) -> Weight:
        """A matrix of all of its rows, or a vector."""
        shape = (self.height, *self.shape[1:][-1:])
        rounding = Rounding(prepared=self._rounded, prepared_as=self.storage) if self.storage else Rounding()
        whole = Segment(self.name, range(self.height), range(math.prod(shape[1:])), rounding=rounding)
        return Weight(self.name, shape, self._floats, segments=(whole,))

    @property
    def storage(self) -> Storage | None:
        """The format that holds its codes, if there is one, and its columns move only in whole blocks."""
        order = self.column_order
        if order is not None and (order % _BLOCK != np.arange(len(order)) % _BLOCK).any():
            return None
        return _KEPT[self.kind][0] if self.kind in _KEPT else None

    def _floats(self, start: int, stop: int) -> Floats:
        with np.errstate(invalid="ignore", over="ignore"):
            values: Floats = quants.dequantize(self.raw(start, stop), self.kind)
        values = values if self.column_order is None else values[:, self.column_order]
        return values if self.shape[1:] else values.ravel()

    def _rounded(self, rows: range) -> Rounded:
        blocks = self.raw(rows.start, rows.stop).reshape(-1, GGML_QUANT_SIZES[self.kind][1])
        with np.errstate(invalid="ignore", divide="ignore"):
            rounded = _KEPT[self.kind][1](blocks)
        order = slice(None) if self.column_order is None else self.column_order[::_BLOCK] // _BLOCK

        def by_row(x: NDArray[Any]) -> NDArray[Any]:
            return x.reshape(len(rows), self.shape[-1] // _BLOCK, -1)[:, order].reshape(len(rows), -1)

        zeros = None if rounded.zeros is None else by_row(rounded.zeros)
        return Rounded(by_row(rounded.codes), by_row(rounded.scales), zeros)


def _half(blocks: Bytes, place: int) -> Floats:
    """The fp16 number in this place at the start of each block."""
    return blocks[:, 2 * place : 2 * place + 2].view(np.float16).astype(np.float32)


def _nibbles(blocks: Bytes, count: int, run: int) -> Bytes:
    """The codes in each block's last `count` bytes. Each `run` of those has its low halves first."""
    runs = blocks[:, -count:].reshape(len(blocks), -1, run)
    return np.concatenate([runs & 15, runs >> 4], axis=2, dtype=np.uint8).reshape(-1, _BLOCK)


def _with_fifth_bits(nibbles: Bytes, bits: Bytes) -> Bytes:
    """Each byte of `bits` has those of eight codes, which lie along its axis 1."""
    fifth = np.unpackbits(bits, axis=1, bitorder="little").reshape(nibbles.shape)
    return np.asarray(nibbles | fifth << 4, np.uint8)


def _five_bits(blocks: Bytes) -> Bytes:
    return _with_fifth_bits(_nibbles(blocks, 16, 16), blocks[:, -20:-16])


def _with_minimums(codes: Bytes, scales: Floats, minimums: Floats, shift: int = 0) -> Rounded:
    """Blocks of `code * scale + minimum`, in terms of zero points. `shift` is added to 5-bit codes.

    Scales and zero points get the 11 digits that our kernels hold, which moves a weight by 1% of a step.
    """
    scales, minimums, middle = scales.ravel(), minimums.ravel(), 128 - shift if shift else 8
    # A block with no scale to speak of is its minimum throughout.
    is_flat = abs(minimums) >= _FARTHEST_ZERO * abs(scales)
    codes[is_flat] = 1
    scales = with_half_precision(np.where(is_flat, minimums, scales))
    offsets = with_half_precision(middle + np.where(is_flat, 0, minimums / scales))
    return Rounded(codes + np.uint8(shift), scales, np.float32(middle + shift) - offsets)


def _k_quant(blocks: Bytes, codes: Bytes, shift: int = 0) -> Rounded:
    """Eight blocks share two fp16 numbers, of which each has multiples of 6 bits."""
    scales, minimums = quants.Q4_K.get_scale_min(blocks[:, 4:16])
    return _with_minimums(codes, _half(blocks, 0) * scales, -_half(blocks, 1) * minimums, shift)


def _q5_k(blocks: Bytes) -> Rounded:
    return _k_quant(blocks, _with_fifth_bits(_nibbles(blocks, 128, 32), blocks[:, None, 16:48]), _TO_8_BITS)


# The format that holds each type's codes, and what reads them from its blocks [count, bytes].
_KEPT: dict[Kind, tuple[Storage, Callable[[Bytes], Rounded]]] = {
    Kind.Q4_0: ("int4", lambda x: Rounded(_nibbles(x, 16, 16), _half(x, 0))),
    Kind.Q4_1: ("int4-offset", lambda x: _with_minimums(_nibbles(x, 16, 16), _half(x, 0), _half(x, 1))),
    Kind.Q4_K: ("int4-offset", lambda x: _k_quant(x, _nibbles(x, 128, 32))),
    Kind.Q5_0: ("int8-short", lambda x: Rounded(_five_bits(x) + np.uint8(_TO_8_BITS), _half(x, 0))),
    Kind.Q5_1: ("int8-offset", lambda x: _with_minimums(_five_bits(x), _half(x, 0), _half(x, 1), _TO_8_BITS)),
    Kind.Q5_K: ("int8-offset", _q5_k),
    Kind.Q8_0: ("int8-short", lambda x: Rounded(x[:, 2:] ^ np.uint8(128), _half(x, 0))),
}
