"""The reference's choice of keys, by a learned index."""

from dataclasses import dataclass

import numpy as np

from graphbuilder.core.weights import Weights
from graphbuilder.reference.dense import linear, norm
from graphbuilder.reference.interface import Arithmetic, Array, Routing, by_head
from graphbuilder.reference.rotary import multiply_pairs, turns
from graphbuilder.specs.layers import AttentionSpec, IndexerSpec, NormSpec

_QUERIES_AT_ONCE = 64


@dataclass(frozen=True)
class Choice:
    """One sequence's scores `merits` [tokens, groups, blocks], which are 0 where a block has none."""

    spec: IndexerSpec
    merits: Array

    @staticmethod
    def of(spec: AttentionSpec, weights: Weights, x: Array, arithmetic: Arithmetic) -> "Choice":
        """Scores the blocks for each token of `x`, which is the input of the layer that has these weights."""
        index, own, count, source = spec.indexer, weights.scope("indexer"), len(x), x
        assert isinstance(index, IndexerSpec)
        if (latent := spec.latent) and latent.q_rank:
            narrow = linear(
                weights.scope("q_a_proj"), x, latent.q_rank, arithmetic, bias="q" in spec.qkv_bias
            )
            source = norm(NormSpec(eps=latent.eps), weights.scope("q_a_layernorm"), narrow, arithmetic)

        def placed(name: str, how: NormSpec | None, heads: Array, stride: int) -> Array:
            heads = norm(how, own.scope(name), heads, arithmetic) if how else heads
            factors = turns(index.rotary, index.head_dim, np.arange(heads.shape[1]) * stride, arithmetic)
            return multiply_pairs(index.rotary, heads, factors, arithmetic)

        q = linear(own.scope("q_proj"), source, index.heads * index.head_dim, arithmetic)
        q, k = (
            placed("q_norm", index.q_norm, by_head(q, index.head_dim), 1),
            linear(own.scope("k_proj"), x, index.head_dim, arithmetic),
        )
        each = index.block if index.pooled else 1
        k = placed(
            "k_norm",
            index.k_norm,
            k[: count // each * each].reshape(1, -1, each, index.head_dim).mean(axis=2),
            each,
        )[0]
        gains = (
            linear(own.scope("weights_proj"), x, index.heads, arithmetic)
            if index.weighted
            else np.ones((count, 1))
        )
        groups, blocks = spec.kv_heads if index.per_kv_head else 1, -(-count // index.block)
        merits = np.full((count, groups, blocks * index.block // each), -np.inf, x.dtype)
        for first in range(0, count, _QUERIES_AT_ONCE):
            rows = np.arange(first, min(first + _QUERIES_AT_ONCE, count))
            products = q[:, rows].swapaxes(0, 1) @ k.T
            weighed = (np.maximum(products, 0) if index.relu else products) * gains[rows, :, None]
            sums = weighed.reshape(len(rows), groups, index.heads // groups, len(k)).sum(axis=2)
            merits[rows, :, : len(k)] = np.where(
                (np.arange(len(k)) + 1) * each <= rows[:, None, None] + 1, sums, -np.inf
            )
        best = merits.reshape(count, groups, blocks, -1).max(axis=3)
        return Choice(index, np.where(best > -np.inf, best, 0))

    def routing(self) -> Routing:
        """The choice as a router's, with each token's groups of blocks side by side."""
        merits = self.merits.reshape(len(self.merits), -1)

        def choose(changed: Array) -> Array:
            ranked = self._ranked(changed.reshape(self.merits.shape))
            places = np.argsort(np.argsort(-ranked, axis=2, kind="stable"), axis=2)
            return np.asarray((places < self.spec.top_k) & (ranked > -np.inf)).reshape(changed.shape)

        return Routing(merits, choose(merits), choose)

    def visible(self, blocks: Array) -> Array:
        """The mask [groups, queries, keys] of the keys that a mask of chosen blocks shows."""
        size, query = self.spec.block, np.arange(len(self.merits))[:, None]
        shown: Array = blocks.reshape(self.merits.shape).swapaxes(0, 1)[..., query.T[0] // size]
        if self.spec.pooled:
            shown = shown | ((query + 1) // size * size <= query.T)
        return shown & (query >= query.T)

    def errors(self, visible: Array) -> Array:
        """For each token, how far the best block that `visible` lacks is above the worst that it has.

        That is a fraction of the token's largest score. It is infinite unless the keys are just k whole
        blocks.
        """
        ranked = self._ranked(self.merits)
        taken = visible[..., :: self.spec.block].swapaxes(0, 1) & (ranked > -np.inf)
        has_k = taken.sum(axis=2) == np.minimum((ranked > -np.inf).sum(axis=2), self.spec.top_k)
        is_whole = (self.visible(taken) == visible).all(axis=2).T
        missed, worst = (
            np.where(taken, -np.inf, ranked).max(axis=2),
            np.where(taken, ranked, np.inf).min(axis=2),
        )
        gaps = np.subtract(missed, worst, out=np.zeros_like(missed), where=missed > worst)
        sizes = np.abs(self.merits).max(axis=2) + np.finfo(np.float32).tiny
        return np.asarray(np.where(has_k & is_whole, gaps / sizes, np.inf).max(axis=1))

    def _ranked(self, merits: Array) -> Array:
        """The merits, with -inf for the blocks that cannot be chosen, and inf for those that must be."""
        query, block = np.arange(len(merits))[:, None, None], np.arange(merits.shape[2])
        age = query // self.spec.block - block
        has_score = block < (query + 1) // self.spec.block if self.spec.pooled else age >= 0
        return np.where((age >= 0) & (age < self.spec.recent), np.inf, np.where(has_score, merits, -np.inf))
