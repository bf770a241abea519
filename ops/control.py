"""Branches and loops, for lowerings."""

from collections.abc import Callable, Sequence

from graphbuilder.core.dims import Dim
from graphbuilder.core.dtypes import BOOL, INT64
from graphbuilder.core.tensor import Tensor
from graphbuilder.ops.shapes import reshape, scalar

Branch = Callable[[], Sequence[Tensor]]


def branch(condition: Tensor, then: Branch, otherwise: Branch) -> list[Tensor]:
    """The results have the types of `otherwise`'s."""
    graph = condition.graph
    (then_body, _), (else_body, types) = graph.subgraph(then), graph.subgraph(otherwise)
    return graph.emit_many(
        "If", [condition], types, unique=True, then_branch=then_body, else_branch=else_body
    )


def stacked(count: Dim, turns: Tensor, body: Callable[[Tensor], Sequence[Tensor]]) -> list[Tensor]:
    """The results of `body(i)` for each int64[1] `i` below `turns`, along a new first axis named `count`."""
    graph = turns.graph

    def iteration(index: Tensor, going: Tensor) -> list[Tensor]:
        return [going, *body(reshape(index, (1,)))]

    loop, (_, *types) = graph.subgraph(iteration, (INT64, ()), (BOOL, ()))
    results = [(dtype, (count, *shape)) for dtype, shape in types]
    return graph.emit_many(
        "Loop", [scalar(turns), graph.constant(True, BOOL)], results, unique=True, body=loop
    )
