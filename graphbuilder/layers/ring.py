"""Ring attention: no rank ever holds all of K and V."""

from functools import partial

from graphbuilder import ops
from graphbuilder.core.annotations import Lowering
from graphbuilder.core.sharding import Mesh, ring_count, ring_member, ring_position
from graphbuilder.layers.strategies import AttentionCall
from graphbuilder.layers.tokens import Tokens
from graphbuilder.ops.collectives import fold_around_ring
from graphbuilder.ops.partial import (
    Keys,
    asking_queries,
    finished,
    for_every_query,
    merge_partials,
    merge_stacked,
    nothing_seen,
    partial_attention,
    unless_decoding,
)
from graphbuilder.ops.shapes import size_on_device
from graphbuilder.tracing.graph import current_graph
from graphbuilder.tracing.tensor import Tensor

# In zigzag order, a rank's token number i comes before any other rank's token number i + 2.
_CAUSAL_LEAD = 1


def ring(call: AttentionCall, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    """The step's K and V pass around the ring, each block travelling while the one before is attended to."""
    graph, tokens = current_graph(), call.tokens
    mesh, sizes = graph.mesh, [int(x.shape[3]) for x in (k, v)]
    positions = _within_step(tokens, tokens.member_positions(mesh.index("ring")))
    why = "blocks of K and V are attended to in tiles, and merged by their log-sum-exp"
    graph.facts.lowerings.append(
        Lowering(
            layer=graph.place,
            chosen="ring",
            why=why,
            reach=call.mask.farthest,
            chosen_keys=call.mask.chosen_keys,
        )
    )
    if call.rotary:
        q, k = (ops.rotary(x, positions, call.rotary) for x in (q, k))
    attend = partial(
        partial_attention,
        reach=call.mask.reach,
        scale=call.scale or sizes[0] ** -0.5,
        softcap=call.softcap,
        mods=call.mods,
    )

    def attend_to_block(block: Tensor, member: Tensor, so_far: Tensor) -> Tensor:
        held = ops.narrow(tokens.member_positions(member), 1, 0, block.shape[2])
        block_k, block_v = ops.split(block, sizes)
        chosen = _slots(call.mask.chosen, member, ring_count(tokens.past, member, mesh.ring))
        keys = Keys(block_k, block_v, held, held < tokens.end, chosen)
        return merge_partials(
            so_far, attend(q, positions, keys, lead=_CAUSAL_LEAD if call.mask.causal else None)
        )

    block = ops.concat([k, v])
    if call.cache:
        block = ops.cast(block, call.cache.dtype)
        start = _attend_to_past(call, attend, q, *ops.split(block, sizes))
        block = ops.narrow(block, 2, 0, unless_decoding(tokens.seq, tokens.per_member))
    else:
        start = nothing_seen(q, sizes[1])
    merged = fold_around_ring(attend_to_block, start, block, mesh.group("ring"))
    return ops.cast(finished(merged, call.sinks), q.dtype)


def _attend_to_past(
    call: AttentionCall, attend: "partial[Tensor]", q: Tensor, k: Tensor, v: Tensor
) -> Tensor:
    """Writes the cache. Cached tokens stay where they are: the queries, which are fewer, go to them.

    In decode the new token counts as cached, which spares it the trip around the ring.
    """
    cache, tokens, mesh = call.cache, call.tokens, q.graph.mesh
    assert cache is not None and tokens.step is not None
    me, members, group = mesh.index("ring"), mesh.ring, mesh.group("ring")
    cached_k, cached_v = cache.write(k, v)
    positions = ops.unsqueeze(ring_position(ops.arange(cache.capacity), me, members), 0)
    evicted = ops.constant([[0]])
    if cache.step.evicted is not None:
        evicted = ops.unsqueeze(cache.step.evicted, 1)
        positions = positions + evicted
    end = ops.where(size_on_device(tokens.seq) > 1, tokens.past, tokens.end)
    asking = asking_queries(tokens.step.total, tokens.seq, tokens.per_member)

    def everyones(x: Tensor) -> Tensor:
        return ops.all_gather(ops.narrow(x, 2, 0, asking), group, axis=2)

    chosen = None if call.mask.chosen is None else everyones(call.mask.chosen)
    chosen = _slots(chosen, me, evicted.divide_towards_zero(members))
    keys = Keys(cached_k, cached_v, positions, positions < end, chosen)
    answers = attend(
        everyones(q), _within_step(tokens, tokens.first_positions_of_all_members(asking)), keys, lead=None
    )

    batch, heads, _, width = answers.shape
    by_member = ops.transpose(ops.reshape(answers, (batch, heads, members, asking, width)), (2, 0, 1, 3, 4))
    mine = ops.all_to_all(by_member, group, [1] * members, [1] * members)
    return for_every_query(merge_stacked(mine), tokens.per_member)


def _slots(chosen: Tensor | None, member: Tensor | int, skipped: Tensor) -> Tensor | None:
    """Where chosen positions lie among a member's tokens after the first `skipped` [batch, 1], or below 0."""
    if chosen is None:
        return None
    ring = chosen.graph.mesh.ring
    is_held = (chosen >= 0) & ops.equal(ring_member(chosen, ring), member)
    return ops.where(is_held, chosen.divide_towards_zero(ring) - ops.unsqueeze(skipped, 2, 3), -1)


def _within_step(tokens: Tokens, positions: Tensor) -> Tensor:
    """The positions, with a rank's padding at the step's last, so that it stays inside any table."""
    return ops.minimum(positions, tokens.past + size_on_device(tokens.seq) - 1)


def ring_step(step: ops.Step, mesh: Mesh) -> ops.Step:
    """The step as this rank's part of the cache sees it."""
    member, members = mesh.index("ring"), mesh.ring
    if members == 1:
        return step
    past = ring_count(step.past, member, members)
    return ops.Step(past, ring_count(step.past + step.lengths, member, members) - past, step.total)
