"""What the runtime needs of a backend: buffers in its memory, and sessions on its execution provider."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, ClassVar, Self

import onnx
from numpy.typing import ArrayLike, NDArray

from graphbuilder.core.dtypes import DType
from graphbuilder.kernels.library import Caches, Library
from graphbuilder.util.errors import DeviceError

Shape = tuple[int, ...]
TensorType = tuple[DType, Shape]


class CannotCaptureError(DeviceError):
    """The error for a graph that its provider cannot load with graph capture on."""


class Buffer(ABC):
    """A tensor that never moves, so that a session can be bound to it once."""

    def __init__(self, device: "Backend", dtype: DType, shape: Shape) -> None:
        self.device, self.dtype, self.shape = device, dtype, shape
        self.nbytes = math.prod(shape) * dtype.itemsize

    @abstractmethod
    def borrow(self, rows: range) -> "Buffer":
        """A buffer of some rows of the batch, for one step. It need not keep this one's memory alive."""

    @abstractmethod
    def bind_input(self, binding: Any, name: str) -> None:
        """Makes the buffer an input of an IOBinding."""

    @abstractmethod
    def bind_output(self, binding: Any, name: str) -> None:
        """Makes the buffer an output of an IOBinding."""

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
    def copy_slots(self, row: int, first: int, source: Self, source_row: int, slots: range) -> None:
        """Copies `slots` of a row of a cache [rows, heads, slots, width] here. The two may overlap."""

    @abstractmethod
    def clear_slots(self, row: int, first: int) -> None:
        """Zeroes a row of a cache from a slot on."""


# Gives a zeroed buffer of each type.
Allocator = Callable[[Sequence[TensorType]], list[Buffer]]


@dataclass
class Load:
    """A session on its way to being opened, which load passes may change."""

    model: onnx.ModelProto
    # The graph's file, beside which its weights lie.
    path: Path
    options: Any
    # Let a step be captured and replayed.
    capture: bool = False
    # The session is one of a rank's several, which take turns.
    is_segment: bool = False
    # The caches whose type and width a pass may change.
    caches: Caches = ()
    # A session does not keep the tensors that it was given alive.
    keep_alive: list[object] = field(default_factory=list)


LoadPass = Callable[[Load], None]


@dataclass(frozen=True)
class Backend(ABC):
    """One device of one kind."""

    index: int = 0

    # onnxruntime's names for the kind of device and for its execution provider.
    name: ClassVar[str]
    provider: ClassVar[str]
    # True if Python, MPI and every session can read its memory in place.
    is_host: ClassVar[bool]
    computes_bf16: ClassVar[bool] = False
    # True if a captured step reads the total length from the device, and not once from the host.
    captures_total_length: ClassVar[bool] = False
    # True if a captured step can be freed before its session.
    releases_captures: ClassVar[bool] = False
    # The padded tokens of a step beyond which it gains nothing from more rows.
    step_tokens: ClassVar[int]

    @abstractmethod
    def zeros(self, dtype: DType, shape: Shape) -> Buffer:
        """Allocates a zeroed buffer for a step's inputs or results."""

    def lasting(self, types: Sequence[TensorType]) -> list[Buffer]:
        """Allocates zeroed buffers for weights or caches."""
        return [self.zeros(*each) for each in types]

    def cache_allocator(self, *, captured: bool) -> Allocator:
        """The function that allocates a program's caches, which `captured` steps may be tied to."""
        return self.lasting

    def holding(self, array: NDArray[Any]) -> Buffer:
        """A buffer with the array's contents."""
        buffer = self.zeros(array.dtype, array.shape)
        buffer.write(array)
        return buffer

    @abstractmethod
    def adopt(self, value: Any) -> Buffer:
        """A buffer over an OrtValue that a session allocated."""

    @abstractmethod
    def cache_capacity(self, needed: int, expected: int) -> int:
        """The slots to allocate for `needed` ones, when `expected` more are likely to follow."""

    def can_capture(self, graph: onnx.GraphProto) -> bool:
        """True if a decode step of this graph can be captured and replayed."""
        return False

    def load_passes(self, library: Library | None) -> tuple[LoadPass, ...]:
        """The passes that a build's graphs go through as they are loaded. `library` has our kernels."""
        return ()

    @abstractmethod
    def open(self, load: Load) -> Any:
        """A session on this device."""

    def call(self, step: Callable[[], object]) -> None:
        """Runs a step, on a thread that suits the provider."""
        step()

    def misplaced(self, session: Any) -> str:
        """The compute nodes that a session would run on another device, in words, or nothing."""
        return ""
