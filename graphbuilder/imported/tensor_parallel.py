"""Splits a graph's heads and MLPs over the tensor-parallel ranks, as Megatron does.

Each projection is tried as the end of a block. It would take only a rank's own input channels, and sum over
the ranks. Those channels are followed back, through attention or an activation, to the columns of the
projections that made them. It stays an end if that splits something, and nothing else still needs that
something whole.
"""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray

from graphbuilder.core.sharding import Mesh, split_evenly
from graphbuilder.imported.axes import input_axes, start_of_cut
from graphbuilder.imported.graph import ALL_REDUCE, ATTEND, SPLIT_RMS_NORM, ImportedGraph, Node, Part, Value
from graphbuilder.imported.sizes import Sizes, product, with_size
from graphbuilder.quantization.formats import GRID

_NOBODY = -1
# No block is so many nodes deep.
_DEEPEST = 100


@dataclass(frozen=True)
class Shard:
    """A placement along an axis, with the rank that owns each entry.

    It is the same on every rank, so all decide alike.
    """

    axis: int
    owners: tuple[int, ...]

    @staticmethod
    def of(axis: int, owners: NDArray[np.int64]) -> "Shard":
        return Shard(axis, tuple(owners.tolist()))

    @staticmethod
    def evenly(axis: int, count: int, ranks: int, unit: int = 1) -> "Shard":
        sizes = [len(share) * unit for share in split_evenly(count // unit, ranks)]
        return Shard.of(axis, np.repeat(range(ranks), sizes))

    def part(self, rank: int) -> Part:
        edges = np.flatnonzero(np.diff(np.equal(self.owners, rank), prepend=False, append=False))
        return Part(self.axis, tuple(range(start, stop) for start, stop in edges.reshape(-1, 2).tolist()))


def split_by_tensor(graph: ImportedGraph, mesh: Mesh) -> tuple[ImportedGraph, set[Node]]:
    """This rank's graph, and the nodes of the whole one that were split."""
    heads = _follow_heads(graph, mesh.tp)
    ends = {node: shard for node in graph.nodes if (shard := _shard_of_inputs(node, heads, mesh.tp))}
    while True:
        rewrite = _Rewrite(graph, mesh, ends)
        result = graph.with_nodes(rewrite.nodes)
        whole = set(result.nodes)
        wasteful = [end for end, split in rewrite.blocks.items() if split & whole]
        if not wasteful:
            return result, set(rewrite.blocks).union(*rewrite.blocks.values())
        ends = {node: shard for node, shard in ends.items() if node not in wasteful}


def _even_channels(axis: int, count: int, ranks: int) -> Shard:
    """Cut where quantized blocks end, if there are enough of them."""
    return Shard.evenly(axis, count, ranks, GRID if count % (GRID * ranks) == 0 else 1)


def _shard_of_inputs(node: Node, heads: Mapping[Value, Shard], ranks: int) -> Shard | None:
    if not (node.matrix and node.x.rank and node.y.shape and node.x.sizes[-1] == node.matrix.sizes[0]):
        return None
    last, count = node.x.rank - 1, int(node.matrix.sizes[0])
    if (shard := heads.get(node.x)) and shard.axis == last:
        return shard
    return _even_channels(last, count, ranks) if count >= ranks else None


def _follow_heads(graph: ImportedGraph, ranks: int) -> dict[Value, Shard]:
    """Where the heads of each attention lie in the values that follow it."""
    shards: dict[Value, Shard] = {}
    for node in graph.nodes:
        held = [(index, shards[value]) for index, value in enumerate(node.inputs) if value in shards]
        if node.op == ATTEND:
            heads, kv_heads = (int(value.sizes[1]) for value in node.operands[:2])
            group = heads // kv_heads if kv_heads > 1 else 1
            shard = Shard.evenly(1, heads, ranks, group) if heads // group >= ranks else None
        else:
            shard = _carried_on(graph, node, *held[0], ranks) if held and not node.matrix else None
        shards |= dict.fromkeys(filter(None, node.outputs), shard) if shard else {}
    return shards


def _carried_on(graph: ImportedGraph, node: Node, index: int, shard: Shard, ranks: int) -> Shard | None:
    """The shard of a node's results, if its input `index` has this one."""
    if node.op == "Reshape":
        return _reshaped(shard, node.x.sizes, node.y.sizes)
    for axis in range(node.y.rank):
        if (axes := input_axes(graph, node, axis)) and axes[index] == shard.axis:
            return replace(shard, axis=axis)
    if node.op != "Concat" or not node.y.shape or not node.y.shape[shard.axis].is_Integer:
        return None
    parts = [_even_channels(shard.axis, int(value.sizes[shard.axis]), ranks) for value in node.operands]
    parts[index] = shard
    return Shard(shard.axis, sum((part.owners for part in parts), ()))


def _reshaped(shard: Shard, shape: Sizes, new: Sizes) -> Shard | None:
    """The same shard after a reshape, if it still lies along one axis."""

    def cuts(sizes: Sizes) -> dict[object, int]:
        return {product(sizes[:axis]): axis for axis in range(len(sizes) + 1)}

    # The fewest axes around the sharded one that hold the same entries in both shapes.
    old_cuts, new_cuts = cuts(shape), cuts(new)
    common = [(axis, new_cuts[size]) for size, axis in old_cuts.items() if size in new_cuts]
    before, after = [c for c in common if c[0] <= shard.axis], [c for c in common if c[0] > shard.axis]
    if not (before and after):
        return None
    (start, new_start), (stop, new_stop) = before[-1], after[0]
    if not all(size.is_Integer for size in (*shape[start:stop], *new[new_start:new_stop])):
        return None
    along = np.reshape(shard.owners, [-1 if axis == shard.axis else 1 for axis in range(start, stop)])
    owners = np.broadcast_to(along, tuple(map(int, shape[start:stop])))
    owners = owners.reshape(tuple(map(int, new[new_start:new_stop])))
    for axis in range(owners.ndim):
        rows = np.moveaxis(owners, axis, -1).reshape(-1, owners.shape[axis])
        if (rows == rows[0]).all():
            return Shard.of(new_start + axis, rows[0])
    return None


class _Rewrite:
    """One rank's `nodes`, with a block ending at each of `ends` that has something to split.

    `blocks` has, for each such end, the projections and attention before it that are split.
    """

    def __init__(self, graph: ImportedGraph, mesh: Mesh, ends: Mapping[Node, Shard]) -> None:
        self._graph, self._rank, self._ranks = graph, mesh.index("tp"), mesh.tp
        self._parts: dict[tuple[Value, Shard], Value] = {}
        self._split_before: dict[Value, set[Node]] = defaultdict(set)
        # New nodes go where the node that they stand for was, so every rank makes its sums in one order.
        self._added: dict[Node | None, list[Node]] = defaultdict(list)
        self.blocks: dict[Node, set[Node]] = {}
        for end, shard in ends.items():
            self._try_end(end, shard)

    @property
    def nodes(self) -> list[Node]:
        def in_order() -> Iterator[Node]:
            yield from self._added[None]
            for node in self._graph.nodes:
                yield from [node] * (node not in self.blocks) + self._added[node]

        return list(in_order())

    def _try_end(self, end: Node, shard: Shard) -> None:
        assert end.matrix is not None
        x = self._part(end.x, shard, _DEEPEST)
        if split := self._split_before[x]:
            self.blocks[end], partial = split, end.y.like(end.y.sizes)
            rows = self._part(end.matrix, replace(shard, axis=0), 0)
            self._added[end][:0] = [
                replace(end, inputs=[x, rows], outputs=[partial]),
                Node(end.name, ALL_REDUCE, [partial], [end.y]),
            ]

    def _part(self, value: Value, shard: Shard, depth: int) -> Value:
        """This rank's entries of a value."""
        if (value, shard) not in self._parts:
            node = self._graph.producers.get(value)
            if value.constant and value.dtype and value.dtype.itemsize >= 1:
                self._parts[value, shard] = replace(self._narrowed(value, shard), constant=value.constant)
            elif not (
                node and depth and node not in self.blocks and self._split(node, value, shard, depth - 1)
            ):
                indices = np.flatnonzero(np.equal(shard.owners, self._rank))
                cut = Node(
                    value.name, "Gather", [value, Value.of_array("", indices)], [], {"axis": shard.axis}
                )
                self._add(node, cut, [value], shard)
        return self._parts[value, shard]

    def _split(self, node: Node, value: Value, shard: Shard, depth: int) -> bool:
        """Adds a node that gives only this rank's entries of `value`, if the op allows that."""
        if (shards := self._shards_of_inputs(node, value, shard)) is None:
            return False
        everyone = set(range(self._ranks))
        for operand, own in zip(node.inputs, shards, strict=False):
            if operand and own and (operand.sizes[own.axis] != len(own.owners) or everyone - set(own.owners)):
                return False
        inputs = [
            self._part(operand, own, depth) if operand and own else operand
            for operand, own in zip(node.inputs, shards, strict=False)
        ]
        new, outputs = replace(node, inputs=inputs), node.outputs
        if start_of_cut(node, value, shard.axis) is not None:
            new, outputs = Node(node.name, "Identity", inputs, []), [value]
        elif node.op == "RMSNormalization" and shard.axis == value.rank - 1:
            new = replace(new, op=SPLIT_RMS_NORM, attributes={**node.attributes, "width": len(shard.owners)})
        self._add(node, new, outputs, shard)
        is_heavy = node.op == ATTEND or (node.matrix and shards[1])
        for result in filter(None, self._added[node][-1].outputs):
            self._split_before[result].update(
                [node] * bool(is_heavy), *(self._split_before[x] for x in new.operands)
            )
        return True

    def _shards_of_inputs(self, node: Node, value: Value, shard: Shard) -> list[Shard | None] | None:
        """The shard of each input that the split node keeps."""
        axis, owners = shard.axis, np.array(shard.owners)
        if node.op == "Reshape":
            own = _reshaped(shard, value.sizes, node.x.sizes) if self._graph.knows(value) else None
            return [own] if own else None
        if axes := input_axes(self._graph, node, axis):
            shards = [None if own is None else replace(shard, axis=own) for own in axes]
            return shards[:1] if node.op == "Expand" else shards
        if not node.inputs or axis >= node.x.rank or not node.x.sizes[axis].is_Integer:
            return None
        if node.op == ATTEND and axis == 1:
            groups, mask = owners.reshape(int(node.operands[1].sizes[1]), -1), node.inputs[3]
            kv = Shard.of(1, groups[:, 0]) if (groups == groups[:, :1]).all() else None
            return [shard, kv, kv, shard if mask and mask.sizes[1] != 1 else None] if kv else None
        if node.op == "RMSNormalization" and node.axis(-1) == axis == value.rank - 1:
            is_plain = _NOBODY not in shard.owners and node.operands[1].rank == 1
            return [shard, replace(shard, axis=0)] if is_plain else None
        if node.op == "Concat" and all(x.rank and x.sizes[axis].is_Integer for x in node.operands):
            ends = np.cumsum([int(x.sizes[axis]) for x in node.operands[:-1]], dtype=int)
            return [Shard.of(axis, own) for own in np.split(owners, ends)]
        if (start := start_of_cut(node, value, axis)) is None or not start.is_Integer:
            return None
        around = (int(start), int(node.x.sizes[axis] - start) - len(owners))
        return [Shard.of(axis, np.pad(owners, around, constant_values=_NOBODY))]

    def _add(self, place: Node | None, node: Node, outputs: Sequence[Value | None], shard: Shard) -> None:
        results = [value and self._narrowed(value, shard) for value in outputs]
        self._parts |= {(old, shard): new for old, new in zip(outputs, results, strict=True) if old and new}
        self._added[place].append(replace(node, outputs=results))

    def _narrowed(self, value: Value, shard: Shard) -> Value:
        shape = with_size(value.sizes, shard.axis, shard.owners.count(self._rank))
        return Value(value.name, value.type, shape, part=shard.part(self._rank))
