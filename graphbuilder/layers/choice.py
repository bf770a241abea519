"""The choice of keys on any mesh: the cache of index keys, and what a `choose` function is given."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property

from graphbuilder import ops
from graphbuilder.core.sharding import HeadPlan, scaled
from graphbuilder.layers.tokens import Tokens, model_tokens
from graphbuilder.ops.choice import Index, best_keys, with_pooled_keys
from graphbuilder.specs.layers import AttentionSpec
from graphbuilder.tracing.graph import current_graph
from graphbuilder.tracing.tensor import Tensor


@dataclass(frozen=True)
class LayerInputs:
    """What an attention layer gives its `choose` function, for this rank's `tokens`.

    `x` is the layer's input, and `query_input` what its queries were projected from, which differs only in
    latent attention. `q` and `k` have all of the layer's heads, after rotary.
    """

    x: Tensor
    query_input: Tensor
    tokens: Tokens
    _spec: AttentionSpec
    _q: Tensor
    _k: Tensor

    @cached_property
    def q(self) -> Tensor:
        """[batch, heads, tokens, head_dim]"""
        return self._whole(self._q, "query")

    @cached_property
    def k(self) -> Tensor:
        """[batch, kv_heads, tokens, head_dim]"""
        return self._whole(self._k, "kv")

    def _whole(self, own: Tensor, kind: str) -> Tensor:
        spec, mesh = self._spec, own.graph.mesh
        if spec.rotary:
            table = ops.rotary_table(spec.head_dim, spec.rotary, spec.max_length)
            own = ops.rotary(own, self.tokens.positions(), table)
        plans = (HeadPlan.for_rank(spec, replace(mesh, rank=rank)) for rank in mesh.group("tp"))
        shares: list[range] = [getattr(plan.projected, kind) for plan in plans]
        gathered = ops.all_gather(own, mesh.group("tp"), 1, sizes=list(map(len, shares)))
        # Several ranks may hold one KV head.
        heads = [head for share in shares for head in share]
        firsts = [heads.index(head) for head in range(shares[-1].stop)]
        return gathered if len(firsts) == len(heads) else ops.gather(gathered, ops.constant(firsts), 1)


# An Index, or the keys that an earlier layer chose.
Choice = Index | Tensor
Choose = Callable[[LayerInputs], Choice]


def choose_keys(spec: AttentionSpec, index: Index, tokens: Tokens | None = None) -> Tensor:
    """The keys that an `Index` chooses for a layer, as `attend` and `Attention` take them.

    The index has all of its heads and this rank's tokens. The result lists positions, and is [batch, 1 or
    this rank's KV heads, tokens, n]. Any later layer with the same heads may use it too.
    """
    graph, spec, (batch, heads, count, _) = current_graph(), spec.as_cached, index.q.shape
    tokens, groups = (
        tokens or model_tokens() or Tokens(batch, count),
        spec.kv_heads if index.per_kv_head else 1,
    )
    if spec.context_size or (batch, count) != (tokens.batch, tokens.local):
        graph.refuse("choose_keys", "it is for self attention, and takes this rank's tokens", index.q)
    if int(heads) % groups or index.k.shape[1] not in (1, groups):
        problem = f"with {groups} choices, q needs a multiple of {groups} heads, and k one or {groups}"
        graph.refuse("choose_keys", problem, index.q, index.k)
    if index.pool is None and index.q.shape[3] != index.k.shape[3]:
        graph.refuse("choose_keys", "q and k must have one size", index.q, index.k)
    own = HeadPlan.for_rank(spec, graph.mesh).projected.kv if index.per_kv_head else range(1)
    own_heads = scaled(own, int(heads) // groups)
    with graph.mixing_tokens():
        keys = _all_keys(index, tokens, own if index.k.shape[1] == groups else range(1), spec.causal)
        weights = (
            None if index.weights is None else ops.narrow(index.weights, 2, own_heads.start, len(own_heads))
        )
        share = replace(index, q=ops.narrow(index.q, 1, own_heads.start, len(own_heads)), weights=weights)
        chosen = best_keys(
            share,
            keys,
            tokens.positions(),
            tokens.end,
            groups=len(own),
            first_head=own_heads.start,
            causal=spec.causal,
        )
        graph.probe(chosen, "chosen", own.start)
        return chosen


def _all_keys(index: Index, tokens: Tokens, heads: range, causal: bool) -> Tensor:
    """Every index key of each row, which every rank holds. It writes the step's to their cache."""
    new = ops.narrow(index.k, 1, heads.start, len(heads))
    new = ops.split_heads(tokens.join(ops.merge_heads(new)), len(heads)) if tokens.is_split else new
    if tokens.step is None or not causal:
        return with_pooled_keys(index, new, tokens.past, None) if index.pool else new
    width = max(int(index.q.shape[3]), int(new.shape[3]))
    cache = ops.KVCache(
        tokens.step, len(heads), width, dtype=new.dtype, first_head=heads.start, kind="index", value_dim=0
    )
    if index.pool:
        # A growing cache may be empty.
        earlier = ops.pad(cache.keys, 2, cache.capacity)
        new = with_pooled_keys(index, new, tokens.past, earlier)
    return cache.write(new, new)[0]
