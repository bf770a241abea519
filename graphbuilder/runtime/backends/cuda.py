"""The CUDA backend."""

import math
import threading
import weakref
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import replace
from functools import cache, partial
from typing import Any, Self

import numpy as np
import onnxruntime as ort
from numpy.typing import ArrayLike, DTypeLike, NDArray

from graphbuilder.core.dtypes import UINT8, DType
from graphbuilder.folder.protos import all_nodes
from graphbuilder.kernels.library import Library
from graphbuilder.runtime.backends import cudart
from graphbuilder.runtime.backends.addressed import AddressedBackend, AddressedBuffer, RawMemory, carve
from graphbuilder.runtime.backends.base import Allocator, Load, LoadPass, Shape
from graphbuilder.runtime.backends.gpu import GPU
from graphbuilder.util.errors import DeviceError, summary

_LOG_WARNINGS, _LOG_ERRORS = 2, 3
_QUERY_LENGTHS_INPUT = 16
# Flash, memory-efficient and unfused. From sm_90 cuDNN would come first, and build a plan for each length.
_ATTENTION_WITHOUT_CUDNN = 1 | 2 | 16
_MOST_RECYCLED_BYTES = 1 << 30


class _DeviceMemory(RawMemory):
    __cuda_array_interface__ = property(RawMemory.interface)

    def __getitem__(self, part: slice) -> "_DeviceMemory":
        kept = range(self.size)[part]
        return replace(self, pointer=self.pointer + kept.start * self.dtype.itemsize, size=len(kept))


class CUDABuffer(AddressedBuffer):
    device: "CUDA"

    def read(self) -> NDArray[Any]:
        array = np.empty(self.shape, self.dtype)
        cudart.copy(self.device.index, array.ctypes.data, self.pointer, self.nbytes)
        return array

    def write(self, array: ArrayLike) -> None:
        whole = np.ascontiguousarray(np.broadcast_to(array, self.shape), self.dtype)
        cudart.copy(self.device.index, self.pointer, whole.ctypes.data, self.nbytes)

    def copy_from(self, other: Self) -> None:
        cudart.copy(self.device.index, self.pointer, other.pointer, self.nbytes)

    def flat(self, dtype: DTypeLike) -> Any:
        return _DeviceMemory(self.pointer, self.nbytes // np.dtype(dtype).itemsize, np.dtype(dtype), self)

    def copy_slots(self, row: int, first: int, source: Self, source_row: int, slots: range) -> None:
        _, heads, _, width = self.shape
        start, size = source._slot(source_row, slots.start), len(slots) * width * self.dtype.itemsize
        if (source.pointer, source_row) == (self.pointer, row):
            # CUDA's copies must not overlap.
            staging = self.device.zeros(UINT8, (heads, size))
            cudart.copy_strided(self.device.index, (staging.pointer, size), start, size, heads)
            start = staging.pointer, size
        cudart.copy_strided(self.device.index, self._slot(row, first), start, size, heads)

    def clear_slots(self, row: int, first: int) -> None:
        _, heads, capacity, width = self.shape
        if first < capacity:
            size = (capacity - first) * width * self.dtype.itemsize
            cudart.zero_strided(self.device.index, self._slot(row, first), size, heads)

    def _slot(self, row: int, slot: int) -> cudart.Strided:
        """The address of a slot of a row's first head, and the bytes from one head to the next."""
        _, heads, capacity, width = self.shape
        size = width * self.dtype.itemsize
        return self.pointer + (row * heads * capacity + slot) * size, capacity * size


class CUDA(GPU, AddressedBackend):
    name, provider, memory_name = "cuda", "CUDAExecutionProvider", "Cuda"
    buffer_type = CUDABuffer
    computes_bf16 = True

    @classmethod
    def choose(cls, index: int | None, local_rank: int) -> Self:
        """The GPU `index`. Without one, the host's ranks take its GPUs in turn."""
        if cls.provider not in ort.get_available_providers():
            raise DeviceError(
                "this onnxruntime has no CUDA provider; the two packages share their files, so "
                f"`pip uninstall onnxruntime onnxruntime-gpu`, and then {cudart.INSTALL}"
            )
        if (count := cudart.gpu_count()) == 0:
            raise DeviceError(
                "no GPU was found; check `nvidia-smi` and CUDA_VISIBLE_DEVICES, or use --device cpu"
            )
        if index is not None and index >= count:
            raise DeviceError(f"there is no cuda:{index}: the last GPU is cuda:{count - 1}")
        return cls(local_rank % count if index is None else index)

    def zeros(self, dtype: DType, shape: Shape) -> CUDABuffer:
        nbytes = math.prod(shape) * dtype.itemsize
        # An empty tensor still needs an address to be bound to.
        value = self._from_arena((max(nbytes, 1),), np.uint8)
        cudart.zero(self.index, value.data_ptr(), nbytes)
        return CUDABuffer(self, dtype, shape, value.data_ptr(), value)

    def allocate_persistent(self, nbytes: int) -> CUDABuffer:
        # onnxruntime's arena is quicker, but rounds up, and gives nothing back.
        memory = cudart.Allocation(self.index, max(nbytes, 1))
        cudart.zero(self.index, memory.pointer, nbytes)
        return CUDABuffer(self, UINT8, (nbytes,), memory.pointer, memory)

    def cache_allocator(self, *, captured: bool) -> Allocator:
        return partial(carve, _RecycledMemory(self).zeros) if captured else self.lasting

    def initializer(self, data: NDArray[np.uint8], element_type: int, shape: Shape) -> Any:
        """A weight on the GPU, as the non-owning OrtValue that `add_initializer` requires."""
        value = self._from_arena(shape, element_type)
        CUDABuffer(self, UINT8, data.shape, value.data_ptr(), value).write(data)
        return ort.OrtValue.from_dlpack(value)

    def load_passes(self, library: Library | None) -> tuple[LoadPass, ...]:
        return (drop_query_lengths,)

    def open(self, load: Load) -> Any:
        self._record_placement(load)
        # In the arena, the weights would be rounded up to a power of two.
        load.options.add_session_config_entry("session.use_device_allocator_for_initializers", "1")
        # One stream, and so one set of cuBLAS handles, for loading and for running.
        options = {"use_tf32": 0, "enable_cuda_graph": int(load.capture), "use_ep_level_unified_stream": 1}
        options["sdpa_kernel"] = _ATTENTION_WITHOUT_CUDNN
        with self._without_warnings():
            session = self._session(load, options | ({"device_id": self.index} if self.index else {}))
        if self.provider not in session.get_providers():
            raise DeviceError(
                "the CUDA provider did not load; "
                "onnxruntime-gpu needs CUDA 13 and cuDNN 9 on the library path"
            )
        return session

    def call(self, step: Callable[[], object]) -> None:
        # The provider keeps graphs and cuBLAS handles for each thread that has ever called it.
        if threading.current_thread() is threading.main_thread():
            step()
        else:
            _worker().submit(step).result()

    def _from_arena(self, shape: Shape, element_type: object) -> Any:
        try:
            return ort.OrtValue.ortvalue_from_shape_and_type(shape, element_type, self.name, self.index)
        except RuntimeError as error:
            if "Failed to allocate memory" in str(error) or "out of memory" in str(error):
                raise MemoryError from None
            raise DeviceError(f"cannot allocate on cuda:{self.index}: {summary(error)}") from None

    @contextmanager
    def _without_warnings(self) -> Iterator[None]:
        """Hides onnxruntime's warning, given a device_id, that no plugin has that device.

        The log's level cannot be read, so it is left alone for the first GPU, which needs no device_id.
        """
        if not self.index:
            yield
            return
        ort.set_default_logger_severity(_LOG_ERRORS)
        try:
            yield
        finally:
            ort.set_default_logger_severity(_LOG_WARNINGS)


@cache
def _worker() -> ThreadPoolExecutor:
    return ThreadPoolExecutor(1, "CUDA")


def drop_query_lengths(load: Load) -> None:
    """The load pass that lets GroupQueryAttention take XQA, cuDNN and Flash's fast decode.

    Its `query_seqlens` input rules those out. Only several rows that each add several tokens to a filled
    cache need that input, and those can run one at a time instead.
    """
    for node in all_nodes(load.model.graph.node):
        if node.op_type == "GroupQueryAttention":
            del node.input[_QUERY_LENGTHS_INPUT:]
            while not node.input[-1]:
                del node.input[-1]


class _RecycledMemory:
    """Hands out a GPU's memory at addresses that were used before, since a CUDA graph is tied to those."""

    def __init__(self, device: CUDA) -> None:
        self._device, self._spare = device, list[CUDABuffer]()

    def zeros(self, nbytes: int) -> CUDABuffer:
        if fitting := [block for block in self._spare if block.nbytes == nbytes]:
            self._spare.remove(block := min(fitting, key=lambda block: block.pointer))
            cudart.zero(self._device.index, block.pointer, nbytes)
        else:
            while sum(block.nbytes for block in self._spare) > _MOST_RECYCLED_BYTES:
                del self._spare[0]
            try:
                block = self._device.allocate_persistent(nbytes)
            except MemoryError:
                self._spare.clear()
                block = self._device.allocate_persistent(nbytes)
        lent = block.part(0, UINT8, block.shape)
        weakref.finalize(lent, self._spare.append, block)
        return lent
