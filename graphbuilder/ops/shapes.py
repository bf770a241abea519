"""Ops that move, cut and join tensors without computing on them."""

from collections.abc import Sequence
from dataclasses import replace
from numbers import Integral

from graphbuilder.core.dims import Dim, Shape, product, quotient, replaced, total
from graphbuilder.core.dtypes import INT64, INTEGERS
from graphbuilder.core.target import Capability
from graphbuilder.ops.checks import (
    axis_of,
    fixed,
    graph_of,
    mixed_axis,
    require,
    require_type,
    require_whole_length,
)
from graphbuilder.tracing.graph import current_graph
from graphbuilder.tracing.origins import (
    Reshaped,
    SplitHeads,
    SplitPart,
    before_reshapes,
    before_split_heads,
    whole_of,
)
from graphbuilder.tracing.tensor import Tensor


def size(dim: Dim) -> Tensor:
    """The value of a dimension such as "seq", as int64[1]."""
    require_whole_length("size", dim)
    return current_graph().size(dim)


def arange(dim: Dim) -> Tensor:
    """0, 1, ... up to a dimension, as int64[dim]."""
    require_whole_length("arange", dim)
    return iota(dim)


def iota(dim: Dim) -> Tensor:
    """`arange`, for code that knows the indices of a step's tokens from their positions."""
    graph = current_graph()
    if isinstance(dim, int):
        return graph.constant(range(dim))
    return _range(graph.constant([0]), graph.size(dim), dim)


def one_if_positive(count: Tensor) -> Tensor:
    """1 if a difference of sizes is positive, or else 0.

    Unlike a comparison, this stays on the host under every provider.
    """
    # Above any length, and still safe in OpenVINO, which computes int64 in 32 bits.
    far = 1 << 30
    return (count + (far - 1)).divide_towards_zero(far)


def size_on_device(dim: Dim) -> Tensor:
    """`size`, for arithmetic with data. Sizes live on the host, and cross over only as an op's shape."""
    graph = current_graph()
    value = graph.size(dim)
    if not graph.target.is_gpu or not isinstance(dim, str):
        return value
    if graph.target.has(Capability.INT64):
        return _range(value, value + 1, 1)
    # A browser would run a Range on the CPU.
    return graph.emit("ReduceSum", [expand(graph.constant([1]), (dim,))], INT64, (1,), keepdims=1)


def reshape(x: Tensor, shape: Sequence[Dim]) -> Tensor:
    """`x` in another shape. One entry may be -1, for whatever is left."""
    graph, whole = graph_of("reshape", x), product(x.shape)
    is_valid = all(isinstance(dim, str) or (isinstance(dim, Integral) and dim >= -1) for dim in shape)
    require("reshape", is_valid, f"{list(shape)} is not a shape", x)
    shape = [dim if isinstance(dim, str) else int(dim) for dim in shape]
    rest = quotient(whole, product(dim for dim in shape if dim != -1))
    result = tuple(rest if dim == -1 and rest is not None else dim for dim in shape)
    fits = list(shape).count(-1) <= 1 and -1 not in result and product(result) == whole
    require("reshape", fits, f"it does not fit the shape {list(shape)}", x)
    if result == x.shape:
        return x
    for axis in (axis for axis, dim in enumerate(x.shape) if isinstance(dim, str) and dim in result):
        if product(x.shape[axis:]) != product(result[result.index(x.shape[axis]) :]):
            mixed_axis("reshape", x, axis)
    # A lowering's reshapes stay as they are, since regions end at them.
    if graph.model.is_trusted:
        return _reshaped(x, result)
    source = before_reshapes(x)
    return source if source.shape == result else replace(_reshaped(source, result), origin=Reshaped(source))


def _reshaped(x: Tensor, result: Shape) -> Tensor:
    graph = x.graph
    # ONNX copies an axis for a 0 and infers one for a -1, which mostly leaves the shape a constant.
    entries = [0 if isinstance(d, str) and x.shape[i : i + 1] == (d,) else d for i, d in enumerate(result)]
    unknown = [dim for dim in entries if isinstance(dim, str)]
    # A size that turns out to be 0 must not be taken for that.
    if 0 in result or len(unknown) > 1:
        return graph.emit("Reshape", [x, sizes(result)], x.dtype, result, allowzero=1)
    if unknown:
        entries[entries.index(unknown[0])] = -1
    return graph.emit("Reshape", [x, sizes(entries)], x.dtype, result)


def transpose(x: Tensor, order: Sequence[int]) -> Tensor:
    """`x` with its axes in this order."""
    graph = graph_of("transpose", x)
    require("transpose", sorted(order) == [*range(x.rank)], f"{list(order)} is no order of its axes", x)
    shape = tuple(x.shape[axis] for axis in order)
    moved = [axis for axis in order if x.shape[axis] != 1]
    if moved == sorted(moved):
        return reshape(x, shape)
    return graph.emit("Transpose", [x], x.dtype, shape, perm=list(order))


def swap_last(x: Tensor) -> Tensor:
    return transpose(x, [*range(x.rank - 2), x.rank - 1, x.rank - 2])


def unsqueeze(x: Tensor, *axes: int) -> Tensor:
    """Adds axes of size 1 at these places in the result."""
    graph = graph_of("unsqueeze", x)
    rank = x.rank + len(axes)
    places = {axis % rank for axis in axes if -rank <= axis < rank}
    require("unsqueeze", len(places) == len(axes) > 0, f"it cannot add the axes {list(axes)}", x)
    old = iter(x.shape)
    shape = tuple(1 if axis in places else next(old) for axis in range(rank))
    if graph.model.is_trusted:
        return graph.emit("Unsqueeze", [x, graph.constant(sorted(places))], x.dtype, shape)
    if before_reshapes(x) is not x:
        return reshape(x, shape)
    return replace(
        graph.emit("Unsqueeze", [x, graph.constant(sorted(places))], x.dtype, shape), origin=Reshaped(x)
    )


def squeeze(x: Tensor, *axes: int) -> Tensor:
    """Drops these axes, which must have size 1, or else all that have."""
    graph_of("squeeze", x)
    dropped = {axis_of("squeeze", x, axis) for axis in axes} or {i for i, n in enumerate(x.shape) if n == 1}
    fits = all(x.shape[axis] == 1 for axis in dropped) and len(dropped) >= len(axes)
    require("squeeze", fits, f"it cannot drop the axes {list(axes)}", x)
    return reshape(x, [dim for axis, dim in enumerate(x.shape) if axis not in dropped])


def stack(parts: Sequence[Tensor], axis: int = 0) -> Tensor:
    """Joins tensors of one shape along a new axis."""
    return concat([unsqueeze(part, axis) for part in _several("stack", parts)], axis)


def _several(op: str, parts: Sequence[Tensor]) -> Sequence[Tensor]:
    if not isinstance(parts, Sequence) or not parts:
        current_graph().refuse(op, "there is nothing to join; it takes a list of tensors")
    return parts


def expand(x: Tensor, shape: Sequence[Dim]) -> Tensor:
    """Repeats axes of size 1."""
    graph, shape = graph_of("expand", x), tuple(shape)
    fits = len(shape) == x.rank and all(old in (1, new) for old, new in zip(x.shape, shape, strict=True))
    require("expand", fits, f"it cannot become {list(shape)}", x)
    if shape == x.shape:
        return x
    # Expand broadcasts, so only the axes that grow need their sizes worked out.
    repeats = [1 if old == new else new for old, new in zip(x.shape, shape, strict=True)]
    return graph.emit("Expand", [x, sizes(repeats)], x.dtype, shape)


def split(x: Tensor, parts: Sequence[int], axis: int = -1) -> list[Tensor]:
    """`x` cut along an axis into pieces of the sizes `parts`."""
    axis = axis_of("split", x, axis)
    fits = sum(parts) == x.shape[axis] and min(parts) >= 0
    require("split", fits, f"the sizes {list(parts)} do not add up to axis {axis}", x)
    if len(parts) == 1:
        return [x]
    types = [(x.dtype, replaced(x.shape, axis, part)) for part in parts]
    pieces = graph_of("split", x).emit_many("Split", [x, x.graph.constant(parts)], types, axis=axis)
    return [replace(piece, origin=SplitPart(x, axis, tuple(parts), i)) for i, piece in enumerate(pieces)]


def concat(parts: Sequence[Tensor], axis: int = -1) -> Tensor:
    """Joins tensors along an axis."""
    first, axis = _several("concat", parts)[0], axis_of("concat", parts[0], axis)
    for part in parts:
        graph_of("concat", part)
        fits = part.dtype == first.dtype and replaced(part.shape, axis, 0) == replaced(first.shape, axis, 0)
        require("concat", fits and part.rank == first.rank, f"they may differ only on axis {axis}", *parts)
    if len(parts) == 1:
        return first
    for part in parts:
        mixed_axis("concat", part, axis)
    if (whole := whole_of(parts, axis)) is not None:
        return whole
    shape = replaced(first.shape, axis, total(part.shape[axis] for part in parts))
    return first.graph.emit("Concat", parts, first.dtype, shape, axis=axis)


def narrow(x: Tensor, axis: int, start: Dim | Tensor, length: Dim) -> Tensor:
    """`length` entries of an axis, from `start`."""
    graph, axis = graph_of("narrow", x), axis_of("narrow", x, axis)
    whole = x.shape[axis]
    is_fixed = isinstance(start, int) and isinstance(length, int) and isinstance(whole, int)
    known = [number for number in (start, length) if isinstance(number, int)]
    is_inside = min(known, default=0) >= 0 and (isinstance(whole, str) or sum(known) <= whole)
    require("narrow", is_inside, f"{start}+{length} is outside the axis", x)
    if isinstance(start, int) and start == 0 and length == whole:
        return x
    mixed_axis("narrow", x, axis)
    first = start if isinstance(start, Tensor) else size(start)
    if isinstance(start, int):
        require_whole_length("narrow", length)
        last = graph.size(start + length) if isinstance(length, int) else graph.size(length) + start
    else:
        last = first + graph.size(length)
    shape = replaced(x.shape, axis, length)
    if is_fixed or graph.model.is_trusted:
        return graph.emit("Slice", [x, first, last, graph.constant([axis])], x.dtype, shape)
    # Slice stops at the end of an axis in silence, and Reshape then fails.
    clamped = replaced(shape, axis, f"at_most_{graph.size(length).value.name}")
    part = graph.emit("Slice", [x, first, last, graph.constant([axis])], x.dtype, clamped)
    with graph.scope(f"{graph.place}/narrow runs past the end of its axis"):
        return graph.emit("Reshape", [part, sizes(shape)], x.dtype, shape, allowzero=1)


def tail(x: Tensor, axis: int, length: Dim) -> Tensor:
    """The last `length` entries of an axis."""
    graph = graph_of("tail", x)
    end = graph.size(x.shape[axis])
    inputs = [x, end - graph.size(length), end, graph.constant([axis])]
    return graph.emit("Slice", inputs, x.dtype, replaced(x.shape, axis, length))


def pad(x: Tensor, axis: int, length: Dim, *, before: int = 0, value: float = 0) -> Tensor:
    """Lengthens an axis to `length`, with `before` of the new entries in front."""
    graph, axis = graph_of("pad", x), axis_of("pad", x, axis)
    old = x.shape[axis]
    if old == length and not before:
        return x
    mixed_axis("pad", x, axis)
    require_whole_length("pad", length)
    require("pad", before >= 0, "`before` cannot be negative", x)
    # Every axis gets its amounts: after a Transpose, onnxruntime's optimizer overlooks a Pad's `axes`.
    leading = [before * (other == axis) for other in range(x.rank)] + [0] * axis
    trailing = [0] * (x.rank - axis - 1)
    if isinstance(old, int) and isinstance(length, int):
        require("pad", length >= old + before, f"axis {axis} is already longer than {length}", x)
        amounts = graph.constant([*leading, length - old - before, *trailing])
    else:
        parts = [graph.constant(leading), graph.size(length) - graph.size(old) - before]
        amounts = concat([*parts, graph.constant(trailing)] if trailing else parts)
    inputs = [x, amounts, graph.constant(value, x.dtype)]
    return graph.emit("Pad", inputs, x.dtype, replaced(x.shape, axis, length))


def take(x: Tensor, indices: Tensor, axis: int = 1) -> Tensor:
    """From each row of x [batch, ...], its own entries `indices` [batch, n] of an axis."""
    graph, axis = require_type("take", indices, dtypes=INTEGERS, rank=2), mixed_axis("take", x, axis)
    require("take", axis > 0 and x.shape[0] == indices.shape[0], "they must share a batch axis", x, indices)
    shape = replaced(x.shape, axis, indices.shape[1])
    if x.rank > 2:
        indices = expand(unsqueeze(indices, *(other for other in range(1, x.rank) if other != axis)), shape)
    return graph.emit("GatherElements", [x, indices], x.dtype, shape, axis=axis)


def gather(x: Tensor, indices: Tensor, axis: int = 0) -> Tensor:
    """The entries `indices` of an axis, which the axes of `indices` replace, as in `numpy.take`."""
    graph, axis = require_type("gather", indices, dtypes=INTEGERS), mixed_axis("gather", x, axis)
    count, known = x.shape[axis], indices.value.const_value
    if isinstance(count, int) and known is not None and indices.value.name not in graph.inputs:
        is_inside = bool(((-count <= known.numpy()) & (known.numpy() < count)).all())
        require("gather", is_inside, f"an index is outside axis {axis}", x)
    shape = (*x.shape[:axis], *indices.shape, *x.shape[axis + 1 :])
    return graph.emit("Gather", [x, indices], x.dtype, shape, axis=axis)


def split_heads(x: Tensor, heads: int) -> Tensor:
    """[batch, seq, heads * head_dim] to [batch, heads, seq, head_dim]."""
    width = fixed("split_heads", x, -1)
    require("split_heads", x.rank == 3, "it takes [batch, seq, channels]", x)
    require("split_heads", heads > 0 and width % heads == 0, f"{width} does not divide into {heads} heads", x)
    parted = reshape(x, (*x.shape[:2], heads, width // heads))
    return replace(transpose(parted, (0, 2, 1, 3)), origin=SplitHeads(x))


def merge_heads(x: Tensor) -> Tensor:
    """The inverse of `split_heads`. Straight after it, neither emits a node."""
    graph_of("merge_heads", x)
    require("merge_heads", x.rank == 4, "it takes [batch, heads, seq, head_dim]", x)
    if (merged := before_split_heads(x)) is not None:
        return merged
    batch, heads, seq, head_dim = x.shape
    return reshape(transpose(x, (0, 2, 1, 3)), (batch, seq, product([heads, head_dim])))


def sizes(dims: Sequence[Dim]) -> Tensor:
    graph = current_graph()
    if all(isinstance(dim, int) for dim in dims):
        return graph.constant([int(dim) for dim in dims])
    return concat([graph.constant([dim]) if isinstance(dim, int) else graph.size(dim) for dim in dims])


def _scalar(x: Tensor) -> Tensor:
    return x.graph.emit("Squeeze", [x], x.dtype, ())


def _range(start: Tensor, stop: Tensor, length: Dim) -> Tensor:
    return start.graph.emit(
        "Range", [_scalar(start), _scalar(stop), start.graph.constant(1)], INT64, (length,)
    )
