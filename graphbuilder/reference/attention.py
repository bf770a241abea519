"""The reference's attention layer."""

import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from graphbuilder.core.weights import Weights
from graphbuilder.reference.dense import linear, sigmoid, unstack
from graphbuilder.reference.heads import LatentHeads, PlainHeads, Projected
from graphbuilder.reference.interface import Arithmetic, Array, ReferenceInput, by_token
from graphbuilder.reference.mods import apply_mods
from graphbuilder.specs.layers import AttentionSpec
from graphbuilder.util.errors import InputError

# One sequence's results, each [tokens, channels]: "q", "k" and "v" as projected; "keys" and "values" as a
# cache holds them; "attended" before the output projection, and "output" after it.
Steps = dict[str, Array]
# The scores of a long prompt would not fit at once.
_QUERIES_AT_ONCE = 512


def attention(
    spec: AttentionSpec,
    weights: Weights,
    inputs: Sequence[Array],
    sequences: Sequence[ReferenceInput],
    arithmetic: Arithmetic,
    layer: int = 0,
    projections: dict[int, list[Projected]] | None = None,
    chosen: Sequence[Array] | None = None,
) -> list[Steps]:
    """Each of `inputs` [tokens, hidden] attends to its sequence's context, or else to its past and itself.

    `projections` has the keys and values of earlier layers. If `layer` is among them, those are used, and
    otherwise this layer's are added. `chosen` masks each sequence's keys, as [groups, queries, keys].
    """
    if spec.context_size and any(sequence.context is None for sequence in sequences):
        raise InputError("cross attention needs a context")
    projections = {} if projections is None else projections
    heads = (LatentHeads if spec.latent else PlainHeads)(
        spec, weights, arithmetic, projections.get(layer, ())
    )
    sources = [
        arithmetic.round(p.context) if spec.context_size and p.context is not None else x
        for x, p in zip(inputs, sequences, strict=True)
    ]
    projected = heads.project(inputs, sources, sequences)
    projections.setdefault(layer, projected)
    biases = (
        weights.take("relative_bias.weight", (spec.relative_bias.buckets, spec.heads)).numpy()
        if spec.relative_bias
        else None
    )
    sinks = weights.take("sinks", (spec.heads,)).numpy() if spec.sinks else np.full(spec.heads, -np.inf)
    results = []
    for number, (new, sequence) in enumerate(zip(projected, sequences, strict=True)):
        keys, values, count = new.keys, new.values, new.keys.shape[1]
        if sequence.past and not spec.context_size:
            past_keys, past_values = map(arithmetic.round, sequence.past(layer))
            keys, values = np.concatenate([past_keys, keys], 1), np.concatenate([past_values, values], 1)
        keys, values = arithmetic.as_cached(keys), arithmetic.as_cached(values)
        steps = new.steps | {
            "keys": by_token(keys[:, -count:]).copy(),
            "values": by_token(values[:, -count:]).copy(),
        }
        keys, values = heads.from_cache(keys, values)
        parts: dict[str, list[Array]] = defaultdict(list)
        for first in range(0, max(new.queries.shape[1], 1), _QUERIES_AT_ONCE):
            rows = slice(first, first + _QUERIES_AT_ONCE)
            scores = _scores(spec, new.queries[:, rows], keys, _part_of(sequence, rows), biases)
            if chosen:
                scores[~chosen[number][:, rows].repeat(spec.heads // len(chosen[number]), axis=0)] = -np.inf
            probabilities = arithmetic.round(_softmax(scores, arithmetic.round(sinks)))
            if sequence.head_mask is not None:
                probabilities *= np.reshape(sequence.head_mask, (spec.heads, 1, 1))
            if spec.probabilities:
                parts["probabilities"].append(by_token(probabilities.transpose(2, 1, 0)))
            parts["attended"].append(arithmetic.round(by_token(_grouped_matmul(probabilities, values))))
        results.append(steps | {step: np.concatenate(each) for step, each in parts.items()})
    attended = np.concatenate([steps["attended"] for steps in results])
    if spec.gate:
        gate = linear(
            weights.scope("gate_proj"),
            np.concatenate(inputs),
            attended.shape[1],
            arithmetic,
            bias="q" in spec.qkv_bias,
        )
        attended = arithmetic.round(attended * sigmoid(gate))
    output = linear(weights.scope("o_proj"), attended, spec.hidden_size, arithmetic, bias=spec.out_bias)
    outputs = unstack(output, [len(x) for x in inputs])
    return [steps | {"output": output} for steps, output in zip(results, outputs, strict=True)]


def _part_of(sequence: ReferenceInput, rows: slice) -> ReferenceInput:
    """The sequence, as a run of its queries sees it."""
    mask = sequence.mask
    by_query = mask is not None and mask.ndim > 1 and mask.shape[-2] > 1
    return replace(
        sequence,
        start=sequence.start + rows.start,
        mask=mask[..., rows, :] if mask is not None and by_query else mask,
    )


def _scores(
    spec: AttentionSpec, queries: Array, keys: Array, sequence: ReferenceInput, biases: Array | None
) -> Array:
    """[heads, tokens, keys], with -inf wherever a key is hidden."""
    scores = _grouped_matmul(queries * (spec.scale or spec.head_dim**-0.5), keys.swapaxes(1, 2))
    if growth := spec.query_growth:
        positions = sequence.start + np.arange(queries.shape[1])
        scores *= 1 + growth.beta * np.log(1 + np.floor(positions / growth.period))[:, None]
    if spec.softcap:
        scores = spec.softcap * np.tanh(scores / spec.softcap)
    distance = sequence.start + np.arange(queries.shape[1])[:, None] - np.arange(keys.shape[1])
    if spec.alibi:
        scores -= np.multiply.outer(_alibi_slopes(spec.heads), abs(distance))
    if biases is not None:
        scores += biases[_buckets(spec, distance)].transpose(2, 0, 1)
    if sequence.mods and not spec.context_size:
        scores = apply_mods(sequence.mods, scores, sequence.start)
    if (mask := sequence.mask) is not None:
        additive = np.where(mask, 0, -np.inf) if mask.dtype == bool else mask
        scores = np.where(additive > -np.inf, scores + additive, -np.inf).astype(scores.dtype)
    if spec.causal:
        ahead = (
            0 if sequence.lookahead is None else sequence.lookahead[sequence.start :][: len(distance), None]
        )
        np.copyto(scores, -np.inf, where=distance < -ahead)
    if spec.window:
        np.copyto(scores, -np.inf, where=(distance if spec.causal else abs(distance)) >= spec.window)
    return scores


def _buckets(spec: AttentionSpec, distance: Array) -> Array:
    """T5's bucket for each distance back. Half of a direction's buckets are exact, and half logarithmic."""
    assert spec.relative_bias is not None
    count = spec.relative_bias.buckets // (1 if spec.causal else 2)
    exact = count // 2
    # The first distance of each bucket. A start that is whole but for rounding stays whole.
    starts = exact * (spec.relative_bias.max_distance / exact) ** (np.arange(count - exact) / (count - exact))
    bucket = np.searchsorted([*range(exact), *np.ceil(starts - 1e-6)], abs(distance), side="right") - 1
    return bucket if spec.causal else bucket + count * (distance < 0)


def _alibi_slopes(heads: int) -> list[float]:
    """A geometric series for a power of two. Further heads take every other slope of the next longer one."""
    if (power := 2 ** math.floor(math.log2(heads))) == heads:
        return [256 ** (-(head + 1) / heads) for head in range(heads)]
    return _alibi_slopes(power) + _alibi_slopes(2 * power)[::2][: heads - power]


def _softmax(scores: Array, sinks: Array) -> Array:
    """Each head's sink is one more score, and is then dropped. A query that sees no key gets zeros."""
    sinks = sinks[:, None, None]
    peak = np.maximum(scores.max(axis=-1, keepdims=True, initial=-np.inf), sinks)
    blind = peak == -np.inf
    peak[blind] = 0
    odds: Array = np.exp(scores - peak)
    odds /= np.where(blind, 1, odds.sum(axis=-1, keepdims=True) + np.exp(sinks - peak))
    return odds


def _grouped_matmul(a: Array, b: Array) -> Array:
    """`a[i] @ b[i // group]` for each query head `i`, without repeating `b`."""
    heads, seq, size = a.shape
    product: Array = a.reshape(len(b), heads // len(b) * seq, size) @ b
    return product.reshape(heads, seq, b.shape[2])
