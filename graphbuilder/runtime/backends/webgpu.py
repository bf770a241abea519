"""The WebGPU backend."""

from collections.abc import Sequence
from contextlib import suppress
from functools import cache
from typing import Any, Self

import numpy as np
import onnx
import onnxruntime as ort
from onnx import helper

from graphbuilder.core.dtypes import DType
from graphbuilder.core.errors import DeviceError
from graphbuilder.core.signature import Role
from graphbuilder.core.target import MICROSOFT
from graphbuilder.folder.protos import all_nodes, attributes
from graphbuilder.runtime.backends import webgpu_plugin as plugin
from graphbuilder.runtime.backends.base import Allocator, Buffer, CannotCaptureError, Load, Shape, TensorType
from graphbuilder.runtime.backends.gpu import GPU
from graphbuilder.runtime.backends.webgpu_buffer import WebGPUBuffer

# GroupQueryAttention's inputs that the provider takes and does not read.
_IGNORED_INPUTS = {9: "position_ids", 12: "k_scale", 13: "v_scale", 16: "query_seqlens"}


class WebGPU(GPU):
    name, provider = "webgpu", plugin.PROVIDER
    captures_total_length = releases_captures = True

    @classmethod
    def choose(cls) -> Self:
        """The GPU that the plugin prefers, which all of a host's ranks share."""
        if not _attends_rightly():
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
            if fault := _fault(node):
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
        """Allocates caches, and tries the last slot of each size.

        The provider only logs a lack of memory, and scatters nothing past the most that a shader can bind.
        """
        buffers = self.lasting(types)
        for buffer in {each.shape: each for each in buffers if each.nbytes}.values():
            rows, heads, slots, width = buffer.shape
            mark, echo = (
                self.holding(np.ones((1, heads, 1, width), buffer.dtype)),
                self.zeros(buffer.dtype, (1, heads, 1, width)),
            )
            # onnxruntime's errors share no base class.
            with suppress(Exception):
                buffer.copy_slots(rows - 1, slots - 1, mark, 0, range(1))
                echo.copy_slots(0, 0, buffer, rows - 1, range(slots - 1, slots))
                buffer.clear_slots(rows - 1, slots - 1)
            if not echo.read().all():
                raise MemoryError
        return buffers


@cache
def _attends_rightly() -> bool:
    """True if the device agrees with the CPU on a prompt. Some fail the shader for 32 tokens and more."""
    tokens, width = 40, 64
    feeds = {
        "qkv": np.random.default_rng(0).standard_normal((1, tokens, 3 * width), np.float32),
        "last": np.array([tokens - 1], np.int32),
        "total": np.array([tokens], np.int32),
    }
    inputs = [
        helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(x.dtype), x.shape)
        for name, x in feeds.items()
    ]
    outputs = ["attended", "keys", "values"]
    operands = ["qkv", "", "", "", "", "last", "total"]
    node = helper.make_node(
        "GroupQueryAttention", operands, outputs, domain=MICROSOFT, num_heads=1, kv_num_heads=1
    )
    model = plugin.small_model(
        [node], inputs, [helper.make_empty_tensor_value_info(name) for name in outputs]
    )
    on_cpu = ort.InferenceSession(model.SerializeToString(), providers=["CPUExecutionProvider"])
    actual, expected = (each.run(None, feeds)[0] for each in (plugin.open_session(model), on_cpu))
    return bool(np.allclose(actual, expected, atol=1e-3))


def _fault(node: onnx.NodeProto) -> str | None:
    """What the provider would silently get wrong in a node."""
    if node.op_type == "QMoE":
        return "QMoE can lose tokens"
    if node.op_type != "GroupQueryAttention":
        return None
    ignored = ["softcap"] * bool(attributes(node).get("softcap"))
    ignored += [_IGNORED_INPUTS[i] for i, name in enumerate(node.input) if name and i in _IGNORED_INPUTS]
    return f"GroupQueryAttention ignores {' and '.join(ignored)}" if ignored else None
