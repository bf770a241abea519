"""Tensors in WebGPU's memory, which has no addresses. A small graph copies from one part to another."""

from functools import cache
from typing import Any, Self

import numpy as np
import onnxruntime as ort
from numpy.typing import ArrayLike, NDArray
from onnx import TensorProto, helper

from graphbuilder.core.dtypes import DType
from graphbuilder.runtime.backends import webgpu_plugin as plugin
from graphbuilder.runtime.backends.base import Backend, Buffer, Shape


class WebGPUBuffer(Buffer):
    """A buffer over an OrtValue on the device, or over a new one with unknown contents."""

    def __init__(self, device: Backend, dtype: DType, shape: Shape, value: Any = None) -> None:
        super().__init__(device, dtype, shape)
        if value is None:
            memory = plugin.device().memory_info(ort.OrtDeviceMemoryType.DEFAULT)
            value = plugin.call(ort.OrtValue.ortvalue_from_shape_and_type, shape, dtype, memory_info=memory)
        self._value = value

    def borrow(self, rows: range) -> Buffer:
        return self if len(rows) == self.shape[0] else CopiedRows(self, rows)

    def bind_input(self, binding: Any, name: str) -> None:
        binding.bind_ortvalue_input(name, self._value)

    def bind_output(self, binding: Any, name: str) -> None:
        binding.bind_ortvalue_output(name, self._value)

    def read(self) -> NDArray[Any]:
        array = np.empty(self.shape, self.dtype)
        self._copy(self._value, ort.OrtValue.ortvalue_from_numpy(array))
        return array

    def write(self, array: ArrayLike) -> None:
        whole = np.array(np.broadcast_to(array, self.shape), self.dtype, order="C", copy=None)
        self._copy(ort.OrtValue.ortvalue_from_numpy(whole), self._value)

    def copy_from(self, other: Self) -> None:
        self._copy(other._value, self._value)

    def copy_slots(self, row: int, first: int, source: Self, source_row: int, slots: range) -> None:
        def places(row: int, first: int) -> NDArray[np.int64]:
            return np.mgrid[row : row + 1, : self.shape[1], first : first + len(slots)].reshape(3, -1).T

        self.scatter(places(row, first), source, places(source_row, slots.start))

    def clear_slots(self, row: int, first: int) -> None:
        _, heads, capacity, width = self.shape
        zeros = WebGPUBuffer(self.device, self.dtype, (1, heads, capacity - first, width))
        zeros.write(0)
        self.copy_slots(row, first, zeros, 0, range(capacity - first))

    def scatter(self, places: ArrayLike, source: "WebGPUBuffer", source_places: ArrayLike) -> None:
        """Copies between two caches. A place is a row, or a row with a head and a slot."""
        if not np.size(places):
            return
        session = _copier(self.dtype)
        binding = session.io_binding()
        binding.bind_cpu_input("places", np.ascontiguousarray(places, np.int64))
        binding.bind_cpu_input("source_places", np.ascontiguousarray(source_places, np.int64))
        source.bind_input(binding, "source")
        self.bind_input(binding, "before")
        self.bind_output(binding, "after")
        session.run_with_iobinding(binding)

    def _copy(self, source: Any, target: Any) -> None:
        if self.nbytes:
            plugin.call(ort.copy_tensors, [source], [target])


class CopiedRows(WebGPUBuffer):
    """Some rows of a cache. A session binds only whole buffers, so a step works on a copy of them."""

    def __init__(self, cache: WebGPUBuffer, rows: range) -> None:
        super().__init__(cache.device, cache.dtype, (len(rows), *cache.shape[1:]))
        self._cache, self._rows, self._own_rows = cache, np.c_[rows], np.c_[: len(rows)]

    def copy_in(self) -> None:
        self.scatter(self._own_rows, self._cache, self._rows)

    def copy_back(self) -> None:
        self._cache.scatter(self._rows, self, self._own_rows)


@cache
def _copier(dtype: DType) -> Any:
    """The session behind `scatter`. It writes in place where `before` and `after` are one buffer."""
    kind = helper.np_dtype_to_tensor_dtype(dtype)
    source, before, after = (
        helper.make_tensor_value_info(x, kind, None) for x in ("source", "before", "after")
    )
    places = [helper.make_tensor_value_info(x, TensorProto.INT64, None) for x in ("source_places", "places")]
    nodes = [
        helper.make_node("GatherND", ["source", "source_places"], ["taken"]),
        helper.make_node("ScatterND", ["before", "places", "taken"], ["after"]),
    ]
    return plugin.open_session(plugin.small_model(nodes, [source, before, *places], [after]))
