"""One rule for each op: along which axes it treats every entry alone.

A rule takes a node and an axis of its results. It gives the axis of each input that runs along with that one,
with None for an input that is needed whole. If the op mixes that axis, it gives None.
"""

from collections.abc import Callable, Sequence

from graphbuilder.core.graphs import ELEMENTWISE
from graphbuilder.core.target import MICROSOFT
from graphbuilder.imported.graph import (
    ALL_REDUCE,
    ATTEND,
    SPLIT_RMS_NORM,
    ImportedGraph,
    Node,
    Value,
)
from graphbuilder.imported.op_formulas import slice_bound
from graphbuilder.imported.sizes import Size, total

InputAxes = Sequence[int | None]
Rule = Callable[[Node, int], InputAxes | None]

_REDUCTIONS = ("L1", "L2", "LogSum", "LogSumExp", "Max", "Mean", "Min", "Prod", "Sum", "SumSquare")


def input_axes(graph: ImportedGraph, node: Node, axis: int) -> InputAxes | None:
    """What the node's rule says, if it has one and knows enough of the shapes."""
    values = (*node.operands, *filter(None, node.outputs))
    if node.op not in RULES or any(value.shape is None for value in values):
        return None
    if node.op == "Expand" and not graph.knows(node.y):
        return None
    axes = RULES[node.op](node, axis)
    return None if axes is None else [*axes, *[None] * len(node.inputs)][: len(node.inputs)]


def start_of_cut(node: Node, result: Value, axis: int) -> Size | None:
    """Where a result of a Split or a Slice starts, if the node takes adjacent entries of only this axis."""
    if node.op == "Split" and node.axis(0) == axis and all(y and y.shape for y in node.outputs):
        return total(y.sizes[axis] for y in node.outputs[: node.outputs.index(result)] if y)
    if node.op != "Slice" or _listed_axes(node, 3, node.x.rank) != {axis}:
        return None
    starts, steps = node.operands[1].contents, node.input(4)
    is_plain = (
        starts
        and (starts[0].is_nonnegative or starts[0].is_negative)
        and (not steps or steps.integers == [1])
    )
    return slice_bound(starts[0], node.x.sizes[axis]) if starts and is_plain else None


def _aligned(value: Value | None, from_end: int) -> int | None:
    """The axis that broadcasting lines up, unless the value has only one entry there."""
    axis = value.rank - from_end if value else -1
    return axis if value and axis >= 0 and value.sizes[axis] != 1 else None


def _listed_axes(node: Node, index: int, rank: int) -> set[int] | None:
    listed = value.integers if (value := node.input(index)) else None
    return {axis % rank for axis in listed} if listed else None


def _elementwise(node: Node, axis: int) -> InputAxes:
    return [_aligned(value, node.y.rank - axis) for value in node.inputs]


def _rounding(node: Node, axis: int) -> InputAxes | None:
    """QuantizeLinear and its inverse, with one scale in all."""
    return [axis] if all(size == 1 for size in node.operands[1].sizes) else None


def _expand(node: Node, axis: int) -> InputAxes:
    return [_aligned(node.x, node.y.rank - axis)]


def _transpose(node: Node, axis: int) -> InputAxes:
    return [node.attributes.get("perm", range(node.x.rank)[::-1])[axis]]


def _unsqueeze(node: Node, axis: int) -> InputAxes | None:
    added = _listed_axes(node, 1, node.y.rank)
    return None if added is None or axis in added else [axis - sum(other < axis for other in added)]


def _squeeze(node: Node, axis: int) -> InputAxes | None:
    dropped = _listed_axes(node, 1, node.x.rank)
    return None if dropped is None else [sorted(set(range(node.x.rank)) - dropped)[axis]]


def _reduce(node: Node, axis: int) -> InputAxes | None:
    if not node.attributes.get("keepdims", 1):
        return _squeeze(node, axis)
    reduced = _listed_axes(node, 1, node.x.rank)
    return None if reduced is None or axis in reduced else [axis]


def _across_one_axis(default: int) -> Rule:
    return lambda node, axis: None if axis == node.axis(default) else [axis]


def _concat(node: Node, axis: int) -> InputAxes | None:
    return None if axis == node.axis(0) else [axis] * len(node.inputs)


def _slice(node: Node, axis: int) -> InputAxes | None:
    cut = _listed_axes(node, 3, node.x.rank)
    return None if cut is None or axis in cut else [axis]


def _pad(node: Node, axis: int) -> InputAxes | None:
    pads = amounts.integers if (amounts := node.input(1)) and not node.input(3) else None
    return [axis] if pads and pads[axis] == pads[node.x.rank + axis] == 0 else None


def _norm(node: Node, axis: int) -> InputAxes | None:
    return _elementwise(node, axis) if axis < node.axis(-1) else None


def _projection(node: Node, axis: int) -> InputAxes | None:
    return [axis] if axis < node.y.rank - 1 else None


def _matmul(node: Node, axis: int) -> InputAxes | None:
    (a, b), from_end = node.operands, node.y.rank - axis
    if min(a.rank, b.rank) < 2:
        return None
    return {1: [None, b.rank - 1], 2: [a.rank - 2, None]}.get(from_end) or _elementwise(node, axis)


def _gather(node: Node, axis: int) -> InputAxes:
    taken, added = node.axis(0), node.operands[1].rank
    if taken <= axis < taken + added:
        return [None, axis - taken]
    return [axis if axis < taken else axis - added + 1, None]


def _scatter_nd(node: Node, axis: int) -> InputAxes | None:
    indices = node.operands[1]
    depth = indices.sizes[-1]
    return [axis, None, axis - int(depth) + indices.rank - 1] if depth.is_Integer and axis >= depth else None


def _batch(node: Node, axis: int) -> InputAxes | None:
    return [0] if axis == 0 else None


def _batch_norm(node: Node, axis: int) -> InputAxes | None:
    return None if axis == 1 or node.attributes.get("training_mode") else [axis]


def _rotary(node: Node, axis: int) -> InputAxes | None:
    """Its tables are [batch, tokens, pairs], unless positions [batch, tokens] look them up."""
    if node.x.rank == 4 and axis == 1:
        return [axis] if not node.attributes.get("num_heads") else None
    own = {0: 0, node.x.rank - 2: 1}.get(axis)
    return None if own is None else [axis, None, None, own] if node.input(3) else [axis, own, own]


def _attend(node: Node, axis: int) -> InputAxes | None:
    q, k, _, mask = node.inputs
    if axis > 1 or not (q and k) or k.sizes[axis] not in (1, q.sizes[axis]):
        return None
    return [axis, *[_aligned(k, 4 - axis)] * 2, _aligned(mask, 4 - axis)]


RULES: dict[str, Rule] = {
    **dict.fromkeys((*ELEMENTWISE, ALL_REDUCE), _elementwise),
    **{f"{MICROSOFT}.{op}": _elementwise for op in ("BiasGelu", "FastGelu", "Gelu", "QuickGelu")},
    **{f"Reduce{kind}": _reduce for kind in _REDUCTIONS},
    **dict.fromkeys(("LayerNormalization", "RMSNormalization", "SimplifiedLayerNormalization"), _norm),
    **{f"{MICROSOFT}.Skip{kind}LayerNormalization": _norm for kind in ("", "Simplified")},
    **dict.fromkeys(("Softmax", "LogSoftmax", "LpNormalization"), _across_one_axis(-1)),
    **dict.fromkeys(("Conv", "ConvTranspose", "GroupNormalization", "InstanceNormalization"), _batch),
    **dict.fromkeys(("QuantizeLinear", "DequantizeLinear"), _rounding),
    f"{MICROSOFT}.MatMulNBits": _projection,
    ATTEND: _attend,
    SPLIT_RMS_NORM: _norm,
    "BatchNormalization": _batch_norm,
    "Concat": _concat,
    "Expand": _expand,
    "Gather": _gather,
    "MatMul": _matmul,
    "Pad": _pad,
    "RotaryEmbedding": _rotary,
    "ScatterND": _scatter_nd,
    "Slice": _slice,
    "Split": _across_one_axis(0),
    "Squeeze": _squeeze,
    "Transpose": _transpose,
    "Unsqueeze": _unsqueeze,
}
