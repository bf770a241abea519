"""Tensors that live on a device at a fixed address."""

import math
import weakref
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import onnxruntime as ort
from numpy.typing import ArrayLike, DTypeLike, NDArray
from onnx.helper import np_dtype_to_tensor_dtype, tensor_dtype_to_np_dtype

from graphbuilder.core.dtypes import UINT8, DType
from graphbuilder.runtime.execution import cudart
from graphbuilder.runtime.execution.devices import HOST, Device

_ALIGNMENT = 64
_MOST_SPARE_BYTES = 1 << 30


class Buffer:
    """A tensor whose address never changes, so that a session can be bound to it once."""

    def __init__(
        self, device: Device, dtype: DType, shape: tuple[int, ...], pointer: int, owner: object
    ) -> None:
        """`owner` keeps the memory alive."""
        self.device, self.dtype, self.shape, self.pointer, self._owner = device, dtype, shape, pointer, owner
        self.nbytes = math.prod(shape) * dtype.itemsize
        self._array: NDArray[Any] | None = None
        if device == HOST:
            self._array = (
                np.asarray(_HostMemory(pointer, self.nbytes, UINT8, owner)).view(dtype).reshape(shape)
            )

    @staticmethod
    def zeros(device: Device, dtype: DType, shape: tuple[int, ...]) -> "Buffer":
        nbytes = math.prod(shape) * dtype.itemsize
        if device == HOST:
            raw = np.zeros(nbytes + _ALIGNMENT, np.uint8)
            return Buffer(HOST, dtype, shape, raw.ctypes.data + -raw.ctypes.data % _ALIGNMENT, raw)
        # An empty tensor still needs an address to be bound to.
        value = ort.OrtValue.ortvalue_from_shape_and_type(
            (max(nbytes, 1),), np.uint8, device.kind, device.index
        )
        cudart.zero(device.index, value.data_ptr(), nbytes)
        return Buffer(device, dtype, shape, value.data_ptr(), value)

    @staticmethod
    def lasting_zeros(device: Device, dtype: DType, shape: tuple[int, ...]) -> "Buffer":
        """For weights and caches. onnxruntime's arena is quicker, but rounds up, and gives nothing back."""
        if device == HOST:
            return Buffer.zeros(HOST, dtype, shape)
        nbytes = math.prod(shape) * dtype.itemsize
        memory = cudart.Allocation(device.index, max(nbytes, 1))
        cudart.zero(device.index, memory.pointer, nbytes)
        return Buffer(device, dtype, shape, memory.pointer, memory)

    @staticmethod
    def holding(device: Device, array: NDArray[Any]) -> "Buffer":
        """On the host it uses the array's own memory."""
        if device == HOST:
            contiguous = np.ascontiguousarray(array)
            return Buffer(HOST, array.dtype, array.shape, contiguous.ctypes.data, contiguous)
        buffer = Buffer.zeros(device, array.dtype, array.shape)
        buffer.write(array)
        return buffer

    @staticmethod
    def adopt(device: Device, value: Any) -> "Buffer":
        """Takes over an output that onnxruntime allocated."""
        dtype, shape = tensor_dtype_to_np_dtype(value.element_type()), tuple(value.shape())
        if not math.prod(shape):
            return Buffer.zeros(device, dtype, shape)
        return Buffer(device, dtype, shape, value.data_ptr(), value)

    def part(self, offset: int, dtype: DType, shape: tuple[int, ...]) -> "Buffer":
        """The same memory, from so many bytes in."""
        return Buffer(self.device, dtype, shape, self.pointer + offset, self)

    def row(self, index: int) -> "Buffer":
        return self.part(index * self.nbytes // self.shape[0], self.dtype, (1, *self.shape[1:]))

    def address_only(self) -> "Buffer":
        """It does not keep the memory alive, so it may be used only while something else does."""
        return Buffer(self.device, self.dtype, self.shape, self.pointer, None)

    def read(self) -> NDArray[Any]:
        """On the host this is the memory itself, which the next step may overwrite."""
        if self._array is not None:
            return self._array
        array = np.empty(self.shape, self.dtype)
        cudart.copy(self.device.index, array.ctypes.data, self.pointer, self.nbytes)
        return array

    def write(self, array: ArrayLike) -> None:
        if self._array is not None:
            self._array[...] = array
            return
        whole = np.ascontiguousarray(np.broadcast_to(array, self.shape), self.dtype)
        cudart.copy(self.device.index, self.pointer, whole.ctypes.data, self.nbytes)

    def copy_from(self, other: "Buffer") -> None:
        """From one of the same shape, on the same device."""
        if self._array is not None:
            self._array[...] = other.read()
        else:
            cudart.copy(self.device.index, self.pointer, other.pointer, self.nbytes)

    def bind(self, bind: Any, name: str) -> None:
        """`bind` is an IOBinding's `bind_input` or `bind_output`."""
        kind = np_dtype_to_tensor_dtype(self.dtype)
        bind(name, self.device.kind, self.device.index, kind, self.shape, self.pointer)

    def flat(self, dtype: DTypeLike) -> Any:
        """The memory itself as one axis of `dtype`, for a communicator."""
        if self._array is not None:
            return self._array.reshape(-1).view(dtype)
        return _DeviceMemory(self.pointer, self.nbytes // np.dtype(dtype).itemsize, np.dtype(dtype), self)


class RecycledMemory:
    """Hands out a GPU's memory at addresses that were used before, since a CUDA graph is tied to those."""

    def __init__(self, device: Device) -> None:
        self._device, self._spare = device, list[Buffer]()

    def zeros(self, nbytes: int) -> Buffer:
        if fitting := [block for block in self._spare if block.nbytes == nbytes]:
            self._spare.remove(block := min(fitting, key=lambda block: block.pointer))
            cudart.zero(self._device.index, block.pointer, nbytes)
        else:
            while sum(block.nbytes for block in self._spare) > _MOST_SPARE_BYTES:
                del self._spare[0]
            try:
                block = Buffer.lasting_zeros(self._device, UINT8, (nbytes,))
            except MemoryError:
                self._spare.clear()
                block = Buffer.lasting_zeros(self._device, UINT8, (nbytes,))
        lent = block.part(0, UINT8, block.shape)
        weakref.finalize(lent, self._spare.append, block)
        return lent


@dataclass(frozen=True)
class _Memory:
    pointer: int
    size: int
    dtype: DType
    owner: object

    def describe(self) -> dict[str, Any]:
        return {"version": 3, "data": (self.pointer, False), "typestr": self.dtype.str, "shape": (self.size,)}


class _HostMemory(_Memory):
    __array_interface__ = property(_Memory.describe)


class _DeviceMemory(_Memory):
    __cuda_array_interface__ = property(_Memory.describe)

    def __getitem__(self, part: slice) -> "_DeviceMemory":
        kept = range(self.size)[part]
        return replace(self, pointer=self.pointer + kept.start * self.dtype.itemsize, size=len(kept))
