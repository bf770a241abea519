"""How much arithmetic a node does. Only products of matrices, convolutions and attention count."""

from collections.abc import Iterable
from weakref import WeakKeyDictionary

from graphbuilder.core.target import MICROSOFT
from graphbuilder.imported.graph import ATTEND, ImportedGraph, Node
from graphbuilder.imported.sizes import Size, canonical, product

_PRODUCTS = ("MatMul", "Gemm", "MatMulInteger", f"{MICROSOFT}.MatMulNBits", f"{MICROSOFT}.FusedMatMul")
_FUSED_ATTENTION = ("Attention", f"{MICROSOFT}.MultiHeadAttention", f"{MICROSOFT}.GroupQueryAttention")


_WORK = WeakKeyDictionary[ImportedGraph, tuple[dict[Node, int], int]]()


def multiply_adds(node: Node) -> Size:
    other = node.input(1)
    if not (other and node.inputs[0] and node.x.rank and other.rank):
        return canonical(0)
    results = product(node.y.sizes)
    if node.op in _PRODUCTS:
        return results * node.x.sizes[-1]
    if node.op in ("Conv", "ConvTranspose"):
        return (results if node.op == "Conv" else product(node.x.sizes)) * product(other.sizes[1:])
    if node.op in (ATTEND, *_FUSED_ATTENTION) and other.rank > 2:
        return (product(node.x.sizes) + results) * other.sizes[-2]
    if node.op == "Einsum":
        labels = node.attributes["equation"].replace(" ", "").partition("->")[0].split(",")
        pairs = zip(labels, node.operands, strict=False)
        return product(
            {k: n for own, x in pairs for k, n in zip(own[::-1], x.sizes[::-1], strict=False)}.values()
        )
    return canonical(0)


def uncounted(graph: ImportedGraph) -> int:
    """The number of products whose size depends on the data, and which `share_of` cannot weigh."""
    products = (node for node in graph.nodes if node.op in (*_PRODUCTS, "Conv", "ConvTranspose", ATTEND))
    return sum(not graph.knows(node.y) for node in products)


def share_of(graph: ImportedGraph, nodes: Iterable[Node]) -> float:
    """These nodes' share of the graph's multiply-adds, at its sample sizes."""
    work, total = _work(graph)
    return sum(work.get(node, 0) for node in nodes) / max(total, 1)


def _work(graph: ImportedGraph) -> tuple[dict[Node, int], int]:
    if graph not in _WORK:
        work = {node: graph.sampled(multiply_adds(node)) for node in graph.nodes}
        _WORK[graph] = work, sum(work.values())
    return _WORK[graph]
