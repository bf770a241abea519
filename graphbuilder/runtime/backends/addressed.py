"""Backends whose memory has addresses, so that a buffer can be a view into another."""

import math
from abc import abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache
from itertools import accumulate
from typing import Any, ClassVar, Self

import onnxruntime as ort
from numpy.typing import DTypeLike
from onnx.helper import np_dtype_to_tensor_dtype, tensor_dtype_to_np_dtype

from graphbuilder.core.dtypes import DType
from graphbuilder.runtime.backends.base import Backend, Buffer, Load, Shape, TensorType

_ALIGNMENT = 256
# Nothing else in a built-in model calls cuDNN.
_NEEDS_CUDNN = {"BiasSoftmaxFusion"}


class AddressedBuffer(Buffer):
    """A buffer at an address, whose memory `owner` keeps alive."""

    def __init__(self, device: Backend, dtype: DType, shape: Shape, pointer: int, owner: object) -> None:
        super().__init__(device, dtype, shape)
        self.pointer, self._owner = pointer, owner

    def part(self, offset: int, dtype: DType, shape: Shape) -> Self:
        """A view of the same memory, from `offset` bytes in."""
        return type(self)(self.device, dtype, shape, self.pointer + offset, self)

    def borrow(self, rows: range) -> Self:
        pointer = self.pointer + rows.start * self.nbytes // self.shape[0]
        return type(self)(self.device, self.dtype, (len(rows), *self.shape[1:]), pointer, None)

    def bind_input(self, binding: Any, name: str) -> None:
        binding.bind_input(name, *self._description())

    def bind_output(self, binding: Any, name: str) -> None:
        binding.bind_output(name, *self._description())

    @abstractmethod
    def flat(self, dtype: DTypeLike) -> Any:
        """The memory itself as one axis of `dtype`, for a communicator."""

    def _description(self) -> tuple[object, ...]:
        kind = np_dtype_to_tensor_dtype(self.dtype)
        return self.device.name, self.device.index, kind, self.shape, self.pointer


class AddressedBackend(Backend):
    """A backend whose buffers are bound by pointer."""

    # onnxruntime's name for its memory.
    memory_name: ClassVar[str]
    buffer_type: ClassVar[type[AddressedBuffer]]

    @abstractmethod
    def allocate_persistent(self, nbytes: int) -> AddressedBuffer:
        """Allocates zeroed bytes, which go back to the system with the buffer."""

    def lasting(self, types: Sequence[TensorType]) -> list[Buffer]:
        return carve(self.allocate_persistent, types)

    def adopt(self, value: Any) -> Buffer:
        dtype, shape = tensor_dtype_to_np_dtype(value.element_type()), tuple(value.shape())
        if not math.prod(shape):
            return self.zeros(dtype, shape)
        return self.buffer_type(self, dtype, shape, value.data_ptr(), value)

    def _session(self, load: Load, provider_options: dict[str, int]) -> Any:
        if load.is_segment:
            # Sessions that take turns should not each keep their peak memory.
            _register_shared_arena(self)
            load.options.add_session_config_entry("session.use_env_allocators", "1")
        return ort.InferenceSession(
            load.model.SerializeToString(),
            load.options,
            [(self.provider, provider_options)],
            enable_fallback=0,
            disabled_optimizers=_NEEDS_CUDNN,
        )


def carve(allocate: Callable[[int], AddressedBuffer], types: Sequence[TensorType]) -> list[Buffer]:
    """A buffer of each type, all in one allocation, which may then be large enough for huge pages."""
    sizes = [math.prod(shape) * dtype.itemsize for dtype, shape in types]
    *offsets, total = accumulate((size + -size % _ALIGNMENT for size in sizes), initial=0)
    memory = allocate(total)
    return [memory.part(offset, *each) for offset, each in zip(offsets, types, strict=True)]


@dataclass(frozen=True)
class RawMemory:
    """`size` elements at an address, for NumPy's and CUDA's array interfaces."""

    pointer: int
    size: int
    dtype: DType
    owner: object

    def interface(self) -> dict[str, Any]:
        return {"version": 3, "data": (self.pointer, False), "typestr": self.dtype.str, "shape": (self.size,)}


@cache
def _register_shared_arena(device: AddressedBackend) -> None:
    """Registers an arena that only the sessions that ask for it use, so other code is not affected."""
    arena = ort.OrtAllocatorType.ORT_ARENA_ALLOCATOR
    memory = ort.OrtMemoryInfo(device.memory_name, arena, device.index, ort.OrtMemType.DEFAULT)
    ort.create_and_register_allocator_v2(device.provider, memory, {}, ort.OrtArenaCfg({}))
