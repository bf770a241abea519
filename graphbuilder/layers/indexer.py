"""The learned index by which the built-in models choose their keys."""

from typing import Literal

from graphbuilder import ops
from graphbuilder.core.weights import Weights
from graphbuilder.layers.choice import LayerInputs
from graphbuilder.layers.dense import Linear, Norm
from graphbuilder.ops.choice import Index
from graphbuilder.specs.layers import IndexerSpec
from graphbuilder.tracing.graph import current_graph
from graphbuilder.tracing.tensor import Tensor


class Indexer:
    """A `choose` function, with the weights `{q,k,weights}_proj` and `{q,k}_norm`.

    Every rank has all of them.
    """

    def __init__(self, spec: IndexerSpec, weights: Weights, max_length: int) -> None:
        self._spec, self._weights, self._max_length = spec, weights, max_length

    def __call__(self, layer: LayerInputs) -> Index:
        spec, positions = self._spec, layer.tokens.positions()
        with current_graph().scope(self._weights.path):
            q = self._placed("q", self._project("q", layer.query_input, spec.heads), positions)
            k = self._project("k", layer.x, 1)
            weigh = spec.weighted and Linear(
                self._weights.scope("weights_proj"), int(layer.x.shape[2]), spec.heads, purpose="gate"
            )
            return Index(
                q,
                k if spec.pooled else self._placed("k", k, positions),
                spec.top_k,
                weights=weigh(layer.x) if weigh else None,
                score_mod=(lambda score, head, query, key: ops.relu(score)) if spec.relu else None,
                block=spec.block,
                pool=self._pool if spec.pooled else None,
                recent=spec.recent,
                per_kv_head=spec.per_kv_head,
            )

    def _project(self, name: str, x: Tensor, heads: int) -> Tensor:
        linear = Linear(self._weights.scope(f"{name}_proj"), int(x.shape[2]), heads * self._spec.head_dim)
        return ops.split_heads(linear(x), heads)

    def _pool(self, keys: Tensor, starts: Tensor) -> Tensor:
        return self._placed("k", keys.mean(3), starts)

    def _placed(self, name: Literal["q", "k"], x: Tensor, positions: Tensor) -> Tensor:
        """The heads, normed and turned to their positions."""
        spec = self._spec
        if norm := spec.q_norm if name == "q" else spec.k_norm:
            x = Norm(norm, self._weights.scope(f"{name}_norm"), spec.head_dim)(x)
        return ops.rotary(x, positions, ops.rotary_table(spec.head_dim, spec.rotary, self._max_length))
