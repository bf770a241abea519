"""The reference's queries, keys and values: projected plainly, or through a latent."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from graphbuilder.core.weights import Weights
from graphbuilder.reference.dense import linear, norm, unstack
from graphbuilder.reference.interface import Arithmetic, Array, ReferenceInput, by_head, by_token
from graphbuilder.reference.rotary import multiply_pairs, rotate, turns
from graphbuilder.specs.layers import AttentionSpec, RotarySpec
from graphbuilder.specs.models import NormSpec


@dataclass(frozen=True)
class Projected:
    """One sequence's heads [heads, tokens, size], with the keys and values as a cache holds them."""

    queries: Array
    keys: Array
    values: Array
    steps: dict[str, Array]


@dataclass(frozen=True)
class PlainHeads:
    spec: AttentionSpec
    weights: Weights
    arithmetic: Arithmetic
    # Each sequence's keys and values, if they are another layer's.
    shared: Sequence[Projected] = ()

    def project(
        self, inputs: Sequence[Array], sources: Sequence[Array], sequences: Sequence[ReferenceInput]
    ) -> list[Projected]:
        spec = self.spec
        qs = self._linear("q_proj", inputs, spec.heads * spec.head_dim, "q" in spec.qkv_bias)
        if self.shared:
            triples = zip(self.shared, qs, sequences, strict=True)
            return [replace(kv, queries=self._placed("q", q, own), steps={"q": q}) for kv, q, own in triples]
        ks = self._linear("k_proj", sources, spec.kv_heads * spec.head_dim, "k" in spec.qkv_bias)
        vs = self._linear("v_proj", sources, spec.kv_heads * spec.value_dim, "v" in spec.qkv_bias)
        return [
            Projected(
                self._placed("q", q, own),
                self._placed("k", k, own),
                self._values(by_head(v, spec.value_dim)),
                {"q": q, "k": k, "v": v},
            )
            for q, k, v, own in zip(qs, ks, vs, sequences, strict=True)
        ]

    def from_cache(self, keys: Array, values: Array) -> tuple[Array, Array]:
        return keys, values

    def _values(self, v: Array) -> Array:
        if not self.spec.v_norm:
            return v
        return self.arithmetic.round(
            v / np.sqrt(np.mean(v**2, axis=-1, keepdims=True) + self.spec.qk_norm_eps)
        )

    def _placed(self, name: str, x: Array, sequence: ReferenceInput) -> Array:
        spec = self.spec
        if spec.qk_norm and spec.qk_norm_over == "width":
            x = self._norm(f"{name}_norm", x, spec.qk_norm_eps)
        x = by_head(x, spec.head_dim)
        if spec.qk_norm and spec.qk_norm_over == "head":
            x = self._norm(f"{name}_norm", x, spec.qk_norm_eps)
        if sequence.angles is not None:
            return multiply_pairs(RotarySpec(), x, np.exp(1j * sequence.angles), self.arithmetic)
        if spec.rotary and sequence.pair_positions is not None:
            factors = turns(spec.rotary, spec.head_dim, sequence.pair_positions, self.arithmetic)
            return multiply_pairs(spec.rotary, x, factors, self.arithmetic)
        return rotate(spec.rotary, x, sequence.start, self.arithmetic) if spec.rotary else x

    def _linear(self, name: str, sequences: Sequence[Array], size: int, bias: bool = False) -> list[Array]:
        y = linear(self.weights.scope(name), np.concatenate(sequences), size, self.arithmetic, bias=bias)
        return unstack(y, [len(x) for x in sequences])

    def _norm(self, name: str, x: Array, eps: float) -> Array:
        return norm(NormSpec(eps=eps), self.weights.scope(name), x, self.arithmetic)


class LatentHeads(PlainHeads):
    """As the paper defines it.

    Every head's key and value are made from the latent, which the graph never does.
    """

    def project(
        self, inputs: Sequence[Array], sources: Sequence[Array], sequences: Sequence[ReferenceInput]
    ) -> list[Projected]:
        spec, latent, rotary = self.spec, self.spec.latent, self.spec.rotary
        assert latent is not None and rotary is not None
        if latent.q_rank:
            narrow = self._linear("q_a_proj", inputs, latent.q_rank, "q" in spec.qkv_bias)
            qs = self._linear(
                "q_b_proj",
                [self._norm("q_a_layernorm", x, latent.eps) for x in narrow],
                spec.heads * spec.head_dim,
            )
        else:
            qs = self._linear("q_proj", inputs, spec.heads * spec.head_dim, "q" in spec.qkv_bias)
        compressed = self._linear(
            "kv_a_proj_with_mqa", inputs, latent.kv_rank + latent.rotary_dim, "k" in spec.qkv_bias
        )
        results = []
        for q, kv, start in zip(qs, compressed, (each.start for each in sequences), strict=True):
            queries = by_head(q, spec.head_dim).copy()
            queries[..., -latent.rotary_dim :] = rotate(
                rotary, queries[..., -latent.rotary_dim :], start, self.arithmetic
            )
            turned = rotate(rotary, kv[None, :, latent.kv_rank :], start, self.arithmetic)
            cached = np.concatenate(
                [turned, self._norm("kv_a_layernorm", kv[None, :, : latent.kv_rank], latent.eps)], -1
            )
            results.append(Projected(queries, cached, cached, {}))
        return results

    def from_cache(self, keys: Array, values: Array) -> tuple[Array, Array]:
        spec, latent = self.spec, self.spec.latent
        assert latent is not None
        unturned = spec.head_dim - latent.rotary_dim
        turned, compressed = np.split(by_token(keys), [latent.rotary_dim], axis=1)
        (expanded,) = self._linear("kv_b_proj", [compressed], spec.heads * (unturned + spec.value_dim))
        own, values = np.split(by_head(expanded, unturned + spec.value_dim), [unturned], axis=2)
        return np.concatenate([own, np.broadcast_to(turned, (spec.heads, *turned.shape))], axis=2), values
