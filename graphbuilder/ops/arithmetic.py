"""Elementwise ops, reductions, matmul and softmax. Python's operators on Tensor give the rest."""

import math
import typing
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, DTypeLike
from onnx_ir import DataType

from graphbuilder.core.dims import broadcast, replaced
from graphbuilder.core.dtypes import BOOL, FLOAT32, FLOATS, INT64, NUMBERS, as_dtype
from graphbuilder.core.target import MICROSOFT, Capability
from graphbuilder.ops.checks import axis_of, fixed, graph_of, mixed_axis, require, require_type
from graphbuilder.ops.shapes import expand, size_on_device, swap_last, transpose
from graphbuilder.specs.layers import Activation
from graphbuilder.tracing.graph import current_graph
from graphbuilder.tracing.tensor import Operand, Tensor, alike, elementwise

# Opsets.
_FIRST_WITH_AXES_INPUT, _FIRST_WITH_GELU = 18, 20


def constant(values: ArrayLike, dtype: DTypeLike | None = None) -> Tensor:
    """A constant. Without `dtype`, floats take the graph's dtype and integers become int64."""
    graph, array = current_graph(), np.asarray(values.detach().cpu() if hasattr(values, "detach") else values)
    if array.dtype.kind in "OUSc":
        graph.refuse("constant", f"it takes real numbers, not {values!r:.40}")
    if dtype is None:
        dtype = {"b": BOOL, "i": INT64, "u": INT64}.get(array.dtype.kind, graph.dtype)
    return graph.constant(array, dtype)


def cast(x: Tensor, dtype: DTypeLike) -> Tensor:
    """`x` in another dtype."""
    graph, dtype = graph_of("cast", x), as_dtype(dtype)
    if x.dtype == dtype:
        return x
    return graph.emit("Cast", [x], dtype, x.shape, to=int(DataType.from_numpy(dtype)))


def where(condition: Tensor, chosen: Operand, otherwise: Operand) -> Tensor:
    """Picks from two operands by a condition, as `numpy.where` does. Two plain numbers give float32."""
    graph = require_type("where", condition, dtypes=(BOOL,))
    like = next((x for x in (chosen, otherwise) if isinstance(x, Tensor)), graph.constant(0, FLOAT32))
    a, b = alike("where", like, chosen), alike("where", like, otherwise)
    require_type("where", a, b, dtypes=NUMBERS)
    shape = broadcast(condition.shape, a.shape, b.shape)
    if shape is None:
        graph.refuse("where", "the shapes do not broadcast", condition, a, b)
    return graph.emit("Where", [condition, a, b], a.dtype, shape)


def equal(a: Operand, b: Operand) -> Tensor:
    """Elementwise equality, the same as `a == b`."""
    return elementwise("Equal", (*NUMBERS, BOOL), a, b, result=BOOL)


def minimum(a: Operand, b: Operand) -> Tensor:
    """The smaller of each pair of entries."""
    return elementwise("Min", NUMBERS, a, b)


def maximum(a: Operand, b: Operand) -> Tensor:
    """The larger of each pair of entries."""
    return elementwise("Max", NUMBERS, a, b)


def clip(x: Tensor, low: Operand | None = None, high: Operand | None = None) -> Tensor:
    """`x` within the limits, either of which may be None."""
    require_type("clip", x, dtypes=NUMBERS)
    x = x if low is None else maximum(x, low)
    return x if high is None else minimum(x, high)


def floor_divide(a: Operand, b: Operand) -> Tensor:
    """The integer quotient rounded down, the same as `a // b`."""
    return (a if isinstance(a, Tensor) else alike("floor_divide", _tensor("floor_divide", b), a)) // b


def softplus(x: Tensor) -> Tensor:
    """The softplus activation, log(1 + exp(x))."""
    if not require_type("softplus", x).target.is_gpu:
        return _unary("Softplus", x)
    small = exp(-abs(x))
    # 1 + small is rounded, and the second term takes that rounding back out.
    rounded = 1 + small
    return maximum(x, 0) + log(rounded) + (small - (rounded - 1)) / rounded


def exp(x: Tensor) -> Tensor:
    """The exponential of each entry."""
    return _unary("Exp", x)


def log(x: Tensor) -> Tensor:
    """The natural logarithm of each entry."""
    return _unary("Log", x)


def sqrt(x: Tensor) -> Tensor:
    """The square root of each entry."""
    return _unary("Sqrt", x)


def rsqrt(x: Tensor) -> Tensor:
    """One over the square root of each entry."""
    require_type("rsqrt", x)
    return 1 / sqrt(x)


def erf(x: Tensor) -> Tensor:
    """The error function of each entry."""
    return _unary("Erf", x)


def sin(x: Tensor) -> Tensor:
    """The sine of each entry."""
    return _unary("Sin", x)


def cos(x: Tensor) -> Tensor:
    """The cosine of each entry."""
    return _unary("Cos", x)


def sigmoid(x: Tensor) -> Tensor:
    """The logistic function of each entry."""
    return _unary("Sigmoid", x)


def tanh(x: Tensor) -> Tensor:
    """The hyperbolic tangent of each entry."""
    return _unary("Tanh", x)


def relu(x: Tensor) -> Tensor:
    """The ReLU activation, max(x, 0)."""
    return _unary("Relu", x)


def silu(x: Tensor) -> Tensor:
    """The SiLU activation, x * sigmoid(x)."""
    graph = require_type("silu", x)
    if graph.target.has(Capability.CONTRIB_OPS):
        return graph.emit("QuickGelu", [x], x.dtype, x.shape, domain=MICROSOFT, alpha=1.0)
    return x * sigmoid(x)


def gelu(x: Tensor, *, approximate: bool = False) -> Tensor:
    """The GELU activation. `approximate` chooses the form with tanh."""
    if require_type("gelu", x).target.newest_opset < _FIRST_WITH_GELU:
        wide = cast(x, FLOAT32)
        step = tanh((2 / math.pi) ** 0.5 * (wide + 0.044715 * wide**3)) if approximate else erf(wide / 2**0.5)
        return cast(wide * (step + 1) * 0.5, x.dtype)
    return _unary("Gelu", x, approximate="tanh" if approximate else "none")


ACTIVATIONS: dict[Activation, Callable[[Tensor], Tensor]] = {
    "silu": silu,
    "gelu": gelu,
    "gelu_tanh": partial(gelu, approximate=True),
    "quick_gelu": lambda x: silu(x * 1.702) / 1.702,
    "relu": relu,
}


def reduce_sum(x: Tensor, axis: int = -1) -> Tensor:
    """The sum along an axis, which stays with size 1."""
    return _reduce("ReduceSum", x, axis)


def reduce_mean(x: Tensor, axis: int = -1) -> Tensor:
    """The mean along an axis, which stays with size 1."""
    require_type("reduce_mean", x)
    _require_entries("reduce_mean", x, axis)
    return _reduce("ReduceMean", x, axis)


def cumsum(x: Tensor, axis: int = -1) -> Tensor:
    """The running sums along an axis."""
    graph, axis = require_type("cumsum", x, dtypes=NUMBERS), mixed_axis("cumsum", x, axis)
    return graph.emit("CumSum", [x, graph.constant(axis)], x.dtype, x.shape)


def reduce_max(x: Tensor, axis: int = -1) -> Tensor:
    """The maximum along an axis, which stays with size 1."""
    _require_entries("reduce_max", x, axis)
    if not graph_of("reduce_max", x).target.has(Capability.FLOAT_REDUCTIONS) and x.dtype in FLOATS:
        # CUDA's ReduceMax needs cuDNN, and has no bfloat16.
        place = argmax(x, axis)
        return x.graph.emit("GatherElements", [x, place], x.dtype, place.shape, axis=axis)
    return _reduce("ReduceMax", x, axis)


def reduce_min(x: Tensor, axis: int = -1) -> Tensor:
    """The minimum along an axis, which stays with size 1."""
    require_type("reduce_min", x, dtypes=NUMBERS)
    _require_entries("reduce_min", x, mixed_axis("reduce_min", x, axis))
    return -reduce_max(-x, axis) if x.dtype in FLOATS else _reduce("ReduceMin", x, axis)


def argmax(x: Tensor, axis: int = -1) -> Tensor:
    """The first largest entry's index. The axis stays, with size 1."""
    graph, axis = require_type("argmax", x), mixed_axis("argmax", x, axis)
    _require_entries("argmax", x, axis)
    return graph.emit("ArgMax", [cast(x, FLOAT32)], INT64, replaced(x.shape, axis, 1), axis=axis, keepdims=1)


def top_k(x: Tensor, k: int, axis: int = -1) -> tuple[Tensor, Tensor]:
    """The `k` largest entries along an axis of fixed size, largest first, and their indices."""
    graph, axis = require_type("top_k", x), mixed_axis("top_k", x, axis)
    require("top_k", 1 <= k <= fixed("top_k", x, axis), f"the axis does not have {k} entries", x)
    shape, inputs = replaced(x.shape, axis, k), [cast(x, FLOAT32), graph.constant([k])]
    values, indices = graph.emit_many("TopK", inputs, [(FLOAT32, shape), (INT64, shape)], axis=axis)
    return cast(values, x.dtype), indices


def matmul(a: Tensor, b: Tensor | ArrayLike, *, transpose_b: bool = False, scale: float = 1.0) -> Tensor:
    """`scale * a @ b` over the last two axes; the others broadcast. An array `b` becomes a constant."""
    graph = require_type("matmul", a)
    b = b if isinstance(b, Tensor) else graph.constant(b, a.dtype)
    require_type("matmul", a, b)
    require("matmul", min(a.rank, b.rank) >= 2, "it takes tensors with at least 2 axes", a, b)
    inner, columns = b.shape[-2:][:: -1 if transpose_b else 1]
    require("matmul", a.shape[-1] == inner, f"the inner sizes differ: {a.shape[-1]} and {inner}", a, b)
    mixed_axis("matmul", a, -1)
    batch = broadcast(a.shape[:-2], b.shape[:-2])
    if batch is None:
        graph.refuse("matmul", "the leading axes do not broadcast", a, b)
    shape = (*batch, a.shape[-2], columns)
    if graph.target.has(Capability.FUSED_MATMUL) and (transpose_b or scale != 1):
        options = {"transB": int(transpose_b), "alpha": float(scale)}
        return graph.emit("FusedMatMul", [a, b], a.dtype, shape, domain=MICROSOFT, **options)
    # Scaling first keeps a half-precision product in range.
    return graph.emit("MatMul", [a * scale, swap_last(b) if transpose_b else b], a.dtype, shape)


def softmax(x: Tensor, axis: int = -1, *, stable: bool = True) -> Tensor:
    """The softmax, in float32. `stable=False` subtracts no maximum, and overflows from about 88."""
    graph, axis = require_type("softmax", x), mixed_axis("softmax", x, axis)
    wide = cast(x, FLOAT32)
    if stable:
        return cast(graph.emit("Softmax", [wide], FLOAT32, x.shape, axis=axis), x.dtype)
    odds = exp(wide)
    return cast(odds / reduce_sum(odds, axis), x.dtype)


def log_softmax(x: Tensor, axis: int = -1) -> Tensor:
    """The logarithm of the softmax, in float32."""
    graph, axis = require_type("log_softmax", x), mixed_axis("log_softmax", x, axis)
    return cast(graph.emit("LogSoftmax", [cast(x, FLOAT32)], FLOAT32, x.shape, axis=axis), x.dtype)


def _tensor(op: str, x: Any) -> Tensor:
    graph_of(op, x)
    return typing.cast(Tensor, x)


def _require_entries(op: str, x: Tensor, axis: int) -> None:
    require(op, x.shape[axis_of(op, x, axis)] != 0, f"axis {axis} is empty", x)


def _unary(op: str, x: Tensor, **attributes: str) -> Tensor:
    return require_type(op.lower(), x).emit(op, [x], x.dtype, x.shape, **attributes)


def _reduce(op: str, x: Tensor, axis: int) -> Tensor:
    graph, axis = require_type(op, x, dtypes=NUMBERS), mixed_axis(op, x, axis)
    shape = replaced(x.shape, axis, 1)
    if x.dtype in FLOATS and 0 < axis < x.rank - 1 and not graph.target.has(Capability.FLOAT_REDUCTIONS):
        total = _sum_as_product(cast(x, FLOAT32), axis)
        if op == "ReduceMean":
            total = total / cast(size_on_device(x.shape[axis]), FLOAT32)
        return cast(total, x.dtype)
    if op != "ReduceSum" and graph.target.newest_opset < _FIRST_WITH_AXES_INPUT:
        return graph.emit(op, [x], x.dtype, shape, axes=[axis], keepdims=1)
    return graph.emit(op, [x, graph.constant([axis])], x.dtype, shape, keepdims=1)


def _sum_as_product(x: Tensor, axis: int) -> Tensor:
    """The sum along an inner axis, for which CUDA's own reductions need cuDNN."""
    order = [{axis: x.rank - 2, x.rank - 2: axis}.get(each, each) for each in range(x.rank)]
    ones = expand(x.graph.constant([[1]], x.dtype), (1, x.shape[axis]))
    return transpose(matmul(ones, transpose(x, order)), order)
