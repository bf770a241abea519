"""The one attention layer: multi-head, grouped or multi-query; self or cross; on any mesh."""

from graphbuilder import ops
from graphbuilder.core.dtypes import FLOAT32
from graphbuilder.core.sharding import deal_heads, scaled
from graphbuilder.core.weights import Weights
from graphbuilder.layers.attention_core import AttentionCore
from graphbuilder.layers.attention_core import Context as Context
from graphbuilder.layers.choice import Choose, LayerInputs
from graphbuilder.layers.dense import Linear
from graphbuilder.layers.heads import LatentProjections, Projections
from graphbuilder.layers.indexer import Indexer
from graphbuilder.layers.relative_bias import relative_bias
from graphbuilder.layers.strategies import AttentionCall
from graphbuilder.layers.tokens import Tokens
from graphbuilder.ops.mods import in_turn
from graphbuilder.ops.taps import record_step
from graphbuilder.specs.layers import AttentionSpec, IndexerSpec
from graphbuilder.tracing.graph import current_graph
from graphbuilder.tracing.model_scope import MaskMod, ScoreMod
from graphbuilder.tracing.tensor import Tensor
from graphbuilder.util.errors import OptionError


class Attention:
    """Multi-head, grouped or multi-query attention, with its projections.

    Its weights are `{q,k,v,o,gate}_proj`, `{q,k}_norm`, `relative_bias` and `sinks`.

    `index` numbers its cache; by default, that is the layer's number, or the next one free. `score_mod` and
    `mask_mod` are those of `ops.attention`. The build's own apply after them. A layer that
    `shares` an earlier one's keys, values and cache has no weights for them.

    With `choose`, a query sees only some keys. That function is given the layer's `x`, `q`, `k` and `tokens`,
    and returns an `Index`, or what an earlier layer has left in its attribute `chosen`.
    """

    def __init__(
        self,
        spec: AttentionSpec,
        weights: Weights,
        *,
        index: int | None = None,
        shares: "Attention | None" = None,
        score_mod: ScoreMod | None = None,
        mask_mod: MaskMod | None = None,
        choose: Choose | None = None,
    ) -> None:
        self._graph, self._spec, self._path = current_graph(), spec.as_cached, weights.path
        self._index: int | None = shares._index if shares else index
        if spec.relative_bias:
            score_mod = in_turn(relative_bias(spec, weights.scope("relative_bias")), score_mod)
        self._core = AttentionCore(spec, index=self._index, score_mod=score_mod, mask_mod=mask_mod)
        self._plan = self._core.plan
        heads = self._plan.projected
        if shares and (spec.latent or shares._kv is None or _kv_layout(shares._spec) != _kv_layout(spec)):
            self._graph.refuse(
                "Attention", "it can share only a layer that has been called, and has its kind of cache"
            )
        self._shares, self._choose = shares, choose
        if choose is None and isinstance(spec.indexer, IndexerSpec):
            self._choose = Indexer(spec.indexer, weights.scope("indexer"), spec.max_length)
        if not (callable(self._choose) or (choose is None and spec.indexer is None)):
            self._graph.refuse("Attention", "`choose` must be a function, such as `lambda _: earlier.chosen`")
        # The keys that it chose, once it has been called.
        self.chosen: Tensor | None = None
        # Its keys and values, once it has been called.
        self._kv: list[Tensor] | None = None
        self._projections = (
            LatentProjections(spec, weights, heads)
            if spec.latent
            else Projections(spec, weights, heads, only_queries=shares is not None)
        )
        width, own = spec.heads * spec.value_dim, scaled(heads.query, spec.value_dim)
        self._gate = None
        if spec.gate:
            self._gate = Linear(
                weights.scope("gate_proj"), spec.hidden_size, width, bias="q" in spec.qkv_bias, rows=own
            )
        self._out = Linear(weights.scope("o_proj"), width, spec.hidden_size, bias=spec.out_bias, columns=own)
        self._sinks = (
            weights.take("sinks", (spec.heads,)).rows(self._plan.attended.query) if spec.sinks else None
        )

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
        with self._graph.scope(self._path), self._graph.mixing_tokens():
            call, q, k, v = self._prepare(x, tokens, context, mask)
            return self._project_output(x, self._scale_heads(self._core.attend(call, q, k, v), head_mask))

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
        with self._graph.scope(self._path), self._graph.mixing_tokens():
            call, q, k, v = self._prepare(x, tokens, context, mask, sees_whole_cache=True)
            if call.tokens.is_split:
                raise OptionError("no rank holds the probabilities under --ulysses, --ring or --patch")
            attended, probabilities = ops.attention_and_scores(q, k, v, call.mask, **call.options)
            output = self._project_output(x, self._scale_heads(attended, head_mask))
            sizes = [len(heads.query) for heads in deal_heads(spec.heads, spec.kv_heads, mesh.tp)]
            return output, ops.all_gather(
                self._scale_heads(probabilities, head_mask), mesh.group("tp"), 1, sizes=sizes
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
        if x.rank != 3 or x.shape[2] != self._spec.hidden_size:
            self._graph.refuse("Attention", f"it takes [batch, seq, {self._spec.hidden_size}]", x)
        tokens = self._core.checked_tokens(x, x.shape[1], given, context, dense)
        q, *kv = self._projections(x, context.states if context else None)
        k, v = self._kv = (self._shares and self._shares._kv) or kv
        sinks = ops.parameter(self._sinks, FLOAT32) if self._sinks else None
        if self._choose:
            choice = self._choose(LayerInputs(x, self._projections.query_input(x), tokens, self._spec, q, k))
            self.chosen = self._core.chosen(choice, q, tokens)
        call, k, v = self._core.prepare(
            tokens, k, v, context, dense, sinks, self.chosen, sees_whole_cache=sees_whole_cache
        )
        return call, self._core.queries(q, tokens), k, v

    def _scale_heads(self, x: Tensor, head_mask: Tensor | None) -> Tensor:
        heads = self._plan.projected.query
        return (
            x
            if head_mask is None
            else x * ops.unsqueeze(ops.narrow(head_mask, 0, heads.start, len(heads)), 1, 2)
        )

    def _project_output(self, x: Tensor, attended: Tensor) -> Tensor:
        values = self._projections.values(attended)
        merged = ops.merge_heads(values)
        self._graph.probe(merged, "attended", self._plan.projected.query.start * int(values.shape[3]))
        output = self._out(merged * ops.sigmoid(self._gate(x)) if self._gate else merged)
        self._graph.probe(output, "output")
        record_step(self._path, output)
        return output


def _kv_layout(spec: AttentionSpec) -> object:
    return (
        spec.heads,
        spec.kv_heads,
        spec.head_dim,
        spec.value_dim,
        spec.window,
        spec.rotary,
        spec.cache_dtype,
    )
