"""Finds every tensor's shape as a formula of the inputs' sizes.

onnx-shape-inference knows each op. What exporters compute a shape from, with Shape, Where and the like, is
followed here, and so are the few ops that take such a shape.
"""

import operator
import re
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import islice
from typing import Any

import numpy as np
import onnx_ir as ir
import sympy
from numpy.typing import NDArray
from onnx_shape_inference import ShapeInferenceContext, registry

from graphbuilder.core.graphs import ELEMENTWISE
from graphbuilder.imported.sizes import (
    ONE,
    Size,
    Sizes,
    broadcast,
    canonical,
    divide_up,
    is_computable,
    maximum,
    product,
    quotient,
    symbol,
    truncated,
    with_size,
)
from graphbuilder.util.errors import SourceError

# Arrays of formulas.
Contents = NDArray[np.object_]
_MOST_CONTENTS = 16
_FOLLOWED_TYPES = (ir.DataType.INT64, ir.DataType.INT32, ir.DataType.BOOL)
# The ops that broadcast their inputs, with how many last axes they leave out of that.
_BROADCASTING = {**dict.fromkeys(ELEMENTWISE, 0), "MatMul": 2}
# As the end of a slice, this much means "to the end".
_ENDLESS = (1 << 31) - 1
# A longer formula counts as unknown, so that the work on each node stays bounded.
_MOST_TERMS = 100
# A product with a scale of so few digits is exact in float32, at any size below a million.
_FINEST_SCALE = 16


@dataclass(frozen=True)
class Inferred:
    shape: Sizes | None
    contents: Sizes | None


def infer_shapes(model: ir.Model, inputs: Sequence[ir.Value]) -> dict[ir.Value, Inferred]:
    """What is known of each value of the main graph. It also gives each its type."""
    inference, graph = _Inference(model, inputs), model.graph
    for node in graph:
        inference.visit(node)
    values = (*graph.inputs, *graph.initializers.values(), *(x for node in graph for x in node.outputs))
    return {value: inference.result(value) for value in values}


class _Inference:
    def __init__(self, model: ir.Model, inputs: Sequence[ir.Value]) -> None:
        registry.collect()
        self._context = ShapeInferenceContext(model.opset_imports, policy="override")
        self._contents: dict[ir.Value, Contents] = {}
        self._symbols = _name_free_axes(inputs)
        for value in model.graph.initializers.values():
            tensor = value.const_value
            assert tensor is not None
            value.shape, value.dtype = ir.Shape(tensor.shape.numpy()), tensor.dtype
            if tensor.dtype in _FOLLOWED_TYPES and tensor.size <= _MOST_CONTENTS:
                self._contents[value] = _formulas(tensor.numpy().astype(np.int64))

    def result(self, value: ir.Value) -> Inferred:
        contents = self._contents.get(value)
        return Inferred(_shape(value), None if contents is None else tuple(contents.flat))

    def visit(self, node: ir.Node) -> None:
        declared = [_shape(value) for value in node.outputs]
        for value in node.outputs:
            value.shape = None
        infer = registry.get(node.domain, node.op_type, version=self._context.get_opset_version(node.domain))
        # A node that cannot be followed keeps what the file says of it.
        with suppress(ValueError, LookupError, TypeError, ArithmeticError):
            infer(self._context, node) if infer else None
        try:
            self._follow(node) if not node.domain else None
        except (ValueError, LookupError, TypeError, ArithmeticError):
            # The library's formulas for these round and clamp otherwise than onnxruntime does.
            for value in node.outputs if node.op_type in ("Resize", "Slice") else ():
                _set_shape(value, tuple(n if n.is_Atom else _unknown() for n in _shape(value) or ()))
        for value, shape in zip(node.outputs, declared, strict=True):
            self._merge(value, shape)

    def _follow(self, node: ir.Node) -> None:
        x, y = node.inputs[0] if node.inputs else None, node.outputs[0]
        known: list[Any] = [self._contents.get(value) if value else None for value in node.inputs]
        is_known = [value is None or value in self._contents for value in node.inputs]
        options = {name: attribute.value for name, attribute in node.attributes.items()}
        shape = _shape(x) if x else None
        if node.op_type == "Shape" and shape is not None:
            self._remember(y, _formulas(shape[options.get("start", 0) : options.get("end")]))
        elif node.op_type == "ConstantOfShape" and is_known[0] and not all(n.is_Integer for n in known[0]):
            _set_shape(y, tuple(known[0]))
        elif node.op_type == "Range" and all(is_known):
            start, limit, step = (each.item() for each in known)
            _set_shape(y, (divide_up(maximum((limit - start) * sympy.sign(int(step)), 0), abs(int(step))),))
        elif node.op_type in _ON_CONTENTS and all(is_known) and y.dtype in _FOLLOWED_TYPES:
            self._remember(y, _formulas(_ON_CONTENTS[node.op_type](*known, **options)))
        elif node.op_type in _ON_SHAPES and shape is not None and all(is_known[1:]):
            _set_shape(y, _ON_SHAPES[node.op_type](shape, *known[1:], **options))
        elif node.op_type == "Pad" and shape is not None and all(is_known[1::2]):
            _set_shape(y, _padded(shape, *known[1::2]))
        elif node.op_type == "Split" and shape is not None:
            axis, count = options.get("axis", 0) % len(shape), len(node.outputs)
            each = divide_up(shape[axis], count)
            parts = (
                known[1]
                if any(node.inputs[1:])
                else [*[each] * (count - 1), shape[axis] - each * (count - 1)]
            )
            for index, part in enumerate(node.outputs):
                _set_shape(part, with_size(shape, axis, _unknown() if parts is None else parts[index]))
        elif node.op_type == "Resize" and shape is not None and not any(node.inputs[3:]):
            _set_shape(y, _scaled_shape(shape, node.inputs[2], **options))
        elif (
            node.op_type == "Squeeze"
            and not any(node.inputs[1:])
            and not all(n.is_Integer for n in shape or ())
        ):
            # It drops a free axis too, whenever that is 1.
            y.shape = None
        elif options.get("ceil_mode") or options.get("keep_aspect_ratio_policy", "stretch") != "stretch":
            # The library can be off by one here, and a wrong formula is worse than none.
            for part in node.outputs:
                part.shape = None
        elif node.op_type in ("AveragePool", "LpPool", "MaxPool") and "SAME" not in options.get(
            "auto_pad", ""
        ):
            for part in node.outputs:
                _set_shape(part, _pooled_shape(shape or (), **options))
        elif node.op_type == "Unique":
            y.shape = None
        elif (kept := _BROADCASTING.get(node.op_type)) is not None and (result := _shape(y)):
            # Of two different formulas, the library takes the first, which may be the one that is 1.
            outer = broadcast(*((_shape(x) or ())[: -kept or None] for x in node.inputs if x))
            _set_shape(y, (*outer, *result[len(outer) :]))

    def _remember(self, value: ir.Value, contents: Contents) -> None:
        _set_shape(value, tuple(map(canonical, contents.shape)))
        if contents.size <= _MOST_CONTENTS:
            self._contents[value] = contents
            self._context.set_symbolic_value(value, list(map(_dim, contents.flat)))

    def _merge(self, value: ir.Value, declared: Sizes | None) -> None:
        """Fills the gaps in an inferred shape from the file's own, which may be stale, so it comes second."""
        inferred = _shape(value)
        if declared is None or (inferred is not None and len(inferred) != len(declared)):
            return
        merged = []
        for axis, stated in enumerate(declared):
            found = inferred[axis] if inferred else _unknown()
            is_vague = found.has(sympy.Max) or not is_computable(found, self._symbols)
            fills_gap = is_vague and is_computable(stated, self._symbols)
            merged.append(stated if fills_gap else found)
        _set_shape(value, tuple(merged))


def _name_free_axes(inputs: Sequence[ir.Value]) -> set[Size]:
    """Gives every free axis a plain name, and returns those. Axes that had one name still do."""
    names: dict[object, str] = {}
    for value in inputs:
        if value.shape is None or not isinstance(value.type, ir.TensorType):
            raise SourceError(f"its input '{value.name}' is not a tensor with a known number of axes")
        dims: list[int | str] = []
        for axis, dim in enumerate(value.shape):
            given = dim.value if isinstance(dim, ir.SymbolicDim) else dim if dim >= 0 else None
            key = given or (value, axis)
            if not isinstance(given, int) and key not in names:
                name = re.sub(r"\W+|^(?=\d)", "_", given or f"{value.name}_{axis}", flags=re.ASCII)
                while name in names.values():
                    name += "_"
                names[key] = name
            dims.append(given if isinstance(given, int) else names[key])
        value.shape = ir.Shape(dims)
    return set(map(symbol, names.values()))


def _shape(value: ir.Value) -> Sizes | None:
    return None if value.shape is None else tuple(map(_size, value.shape))


def _size(dim: int | ir.SymbolicDim) -> Size:
    if isinstance(dim, int):
        return canonical(dim)
    # The file's own names for the sizes inside it can be any text.
    with suppress(ValueError):
        if dim._expr is not None:
            return canonical(dim._expr)
    return _unknown()


def _unknown() -> Size:
    return symbol(f"unknown_{sympy.Dummy().dummy_index}")


def _dim(size: Size) -> int | ir.SymbolicDim:
    return int(size) if size.is_Integer else ir.SymbolicDim(size)


def _set_shape(value: ir.Value, shape: Sizes) -> None:
    value.shape = ir.Shape(_dim(_unknown() if _is_too_long(size) else size) for size in shape)


def _is_too_long(size: Size) -> bool:
    return next(islice(sympy.preorder_traversal(size), _MOST_TERMS, None), None) is not None


def _formulas(values: Any) -> Contents:
    return np.asarray(np.frompyfunc(canonical, 1, 1)(np.asarray(values, object)), object)


def _integers(contents: Contents) -> tuple[int, ...]:
    return tuple(map(int, contents.flat))


def _each(function: Callable[..., Any], count: int) -> Callable[..., Any]:
    return lambda *operands, **_: np.frompyfunc(function, count, 1)(*operands)


def _equal(a: Size, b: Size) -> int:
    return int(bool(sympy.Eq(a, b)))


def _divided(a: Size, b: Size) -> Size:
    if b.is_negative:
        return -_divided(a, -b)
    if not b.is_nonnegative:
        raise ValueError("the divisor's sign is unknown")
    return truncated(a, b)


def _remainder(a: Contents, b: Contents, fmod: int = 0) -> Any:
    return a - b * _each(_divided if fmod else lambda x, y: sympy.floor(x / y), 2)(a, b)


def _multiplied(
    x: Contents, axes: Contents | None = None, keepdims: int = 1, noop_with_empty_axes: int = 0
) -> Any:
    listed = () if axes is None else _integers(axes)
    return np.prod(x, listed if listed or noop_with_empty_axes else None, keepdims=bool(keepdims))


def _scaled_shape(shape: Sizes, scales: ir.Value | None, axes: Sequence[int] = (), **options: Any) -> Sizes:
    """The shape after a Resize by scales, which onnxruntime multiplies in float32."""
    is_cropped = options.get("coordinate_transformation_mode") == "tf_crop_and_resize"
    if scales is None or scales.const_value is None or is_cropped:
        return tuple(_unknown() for _ in shape)
    sizes = list(shape)
    for axis, scale in zip(axes or range(len(shape)), scales.const_value.numpy(), strict=True):
        if sizes[axis].is_Integer:
            sizes[axis] = canonical(int(np.float32(int(sizes[axis])) * scale))
        elif (ratio := sympy.Rational(float(scale))).q <= _FINEST_SCALE:
            sizes[axis] = canonical(sympy.floor(sizes[axis] * ratio))
        else:
            sizes[axis] = _unknown()
    return tuple(sizes)


def _sliced(x: Contents, starts: Contents, ends: Contents, axes: Any = None, steps: Any = None) -> Contents:
    cuts = [slice(None)] * x.ndim
    for index, axis in enumerate(range(len(starts)) if axes is None else _integers(axes)):
        # Backwards from before the first entry, ONNX gives that entry, and Python nothing.
        start = max(int(starts[index]), -x.shape[axis])
        cuts[axis] = slice(start, int(ends[index]), 1 if steps is None else int(steps[index]))
    return x[tuple(cuts)]


def _padded(shape: Sizes, pads: Contents, axes: Contents | None = None) -> Sizes:
    sizes, listed = list(shape), range(len(shape)) if axes is None else _integers(axes)
    for axis, before, after in zip(listed, *np.split(pads, 2), strict=True):
        sizes[axis] = canonical(sizes[axis] + before + after)
    return tuple(sizes)


def _pooled_shape(shape: Sizes, kernel_shape: Sequence[int], **options: Any) -> Sizes:
    """The shape after a pooling. onnxruntime rounds towards zero, so the kernel may be the longer."""
    sizes, count = list(shape), len(kernel_shape)
    strides, dilations = (options.get(name, [1] * count) for name in ("strides", "dilations"))
    for axis, kernel in enumerate(kernel_shape):
        padded = shape[2 + axis] + sum(options.get("pads", ())[axis::count])
        sizes[2 + axis] = truncated(padded - (kernel - 1) * dilations[axis] - 1, canonical(strides[axis])) + 1
    return tuple(sizes)


def _reshaped(shape: Sizes, target: Contents, allowzero: int = 0) -> Sizes:
    sizes = [shape[axis] if size == 0 and not allowzero else size for axis, size in enumerate(target)]
    whole, rest = product(shape), product(size for size in sizes if size != -1)
    return tuple(
        (quotient(whole, rest) or sympy.floor(whole / rest)) if size == -1 else size for size in sizes
    )


def slice_bound(bound: Size, size: Size) -> Size:
    """Where a Slice's start or end lies on an axis of this size, if its step is positive."""
    if bound.is_Integer and abs(bound) >= _ENDLESS:
        return size if bound > 0 else canonical(0)
    return canonical(maximum(size + bound, 0) if bound < 0 else sympy.Min(bound, size))


def _slice_length(start: Size, end: Size, size: Size) -> Size:
    # A start past the end of the axis gives nothing, whether it is clamped or not.
    first = start if start.is_nonnegative and start.is_Integer else slice_bound(start, size)
    return maximum(slice_bound(end, size) - first, 0)


def _slice_shape(
    shape: Sizes, starts: Contents, ends: Contents, axes: Any = None, steps: Any = None
) -> Sizes:
    sizes = list(shape)
    for index, axis in enumerate(range(len(starts)) if axes is None else _integers(axes)):
        if (step := 1 if steps is None else int(steps[index])) < 1:
            raise ValueError("the slice runs backwards")
        length = _slice_length(starts[index], ends[index], shape[axis])
        sizes[axis] = canonical(sympy.floor((length + step - 1) / step))
    return tuple(sizes)


def _filled(shape: Contents, value: ir.TensorProtocol) -> Contents:
    if product(shape) > _MOST_CONTENTS:
        raise ValueError("it is not a shape")
    return np.full(_integers(shape), int(value.numpy().item()), object)


def _cast(x: Contents, to: int, **_: object) -> Contents:
    return 1 - _each(_equal, 2)(x, 0) if to == ir.DataType.BOOL else x


_ON_CONTENTS: dict[str, Callable[..., Any]] = {
    "Add": operator.add,
    "Cast": _cast,
    "Concat": lambda *parts, axis: np.concatenate(parts, axis),
    "ConstantOfShape": _filled,
    "Div": _each(_divided, 2),
    "Equal": _each(_equal, 2),
    "Gather": lambda x, indices, axis=0: np.take(x, indices.astype(np.int64), axis),
    "Identity": lambda x: x,
    "Max": _each(sympy.Max, 2),
    "Min": _each(sympy.Min, 2),
    "Mod": _remainder,
    "Mul": operator.mul,
    "Neg": operator.neg,
    "ReduceProd": _multiplied,
    "Reshape": lambda x, shape, **_: x.reshape(_integers(shape)),
    "Slice": _sliced,
    "Squeeze": lambda x, axes=None: np.squeeze(x, None if axes is None else _integers(axes)),
    "Sub": operator.sub,
    "Transpose": lambda x, perm=None: np.transpose(x, perm),
    "Unsqueeze": lambda x, axes: np.expand_dims(x, _integers(axes)),
    "Where": _each(lambda condition, a, b: a if condition == ONE else b, 3),
}
_ON_SHAPES: dict[str, Callable[..., Sizes]] = {
    "Expand": lambda shape, target: broadcast(shape, tuple(target)),
    "Reshape": _reshaped,
    "Slice": _slice_shape,
}
