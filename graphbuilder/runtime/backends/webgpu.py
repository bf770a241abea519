"""The WebGPU backend."""

from collections.abc import Sequence
from typing import Any, Self

import onnx
from onnx import helper

from graphbuilder.core.dtypes import DType
from graphbuilder.core.signature import Role
from graphbuilder.folder.protos import all_nodes, attributes
from graphbuilder.runtime.backends import webgpu_plugin as plugin
from graphbuilder.runtime.backends.base import Allocator, Buffer, CannotCaptureError, Load, Shape, TensorType
from graphbuilder.runtime.backends.gpu import GPU
from graphbuilder.runtime.backends.webgpu_buffer import WebGPUBuffer
from graphbuilder.runtime.backends.webgpu_checks import fault_in, holds_its_last_slot, passes_self_test
from graphbuilder.util.errors import DeviceError


class WebGPU(GPU):
    name, provider = "webgpu", plugin.PROVIDER
    captures_total_length = releases_captures = True
    # It has no Shape of int64 or booleans.
    shape_arithmetic = GPU.shape_arithmetic | {"Shape"}

    @classmethod
    def choose(cls) -> Self:
        """The GPU that the plugin prefers, which all of a host's ranks share."""
        if not passes_self_test():
            raise DeviceError(
                "WebGPU miscomputes attention on this device; update its driver, or use --device cpu"
            )
        return cls()

    def zeros(self, dtype: DType, shape: Shape) -> Buffer:
        buffer = WebGPUBuffer(self, dtype, shape)
        buffer.write(0)
        return buffer

    def cache_allocator(self, *, captured: bool) -> Allocator:
        return self._caches

    def adopt(self, value: Any) -> Buffer:
        return WebGPUBuffer(
            self, helper.tensor_dtype_to_np_dtype(value.element_type()), tuple(value.shape()), value
        )

    def can_capture(self, graph: onnx.GraphProto) -> bool:
        # The total length is then on the device, where it can neither size a tensor nor turn a window on.
        return super().can_capture(graph) and all(
            node.op_type == "GroupQueryAttention" and attributes(node).get("local_window_size", -1) < 0
            for node in graph.node
            if Role.TOTAL_LENGTH in node.input
        )

    def open(self, load: Load) -> Any:
        for node in all_nodes(load.model.graph.node):
            if fault := fault_in(node):
                raise DeviceError(
                    f"{load.path} would be wrong on WebGPU, where {fault}; build it with --target webgpu"
                )
        self._record_placement(load)
        try:
            return plugin.open_session(load.model, load.options, capture=load.capture)
        except Exception as error:  # onnxruntime's errors share no base class
            if "cannot use the graph capture" in str(error):
                raise CannotCaptureError(f"{load.path} copies data between the GPU and the host") from None
            raise

    def _caches(self, types: Sequence[TensorType]) -> list[Buffer]:
        buffers = self.lasting(types)
        one_of_each_size = {buffer.shape: buffer for buffer in buffers if buffer.nbytes}
        if not all(map(holds_its_last_slot, one_of_each_size.values())):
            raise MemoryError
        return buffers
