"""Finds every tensor's shape as a formula of the inputs' sizes.

onnx-shape-inference knows each op. What exporters compute a shape from, with Shape, Where and the like, is
followed here, and so are the few ops that take such a shape.
"""

import re
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import islice
from typing import Any

import numpy as np
import onnx_ir as ir
import sympy
from onnx_shape_inference import ShapeInferenceContext, registry

from graphbuilder.core.graphs import ELEMENTWISE
from graphbuilder.imported.op_formulas import (
    MOST_CONTENTS,
    ON_CONTENTS,
    ON_SHAPES,
    Contents,
    formulas,
    padded_shape,
    pooled_shape,
    scaled_shape,
    unknown,
)
from graphbuilder.imported.sizes import (
    Size,
    Sizes,
    broadcast,
    canonical,
    divide_up,
    is_computable,
    maximum,
    symbol,
    with_size,
)
from graphbuilder.util.errors import SourceError

_FOLLOWED_TYPES = (ir.DataType.INT64, ir.DataType.INT32, ir.DataType.BOOL)
# The ops that broadcast their inputs, with how many last axes they leave out of that.
_BROADCASTING = {**dict.fromkeys(ELEMENTWISE, 0), "MatMul": 2}
# A longer formula counts as unknown, so that the work on each node stays bounded.
_MOST_TERMS = 100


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
            if tensor.dtype in _FOLLOWED_TYPES and tensor.size <= MOST_CONTENTS:
                self._contents[value] = formulas(tensor.numpy().astype(np.int64))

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
                _set_shape(value, tuple(n if n.is_Atom else unknown() for n in _shape(value) or ()))
        for value, shape in zip(node.outputs, declared, strict=True):
            self._merge(value, shape)

    def _follow(self, node: ir.Node) -> None:
        x, y = node.inputs[0] if node.inputs else None, node.outputs[0]
        known: list[Any] = [self._contents.get(value) if value else None for value in node.inputs]
        is_known = [value is None or value in self._contents for value in node.inputs]
        options = {name: attribute.value for name, attribute in node.attributes.items()}
        shape = _shape(x) if x else None
        if node.op_type == "Shape" and shape is not None:
            self._remember(y, formulas(shape[options.get("start", 0) : options.get("end")]))
        elif node.op_type == "ConstantOfShape" and is_known[0] and not all(n.is_Integer for n in known[0]):
            _set_shape(y, tuple(known[0]))
        elif node.op_type == "Range" and all(is_known):
            start, limit, step = (each.item() for each in known)
            _set_shape(y, (divide_up(maximum((limit - start) * sympy.sign(int(step)), 0), abs(int(step))),))
        elif node.op_type in ON_CONTENTS and all(is_known) and y.dtype in _FOLLOWED_TYPES:
            self._remember(y, formulas(ON_CONTENTS[node.op_type](*known, **options)))
        elif node.op_type in ON_SHAPES and shape is not None and all(is_known[1:]):
            _set_shape(y, ON_SHAPES[node.op_type](shape, *known[1:], **options))
        elif node.op_type == "Pad" and shape is not None and all(is_known[1::2]):
            _set_shape(y, padded_shape(shape, *known[1::2]))
        elif node.op_type == "Split" and shape is not None:
            axis, count = options.get("axis", 0) % len(shape), len(node.outputs)
            each = divide_up(shape[axis], count)
            parts = (
                known[1]
                if any(node.inputs[1:])
                else [*[each] * (count - 1), shape[axis] - each * (count - 1)]
            )
            for index, part in enumerate(node.outputs):
                _set_shape(part, with_size(shape, axis, unknown() if parts is None else parts[index]))
        elif node.op_type == "Resize" and shape is not None and not any(node.inputs[3:]):
            _set_shape(y, scaled_shape(shape, node.inputs[2], **options))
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
                _set_shape(part, pooled_shape(shape or (), **options))
        elif node.op_type == "Unique":
            y.shape = None
        elif (kept := _BROADCASTING.get(node.op_type)) is not None and (result := _shape(y)):
            # Of two different formulas, the library takes the first, which may be the one that is 1.
            outer = broadcast(*((_shape(x) or ())[: -kept or None] for x in node.inputs if x))
            _set_shape(y, (*outer, *result[len(outer) :]))

    def _remember(self, value: ir.Value, contents: Contents) -> None:
        _set_shape(value, tuple(map(canonical, contents.shape)))
        if contents.size <= MOST_CONTENTS:
            self._contents[value] = contents
            self._context.set_symbolic_value(value, list(map(_dim, contents.flat)))

    def _merge(self, value: ir.Value, declared: Sizes | None) -> None:
        """Fills the gaps in an inferred shape from the file's own, which may be stale, so it comes second."""
        inferred = _shape(value)
        if declared is None or (inferred is not None and len(inferred) != len(declared)):
            return
        merged = []
        for axis, stated in enumerate(declared):
            found = inferred[axis] if inferred else unknown()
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
    return unknown()


def _dim(size: Size) -> int | ir.SymbolicDim:
    return int(size) if size.is_Integer else ir.SymbolicDim(size)


def _set_shape(value: ir.Value, shape: Sizes) -> None:
    value.shape = ir.Shape(_dim(unknown() if _is_too_long(size) else size) for size in shape)


def _is_too_long(size: Size) -> bool:
    return next(islice(sympy.preorder_traversal(size), _MOST_TERMS, None), None) is not None
