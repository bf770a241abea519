"""Reads a file's integer-quantized products as projections, so that they can be split like any other.

Each becomes a MatMul by a matrix that keeps the file's own codes.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
import onnx_ir as ir
from numpy.typing import NDArray

from graphbuilder.checkpoint.quantized import Integers
from graphbuilder.core.target import INT8_ARITHMETIC, MICROSOFT
from graphbuilder.core.weights import TRANSPOSED, Weight
from graphbuilder.imported.graph import Constant, ImportedGraph, Node, Value
from graphbuilder.imported.sizes import canonical

_BYTES = (ir.DataType.INT8, ir.DataType.UINT8)


@dataclass(frozen=True)
class _Product:
    """`x @ matrix.T + bias`. `name` is that of the codes in the file."""

    x: Value
    name: str
    matrix: Integers
    bias: Value | None = None
    rounds_inputs: bool = False
    # The operands of a MatMulInteger, which each rank emits again on its own part of them.
    integers: tuple[Value, Value, Value | None] | None = None


def with_projections(graph: ImportedGraph) -> tuple[ImportedGraph, dict[str, Weight]]:
    """The graph with a MatMul in place of each quantized product, and the weights of those."""
    nodes, weights = [], {}
    for node in graph.nodes:
        found = _READERS[node.op](graph, node) if node.op in _READERS else None
        if found is None or not (found.x.rank and found.x.dtype and found.x.dtype.is_floating_point()):
            nodes.append(node)
            continue
        name = f"{found.name}.dequantized"
        weight = weights[name + TRANSPOSED] = _weight(name + TRANSPOSED, found)
        constant = Constant(name, partial(_transposed, weight, found.x.dtype), integers=found.integers)
        matrix = Value("", found.x.type, tuple(map(canonical, weight.shape[::-1])), constant)
        node.y.type, node.y.shape = found.x.type, (*found.x.sizes[:-1], matrix.sizes[1])
        product = node.y.like(node.y.sizes) if found.bias else node.y
        nodes.append(Node(node.name, "MatMul", [found.x, matrix], [product]))
        nodes += [Node(node.name, "Add", [product, found.bias], [node.y])] if found.bias else []
    return graph.with_nodes(nodes), weights


def _weight(name: str, product: _Product) -> Weight:
    weight = product.matrix.weight(name)
    rounding = replace(weight.segments[0].rounding, rounds_inputs=product.rounds_inputs)
    return replace(weight, segments=(replace(weight.segments[0], rounding=rounding),))


def _transposed(weight: Weight, dtype: ir.DataType) -> NDArray[np.floating]:
    return weight.numpy().T.astype(dtype.numpy())


def _by_output(x: Value, codes: Value | None, scales: Value | None, zeros: Value | None) -> _Product | None:
    """A product by bytes [in, out], with one scale and one zero point in all, or for each output."""
    if not (
        codes and codes.constant and codes.rank == 2 and codes.dtype in _BYTES and scales and scales.constant
    ):
        return None
    (inputs, outputs), stored = map(int, codes.sizes), codes.constant
    if (zeros and not zeros.constant) or scales.sizes not in ((), (1,), (outputs,)):
        return None

    def column(value: Value | None) -> NDArray[np.float32]:
        numbers = value.constant.load() if value and value.constant else 0
        return np.broadcast_to(np.asarray(numbers, np.float32).reshape(-1, 1), (outputs, 1))

    # Our codes are unsigned.
    shift = 128 if codes.dtype == ir.DataType.INT8 else 0
    matrix = Integers(
        8,
        (outputs, inputs),
        np.zeros(inputs, np.intp),
        lambda: stored.load().T.view(np.uint8) ^ np.uint8(shift),
        partial(column, scales),
        lambda: (column(zeros) + shift).astype(np.uint8),
    )
    return _Product(x, stored.name, matrix, rounds_inputs=True, integers=(codes, scales, zeros))


def _dequantized_weight(graph: ImportedGraph, node: Node) -> _Product | None:
    """A MatMul by the result of DequantizeLinear, whose activations have their own nodes if they round."""
    weight = graph.made_by(node.operands[1], "DequantizeLinear")
    if (
        weight is None
        or weight.attributes.get("block_size")
        or (weight.operands[1].rank and weight.axis(1) != 1)
    ):
        return None
    found = _by_output(node.x, *map(weight.input, range(3)))
    return found and replace(found, rounds_inputs=False, integers=None)


def _dynamically_quantized(graph: ImportedGraph, node: Node) -> _Product | None:
    """What onnxruntime's quantize_dynamic writes: Cast(MatMulInteger) * (x's scale * the weight's)."""
    cast, scaling = graph.made_by(node.x, "Cast"), graph.made_by(node.operands[1], "Mul")
    product = cast and graph.made_by(cast.x, "MatMulInteger")
    rounding = product and graph.made_by(product.x, "DynamicQuantizeLinear")
    if not (scaling and product and rounding and [scaling.x, product.input(2)] == list(rounding.outputs[1:])):
        return None
    return _by_output(rounding.x, product.input(1), scaling.input(1), product.input(3))


def _dynamic_matmul(graph: ImportedGraph, node: Node) -> _Product | None:
    found = _by_output(node.x, *map(node.input, (1, 2, 3)))
    return found and replace(found, bias=node.input(4))


def _integer_to_float(graph: ImportedGraph, node: Node) -> _Product | None:
    rounding = graph.made_by(node.x, "DynamicQuantizeLinear")
    if not (rounding and [node.input(2), node.input(4)] == list(rounding.outputs[1:])):
        return None
    found = _by_output(rounding.x, *map(node.input, (1, 3, 5)))
    return found and replace(found, bias=node.input(6))


def _blockwise(graph: ImportedGraph, node: Node) -> _Product | None:
    options, (codes, scales, zeros, groups) = node.attributes, map(node.input, range(1, 5))
    bits, size, rows, columns = options.get("bits", 4), options["block_size"], options["N"], options["K"]
    is_plain = bits in (4, 8) and not groups and not options.get("weight_prepacked")
    if not (is_plain and codes and codes.constant and scales and scales.constant):
        return None
    if zeros and not (zeros.constant and zeros.dtype == ir.DataType.UINT8):
        return None
    blocks, steps = -(-columns // size), scales.constant

    def fields(value: Value | None, count: int) -> NDArray[np.uint8]:
        if not (value and value.constant):
            return np.full((rows, count), 1 << bits - 1, np.uint8)
        packed = value.constant.load().reshape(rows, -1)
        return (packed if bits == 8 else np.stack([packed & 15, packed >> 4], -1).reshape(rows, -1))[
            :, :count
        ]

    matrix = Integers(
        bits,
        (rows, columns),
        np.arange(columns) // size,
        partial(fields, codes, columns),
        lambda: steps.load().reshape(rows, blocks).astype(np.float32),
        partial(fields, zeros, blocks),
    )
    rounds = options.get("accuracy_level") == INT8_ARITHMETIC
    return _Product(node.x, codes.constant.name, matrix, node.input(5), rounds)


_READERS: dict[str, Callable[[ImportedGraph, Node], _Product | None]] = {
    "MatMul": _dequantized_weight,
    "Mul": _dynamically_quantized,
    f"{MICROSOFT}.DynamicQuantizeMatMul": _dynamic_matmul,
    f"{MICROSOFT}.MatMulIntegerToFloat": _integer_to_float,
    f"{MICROSOFT}.MatMulNBits": _blockwise,
}
