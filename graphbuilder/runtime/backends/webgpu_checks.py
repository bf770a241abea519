"""Catches what the WebGPU provider would get wrong without an error."""

from contextlib import suppress
from functools import cache

import numpy as np
import onnx
import onnxruntime as ort
from onnx import helper

from graphbuilder.core.target import MICROSOFT
from graphbuilder.folder.protos import attributes
from graphbuilder.runtime.backends import webgpu_plugin as plugin
from graphbuilder.runtime.backends.base import Buffer

# GroupQueryAttention's inputs that the provider takes and does not read.
_IGNORED_INPUTS = {9: "position_ids", 12: "k_scale", 13: "v_scale", 16: "query_seqlens"}


def fault_in(node: onnx.NodeProto) -> str | None:
    """What the provider would silently get wrong in a node."""
    if node.op_type == "QMoE":
        return "QMoE can lose tokens"
    if node.op_type != "GroupQueryAttention":
        return None
    ignored = ["softcap"] * bool(attributes(node).get("softcap"))
    ignored += [_IGNORED_INPUTS[i] for i, name in enumerate(node.input) if name and i in _IGNORED_INPUTS]
    return f"GroupQueryAttention ignores {' and '.join(ignored)}" if ignored else None


@cache
def passes_self_test() -> bool:
    """True if the device's prefill attention matches the CPU's. Some devices fail from 32 tokens on."""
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


def holds_its_last_slot(buffer: Buffer) -> bool:
    """True if a new cache keeps what is written there.

    The provider only logs a lack of memory, and scatters nothing past the most that a shader can bind.
    """
    rows, heads, slots, width = buffer.shape
    mark = buffer.device.holding(np.ones((1, heads, 1, width), buffer.dtype))
    echo = buffer.device.zeros(mark.dtype, mark.shape)
    with suppress(Exception):  # onnxruntime's errors share no base class
        buffer.copy_slots(rows - 1, slots - 1, mark, 0, range(1))
        echo.copy_slots(0, 0, buffer, rows - 1, range(slots - 1, slots))
        buffer.clear_slots(rows - 1, slots - 1)
    return bool(echo.read().all())
