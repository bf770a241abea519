"""The one attention layer: multi-head, grouped or multi-query; self or cross; on any mesh."""

from dataclasses import dataclass

from graphbuilder import ops
from graphbuilder.core.errors import OptionError
from graphbuilder.core.graph import current_graph
from graphbuilder.core.quantization import values_mode
from graphbuilder.core.sharding import Heads, deal_heads, scaled
from graphbuilder.core.specs import AttentionSpec, NormSpec
from graphbuilder.core.tensor import Tensor
from graphbuilder.core.weights import Weights
from graphbuilder.layers import strategies
from graphbuilder.layers.dense import Linear, Norm, packed
from graphbuilder.layers.ring import ring, ring_step
from graphbuilder.layers.strategies import Core
from graphbuilder.layers.tokens import Tokens


@dataclass(frozen=True)
class Context:
    """What cross attention attends to: `states` [batch, tokens, width], of which `lengths` [batch] are real.

    With `cached`, K and V are kept between steps, and a later step passes states with no tokens.
    """

    states: Tensor
    lengths: Tensor | None = None
    cached: bool = False


class Attention:
    """Its weights are `{q,k,v,o}_proj.{weight,bias}` and `{q,k}_norm.weight`.

    `index` numbers its cache; by default, caches are numbered as they are made.
    """

    def __init__(self, spec: AttentionSpec, weights: Weights, *, index: int | None = None) -> None:
        graph = current_graph()
        mesh = self._mesh = graph.mesh
        self._spec, self._path, self._index = spec, weights.path, index
        # Cross attention has all of its context on every rank, so it needs no exchange.
        sharers = 1 if spec.context_size else mesh.ulysses
        everyones = deal_heads(spec.heads, spec.kv_heads, mesh.tp * sharers)
        self._query_counts = [len(heads.query) for heads in everyones]
        self._plan = everyones[mesh.index("tp") * sharers :][:sharers]
        self._attended = self._plan[mesh.index("ulysses") % sharers]
        first, last = self._plan[0], self._plan[-1]
        self._projected = Heads(
            range(first.query.start, last.query.stop), range(first.kv.start, last.kv.stop)
        )

        def projection(name: str, in_size: int, heads: int, share: range) -> Linear:
            rows, bias = scaled(share, spec.head_dim), name in spec.qkv_bias
            return Linear(weights.scope(f"{name}_proj"), in_size, heads * spec.head_dim, bias=bias, rows=rows)

        memory = spec.context_size or spec.hidden_size
        self._q = projection("q", spec.hidden_size, spec.heads, self._projected.query)
        self._kv = [projection("k", memory, spec.kv_heads, self._projected.kv)]
        with graph.quantizing(values_mode(graph.quantize)):
            self._kv.append(projection("v", memory, spec.kv_heads, self._projected.kv))
        self._out = Linear(
            weights.scope("o_proj"),
            spec.heads * spec.head_dim,
            spec.hidden_size,
            bias=spec.out_bias,
            columns=scaled(self._projected.query, spec.head_dim),
        )
        norm = NormSpec(eps=spec.qk_norm_eps)
        self._norms = {n: Norm(norm, weights.scope(f"{n}_norm"), spec.head_dim) for n in "qk" if spec.qk_norm}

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
        return self._forward(x, tokens, context, mask, head_mask, probabilities=False)[0]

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
        output, probabilities = self._forward(x, tokens, context, mask, head_mask, probabilities=True)
        return output, probabilities

    def _forward(
        self,
        x: Tensor,
        tokens: Tokens | None,
        context: Context | None,
        mask: Tensor | None,
        head_mask: Tensor | None,
        *,
        probabilities: bool,
    ) -> list[Tensor]:
        graph, spec, heads = x.graph, self._spec, self._projected
        with graph.scope(self._path):
            tokens = self._checked(x, tokens, context, mask, probabilities)
            if mask is not None and mask.shape[1] != 1:
                mask = ops.narrow(mask, 1, self._attended.query.start, len(self._attended.query))
            q, k, v = self._project(x, context)
            table = ops.rotary_table(spec.head_dim, spec.rotary, spec.max_length) if spec.rotary else None
            core = Core(spec, tokens, table, self._cache(tokens) if spec.causal else None, mask)
            seen = core.mask
            if context:
                k, v = self._remember(context, k, v)
                rows = None if mask is None else tokens.split(mask, 2)
                seen = ops.Mask(key_lengths=context.lengths, dense=rows)

            if probabilities:
                results = list(ops.attention_and_scores(q, k, v, seen, **core.options))
            else:
                results = [
                    ops.attention(q, k, v, seen, **core.options) if context else self._self(core, q, k, v)
                ]
            if head_mask is not None:
                factors = ops.unsqueeze(ops.narrow(head_mask, 0, heads.query.start, len(heads.query)), 1, 2)
                results = [result * factors for result in results]
            attended = ops.merge_heads(results[0])
            graph.probe(attended, "attended", heads.query.start * spec.head_dim)
            output = self._out(attended)
            graph.probe(output, "output")
            group = self._mesh.group("tp")
            return [output, *(ops.all_gather(p, group, 1, sizes=self._query_counts) for p in results[1:])]

    def _checked(
        self,
        x: Tensor,
        tokens: Tokens | None,
        context: Context | None,
        mask: Tensor | None,
        probabilities: bool,
    ) -> Tokens:
        graph, spec = x.graph, self._spec
        if x.rank != 3 or x.shape[2] != spec.hidden_size:
            graph.refuse("Attention", f"it takes [batch, seq, {spec.hidden_size}]", x)
        if (context is None) != (spec.context_size is None):
            graph.refuse("Attention", "cross attention needs a context, and self attention takes none")
        if mask is not None and (mask.rank != 4 or mask.shape[1] not in (1, spec.heads)):
            graph.refuse("Attention", f"the mask must be [batch, 1 or {spec.heads}, seq, keys]", mask)
        tokens = tokens or Tokens(*x.shape[:2])
        if x.shape[:2] != (tokens.batch, tokens.local):
            graph.refuse("Attention", "it takes this rank's tokens: pass tokens.split(x), and the tokens", x)
        if probabilities and tokens.is_split:
            raise OptionError("no rank holds the probabilities under --ulysses, --ring or --patch")
        if mask is not None and self._mesh.ring > 1 and context is None:
            raise OptionError("--ring takes no dense mask; use --ulysses or --patch")
        return tokens

    def _project(self, x: Tensor, context: Context | None) -> list[Tensor]:
        head_dim, heads = self._spec.head_dim, self._projected
        projected = (
            [self._q(x), *packed(context.states, self._kv)] if context else packed(x, [self._q, *self._kv])
        )
        results = []
        for name, y, share in zip("qkv", projected, (heads.query, heads.kv, heads.kv), strict=True):
            x.graph.probe(y, name, share.start * head_dim)
            if name in self._norms:
                y = ops.reshape(
                    self._norms[name](ops.reshape(y, (*y.shape[:2], len(share), head_dim))), y.shape
                )
            results.append(ops.split_heads(y, len(share)))
        return results

    def _self(self, core: Core, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        mesh = self._mesh
        strategy = strategies.patch if mesh.patch > 1 else ring if mesh.ring > 1 else strategies.local
        if mesh.ulysses == 1:
            return strategy(core, q, k, v)
        attended = strategy(core, *strategies.to_heads(core.tokens, self._plan, q, k, v))
        return strategies.to_tokens(core.tokens, self._plan, attended)

    def _cache(self, tokens: Tokens) -> ops.KVCache | None:
        if (step := tokens.step) is None:
            return None
        if self._mesh.ring > 1:
            step = ring_step(step, self._mesh.index("ring"), self._mesh.ring)
        spec, kv = self._spec, self._attended.kv
        return ops.KVCache(
            step, len(kv), spec.head_dim, index=self._index, dtype=spec.cache_dtype, first_head=kv.start
        )

    def _remember(self, context: Context, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
        """The context's K and V, written on the first step and only read on later ones."""
        if not context.cached:
            return k, v
        if context.lengths is None:
            k.graph.refuse("Attention", "a cached context needs its lengths")
        spec, kv = self._spec, self._attended.kv
        step = ops.Step(context.lengths * 0, context.lengths, ops.constant([0], "int32"))
        cache = ops.KVCache(
            step,
            len(kv),
            spec.head_dim,
            index=self._index,
            dtype=spec.cache_dtype,
            first_head=kv.start,
            kind="cross",
        )
        return cache.write(k, v)
