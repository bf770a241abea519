"""The CPU backend, whose one load pass swaps our kernels in."""

import math
import mmap
from contextlib import suppress
from functools import cached_property, partial
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike, DTypeLike, NDArray

from graphbuilder.core.dtypes import UINT8, DType
from graphbuilder.kernels.library import Library
from graphbuilder.runtime.backends.addressed import AddressedBackend, AddressedBuffer, RawMemory
from graphbuilder.runtime.backends.base import Load, LoadPass, Shape

SPARE_SLOTS = 64
_ALIGNMENT = 64


class _HostMemory(RawMemory):
    __array_interface__ = property(RawMemory.interface)


class HostBuffer(AddressedBuffer):
    @cached_property
    def _array(self) -> NDArray[Any]:
        memory = _HostMemory(self.pointer, self.nbytes, UINT8, self._owner)
        return np.asarray(memory).view(self.dtype).reshape(self.shape)

    def read(self) -> NDArray[Any]:
        return self._array

    def write(self, array: ArrayLike) -> None:
        self._array[...] = array

    def copy_from(self, other: Self) -> None:
        self._array[...] = other._array

    def flat(self, dtype: DTypeLike) -> Any:
        return self._array.reshape(-1).view(dtype)

    def copy_slots(self, row: int, first: int, source: Self, source_row: int, slots: range) -> None:
        self._array[row, :, first : first + len(slots)] = source._array[
            source_row, :, slots.start : slots.stop
        ]

    def clear_slots(self, row: int, first: int) -> None:
        self._array[row, :, first:] = 0


class CPU(AddressedBackend):
    name, provider, memory_name = "cpu", "CPUExecutionProvider", "Cpu"
    buffer_type = HostBuffer
    is_host = True
    step_tokens = 1 << 10

    def zeros(self, dtype: DType, shape: Shape) -> HostBuffer:
        raw = np.zeros(math.prod(shape) * dtype.itemsize + _ALIGNMENT, np.uint8)
        return HostBuffer(self, dtype, shape, raw.ctypes.data + -raw.ctypes.data % _ALIGNMENT, raw)

    def allocate_persistent(self, nbytes: int) -> HostBuffer:
        # Not malloc, which keeps freed blocks of up to 32 MB.
        try:
            pages = mmap.mmap(-1, max(nbytes, 1), access=mmap.ACCESS_COPY)
        except OSError:
            raise MemoryError from None
        # Huge pages fill and read faster, on systems that have them.
        with suppress(AttributeError, OSError):
            pages.madvise(mmap.MADV_HUGEPAGE)
        return self.holding(np.frombuffer(pages, np.uint8))

    def holding(self, array: NDArray[Any]) -> HostBuffer:
        """A buffer over the array's own memory."""
        contiguous = np.ascontiguousarray(array)
        return HostBuffer(self, array.dtype, array.shape, contiguous.ctypes.data, contiguous)

    def cache_capacity(self, needed: int, expected: int) -> int:
        # Few spare slots, since some kernels read them too.
        return needed + max(SPARE_SLOTS + needed // 16, expected)

    def load_passes(self, library: Library | None) -> tuple[LoadPass, ...]:
        return (partial(swap_kernels, library),) if library else ()

    def open(self, load: Load) -> Any:
        return self._session(load, {})


HOST = CPU()


def swap_kernels(library: Library, load: Load) -> None:
    """The load pass that puts our kernels in place of the nodes that they can run."""
    load.model, packed = library.prepare(load.model, load.path.parent, load.options, load.caches)
    load.keep_alive += packed
