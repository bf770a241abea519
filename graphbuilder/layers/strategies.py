"""How attention gets from (q, k, v) to its output when other ranks hold some of the keys."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

from graphbuilder import ops
from graphbuilder.core.dims import product
from graphbuilder.core.sharding import Heads
from graphbuilder.layers.tokens import Tokens
from graphbuilder.ops.mods import Mods
from graphbuilder.tracing.tensor import Tensor


@dataclass(frozen=True)
class AttentionCall:
    """One call of an attention layer, as a strategy receives it. A dense mask is cut to this rank's heads."""

    tokens: Tokens
    mask: ops.Mask
    mods: Mods
    scale: float | None
    softcap: float | None
    sinks: Tensor | None = None
    rotary: ops.RotaryTable | None = None
    cache: ops.KVCache | None = None

    @property
    def options(self) -> dict[str, Any]:
        return {
            "scale": self.scale,
            "softcap": self.softcap,
            "rotary": self.rotary,
            "cache": self.cache,
            "score_mod": self.mods.score_mod,
            "mask_mod": self.mods.mask_mod,
            "first_head": self.mods.first_head,
            "sinks": self.sinks,
        }


Strategy = Callable[[AttentionCall, Tensor, Tensor, Tensor], Tensor]


def local(call: AttentionCall, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    """All the step's tokens are here."""
    return ops.attention(q, k, v, call.mask, **call.options)


def patch(call: AttentionCall, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    """Gathers every rank's K and V in one collective, and attends this rank's queries to them."""
    tokens, kv_heads = call.tokens, int(k.shape[1])
    if call.rotary:
        q, k = (ops.rotary(x, tokens.positions(), call.rotary) for x in (q, k))
    both = tokens.join(ops.concat([ops.merge_heads(k), ops.merge_heads(v)]))
    widths = [kv_heads * int(x.shape[3]) for x in (k, v)]
    k, v = (ops.split_heads(x, kv_heads) for x in ops.split(both, widths))
    dense = None if call.mask.dense is None else tokens.split(call.mask.dense, 2)
    mask = replace(call.mask, query_offset=tokens.first_in_member, dense=dense)
    return ops.attention(q, k, v, mask, **replace(call, rotary=None).options)


def ulysses(
    inner: Strategy, plan: Sequence[Heads], call: AttentionCall, q: Tensor, k: Tensor, v: Tensor
) -> Tensor:
    """Trades tokens for heads, attends by the `inner` strategy, and trades back."""
    if call.mask.chosen is not None:
        call = replace(
            call, mask=replace(call.mask, chosen=_choice_of_my_heads(call.tokens, plan, call.mask.chosen))
        )
    return _to_tokens(call.tokens, plan, inner(call, *_to_heads(call.tokens, plan, q, k, v)))


def _choice_of_my_heads(tokens: Tokens, plan: Sequence[Heads], chosen: Tensor) -> Tensor:
    """What all of a Ulysses group's tokens chose, for the KV heads that this rank attends with."""
    mesh = chosen.graph.mesh
    chosen, mine = ops.all_gather(chosen, mesh.group("ulysses"), 2), plan[mesh.index("ulysses")].kv
    if mesh.ring == 1:
        chosen = ops.narrow(chosen, 2, 0, tokens.seq)
    return chosen if chosen.shape[1] == 1 else ops.narrow(chosen, 1, mine.start - plan[0].kv.start, len(mine))


def _to_heads(tokens: Tokens, plan: Sequence[Heads], q: Tensor, k: Tensor, v: Tensor) -> list[Tensor]:
    """Ulysses' first exchange: from my tokens and all heads to the group's tokens and my heads."""
    mesh = q.graph.mesh
    batch, _, length, _ = q.shape
    head_dim, value_dim = int(q.shape[3]), int(v.shape[3])
    # What is sent is cut into rows of one size.
    row = math.gcd(head_dim, value_dim)

    def widths(heads: Heads) -> list[int]:
        return [len(heads.query) * head_dim, len(heads.kv) * head_dim, len(heads.kv) * value_dim]

    def rows_for(heads: Heads) -> Iterator[int]:
        """Where they lie among the rows of Q, K and V."""
        start, first = 0, plan[0]
        for x, share, origin in (
            (q, heads.query, first.query),
            (k, heads.kv, first.kv),
            (v, heads.kv, first.kv),
        ):
            each = int(x.shape[3]) // row
            yield from range(
                start + (share.start - origin.start) * each, start + (share.stop - origin.start) * each
            )
            start += int(x.shape[1]) * each

    counts = [sum(widths(heads)) // row for heads in plan]
    mine, count = plan[mesh.index("ulysses")], counts[mesh.index("ulysses")]
    rows = ops.reshape(ops.concat([ops.merge_heads(x) for x in (q, k, v)]), (batch, length, -1, row))
    order = ops.constant([index for heads in plan for index in rows_for(heads)])
    by_head = ops.gather(ops.transpose(rows, (2, 0, 1, 3)), order)
    arrived = ops.all_to_all(by_head, mesh.group("ulysses"), counts, [count] * len(plan))
    by_token = ops.transpose(ops.reshape(arrived, (len(plan), count, batch, length, row)), (2, 0, 3, 1, 4))
    whole = ops.reshape(by_token, (batch, tokens.per_member, -1))
    if mesh.ring == 1:
        whole = tokens.without_padding(whole)
    heads = [len(mine.query), len(mine.kv), len(mine.kv)]
    return list(map(ops.split_heads, ops.split(whole, widths(mine)), heads))


def _to_tokens(tokens: Tokens, plan: Sequence[Heads], attended: Tensor) -> Tensor:
    """Ulysses' second exchange, which undoes the first."""
    batch, heads, _, head_dim = attended.shape
    ranks, length = len(plan), tokens.local
    whole = ops.merge_heads(attended)
    if attended.graph.mesh.ring == 1:
        whole = tokens.with_padding(whole)
    by_rank = ops.transpose(ops.reshape(whole, (batch, ranks, length, heads, head_dim)), (1, 3, 0, 2, 4))
    arrived = ops.all_to_all(
        ops.reshape(by_rank, (product([ranks, heads]), batch, length, head_dim)),
        attended.graph.mesh.group("ulysses"),
        [int(heads)] * ranks,
        [len(member.query) for member in plan],
    )
    merged = ops.reshape(ops.transpose(arrived, (1, 2, 0, 3)), (batch, length, -1))
    return ops.split_heads(merged, int(arrived.shape[0]))
