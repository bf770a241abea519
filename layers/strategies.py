"""How attention's core, (q, k, v) to output, reaches the keys that other ranks hold."""

from dataclasses import dataclass, replace
from typing import Any

from graphbuilder import ops
from graphbuilder.core.dims import product
from graphbuilder.core.sharding import Heads
from graphbuilder.core.specs import AttentionSpec
from graphbuilder.core.tensor import Tensor
from graphbuilder.layers.tokens import Tokens


@dataclass(frozen=True)
class Core:
    """What every strategy needs of a layer. `dense` is its mask input, cut to this rank's heads."""

    spec: AttentionSpec
    tokens: Tokens
    rotary: ops.RotaryTable | None
    cache: ops.KVCache | None
    dense: Tensor | None

    @property
    def mask(self) -> ops.Mask:
        lengths = None if self.cache or self.spec.causal else self.tokens.lengths
        return ops.Mask(
            causal=self.spec.causal, window=self.spec.window, key_lengths=lengths, dense=self.dense
        )

    @property
    def options(self) -> dict[str, Any]:
        return {
            "scale": self.spec.scale,
            "softcap": self.spec.softcap,
            "rotary": self.rotary,
            "cache": self.cache,
        }


def local(core: Core, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    """All the step's tokens are here."""
    return ops.attention(q, k, v, core.mask, **core.options)


def patch(core: Core, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    """Gathers every rank's K and V in one collective, and attends this rank's queries to them."""
    tokens, kv_heads = core.tokens, int(k.shape[1])
    if core.rotary:
        q, k = (ops.rotary(x, tokens.positions(), core.rotary) for x in (q, k))
    both = tokens.join(ops.concat([ops.merge_heads(k), ops.merge_heads(v)]))
    k, v = (ops.split_heads(x, kv_heads) for x in ops.split(both, [kv_heads * core.spec.head_dim] * 2))
    dense = None if core.dense is None else tokens.split(core.dense, 2)
    mask = replace(core.mask, query_offset=tokens.first_in_block, dense=dense)
    return ops.attention(q, k, v, mask, **{**core.options, "rotary": None})


def to_heads(tokens: Tokens, plan: list[Heads], q: Tensor, k: Tensor, v: Tensor) -> list[Tensor]:
    """Ulysses' first exchange: from my tokens and all heads to the block's tokens and my heads."""
    mesh = q.graph.mesh
    batch, _, length, head_dim = q.shape

    def heads_of(x: Tensor, share: range, first: range) -> Tensor:
        width = int(head_dim)
        return ops.narrow(ops.merge_heads(x), 2, (share.start - first.start) * width, len(share) * width)

    parts = [
        part
        for heads in plan
        for part in (
            heads_of(q, heads.query, plan[0].query),
            *(heads_of(x, heads.kv, plan[0].kv) for x in (k, v)),
        )
    ]
    counts = [len(heads.query) + 2 * len(heads.kv) for heads in plan]
    mine, count = plan[mesh.index("ulysses")], counts[mesh.index("ulysses")]
    by_head = ops.transpose(ops.reshape(ops.concat(parts), (batch, length, -1, head_dim)), (2, 0, 1, 3))
    arrived = ops.all_to_all(by_head, mesh.group("ulysses"), counts, [count] * len(plan))
    by_token = ops.transpose(
        ops.reshape(arrived, (len(plan), count, batch, length, head_dim)), (2, 0, 3, 1, 4)
    )
    block = ops.reshape(by_token, (batch, tokens.block, -1))
    if mesh.ring == 1:
        block = ops.narrow(block, 1, 0, tokens.seq)
    heads = [len(mine.query), len(mine.kv), len(mine.kv)]
    return list(map(ops.split_heads, ops.split(block, [n * int(head_dim) for n in heads]), heads))


def to_tokens(tokens: Tokens, plan: list[Heads], attended: Tensor) -> Tensor:
    """Ulysses' second exchange, which undoes the first."""
    batch, heads, _, head_dim = attended.shape
    ranks, length = len(plan), tokens.local
    block = ops.pad(ops.merge_heads(attended), 1, tokens.block)
    by_rank = ops.transpose(ops.reshape(block, (batch, ranks, length, heads, head_dim)), (1, 3, 0, 2, 4))
    arrived = ops.all_to_all(
        ops.reshape(by_rank, (product([ranks, heads]), batch, length, head_dim)),
        attended.graph.mesh.group("ulysses"),
        [int(heads)] * ranks,
        [len(member.query) for member in plan],
    )
    merged = ops.reshape(ops.transpose(arrived, (1, 2, 0, 3)), (batch, length, -1))
    return ops.split_heads(merged, int(arrived.shape[0]))
