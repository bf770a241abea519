"""What attention does between its projections: rotary, the cache, the masks and the mesh's strategy."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Literal

import numpy as np

from graphbuilder import ops
from graphbuilder.core.dims import Dim
from graphbuilder.core.sharding import PADDING_SLACK, HeadPlan, Heads, Mesh
from graphbuilder.layers import strategies
from graphbuilder.layers.alibi import alibi
from graphbuilder.layers.choice import Choice, choose_keys
from graphbuilder.layers.ring import ring, ring_step
from graphbuilder.layers.strategies import AttentionCall, Strategy
from graphbuilder.layers.tokens import Tokens, model_tokens
from graphbuilder.ops.checks import require_type
from graphbuilder.ops.control import redone_if
from graphbuilder.ops.masks import check_chosen
from graphbuilder.ops.mods import Mods, both, in_turn
from graphbuilder.ops.token_inputs import TokenInput
from graphbuilder.specs.layers import AttentionSpec
from graphbuilder.tracing.graph import current_graph
from graphbuilder.tracing.model_scope import MaskMod, ScoreMod
from graphbuilder.tracing.tensor import Tensor
from graphbuilder.util.errors import OptionError


@dataclass(frozen=True)
class Context:
    """What cross attention attends to: `states` [batch, tokens, width], of which `lengths` [batch] are real.

    With `cached`, its K and V are computed on the first step and kept for the later ones.
    """

    states: Tensor
    lengths: Tensor | None = None
    cached: bool = False


@dataclass(frozen=True, kw_only=True)
class LentContext(Context):
    """A context whose cache another runtime keeps. `kv(index, k, v)` gives a layer's whole K and V."""

    kv: Callable[[int | None, Tensor, Tensor], tuple[Tensor, Tensor]]


def attend(
    spec: AttentionSpec,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    tokens: Tokens | None = None,
    *,
    context: Context | None = None,
    mask: Tensor | None = None,
    score_mod: ScoreMod | None = None,
    mask_mod: MaskMod | None = None,
    sinks: Tensor | None = None,
    chosen: Choice | None = None,
) -> Tensor:
    """What `Attention` does between its projections, on any mesh. Its keywords are as there.

    q, k, v and the result are [batch, heads, tokens, size], with this rank's tokens, and the heads of
    `HeadPlan.for_rank(spec, mesh).projected`. `sinks` has all of the layer's heads. Calls that are given the
    same k and v read one cache. `chosen` is an `Index`, or what `choose_keys` gave.
    """
    graph, core = (
        require_type("attend", q, k, v, rank=4),
        AttentionCore(spec, score_mod=score_mod, mask_mod=mask_mod),
    )
    if spec.latent or spec.relative_bias or spec.indexer:
        graph.refuse("attend", "a latent, a relative bias and an indexer need weights; use layers.Attention")
    heads, own = core.plan.projected, core.plan.attended.query
    sizes = [(heads.query, spec.head_dim), (heads.kv, spec.head_dim), (heads.kv, spec.value_dim)]
    for name, x, (share, size) in zip("qkv", (q, k, v), sizes, strict=True):
        if x.shape[1::2] != (len(share), size):
            graph.refuse("attend", f"on this rank, {name} must be [batch, {len(share)}, tokens, {size}]", x)
    if spec.sinks != (sinks is not None) or (sinks is not None and sinks.shape != (spec.heads,)):
        graph.refuse("attend", f"it takes sinks [{spec.heads}] if the spec has them, and only then")
    if context is None and not q.shape[2] == k.shape[2] == v.shape[2]:
        graph.refuse("attend", "in self attention, q, k and v have the same tokens", q, k, v)
    with graph.mixing_tokens():
        tokens = core.checked_tokens(q, q.shape[2], tokens, context, mask)
        sinks = None if sinks is None else ops.cast(ops.narrow(sinks, 0, own.start, len(own)), "float32")
        chosen = None if chosen is None else core.chosen(chosen, q, tokens)
        call, k, v = core.prepare(tokens, k, v, context, mask, sinks, chosen)
        return core.attend(call, core.queries(q, tokens), k, v)


class AttentionCore:
    """One layer's heads on this rank, and how they attend. `index` numbers its cache."""

    def __init__(
        self,
        spec: AttentionSpec,
        *,
        index: int | None = None,
        score_mod: ScoreMod | None = None,
        mask_mod: MaskMod | None = None,
    ) -> None:
        graph = self._graph = current_graph()
        self._spec, self._index = spec.as_cached, index
        self._cached_value_dim = 0 if spec.latent else spec.value_dim
        self.plan = HeadPlan.for_rank(self._spec, graph.mesh)
        self._strategy = (
            strategies.local if spec.context_size else strategy_for(graph.mesh, self.plan.ulysses_group)
        )
        self._mods = self._all_mods(score_mod, mask_mod)
        graph.facts.heads = graph.facts.heads or self.plan.attended

    def checked_tokens(
        self, x: Tensor, count: Dim, given: Tokens | None, context: Context | None, dense: Tensor | None
    ) -> Tokens:
        """The tokens of which `x` has `count` a row, if the layer can be called with these."""
        spec, refuse = self._spec, partial(self._graph.refuse, "Attention")
        usual, shape = model_tokens(), (x.shape[0], count)
        tokens = given or (usual if usual and shape == (usual.batch, usual.local) else Tokens(*shape))
        if (context is None) != (spec.context_size is None):
            refuse("cross attention needs a context, and self attention takes none")
        if dense is not None and (dense.rank != 4 or dense.shape[1] not in (1, spec.heads)):
            refuse(f"the mask must be [batch, 1 or {spec.heads}, seq, keys]", dense)
        if shape != (tokens.batch, tokens.local):
            refuse("it takes this rank's tokens: pass tokens.split(x), and the tokens", x)
        if tokens is usual and context is None:
            signature = self._graph.model.signature
            if spec.causal and tokens.step is None and not (signature and signature.encoding):
                refuse("it is causal, but the model keeps no cache; give the Block and the spec one `causal`")
            if not spec.causal and tokens.step is not None:
                refuse("it is not causal, so it cannot follow a causal model from one step to the next")
        if dense is not None and self._graph.mesh.ring > 1 and context is None:
            raise OptionError("--ring takes no dense mask; use --ulysses or --patch")
        return tokens

    def chosen(self, choice: Choice, q: Tensor, tokens: Tokens) -> Tensor:
        """The positions of the keys that the queries `q` have chosen."""
        if self._spec.context_size or not isinstance(choice, Choice):
            self._graph.refuse("Attention", "only self attention chooses, by an Index or an earlier choice")
        chosen = choice if isinstance(choice, Tensor) else choose_keys(self._spec, choice, tokens)
        check_chosen(chosen, q, len(self.plan.projected.kv))
        return chosen

    def prepare(
        self,
        tokens: Tokens,
        k: Tensor,
        v: Tensor,
        context: Context | None,
        dense: Tensor | None,
        sinks: Tensor | None,
        chosen: Tensor | None,
        *,
        sees_whole_cache: bool = False,
    ) -> tuple[AttentionCall, Tensor, Tensor]:
        """The call for the strategy, and the keys and values to give it."""
        spec, heads = self._spec, self.plan.attended.query
        if dense is not None and dense.shape[1] != 1:
            dense = ops.narrow(dense, 1, heads.start, len(heads))
        call = partial(
            AttentionCall, tokens, mods=self._mods, scale=spec.scale, softcap=spec.softcap, sinks=sinks
        )
        if context is not None:
            mask = ops.Mask(
                key_lengths=context.lengths, dense=None if dense is None else tokens.split(dense, 2)
            )
            if isinstance(context, LentContext):
                return call(mask), *context.kv(self._index, k, v)
            return call(mask), *(self._cached_context_kv(context, k, v) if context.cached else (k, v))
        mask = ops.Mask(causal=spec.causal, window=spec.window, dense=dense, chosen=chosen)
        rotary = ops.rotary_table(spec.head_dim, spec.rotary, spec.max_length) if spec.rotary else None
        if tokens.rotary:
            k, rotary = ops.rotary(k, None, tokens.rotary(spec)), None
        if not spec.causal:
            return call(replace(mask, key_lengths=tokens.lengths), rotary=rotary), k, v
        if tokens.step is None:
            return call(mask, rotary=rotary), k, v
        # A dense mask and the probabilities have a column for every token, so then none can be evicted.
        window = None if sees_whole_cache or dense is not None else spec.window
        cache = self._cache(k, v, ring_step(tokens.step, self._graph.mesh), "self", window)
        return call(mask, rotary=rotary, cache=cache), k, v

    def attend(self, call: AttentionCall, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        """Attends by the mesh's strategy. A step in which no token looks ahead keeps the causal kernel."""
        if (lookahead := call.tokens.lookahead) is None:
            return self._strategy(call, q, k, v)
        ahead, past = TokenInput("lookahead", lookahead), ops.unsqueeze(call.tokens.past, 2, 3)
        mask_mod = both(lambda head, query, key: key <= query + ahead[query - past], call.mods.mask_mod)
        mask = replace(call.mask, causal=False, window=(call.mask.reach[0], None))
        two_way = partial(
            self._strategy, replace(call, mask=mask, mods=replace(call.mods, mask_mod=mask_mod)), q, k, v
        )
        if call.tokens.is_split:
            return two_way()
        return redone_if(ops.reduce_max(lookahead.flatten()) > 0, self._strategy(call, q, k, v), two_way)

    def queries(self, q: Tensor, tokens: Tokens) -> Tensor:
        """The queries, turned by any angles of the tokens' own, and scaled by any `query_growth`."""
        q = ops.rotary(q, None, tokens.rotary(self._spec)) if tokens.rotary else q
        if (growth := self._spec.query_growth) is None:
            return q
        periods = np.arange((self._spec.max_length + PADDING_SLACK) // growth.period + 1)
        scales = ops.constant(1 + growth.beta * np.log1p(periods), q.dtype)
        return q * ops.unsqueeze(
            ops.gather(scales, tokens.positions().divide_towards_zero(growth.period)), 1, 3
        )

    def _all_mods(self, score_mod: ScoreMod | None, mask_mod: MaskMod | None) -> Mods:
        spec, model = self._spec, self._graph.model
        if spec.context_size:
            if Mods(score_mod, mask_mod):
                self._graph.refuse("Attention", "score_mod and mask_mod are for self attention")
            return Mods()
        self._graph.facts.mods_taken = True
        return Mods(
            in_turn(alibi(spec.heads) if spec.alibi else None, score_mod, model.score_mod),
            both(mask_mod, model.mask_mod),
            self.plan.attended.query.start,
        )

    def _cache(
        self, k: Tensor, v: Tensor, step: ops.Step, kind: Literal["self", "cross"], window: int | None = None
    ) -> ops.KVCache:
        """The cache of these keys and values, which an earlier call may have made."""
        spec, heads, caches = self._spec, self.plan.attended.kv, self._graph.facts.caches_by_content
        content = (k.value, v.value, heads, window, spec.rotary, spec.cache_dtype, self._index)
        if content not in caches:
            caches[content] = ops.KVCache(
                step,
                len(heads),
                spec.head_dim,
                index=self._index,
                dtype=spec.cache_dtype,
                first_head=heads.start,
                kind=kind,
                value_dim=self._cached_value_dim,
                window=window,
            )
        cache: ops.KVCache = caches[content]
        return cache

    def _cached_context_kv(self, context: Context, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
        """The first step writes them. Later ones bring a context with no tokens, and only read."""
        if context.lengths is None:
            self._graph.refuse("Attention", "a cached context needs its lengths")
        step = ops.Step(context.lengths * 0, context.lengths, ops.constant([0], "int32"))
        return self._cache(k, v, step, "cross").write(k, v)


def strategy_for(mesh: Mesh, heads: Sequence[Heads]) -> Strategy:
    """The strategy of self attention on a mesh. `heads` are those of each rank of a Ulysses group."""
    inner = strategies.patch if mesh.patch > 1 else ring if mesh.ring > 1 else strategies.local
    return inner if mesh.ulysses == 1 else partial(strategies.ulysses, inner, heads)
