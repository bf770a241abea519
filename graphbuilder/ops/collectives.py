"""Exchanges between ranks. They are nodes in our own domain, which our runtime carries out.

A group is a tuple of ranks, such as `graph.mesh.group("tp")`. Over one rank a collective emits nothing.
"""

from collections.abc import Callable, Sequence

from numpy.typing import DTypeLike

from graphbuilder.core.dims import Shape, product, replaced
from graphbuilder.core.dtypes import FLOAT32, INT64, UINT8, DType, as_dtype
from graphbuilder.core.target import COLLECTIVES
from graphbuilder.ops.arithmetic import cast
from graphbuilder.ops.checks import axis_of, graph_of, require, require_type
from graphbuilder.ops.shapes import concat, narrow, pad, reshape, transpose
from graphbuilder.tracing.tensor import Tensor

Group = Sequence[int]


def all_reduce(x: Tensor, group: Group) -> Tensor:
    """The sum over the group, taken in float32."""
    require_type("all_reduce", x)
    if _alone("all_reduce", x, group):
        return x
    return cast(_emit("AllReduce", cast(x, FLOAT32), FLOAT32, x.shape, group=group), x.dtype)


def all_gather(x: Tensor, group: Group, axis: int = 0, *, sizes: Sequence[int] | None = None) -> Tensor:
    """Every member's `x`, joined along `axis`. `sizes` gives each member's length, if they differ."""
    axis = axis_of("all_gather", x, axis)
    if _alone("all_gather", x, group):
        return x
    if sizes is not None and len(set(sizes)) > 1:
        fits = len(sizes) == len(group) and sizes[group.index(x.graph.mesh.rank)] == x.shape[axis]
        require("all_gather", fits, f"the sizes {list(sizes)} do not fit", x)
        whole = all_gather(pad(x, axis, max(sizes)), group, axis)
        return concat([narrow(whole, axis, i * max(sizes), size) for i, size in enumerate(sizes)], axis)
    parts = _emit("AllGather", x, x.dtype, (len(group), *x.shape), group=group)
    beside = transpose(parts, [*range(1, axis + 1), 0, *range(axis + 1, parts.rank)])
    with graph_of("all_gather", x).mixing_tokens():
        return reshape(beside, replaced(x.shape, axis, product([len(group), x.shape[axis]])))


def all_to_all(x: Tensor, group: Group, send_sizes: Sequence[int], receive_sizes: Sequence[int]) -> Tensor:
    """Cuts axis 0 by `send_sizes`, sends part `i` to member `i`, and joins what arrives along axis 0."""
    graph_of("all_to_all", x)
    fits = len(send_sizes) == len(receive_sizes) == len(group) and x.shape[:1] == (sum(send_sizes),)
    require("all_to_all", fits, f"the sizes {list(send_sizes)} do not fit axis 0 and the group", x)
    if _alone("all_to_all", x, group):
        return x
    shape = replaced(x.shape, 0, sum(receive_sizes))
    return _emit(
        "AllToAll", x, x.dtype, shape, group=group, send_sizes=send_sizes, receive_sizes=receive_sizes
    )


def send(x: Tensor, to: int) -> None:
    """Sends `x` to the rank `to`, which must `receive` it."""
    graph_of("send", x).emit_many("Send", [_computed(x)], [], domain=COLLECTIVES, peer=to)


def receive(source: int, like: Tensor, width: int, dtype: DTypeLike) -> Tensor:
    """What `source` sends, whose shape is that of `like` with a last axis of `width` added."""
    shape = (*like.shape, width)
    return graph_of("receive", like).emit(
        "Recv", [like], as_dtype(dtype), shape, domain=COLLECTIVES, peer=source
    )


def start_shift(x: Tensor, group: Group) -> Callable[[], Tensor]:
    """Starts passing `x` to the next member. Calling the result waits for the previous member's `x`.

    Whatever is emitted between the two runs while the data travels.
    """
    if _alone("start_shift", x, group):
        return lambda: x
    ticket = _emit("ShiftStart", x, UINT8, (0,), group=group)
    return lambda: _emit("ShiftWait", ticket, x.dtype, x.shape)


def fold_around_ring(
    body: Callable[[Tensor, Tensor, Tensor], Tensor], start: Tensor, x: Tensor, group: Group
) -> Tensor:
    """`body(a member's x, its place in the group, the result so far)` for each member, this rank first.

    Each `x` travels while the one before is worked on. The body is emitted once, and the runtime repeats it,
    so the graph does not grow with the ring. An empty `x` goes nowhere, and leaves `start` as the result.
    """
    if _alone("fold_around_ring", x, group):
        return body(x, x.graph.constant([0]), start)
    types = [(x.dtype, x.shape), (INT64, (1,)), (start.dtype, start.shape)]
    graph = graph_of("fold_around_ring", x)
    turn = graph.emit_many("RingStart", [x, start], types, domain=COLLECTIVES, group=list(group))
    with graph.conditional():
        result = body(*turn)
    return _emit("RingEnd", result, start.dtype, start.shape)


def _alone(op: str, x: Tensor, group: Group) -> bool:
    rank = graph_of(op, x).mesh.rank
    require(op, rank in group and len(set(group)) == len(group), f"rank {rank} is not once in {group}", x)
    return len(group) == 1


def _emit(op: str, x: Tensor, dtype: DType, shape: Shape, **attributes: Sequence[int]) -> Tensor:
    lists = {name: list(values) for name, values in attributes.items()}
    return x.graph.emit(op, [_computed(x)], dtype, shape, domain=COLLECTIVES, **lists)


def _computed(x: Tensor) -> Tensor:
    """The runtime exchanges only inputs and the results of nodes, so a constant is copied first."""
    is_constant = x.value.producer() is None and x.value.name not in graph_of("collective", x).inputs
    return x.graph.emit("Identity", [x], x.dtype, x.shape, unique=True) if is_constant else x
