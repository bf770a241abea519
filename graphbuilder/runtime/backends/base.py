"""What the runtime needs of a backend: buffers in its memory, and sessions on its execution provider."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, ClassVar, Self

import onnx
from numpy.typing import ArrayLike, DTypeLike, NDArray
from onnx.helper import np_dtype_to_tensor_dtype, tensor_dtype_to_np_dtype

from graphbuilder.core.dtypes import DType
from graphbuilder.kernels.library import Library

Shape = tuple[int, ...]


class Buffer(ABC):
    """A tensor whose address never changes, so that a session can be bound to it once.

    `owner` keeps the memory alive.
    """

    def __init__(self, device: "Backend", dtype: DType, shape: Shape, pointer: int, owner: object) -> None:
        self.device, self.dtype, self.shape, self.pointer, self._owner = device, dtype, shape, pointer, owner
        self.nbytes = math.prod(shape) * dtype.itemsize

    def part(self, offset: int, dtype: DType, shape: Shape) -> Self:
        """A view of the same memory, from `offset` bytes in."""
        return type(self)(self.device, dtype, shape, self.pointer + offset, self)

    def borrow(self, rows: range) -> Self:
        """A view of some rows that does not keep the memory alive."""
        pointer = self.pointer + rows.start * self.nbytes // self.shape[0]
        return type(self)(self.device, self.dtype, (len(rows), *self.shape[1:]), pointer, None)

    def bind(self, bind: Any, name: str) -> None:
        """Binds the buffer through `bind`, which is an IOBinding's `bind_input` or `bind_output`."""
        kind = np_dtype_to_tensor_dtype(self.dtype)
        bind(name, self.device.name, self.device.index, kind, self.shape, self.pointer)

    @abstractmethod
    def read(self) -> NDArray[Any]:
        """The contents. On the host this is the memory itself, which the next step may overwrite."""

    @abstractmethod
    def write(self, array: ArrayLike) -> None:
        """Fills the buffer from an array that broadcasts to its shape."""

    @abstractmethod
    def copy_from(self, other: Self) -> None:
        """Fills the buffer from one of the same shape, on the same device."""

    @abstractmethod
    def flat(self, dtype: DTypeLike) -> Any:
        """The memory itself as one axis of `dtype`, for a communicator."""

    @abstractmethod
    def copy_slots(self, row: int, first: int, source: Self, source_row: int, slots: range) -> None:
        """Copies `slots` of a row of a cache [rows, heads, slots, width] here. The two may overlap."""

    @abstractmethod
    def clear_slots(self, row: int, first: int) -> None:
        """Zeroes a row of a cache from a slot on."""


@dataclass
class Load:
    """A session on its way to being opened, which load passes may change."""

    model: onnx.ModelProto
    # Where the model's weights lie.
    folder: Path
    options: Any
    threads: int
    # A session does not keep the tensors that it was given alive.
    keep_alive: list[object] = field(default_factory=list)


LoadPass = Callable[[Load], None]


@dataclass(frozen=True)
class Backend(ABC):
    """One device of one kind."""

    index: int = 0

    # onnxruntime's names for the kind of device, its execution provider and its memory.
    name: ClassVar[str]
    provider: ClassVar[str]
    memory_name: ClassVar[str]
    buffer_type: ClassVar[type[Buffer]]
    # True if Python, MPI and every session can read its memory in place.
    is_host: ClassVar[bool]
    computes_bf16: ClassVar[bool]
    # True if a decode step can be captured and replayed.
    captures: ClassVar[bool]
    # The padded tokens of a step beyond which it gains nothing from more rows.
    step_tokens: ClassVar[int]

    @abstractmethod
    def zeros(self, dtype: DType, shape: Shape) -> Buffer:
        """Allocates a zeroed buffer for a step's inputs or results."""

    @abstractmethod
    def lasting_zeros(self, nbytes: int) -> Buffer:
        """Allocates zeroed bytes for weights or a cache, which go back to the system with the buffer."""

    def cache_allocator(self, *, captured: bool) -> Callable[[int], Buffer]:
        """The function that allocates a program's caches, which `captured` steps may be tied to."""
        return self.lasting_zeros

    def holding(self, array: NDArray[Any]) -> Buffer:
        """A buffer with the array's contents."""
        buffer = self.zeros(array.dtype, array.shape)
        buffer.write(array)
        return buffer

    def adopt(self, value: Any) -> Buffer:
        """A buffer over an OrtValue that a session allocated."""
        dtype, shape = tensor_dtype_to_np_dtype(value.element_type()), tuple(value.shape())
        if not math.prod(shape):
            return self.zeros(dtype, shape)
        return self.buffer_type(self, dtype, shape, value.data_ptr(), value)

    @abstractmethod
    def cache_capacity(self, needed: int, expected: int) -> int:
        """The slots to allocate for `needed` ones, when `expected` more are likely to follow."""

    @abstractmethod
    def load_passes(self, library: Library | None) -> tuple[LoadPass, ...]:
        """The passes that a build's graphs go through as they are loaded. `library` has our kernels."""

    def session_options(self, *, capture: bool) -> tuple[dict[str, str], dict[str, int]]:
        """The session's config entries, and the execution provider's options."""
        return {}, {}

    def opening(self) -> AbstractContextManager[None]:
        """The context in which a session is opened."""
        return nullcontext()

    @abstractmethod
    def check_placement(self, session: Any, path: Path) -> None:
        """Refuses a session that would compute on another device."""


@dataclass(frozen=True)
class RawMemory:
    """`size` elements at an address, for NumPy's and CUDA's array interfaces."""

    pointer: int
    size: int
    dtype: DType
    owner: object

    def interface(self) -> dict[str, Any]:
        return {"version": 3, "data": (self.pointer, False), "typestr": self.dtype.str, "shape": (self.size,)}
