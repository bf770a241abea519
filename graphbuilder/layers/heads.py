"""From a layer's input to this rank's heads of queries, keys and values."""

from dataclasses import replace
from functools import partial
from typing import Literal

import numpy as np

from graphbuilder import ops
from graphbuilder.core.sharding import HeadPlan, Heads, scaled
from graphbuilder.core.weights import Purpose, Weights
from graphbuilder.layers.dense import Linear, Norm, packed
from graphbuilder.ops.parameters import stacked_parameter
from graphbuilder.specs.layers import AttentionSpec
from graphbuilder.specs.models import NormSpec
from graphbuilder.tracing.graph import current_graph
from graphbuilder.tracing.tensor import Tensor


class Projections:
    """Q, K and V each from a matrix of its own, with any norms that the spec has.

    It may give `only_queries`.
    """

    def __init__(
        self, spec: AttentionSpec, weights: Weights, heads: Heads, *, only_queries: bool = False
    ) -> None:
        self._spec, self._weights, self._heads = spec, weights, heads

        def linear(name: str, in_size: int, count: int, share: range, size: int) -> Linear:
            rows, bias = scaled(share, size), name in spec.qkv_bias
            purpose: Purpose = "value projection" if name == "v" else "projection"
            return Linear(
                weights.scope(f"{name}_proj"), in_size, count * size, bias=bias, rows=rows, purpose=purpose
            )

        kv_input_size = spec.context_size or spec.hidden_size
        self._q = linear("q", spec.hidden_size, spec.heads, heads.query, spec.head_dim)
        sizes = {} if only_queries else {"k": spec.head_dim, "v": spec.value_dim}
        self._kv = [
            linear(name, kv_input_size, spec.kv_heads, heads.kv, size) for name, size in sizes.items()
        ]

    def __call__(self, x: Tensor, context: Tensor | None) -> list[Tensor]:
        """Each is [batch, heads, tokens, head size]."""
        spec, kv = self._spec, self._kv
        projected = (
            [self._q(x), *packed(context, kv)] if kv and context is not None else packed(x, [self._q, *kv])
        )
        names: tuple[Literal["q", "k", "v"], ...] = ("q", "k", "v")
        shares = (self._heads.query, self._heads.kv, self._heads.kv)
        for name, y, share in zip(names, projected, shares, strict=False):
            current_graph().probe(y, name, share.start * int(y.shape[2]) // len(share))
        if spec.qk_norm:
            norm = self._norm_each_head if spec.qk_norm_over == "head" else self._norm_whole_width
            projected[:2] = map(norm, "qk", projected)
        if spec.v_norm:
            projected[2:] = map(self._norm_values, projected[2:])
        return [ops.split_heads(y, len(share)) for y, share in zip(projected, shares, strict=False)]

    def _norm_values(self, v: Tensor) -> Tensor:
        size = self._spec.value_dim
        by_head, ones = ops.reshape(v, (*v.shape[:2], -1, size)), ops.constant([1] * size, v.dtype)
        return ops.reshape(ops.rms_norm(by_head, ones, eps=self._spec.qk_norm_eps), v.shape)

    def query_input(self, x: Tensor) -> Tensor:
        return x

    def values(self, attended: Tensor) -> Tensor:
        return attended

    def _norm_each_head(self, name: str, y: Tensor) -> Tensor:
        spec = self._spec
        norm = Norm(NormSpec(eps=spec.qk_norm_eps), self._weights.scope(f"{name}_norm"), spec.head_dim)
        return ops.reshape(norm(ops.reshape(y, (*y.shape[:2], -1, spec.head_dim))), y.shape)

    def _norm_whole_width(self, name: str, y: Tensor) -> Tensor:
        spec, mesh = self._spec, current_graph().mesh
        plans = [HeadPlan.for_rank(spec, replace(mesh, rank=rank)).projected for rank in mesh.group("tp")]
        shares = [heads.query if name == "q" else heads.kv for heads in plans]
        width, mine = shares[-1].stop * spec.head_dim, shares[mesh.index("tp")]
        gain = ops.parameter(
            self._weights.take(f"{name}_norm.weight", (width,)).rows(scaled(mine, spec.head_dim)), y.dtype
        )
        if mesh.tp == 1:
            return ops.rms_norm(y, gain, eps=spec.qk_norm_eps)
        # Ranks that hold the same KV head each count a part of it.
        holders = np.repeat([sum(head in share for share in shares) for head in mine], spec.head_dim)
        wide = ops.cast(y, "float32")
        mean_square = ops.all_reduce(
            ops.matmul(wide * wide, 1 / (holders[:, None] * width)), mesh.group("tp")
        )
        return ops.cast(wide / ops.sqrt(mean_square + spec.qk_norm_eps), y.dtype) * gain


class LatentProjections:
    """Latent attention as multi-query attention on the latent itself, so that only that is cached.

    The matrix that would make each head's key is applied to its query, and the one that would make its value
    to the result.
    """

    def __init__(self, spec: AttentionSpec, weights: Weights, heads: Heads) -> None:
        assert spec.latent is not None
        latent = self._latent = spec.latent
        self._count, self._nope_dim = len(heads.query), spec.head_dim - latent.rotary_dim
        norm, hidden, scope = NormSpec(eps=latent.eps), spec.hidden_size, weights.scope

        queries = partial(
            Linear, out_size=spec.heads * spec.head_dim, rows=scaled(heads.query, spec.head_dim)
        )
        self._query_steps: list[Linear | Norm]
        if latent.q_rank:
            self._query_steps = [
                Linear(scope("q_a_proj"), hidden, latent.q_rank, bias="q" in spec.qkv_bias),
                Norm(norm, scope("q_a_layernorm"), latent.q_rank),
                queries(scope("q_b_proj"), latent.q_rank),
            ]
        else:
            self._query_steps = [queries(scope("q_proj"), hidden, bias="q" in spec.qkv_bias)]
        compressed = latent.kv_rank + latent.rotary_dim
        self._compress = Linear(scope("kv_a_proj_with_mqa"), hidden, compressed, bias="k" in spec.qkv_bias)
        self._norm = Norm(norm, scope("kv_a_layernorm"), latent.kv_rank)

        each = self._nope_dim + spec.value_dim
        expand = weights.take("kv_b_proj.weight", (spec.heads * each, latent.kv_rank)).rows(
            scaled(heads.query, each)
        )
        self._to_keys = expand.rows_of_each(self._count, range(self._nope_dim))
        self._to_values = expand.rows_of_each(self._count, range(self._nope_dim, each))

    def __call__(self, x: Tensor, context: Tensor | None) -> list[Tensor]:
        latent, q = self._latent, self._query_steps[-1](self.query_input(x))
        unturned, turned = ops.split(ops.split_heads(q, self._count), [self._nope_dim, latent.rotary_dim])
        absorbed = ops.matmul(unturned, stacked_parameter(self._to_keys, self._count, x.dtype))
        compressed, turned_key = ops.split(self._compress(x), [latent.kv_rank, latent.rotary_dim])
        key = ops.split_heads(ops.concat([turned_key, self._norm(compressed)]), 1)
        return [ops.concat([turned, absorbed]), key, key]

    def query_input(self, x: Tensor) -> Tensor:
        """What the last of the queries' projections takes."""
        for step in self._query_steps[:-1]:
            x = step(x)
        return x

    def values(self, attended: Tensor) -> Tensor:
        mixed = ops.narrow(attended, 3, self._latent.rotary_dim, self._latent.kv_rank)
        return ops.matmul(
            mixed, stacked_parameter(self._to_values, self._count, mixed.dtype), transpose_b=True
        )
