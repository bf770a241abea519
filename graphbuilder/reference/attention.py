"""The reference's attention layer."""

from collections.abc import Sequence

import numpy as np

from graphbuilder.core.errors import InputError
from graphbuilder.core.specs import AttentionSpec, NormSpec
from graphbuilder.core.weights import Weights
from graphbuilder.reference.dense import linear, norm, unstack
from graphbuilder.reference.interface import Arithmetic, Array, Passage, by_head, by_token
from graphbuilder.reference.rotary import rotate

# One sequence's results, each [tokens, channels]: "q", "k" and "v" as projected; "keys" and "values" as a
# cache holds them; "attended" before the output projection, and "output" after it.
Steps = dict[str, Array]


def attention(
    spec: AttentionSpec,
    weights: Weights,
    inputs: Sequence[Array],
    passages: Sequence[Passage],
    arithmetic: Arithmetic,
    layer: int = 0,
) -> list[Steps]:
    """Each of `inputs` [tokens, hidden] attends to its passage's context, or else to its past and itself."""
    if any((passage.context is None) != (spec.context_size is None) for passage in passages):
        raise InputError("cross attention needs a context, and self attention takes none")

    def project(name: str, sequences: Sequence[Array], size: int) -> list[Array]:
        bias = spec.out_bias if name == "o" else name in spec.qkv_bias
        y = linear(weights.scope(f"{name}_proj"), np.concatenate(sequences), size, arithmetic, bias=bias)
        return unstack(y, [len(x) for x in sequences])

    def heads_at(name: str, x: Array, start: int) -> Array:
        x = by_head(x, spec.head_dim)
        if spec.qk_norm:
            x = norm(NormSpec(eps=spec.qk_norm_eps), weights.scope(f"{name}_norm"), x, arithmetic)
        return rotate(spec.rotary, x, start, arithmetic) if spec.rotary else x

    sources = [
        x if p.context is None else arithmetic.round(p.context) for x, p in zip(inputs, passages, strict=True)
    ]
    qs = project("q", inputs, spec.heads * spec.head_dim)
    ks, vs = (project(name, sources, spec.kv_heads * spec.head_dim) for name in "kv")
    results = []
    for q, k, v, passage in zip(qs, ks, vs, passages, strict=True):
        keys, values = heads_at("k", k, passage.start), by_head(v, spec.head_dim)
        if passage.past:
            past_keys, past_values = map(arithmetic.round, passage.past(layer))
            keys, values = np.concatenate([past_keys, keys], 1), np.concatenate([past_values, values], 1)
        keys, values = arithmetic.as_cached(keys), arithmetic.as_cached(values)
        steps = {
            "q": q,
            "k": k,
            "v": v,
            "keys": by_token(keys[:, -len(k) :]).copy(),
            "values": by_token(values[:, -len(k) :]).copy(),
        }
        probabilities = arithmetic.round(
            _softmax(_scores(spec, heads_at("q", q, passage.start), keys, passage))
        )
        if passage.head_mask is not None:
            probabilities *= np.reshape(passage.head_mask, (spec.heads, 1, 1))
        if spec.probabilities:
            steps["probabilities"] = by_token(probabilities.transpose(2, 1, 0))
        results.append(
            steps | {"attended": arithmetic.round(by_token(_grouped_matmul(probabilities, values)))}
        )
    outputs = project("o", [steps["attended"] for steps in results], spec.hidden_size)
    return [steps | {"output": output} for steps, output in zip(results, outputs, strict=True)]


def _scores(spec: AttentionSpec, queries: Array, keys: Array, passage: Passage) -> Array:
    """[heads, tokens, keys], with -inf wherever a key is hidden."""
    scores = _grouped_matmul(queries * (spec.scale or spec.head_dim**-0.5), keys.swapaxes(1, 2))
    if spec.softcap:
        scores = spec.softcap * np.tanh(scores / spec.softcap)
    if (mask := passage.mask) is not None:
        scores += np.where(mask, 0, -np.inf) if mask.dtype == bool else mask

    distance = passage.start + np.arange(queries.shape[1])[:, None] - np.arange(keys.shape[1])
    if spec.causal:
        np.copyto(scores, -np.inf, where=distance < 0)
    if spec.window:
        np.copyto(scores, -np.inf, where=abs(distance) >= spec.window)
    return scores


def _softmax(scores: Array) -> Array:
    """A query that sees no key gets zeros."""
    peak = scores.max(axis=-1, keepdims=True, initial=-np.inf)
    blind = peak == -np.inf
    odds: Array = np.exp(scores - np.where(blind, 0, peak))
    odds /= np.where(blind, 1, odds.sum(axis=-1, keepdims=True))
    return odds


def _grouped_matmul(a: Array, b: Array) -> Array:
    """`a[i] @ b[i // group]` for each query head `i`, without repeating `b`."""
    heads, seq, size = a.shape
    product: Array = a.reshape(len(b), heads // len(b) * seq, size) @ b
    return product.reshape(heads, seq, b.shape[2])
