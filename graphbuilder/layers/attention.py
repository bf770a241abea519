"""The one attention layer: multi-head, grouped or multi-query; self or cross; on any mesh."""

from dataclasses import dataclass, replace
from functools import partial
from typing import Literal

from graphbuilder import ops
from graphbuilder.core.dtypes import FLOAT32
from graphbuilder.core.errors import OptionError
from graphbuilder.core.sharding import HeadPlan, Mesh, deal_heads, scaled
from graphbuilder.core.specs import AttentionSpec
from graphbuilder.core.weights import Weights
from graphbuilder.layers import strategies
from graphbuilder.layers.alibi import alibi
from graphbuilder.layers.dense import Linear
from graphbuilder.layers.heads import LatentProjections, Projections
from graphbuilder.layers.ring import ring, ring_step
from graphbuilder.layers.strategies import AttentionCall, Strategy
from graphbuilder.layers.tokens import Tokens, model_tokens
from graphbuilder.ops.mods import Mods, both, in_turn
from graphbuilder.tracing.graph import current_graph
from graphbuilder.tracing.model_scope import MaskMod, ScoreMod
from graphbuilder.tracing.tensor import Tensor


@dataclass(frozen=True)
class Context:
    """What cross attention attends to: `states` [batch, tokens, width], of which `lengths` [batch] are real.

    With `cached`, its K and V are computed on the first step and kept for the later ones.
    """

    states: Tensor
    lengths: Tensor | None = None
    cached: bool = False


class Attention:
    """Its weights are `{q,k,v,o}_proj.{weight,bias}`, `{q,k}_norm.weight` and `sinks`.

    `index` numbers its cache; by default, that is the layer's number, or the next one free. `score_mod` and
    `mask_mod` are those of `ops.attention`. The build's own apply after them.
    """

    def __init__(
        self,
        spec: AttentionSpec,
        weights: Weights,
        *,
        index: int | None = None,
        score_mod: ScoreMod | None = None,
        mask_mod: MaskMod | None = None,
    ) -> None:
        graph = self._graph = current_graph()
        self._spec, self._path, self._index = spec.as_cached, weights.path, index
        self._plan = HeadPlan.for_rank(self._spec, graph.mesh)
        self._strategy = _strategy(self._spec, graph.mesh, self._plan)
        graph.model.heads = graph.model.heads or self._plan.attended

        heads = self._plan.projected
        self._projections = (LatentProjections if spec.latent else Projections)(spec, weights, heads)
        self._cached_value_dim = 0 if spec.latent else spec.value_dim
        self._out = Linear(
            weights.scope("o_proj"),
            spec.heads * spec.value_dim,
            spec.hidden_size,
            bias=spec.out_bias,
            columns=scaled(heads.query, spec.value_dim),
        )
        self._sinks = (
            weights.take("sinks", (spec.heads,)).rows(self._plan.attended.query) if spec.sinks else None
        )
        self._mods = self._all_mods(score_mod, mask_mod)

    def __call__(
        self,
        x: Tensor,
        tokens: Tokens | None = None,
        *,
        context: Context | None = None,
        mask: Tensor | None = None,
        head_mask: Tensor | None = None,
    ) -> Tensor:
        """x is [batch, seq, hidden], `mask` [batch, heads, seq, keys] and `head_mask` [heads]."""
        with self._graph.scope(self._path), self._graph.model.mixing_tokens():
            call, q, k, v = self._prepare(x, tokens, context, mask)
            return self._project_output(self._scale_heads(self._strategy(call, q, k, v), head_mask))

    def with_probabilities(
        self,
        x: Tensor,
        tokens: Tokens | None = None,
        *,
        context: Context | None = None,
        mask: Tensor | None = None,
        head_mask: Tensor | None = None,
    ) -> tuple[Tensor, Tensor]:
        """The output, and the probabilities [batch, heads, seq, keys]."""
        spec, mesh = self._spec, self._graph.mesh
        with self._graph.scope(self._path), self._graph.model.mixing_tokens():
            call, q, k, v = self._prepare(x, tokens, context, mask, sees_whole_cache=True)
            if call.tokens.is_split:
                raise OptionError("no rank holds the probabilities under --ulysses, --ring or --patch")
            attended, probabilities = ops.attention_and_scores(q, k, v, call.mask, **call.options)
            output = self._project_output(self._scale_heads(attended, head_mask))
            sizes = [len(heads.query) for heads in deal_heads(spec.heads, spec.kv_heads, mesh.tp)]
            return output, ops.all_gather(
                self._scale_heads(probabilities, head_mask), mesh.group("tp"), 1, sizes=sizes
            )

    def _all_mods(self, score_mod: ScoreMod | None, mask_mod: MaskMod | None) -> Mods:
        spec, model = self._spec, self._graph.model
        if spec.context_size:
            if Mods(score_mod, mask_mod):
                self._graph.refuse("Attention", "score_mod and mask_mod are for self attention")
            return Mods()
        model.mods_taken = True
        return Mods(
            in_turn(alibi(spec.heads) if spec.alibi else None, score_mod, model.score_mod),
            both(mask_mod, model.mask_mod),
            self._plan.attended.query.start,
        )

    def _prepare(
        self,
        x: Tensor,
        given: Tokens | None,
        context: Context | None,
        dense: Tensor | None,
        *,
        sees_whole_cache: bool = False,
    ) -> tuple[AttentionCall, Tensor, Tensor, Tensor]:
        """Everything before the attention itself: its description, and q, k and v."""
        spec, heads = self._spec, self._plan.attended.query
        tokens = self._tokens(x, given)
        self._check(x, tokens, context, dense)
        if dense is not None and dense.shape[1] != 1:
            dense = ops.narrow(dense, 1, heads.start, len(heads))
        q, k, v = self._projections(x, context.states if context else None)
        sinks = ops.parameter(self._sinks, FLOAT32) if self._sinks else None
        call = partial(AttentionCall, spec, tokens, self._mods, sinks)
        if context is not None:
            mask = ops.Mask(
                key_lengths=context.lengths, dense=None if dense is None else tokens.split(dense, 2)
            )
            k, v = self._cached_context_kv(context, k, v) if context.cached else (k, v)
            return call(mask), q, k, v
        mask = ops.Mask(causal=spec.causal, window=spec.window, dense=dense)
        rotary = ops.rotary_table(spec.head_dim, spec.rotary, spec.max_length) if spec.rotary else None
        if not spec.causal:
            return call(replace(mask, key_lengths=tokens.lengths), rotary), q, k, v
        if tokens.step is None:
            return call(mask, rotary), q, k, v
        # A dense mask and the probabilities have a column for every token, so then none can be evicted.
        window = None if sees_whole_cache or dense is not None else spec.window
        return (
            call(mask, rotary, self._cache(ring_step(tokens.step, self._graph.mesh), "self", window)),
            q,
            k,
            v,
        )

    def _tokens(self, x: Tensor, given: Tokens | None) -> Tokens:
        if x.rank != 3 or x.shape[2] != self._spec.hidden_size:
            self._graph.refuse("Attention", f"it takes [batch, seq, {self._spec.hidden_size}]", x)
        usual = model_tokens()
        if given is None and usual is not None and x.shape[:2] == (usual.batch, usual.local):
            return usual
        return given or Tokens(*x.shape[:2])

    def _check(self, x: Tensor, tokens: Tokens, context: Context | None, dense: Tensor | None) -> None:
        spec, refuse = self._spec, partial(self._graph.refuse, "Attention")
        if (context is None) != (spec.context_size is None):
            refuse("cross attention needs a context, and self attention takes none")
        if dense is not None and (dense.rank != 4 or dense.shape[1] not in (1, spec.heads)):
            refuse(f"the mask must be [batch, 1 or {spec.heads}, seq, keys]", dense)
        if x.shape[:2] != (tokens.batch, tokens.local):
            refuse("it takes this rank's tokens: pass tokens.split(x), and the tokens", x)
        if tokens is model_tokens() and context is None:
            if spec.causal and tokens.step is None:
                refuse("it is causal, but the model keeps no cache; give the Block and the spec one `causal`")
            if not spec.causal and tokens.step is not None:
                refuse("it is not causal, so it cannot follow a causal model from one step to the next")
        if dense is not None and self._graph.mesh.ring > 1 and context is None:
            raise OptionError("--ring takes no dense mask; use --ulysses or --patch")

    def _scale_heads(self, x: Tensor, head_mask: Tensor | None) -> Tensor:
        heads = self._plan.projected.query
        return (
            x
            if head_mask is None
            else x * ops.unsqueeze(ops.narrow(head_mask, 0, heads.start, len(heads)), 1, 2)
        )

    def _project_output(self, attended: Tensor) -> Tensor:
        values = self._projections.values(attended)
        merged = ops.merge_heads(values)
        self._graph.probe(merged, "attended", self._plan.projected.query.start * int(values.shape[3]))
        output = self._out(merged)
        self._graph.probe(output, "output")
        return output

    def _cache(
        self, step: ops.Step, kind: Literal["self", "cross"], window: int | None = None
    ) -> ops.KVCache:
        spec, heads = self._spec, self._plan.attended.kv
        return ops.KVCache(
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

    def _cached_context_kv(self, context: Context, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
        """The first step writes them. Later ones bring a context with no tokens, and only read."""
        if context.lengths is None:
            self._graph.refuse("Attention", "a cached context needs its lengths")
        step = ops.Step(context.lengths * 0, context.lengths, ops.constant([0], "int32"))
        return self._cache(step, "cross").write(k, v)


def _strategy(spec: AttentionSpec, mesh: Mesh, plan: HeadPlan) -> Strategy:
    if spec.context_size:
        return strategies.local
    inner = strategies.patch if mesh.patch > 1 else ring if mesh.ring > 1 else strategies.local
    return inner if mesh.ulysses == 1 else partial(strategies.ulysses, inner, plan.ulysses_group)
