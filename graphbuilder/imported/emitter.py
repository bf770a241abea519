"""Emits an imported graph's nodes, weights and sizes into the graph that is being traced."""

import hashlib
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import reduce
from operator import add, mul
from typing import Any

import numpy as np
import onnx_ir as ir
import sympy
from numpy.typing import NDArray

from graphbuilder import ops
from graphbuilder.core.dims import Dim, Shape
from graphbuilder.core.dtypes import FLOAT32, INT32, UINT8
from graphbuilder.core.weights import Weight, Weights
from graphbuilder.imported.graph import ALL_REDUCE, ATTEND, SIZES, SPLIT_RMS_NORM, ImportedGraph, Node, Value
from graphbuilder.imported.sizes import Size, Sizes, is_computable, quotient
from graphbuilder.imported.weights import weight_name
from graphbuilder.ops.projections import is_quantized
from graphbuilder.ops.shapes import one_if_positive, sizes
from graphbuilder.tracing.data_file import Stored
from graphbuilder.tracing.graph import INLINE_BYTES, Type, current_graph
from graphbuilder.tracing.tensor import Tensor

# No size's formula goes this far below zero on its way.
_FAR = 1 << 20
_CHUNK_BYTES = 1 << 22


def _excess(a: Tensor, b: Tensor) -> Tensor:
    return (a - b) * one_if_positive(a - b)


# Unlike Min and Max, these stay on the host under a GPU's provider.
_OPERATORS = {
    sympy.Add: add,
    sympy.Mul: mul,
    sympy.Mod: lambda a, b: a - a.divide_towards_zero(b) * b,
    sympy.Min: lambda a, b: a - _excess(a, b),
    sympy.Max: lambda a, b: b + _excess(a, b),
}


class Emitter:
    """`weights` are the matrices that may be quantized."""

    def __init__(self, source: ImportedGraph, weights: Weights) -> None:
        self.graph, self._source, self._weights = current_graph(), source, weights
        self._dims: dict[Size, Dim] = {size: str(size) for size in source.symbols}

    def dim(self, size: Size) -> Dim:
        """The traced graph's name for a size."""
        if size.is_Integer:
            return int(size)
        if size not in self._dims:
            name = re.sub(r"\W+", "_", str(size)).strip("_")[:40] + f"_{_checksum(str(size))}"
            is_known = is_computable(size, self._source.symbols)
            self._dims[size] = self.graph.define(f"n_{name}", self.size(size)) if is_known else f"n_{name}"
        return self._dims[size]

    def shape(self, shape: Sizes) -> Shape:
        return tuple(map(self.dim, shape))

    def size(self, size: Size) -> Tensor:
        """A formula's value, as int64[1]."""
        if size.is_Integer:
            return ops.constant([int(size)])
        if size.is_Symbol:
            return ops.size(self.dim(size))
        if isinstance(size, sympy.floor | sympy.ceiling):
            numerator, denominator = map(self.size, size.args[0].as_numer_denom())
            rounded_up = numerator + denominator - 1 if isinstance(size, sympy.ceiling) else numerator
            # Div rounds towards zero, and a GPU's provider would leave a Mod to the CPU.
            return (rounded_up + denominator * _FAR).divide_towards_zero(denominator) - _FAR
        if size.is_Pow:
            return reduce(mul, [self.size(size.base)] * int(size.exp))
        result: Tensor = reduce(_OPERATORS[type(size)], map(self.size, size.args))
        return result

    def reshape(self, x: Tensor, shape: Sizes) -> Tensor:
        dims = self.shape(shape)
        return self.graph.emit("Reshape", [x, sizes(dims)], x.dtype, dims, allowzero=1)

    def constant(self, value: Value) -> Tensor:
        """A weight, or this rank's part of it, whose numbers are read only as the graph is saved."""
        constant, part, shape = value.constant, value.part, tuple(map(int, value.sizes))
        assert constant is not None and value.dtype is not None

        def load() -> NDArray[Any]:
            whole = constant.load()
            return np.take(whole, np.concatenate(part.runs), part.axis) if part else whole

        def chunks() -> Iterator[NDArray[Any]]:
            numbers = np.atleast_1d(load())
            rows = max(_CHUNK_BYTES // max(numbers[:1].nbytes, 1), 1)
            return (numbers[first : first + rows] for first in range(0, len(numbers), rows))

        name = constant.name + ".T" * constant.transposed
        name += f"[{part.axis}:{_checksum(str(part.runs))}]" if part else ""
        stored = Stored(name, value.dtype, shape, chunks)
        is_small = stored.size <= INLINE_BYTES and value.dtype.itemsize >= 1
        return self.graph.array(load()) if is_small or not constant.name else self.graph.store(stored)

    def emit(
        self,
        node: Node,
        inputs: Sequence[Tensor | None],
        shapes: Sequence[Sizes | None],
        captured: Mapping[ir.Value, Tensor] | None = None,
    ) -> list[Tensor]:
        """The results of a node that is given these inputs. They have these `shapes`."""
        x, shape = inputs[0] if inputs else None, shapes[0] or ()
        if node.op == SIZES:
            return [sizes(self.shape(node.y.contents or ()))]
        if x is not None and node.op == ALL_REDUCE:
            return [ops.all_reduce(x, self.graph.mesh.group("tp"))]
        if x is not None and node.op == ATTEND:
            return [self.attend(node, inputs)]
        if x is not None and node.op == SPLIT_RMS_NORM and (gain := inputs[1]) is not None:
            return [self._split_rms_norm(node, x, gain)]
        if (
            x is not None
            and node.matrix
            and (product := self._integer_product(x, node.matrix, shape)) is not None
        ):
            return [product]
        if x is not None and node.matrix and (weight := self._quantized(node.matrix)):
            return [replace(self._linear(x, node.matrix, weight), shape=self.shape(shape))]
        if node.op == "Resize" and not node.input(3) and any(fixed := _fractionally_scaled(node)):
            # Inference scales in doubles and the kernel in floats, so 0.7 makes 20 rows 13 and 14.
            (y,) = self._copy(node, inputs, shapes, {})
            y.value.shape = None
            return [self.graph.emit("Reshape", [y, ops.constant(fixed)], y.dtype, y.shape)]
        if node.op in ("Reshape", "Expand") and not any(each is not None for each in inputs[1:]):
            inputs = [x, sizes(self.shape(shape))]
        return self._copy(node, inputs, shapes, captured or {})

    def attend(self, node: Node, inputs: Sequence[Tensor | None]) -> Tensor:
        (q, k, v, dense), options = inputs, node.attributes
        assert q is not None and k is not None and v is not None
        mask = ops.Mask(causal=options["causal"], dense=dense)
        return ops.attention(q, k, v, mask, scale=options["scale"], softcap=options["softcap"])

    def _copy(
        self,
        node: Node,
        inputs: Sequence[Tensor | None],
        shapes: Sequence[Sizes | None],
        captured: Mapping[ir.Value, Tensor],
    ) -> list[Tensor]:
        domain, _, op = node.op.rpartition(".")
        types: list[Type | None] = [
            ((y.dtype or ir.DataType.FLOAT).numpy(), self.shape(shape or ())) if y else None
            for y, shape in zip(node.outputs, shapes, strict=True)
        ]
        attributes: dict[str, Any] = {
            name: _reading_from(each, captured) if isinstance(each, ir.Graph) else each
            for name, each in node.attributes.items()
        }
        results = self.graph.emit_many(op, inputs, types, domain=domain, unique=True, **attributes)
        for y, result in zip(filter(None, node.outputs), results, strict=True):
            result.value.type = y.type
            if y.shape is None or y.dtype is None:
                result.value.shape = None
        return results

    def _integer_product(self, x: Tensor, matrix: Value, shape: Sizes) -> Tensor | None:
        """The file's own dynamically quantized product, if the matrix stands for one, on this rank's part."""
        if not (matrix.constant and matrix.constant.integers) or self.graph.quantize:
            return None
        (codes, *by_output), part, dims = matrix.constant.integers, matrix.part, self.shape(shape)

        def own(value: Value) -> Tensor:
            if part and part.axis == 1 and value.sizes not in ((), (1,)):
                value = replace(value, shape=matrix.sizes[1:], part=replace(part, axis=0))
            return self.constant(value)

        scales, zeros = (own(value) if value else None for value in by_output)
        assert scales is not None
        types: list[Type] = [(UINT8, x.shape), (FLOAT32, ()), (UINT8, ())]
        rounded, step, zero = self.graph.emit_many("DynamicQuantizeLinear", [x], types)
        inputs = [rounded, self.constant(replace(codes, shape=matrix.shape, part=part)), zero, zeros]
        return ops.cast(self.graph.emit("MatMulInteger", inputs, INT32, dims), FLOAT32) * (step * scales)

    def _quantized(self, matrix: Value) -> Weight | None:
        assert matrix.constant is not None
        name = weight_name(matrix.constant)
        weight = self._weights.entries.get(name)
        return weight if weight and is_quantized(weight) else None

    def _linear(self, x: Tensor, matrix: Value, weight: Weight) -> Tensor:
        if (part := matrix.part) is None:
            return ops.linear(x, weight)
        if part.axis == 1:
            rows = list(map(weight.rows, part.runs))
            return ops.linear(x, Weight.stack("+".join(each.name for each in rows), rows))
        pieces = zip(ops.split(x, list(map(len, part.runs))), part.runs, strict=True)
        return reduce(add, (ops.linear(piece, weight, columns=run) for piece, run in pieces))

    def _split_rms_norm(self, node: Node, x: Tensor, gain: Tensor) -> Tensor:
        """An RMS norm over channels that the tensor-parallel ranks share, as Wan has on Q and K."""
        wide, options = ops.cast(x, FLOAT32), node.attributes
        squares = ops.all_reduce(ops.reduce_sum(wide * wide), self.graph.mesh.group("tp"))
        normed = wide / ops.sqrt(squares / options["width"] + options.get("epsilon", 1e-5))
        return ops.cast(normed, gain.dtype) * gain


def _checksum(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()[:12]


def _fractionally_scaled(resize: Node) -> list[int]:
    """A Resize's output sizes on the fixed axes that it scales by a fraction. Others are Reshape's 0."""
    return [
        int(after) if before.is_Integer and after.is_Integer and quotient(after, before) is None else 0
        for before, after in zip(resize.x.shape or (), resize.y.shape or (), strict=False)
    ]


def _reading_from(body: ir.Graph, captured: Mapping[ir.Value, Tensor]) -> ir.Graph:
    """A copy of a branch or a loop's body, which reads the traced graph's tensors from outside."""
    copy = body.clone(allow_outer_scope_values=True)
    for node in copy.all_nodes():
        for index, value in enumerate(node.inputs):
            if value is not None and value in captured:
                node.replace_input_with(index, captured[value].value)
    return copy
