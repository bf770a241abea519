"""The rules for the ops that work along the split axis itself: attention, and those that move its tokens.

Each takes a node and the layout of its first split input. It gives its results' shares, or raises
`CannotSplitError`.
"""

from dataclasses import replace

from graphbuilder import ops
from graphbuilder.core.sharding import deal_heads
from graphbuilder.imported.axes import start_of_cut
from graphbuilder.imported.graph import Node
from graphbuilder.imported.layout import Layout
from graphbuilder.imported.placements import LocalShard, Placements
from graphbuilder.imported.redistribute import ShardedTokens
from graphbuilder.layers import strategies
from graphbuilder.layers.attention_core import strategy_for
from graphbuilder.layers.strategies import AttentionCall
from graphbuilder.ops.mods import Mods


class CannotSplitError(Exception):
    """A node needs its input whole. The message says why."""


def reshape(placements: Placements, node: Node, layout: Layout) -> list[LocalShard]:
    if not (placements.source.knows(node.x) and placements.source.knows(node.y)):
        raise CannotSplitError("its shape does not follow from the inputs' sizes")
    if (new := layout.reshaped(node.x.sizes, node.y.sizes)) is None:
        raise CannotSplitError("it spreads the split axis over several")
    return [
        LocalShard(
            placements.emitter.reshape(placements.shard(node.x, layout), placements.local_shape(node.y, new)),
            new,
        )
    ]


def concat(placements: Placements, node: Node, layout: Layout) -> list[LocalShard]:
    axis, parts = layout.axis, []
    if axis != node.axis(0) or not all(map(placements.source.knows, (*node.operands, node.y))):
        raise CannotSplitError("its shape does not follow from the inputs' sizes")
    for value in node.operands:
        own = share.layout if (share := placements.computed.get(value)) else None
        is_usable = own and own.axis == axis and own.repeats == 1
        parts.append(own if own and is_usable else Layout.even(axis, value.sizes[axis]))
    joined = ops.concat(list(map(placements.shard, node.operands, parts)), axis)
    return [LocalShard(joined, Layout(axis, tuple(segment for part in parts for segment in part.segments)))]


def cut(placements: Placements, node: Node, layout: Layout) -> list[LocalShard]:
    """A Split or a Slice that parts what a Concat has joined."""
    results, dim = [], placements.emitter.dim
    for y in filter(None, node.outputs):
        start = start_of_cut(node, y, layout.axis)
        found = None if start is None or not y.shape else layout.cut(start, y.shape[layout.axis])
        if not (found and found[1].segments):
            raise CannotSplitError("it cuts through the ranks' shares")
        before, own = (dim(each.share(placements.ranks)) for each in found)
        results.append(
            LocalShard(ops.narrow(placements.shard(node.x, layout), layout.axis, before, own), found[1])
        )
    return results


def attend(placements: Placements, node: Node, layout: Layout) -> list[LocalShard]:
    """Self attention goes to the mesh's strategy. Keys that every rank has whole need none."""
    (q, k, v), mesh, options = node.operands[:3], placements.mesh, node.attributes
    layout = share.layout if (share := placements.computed.get(q)) else Layout.even(2, q.sizes[2])
    if layout.axis != 2 or q.sizes[2] == 1:
        raise CannotSplitError("it has a single query" if layout.axis == 2 else "its channels are split")
    queries = placements.shard(q, layout)
    tokens, (heads, kv_heads) = (
        ShardedTokens(placements.emitter, layout, queries.shape[0]),
        (q.sizes[1], k.sizes[1]),
    )
    mask = ops.Mask(causal=options["causal"], dense=placements.optional(node.inputs[3]))
    is_masked = mask.causal or mask.dense is not None
    has_split_keys = k.sizes[2] == q.sizes[2] and (k in placements.computed or q not in placements.computed)
    # The ring takes no dense mask, and Ulysses needs a head for each rank.
    keeps_strategy = has_split_keys and mesh.patch == 1 and heads >= mesh.ulysses
    keeps_strategy &= not (is_masked and mesh.ring > 1)
    if mask.causal and not keeps_strategy:
        mask = ops.Mask(dense=mask.bias(tokens.seq, placements.emitter.dim(k.sizes[2])))
    call = AttentionCall(tokens, mask, Mods(), options["scale"], options["softcap"])
    if not has_split_keys:
        placements.reason = placements.reason.replace(why="its keys are not the same tokens as its queries")
        call = replace(call, mask=ops.Mask(dense=None if mask.dense is None else tokens.split(mask.dense, 2)))
        return [
            LocalShard(
                strategies.local(call, queries, placements.replicate(k), placements.replicate(v)), layout
            )
        ]
    strategy: strategies.Strategy = strategies.patch
    if keeps_strategy:
        plan = deal_heads(int(heads), int(kv_heads), mesh.ulysses)
        strategy, own = strategy_for(mesh, plan), plan[mesh.index("ulysses")].query
        if mesh.ulysses > 1 and mask.dense is not None and mask.dense.shape[1] != 1:
            call = replace(call, mask=replace(mask, dense=ops.narrow(mask.dense, 1, own.start, len(own))))
    return [
        LocalShard(strategy(call, queries, placements.shard(k, layout), placements.shard(v, layout)), layout)
    ]
