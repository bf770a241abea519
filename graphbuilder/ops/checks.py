"""Checks that many ops share. Each raises on the line that called the op."""

from numbers import Integral
from typing import cast

from graphbuilder.core.dims import Dim
from graphbuilder.core.dtypes import FLOATS, DType
from graphbuilder.tracing.graph import Graph, current_graph
from graphbuilder.tracing.tensor import Tensor
from graphbuilder.util.errors import GraphError


def graph_of(op: str, x: Tensor) -> Graph:
    """The graph of an operand, which must be a tensor."""
    if not isinstance(x, Tensor):
        raise GraphError(f"{op}: expected a Tensor, not a {type(x).__name__}; see ops.constant")
    return cast(Graph, x.graph)


def require(op: str, holds: bool, problem: str, *operands: Tensor) -> None:
    """Refuses the operands unless a condition holds."""
    if not holds:
        operands[0].graph.refuse(op, problem, *operands)


def require_type(
    op: str, *operands: Tensor, dtypes: tuple[DType, ...] = FLOATS, rank: int | None = None
) -> Graph:
    """Checks that the operands share one of `dtypes`, and returns their graph."""
    for x in operands:
        graph_of(op, x)
        require(op, x.dtype in dtypes, f"it takes {' or '.join(map(str, dtypes))}", *operands)
        require(op, x.dtype == operands[0].dtype, "the dtypes differ; use ops.cast", *operands)
        require(op, rank in (None, x.rank), f"it takes tensors with {rank} axes", *operands)
    return graph_of(op, operands[0])


def axis_of(op: str, x: Tensor, axis: int) -> int:
    """The axis, counted from the front."""
    graph_of(op, x)
    require(op, isinstance(axis, Integral) and -x.rank <= axis < x.rank, f"there is no axis {axis!r}", x)
    return int(axis) % x.rank


def mixed_axis(op: str, x: Tensor, axis: int) -> int:
    """`axis_of`, for an op that combines or moves the entries of that axis.

    Over a model's tokens it would be silently wrong wherever a step or a rank holds only some of them.
    """
    axis = axis_of(op, x, axis)
    if graph_of(op, x).model.is_pointwise and isinstance(x.shape[axis], str):
        x.graph.refuse(op, "a score_mod or mask_mod must treat each score alone", x)
    if reason := graph_of(op, x).model.why_tokens_are_missing(x.shape[axis]):
        x.graph.refuse(op, f"it mixes tokens, but {reason}", x)
    return axis


def require_whole_length(op: str, *dims: Dim) -> None:
    """Refuses to count by a step's or a rank's tokens, as if they were all of the sequence."""
    graph = current_graph()
    if dim := next(filter(graph.model.why_tokens_are_missing, dims), None):
        graph.refuse(
            op, f"'{dim}' counts only the tokens of one step or rank, from 0; use tokens.positions()"
        )


def fixed(op: str, x: Tensor, axis: int) -> int:
    """The size of an axis that must be known now."""
    size = x.shape[axis_of(op, x, axis)]
    if isinstance(size, str):
        x.graph.refuse(op, f"axis {axis} must have a fixed size", x)
    return size
