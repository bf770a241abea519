"""Rewrites the several ways of saying one thing into the one that the rules know."""

from collections.abc import Callable
from dataclasses import replace

import onnx_ir as ir

from graphbuilder.imported.attention_patterns import find_attention
from graphbuilder.imported.graph import FLOATS, SIZES, Constant, ImportedGraph, Node, Value
from graphbuilder.imported.sizes import is_computable


def normalize(graph: ImportedGraph) -> ImportedGraph:
    """The same computation, in which projections are MatMuls by constants, and attention is `ATTEND`."""
    nodes = [
        new for node in graph.nodes for new in _REWRITES.get(node.op, lambda _, kept: [kept])(graph, node)
    ]
    return find_attention(graph.with_nodes(nodes))


def _transposed(constant: Constant) -> Constant:
    return Constant(constant.name, lambda: constant.load().T, not constant.transposed)


def _identity(graph: ImportedGraph, node: Node) -> list[Node]:
    """Exporters store equal weights once, and copy them."""
    node.y.constant = node.x.constant
    return [] if node.y.constant else [node]


def _transpose(graph: ImportedGraph, node: Node) -> list[Node]:
    swaps = node.x.rank == 2 and tuple(node.attributes.get("perm", (1, 0))) == (1, 0)
    if not (node.x.constant and swaps and node.x.dtype in FLOATS):
        return [node]
    node.y.constant = _transposed(node.x.constant)
    return []


def _gemm(graph: ImportedGraph, node: Node) -> list[Node]:
    options, weight, bias = (
        {"alpha": 1, "beta": 1, "transA": 0, **node.attributes},
        node.input(1),
        node.input(2),
    )
    is_plain = (options["alpha"], options["beta"], options["transA"]) == (1, 1, 0)
    if not (is_plain and weight and weight.constant and node.y.shape):
        return [node]
    if options.get("transB"):
        weight = Value("", weight.type, weight.sizes[::-1], _transposed(weight.constant))
    product = node.y.like(node.y.shape) if bias else node.y
    nodes = [Node(node.name, "MatMul", [node.x, weight], [product])]
    return [*nodes, Node(node.name, "Add", [product, bias], [node.y])] if bias else nodes


def _shape(graph: ImportedGraph, node: Node) -> list[Node]:
    """A split tensor has only its share's shape."""
    contents = node.y.contents
    if contents and all(is_computable(size, graph.symbols) for size in contents):
        return [Node(node.name, SIZES, [], [node.y])]
    return [node]


def _flatten(graph: ImportedGraph, node: Node) -> list[Node]:
    return [replace(node, op="Reshape", attributes={})] if graph.knows(node.y) else [node]


def _reshape(graph: ImportedGraph, node: Node) -> list[Node]:
    return [_old_softmax(graph, node) or _transposed_keys(graph, node) or node]


def _old_softmax(graph: ImportedGraph, node: Node) -> Node | None:
    """A Softmax from before opset 13 is upgraded to one between a Flatten and a Reshape."""
    softmax = graph.made_by(node.x, "Softmax")
    flatten = softmax and graph.made_by(softmax.x, "Flatten")
    if not (softmax and flatten and softmax.axis(-1) == 1 and flatten.axis(1) == flatten.x.rank - 1 > 0):
        return None
    return Node(softmax.name, "Softmax", [flatten.x], [node.y]) if node.y.shape == flatten.x.shape else None


def _transposed_keys(graph: ImportedGraph, node: Node) -> Node | None:
    """Before opset 23, torch transposes the keys by way of three axes, which hides the heads in the batch."""
    transpose = graph.made_by(node.x, "Transpose")
    first = transpose and graph.made_by(transpose.x, "Reshape")
    if not (
        transpose and first and first.x.rank > 3 and tuple(transpose.attributes.get("perm", ())) == (0, 2, 1)
    ):
        return None
    *outer, rows, columns = first.x.sizes
    if first.y.sizes[1:] != (rows, columns) or node.y.sizes != (*outer, columns, rows):
        return None
    order = [*range(len(outer)), len(outer) + 1, len(outer)]
    return Node(node.name, "Transpose", [first.x], [node.y], {"perm": order})


def _rms_norm(graph: ImportedGraph, node: Node) -> list[Node]:
    """Before opset 23, an RMS norm is `x * (1 / sqrt(mean(x ** 2) + eps)) * gain`."""
    normed, gain = sorted(node.operands, key=lambda value: value.constant is not None)
    scaling = graph.made_by(normed, "Mul")
    if not (
        graph.has_newer_ops and scaling and gain.constant and normed.rank and gain.shape == normed.sizes[-1:]
    ):
        return [node]
    x, value = scaling.operands
    steps = []
    for op in ("Reciprocal", "Sqrt", "Add", "ReduceMean", "Pow"):
        if (step := graph.made_by(value, op)) is None:
            return [node]
        steps.append(step)
        value = step.x
    epsilon, axes, power = (step.input(1) for step in steps[2:])
    is_over_last = axes and axes.integers in ([-1], [x.rank - 1]) and steps[3].y.rank == x.rank
    if not (value is x and x.dtype == ir.DataType.FLOAT and is_over_last and power and power.scalar == 2):
        return [node]
    options = {"epsilon": epsilon and epsilon.scalar}
    return [Node(node.name, "RMSNormalization", [x, gain], [node.y], options) if options["epsilon"] else node]


_REWRITES: dict[str, Callable[[ImportedGraph, Node], list[Node]]] = {
    "Flatten": _flatten,
    "Gemm": _gemm,
    "Identity": _identity,
    "Mul": _rms_norm,
    "Reshape": _reshape,
    "Shape": _shape,
    "Transpose": _transpose,
}
