"""Scores keys by an index, and lists the best for each query."""

import math
from collections.abc import Callable
from dataclasses import dataclass

from graphbuilder.core.dims import Dim, product, replaced
from graphbuilder.core.dtypes import FLOAT32, INT64
from graphbuilder.core.regions import Kind
from graphbuilder.core.target import Capability
from graphbuilder.ops.arithmetic import cast, clip, maximum, minimum, reduce_max, reduce_sum, where
from graphbuilder.ops.checks import require, require_type
from graphbuilder.ops.lowerings.primitive import grouped_matmul
from graphbuilder.ops.mods import Mods
from graphbuilder.ops.partial import HIDDEN
from graphbuilder.ops.shapes import concat, gather, iota, pad, reshape, size, size_on_device, take, unsqueeze
from graphbuilder.ops.tiles import over_query_tiles
from graphbuilder.specs.layers import MAX_CHOSEN_KEYS
from graphbuilder.tracing.graph import current_graph
from graphbuilder.tracing.model_scope import ScoreMod
from graphbuilder.tracing.tensor import Tensor
from graphbuilder.util.errors import OptionError

# Makes one key [batch, heads, blocks, size] of each block's keys [batch, heads, blocks, block, size]. It is
# also given the blocks' first positions [batch, blocks].
Pool = Callable[[Tensor, Tensor], Tensor]


@dataclass(frozen=True)
class Index:
    """How each query chooses its keys: the `top_k` blocks of `block` keys that score highest.

    `q` is [batch, heads, tokens, size], and `k`, which is cached, [batch, 1 or kv_heads, tokens, size]. A
    key's score is the sum over the heads of `weights * score_mod(q @ k, head, query, key)`, where `weights`
    is [batch, tokens, heads]. With `per_kv_head`, each KV head chooses by its own share of the heads.

    A block has the score of its best key, or with `pool(keys, starts)` that of the one key which this makes
    of it. A pooled block that is still filling has no score, and is seen besides. The `recent` last blocks,
    the query's own among them, are always in the top k. A tie goes to the earlier block.
    """

    q: Tensor
    k: Tensor
    top_k: int
    weights: Tensor | None = None
    score_mod: ScoreMod | None = None
    block: int = 1
    pool: Pool | None = None
    recent: int = 0
    per_kv_head: bool = False

    def __post_init__(self) -> None:
        q, k, counts = self.q, self.k, (self.top_k, self.block, self.recent + 1)
        for x in (q, k):
            require_type("Index", x, rank=4)
        are_fixed = all(isinstance(dim, int) for x in (q, k) for dim in x.shape[1::2])
        require(
            "Index",
            are_fixed and q.shape[::2] == k.shape[::2],
            "q and k need the same batch and tokens",
            q,
            k,
        )
        are_counts = (
            all(isinstance(count, int) and count > 0 for count in counts) and self.recent <= self.top_k
        )
        require(
            "Index", are_counts, "top_k and block are whole numbers from 1, and recent from 0 to top_k", q
        )
        fits = self.top_k * self.block <= MAX_CHOSEN_KEYS
        require("Index", fits, f"top_k x block is past the limit of {MAX_CHOSEN_KEYS}", q)
        if self.weights is not None:
            fits = isinstance(self.weights, Tensor) and self.weights.shape == (*q.shape[::2], q.shape[1])
            require("Index", fits, "the weights must be [batch, tokens, heads]", q, self.weights)


def with_pooled_keys(index: Index, new: Tensor, past: Tensor, earlier: Tensor | None) -> Tensor:
    """The step's index keys as they are cached: the slot of a block's last token holds the block's key.

    The other slots keep their own, so a row can go back to any length. `past` is [batch, 1], and `earlier` is
    the cache before the step.
    """
    assert index.pool is not None
    graph, (batch, heads, seq, width), block = new.graph, new.shape, index.block
    blocks = _count_blocks(seq, block)
    starts = (past.divide_towards_zero(block) + iota(blocks)) * block
    positions = reshape(unsqueeze(starts, 2) + iota(block), (batch, -1))
    members = take(new, clip(positions - past, 0, size_on_device(seq) - 1), 2)
    if earlier is not None:
        cached = take(earlier, minimum(positions, size_on_device(earlier.shape[2]) - 1), 2)[..., : int(width)]
        members = where(unsqueeze(positions < past, 1, 3), cached, members)
    pooled = index.pool(reshape(members, (batch, heads, blocks, block, width)), starts)
    wanted = (batch, heads, blocks, index.q.shape[3])
    if not isinstance(pooled, Tensor) or pooled.shape != wanted:
        graph.refuse(
            "Index", f"the pool must give [batch, {heads}, blocks, {wanted[3]}], as wide as q", pooled
        )
    widest, places = max(int(width), int(wanted[3])), iota(seq)
    of_tokens = gather(cast(pooled, new.dtype), places.divide_towards_zero(block), 2)
    ends_block = (past + places + 1) % block < 1
    return where(unsqueeze(ends_block, 1, 3), pad(of_tokens, 3, widest), pad(new, 3, widest))


def best_keys(
    index: Index, keys: Tensor, positions: Tensor, end: Tensor, *, groups: int, first_head: int, causal: bool
) -> Tensor:
    """The positions [batch, groups, queries, n] of the chosen keys, with -1 for none.

    `keys` are all of a row's, as they are cached, and those from `end` [batch, 1] on are not real.
    """
    graph, block, mods = current_graph(), index.block, Mods(index.score_mod, None, first_head)
    if not graph.target.has(Capability.INT64):
        raise OptionError(f"attention that chooses its keys is not for {graph.target.name}; use --target cpu")
    # A causal query's filling block is its own, which `recent` has already.
    has_tail = index.pool is not None and block > 1 and not (causal and index.recent)

    def choose(
        q: Tensor, positions: Tensor, tile_end: Tensor | None, weights: Tensor | None = None
    ) -> Tensor:
        (batch, _, queries, _), blocks = q.shape, _count_blocks(keys.shape[2], block)
        query, limit = unsqueeze(positions, 1, 3), unsqueeze(end, 1, 3)
        seen = minimum(query + 1, limit) if causal else limit
        scored, places = _scored_keys(index, keys, blocks)
        key = unsqueeze(places, 0, 1, 2)
        changed = products = grouped_matmul(q, cast(scored, FLOAT32), transpose_b=True)
        if mods:
            # The kernel would take a lower score for a hidden key.
            real_key = where(key < limit, key, 0)
            changed = maximum(mods.scores(products, mods.heads(products), query, real_key), 0.9 * HIDDEN)
        by_group = reshape(
            changed if weights is None else changed * weights, (batch, groups, -1, *changed.shape[2:])
        )
        sums = reshape(reduce_sum(by_group, 2), replaced(changed.shape, 1, groups))
        # This also hides NaN, which padding may hold.
        scores = where((key < seen) & (sums > -math.inf), sums, -math.inf)
        if index.pool is None and block > 1:
            parted = reshape(
                pad(scores, 3, product([blocks, block]), value=-math.inf), (*scores.shape[:3], blocks, block)
            )
            scores = reshape(reduce_max(parted), parted.shape[:4])
        if index.recent:
            age = query.divide_towards_zero(block) - iota(scores.shape[3])
            scores = where((age >= 0) & (age < index.recent), math.inf, scores)
        best = _top_k(scores, index.top_k)
        if has_tail:
            best = concat([best, best[..., :1] * 0 + seen.divide_towards_zero(block)])
        listed = reshape(unsqueeze(best * block, 4) + iota(block), (batch, groups, queries, -1))
        result = where((listed >= 0) & (listed < seen), listed, -1)
        if not graph.target.has(Capability.CONTROL_FLOW):
            return result
        inputs = {"q": q, "keys": keys, "end": end} | ({} if weights is None else {"weights": weights})
        inputs |= {"positions": positions} if causal or index.recent else {}
        inner = {"scores": products, "changed": changed} if mods else {}
        settings = {"top_k": index.top_k, "block": block, "recent": index.recent, "groups": groups}
        settings |= {"is_pooled": index.pool is not None, "is_causal": causal, "has_tail": has_tail}
        return graph.region(Kind.CHOICE_TILE, result, inputs, inner, **settings)

    by_head = None if index.weights is None else unsqueeze(cast(index.weights, FLOAT32).mT, 3)
    return over_query_tiles(choose, cast(index.q, FLOAT32), positions, chooses=True, weights=by_head)


def _count_blocks(tokens: Dim, block: int) -> Dim:
    if isinstance(tokens, int) or block == 1:
        return -(-tokens // block) if isinstance(tokens, int) else tokens
    count = (size(tokens) + (block - 1)).divide_towards_zero(block)
    return current_graph().define("blocks", count)


def _scored_keys(index: Index, keys: Tensor, blocks: Dim) -> tuple[Tensor, Tensor]:
    """The keys that get a score, and their positions."""
    if index.pool is None:
        return keys, iota(keys.shape[2])
    lasts = iota(blocks) * index.block + (index.block - 1)
    pooled = gather(keys, minimum(lasts, size_on_device(keys.shape[2]) - 1), 2)
    return pooled[..., : int(index.q.shape[3])], lasts


def _top_k(scores: Tensor, count: int) -> Tensor:
    """The indices of the highest scores above -inf, and then -1. ONNX gives a tie to the lower index."""
    graph, shape = current_graph(), replaced(scores.shape, 3, count)
    padded = pad(scores, 3, graph.define("ranked", size(scores.shape[3]) + count), value=-math.inf)
    values, indices = graph.emit_many(
        "TopK", [padded, graph.constant([count])], [(FLOAT32, shape), (INT64, shape)]
    )
    return where(values > -math.inf, indices, -1)
