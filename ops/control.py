"""Branches and loops, for lowerings."""

from collections.abc import Callable, Sequence

from graphbuilder.ops.checks import graph_of
from graphbuilder.tracing.tensor import Tensor

Branch = Callable[[], Sequence[Tensor]]


def branch(condition: Tensor, then: Branch, otherwise: Branch) -> list[Tensor]:
    """The results have the types of `otherwise`'s."""
    graph = graph_of("branch", condition)
    (then_body, _), (else_body, types) = graph.subgraph(then), graph.subgraph(otherwise)
    return graph.emit_many(
        "If", [condition], types, unique=True, then_branch=then_body, else_branch=else_body
    )


def scan(body: Callable[..., Tensor], *sequences: Tensor) -> Tensor:
    """`body` of each entry of the sequences' first axis in turn, stacked along that axis."""
    graph = graph_of("scan", sequences[0])
    step, ((dtype, shape),) = graph.subgraph(
        lambda *xs: [body(*xs)], *((x.dtype, x.shape[1:]) for x in sequences)
    )
    shape = (sequences[0].shape[0], *shape)
    return graph.emit("Scan", sequences, dtype, shape, unique=True, body=step, num_scan_inputs=len(sequences))


def fold(body: Callable[..., Tensor], start: Tensor, *sequences: Tensor) -> Tensor:
    """`body(so_far, *entries)` for each entry of the sequences' first axis in turn, from `start`."""
    graph = graph_of("fold", start)
    step, _ = graph.subgraph(
        lambda *xs: [body(*xs)], (start.dtype, start.shape), *((x.dtype, x.shape[1:]) for x in sequences)
    )
    options = {"unique": True, "body": step, "num_scan_inputs": len(sequences)}
    return graph.emit("Scan", [start, *sequences], start.dtype, start.shape, **options)
