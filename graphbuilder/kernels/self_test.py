"""A quick check that the compiled kernels run in this onnxruntime, and agree with its own."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnxruntime as ort
from onnx import TensorProto, helper, numpy_helper

from graphbuilder.core.target import MICROSOFT
from graphbuilder.util.errors import PROGRAMMING_ERRORS, summary

Prepare = Callable[[onnx.ModelProto, Path, Any], tuple[onnx.ModelProto, list[object]]]
_WIDTH, _HEADS, _FATAL_ONLY = 64, 4, 4
# Few rows and many take different paths through each kernel. The most have attention in 16 bits.
_ROWS, _NARROW_TOLERANCE = (1, 41, 65), 2e-3
# The quantized products round their activations, and stock kernels on Arm do that more coarsely.
_TOLERANCES = {"int4": 5e-2, "int8": 5e-2, "bf16": 1e-4, "attention": 1e-4}


def self_test(prepare: Prepare) -> str | None:
    """What went wrong, if anything did. `prepare` is the library's."""
    model, options = _model(), [_options(), _options()]
    swapped, _packed = prepare(model, Path(), options[0])
    try:
        ours, stock = (
            ort.InferenceSession(each.SerializeToString(), given, ["CPUExecutionProvider"], enable_fallback=0)
            for each, given in zip((swapped, model), options, strict=True)
        )
        for rows in _ROWS:
            feeds = {"x": np.random.default_rng(0).standard_normal((1, rows, _WIDTH), np.float32)}
            for name, got, wanted in zip(
                _TOLERANCES, ours.run(None, feeds), stock.run(None, feeds), strict=True
            ):
                is_narrow = (name, rows) == ("attention", max(_ROWS))
                tolerance = _NARROW_TOLERANCE if is_narrow else _TOLERANCES[name]
                if not np.abs(got - wanted).max() <= tolerance * np.abs(wanted).max():
                    return f"its {name} kernel gave a wrong result"
    except (MemoryError, *PROGRAMMING_ERRORS):
        raise
    except Exception as error:  # onnxruntime's errors share no base class
        return summary(error)
    return None


def _options() -> Any:
    options = ort.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, _FATAL_ONLY
    return options


def _model() -> onnx.ModelProto:
    random = np.random.default_rng(0)
    weights = {"matrix": random.integers(-99, 99, (_WIDTH, _WIDTH)).astype(np.float32)}
    nodes = [
        helper.make_node("MatMul", ["x", "matrix"], ["bf16"]),
        helper.make_node("MultiHeadAttention", ["x"] * 3, ["attention"], domain=MICROSOFT, num_heads=_HEADS),
    ]
    for bits in (4, 8):
        operands = {
            f"codes{bits}": random.integers(0, 256, (_WIDTH, 2, 4 * bits), np.uint8),
            f"scales{bits}": random.random((_WIDTH, 2), np.float32),
        }
        sizes: dict[str, Any] = {
            "K": _WIDTH,
            "N": _WIDTH,
            "bits": bits,
            "block_size": 32,
            "accuracy_level": 4,
        }
        nodes.append(
            helper.make_node("MatMulNBits", ["x", *operands], [f"int{bits}"], domain=MICROSOFT, **sizes)
        )
        weights |= operands
    x, *outputs = (
        helper.make_tensor_value_info(name, TensorProto.FLOAT, [1, "rows", _WIDTH])
        for name in ("x", *_TOLERANCES)
    )
    tensors = [numpy_helper.from_array(array, name) for name, array in weights.items()]
    opsets = [helper.make_opsetid("", 21), helper.make_opsetid(MICROSOFT, 1)]
    return helper.make_model(
        helper.make_graph(nodes, "self_test", [x], outputs, tensors), opset_imports=opsets, ir_version=10
    )
