"""What a model should compute, in float64 NumPy: the oracle that every graph is held to.

It shares no arithmetic with the compiler. Sequences are never padded: their tokens are stacked for the
matmuls and parted for attention, so each matrix is read once, a block at a time.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike, NDArray

from graphbuilder.core.errors import InputError
from graphbuilder.core.specs import Activation, AttentionSpec, DecoderSpec, MLPSpec, NormSpec
from graphbuilder.core.weights import Weight, Weights
from graphbuilder.verification.reference_rotary import rotate

Doubles = NDArray[np.float64]
# Keys, already rotated, and values: each [kv_heads, tokens, head_dim].
Past = tuple[ArrayLike, ArrayLike]


@dataclass(frozen=True)
class AttentionSteps:
    """One sequence's way through an attention layer."""

    q: Doubles  # [seq, heads * head_dim] as projected, before norm and rotary
    k: Doubles  # [seq, kv_heads * head_dim], likewise; the context's tokens in cross attention
    v: Doubles
    unturned: Doubles  # [kv_heads, seq, head_dim]: the keys before rotary
    keys: Doubles  # likewise: what the new tokens add to a cache
    values: Doubles
    probabilities: Doubles  # [heads, seq, past + seq], after the head mask
    attended: Doubles  # [seq, heads * head_dim], before the output projection
    output: Doubles  # [seq, hidden]


@dataclass(frozen=True)
class LayerSteps:
    """One sequence's way through a decoder layer, which gives `input + attention.output + mlp`."""

    input: Doubles  # [seq, hidden]; in layer 0, the embedding with any learned positions added
    attention: AttentionSteps
    mlp: Doubles


def attention(
    spec: AttentionSpec,
    weights: Weights,
    x: ArrayLike,
    *,
    context: ArrayLike | None = None,
    mask: ArrayLike | None = None,
    head_mask: ArrayLike | None = None,
    past: Past | None = None,
) -> AttentionSteps:
    """One attention layer over `x` [seq, hidden], whose positions follow those of `past`.

    `mask` broadcasts to [heads, seq, keys]. It is boolean (true is visible) or additive (-inf is hidden).
    """
    if (context is None) != (spec.context_size is None):
        raise InputError("cross attention needs a context, and self attention takes none")
    x = np.asarray(x, np.float64)
    memory = x if context is None else np.asarray(context, np.float64)
    return _attention(spec, weights, [x], [memory], [past], mask, head_mask)[0]


def decoder(
    spec: DecoderSpec,
    weights: Weights,
    sequences: Sequence[Sequence[int]],
    *,
    pasts: Sequence[Callable[[int], Past] | None] | None = None,
    observe: Callable[[int, int, LayerSteps], object] | None = None,
) -> list[Doubles]:
    """The logits [len, vocab] of each sequence.

    `pasts[i](layer)` is the cache that sequence `i` continues from. `observe(layer, i, steps)` sees each
    layer's results before they are dropped.
    """
    if not any(len(tokens) for tokens in sequences):
        raise InputError("there are no tokens to run")
    caches = [None] * len(sequences) if pasts is None else pasts
    lengths = [len(tokens) for tokens in sequences]

    embedding = weights.take("embed_tokens.weight", (spec.vocab_size, spec.hidden_size))
    x = _lookup(embedding, [token for tokens in sequences for token in tokens], "token id")
    if spec.learned_positions:
        starts = [0 if cache is None else np.shape(cache(0)[0])[1] for cache in caches]
        positions = [start + i for start, length in zip(starts, lengths, strict=True) for i in range(length)]
        table = weights.take("embed_positions.weight", (spec.learned_positions, spec.hidden_size))
        x += _lookup(table, positions, "position")

    for layer, attention_spec in enumerate(spec.layers):
        scope = weights.scope(f"layers.{layer}").scope
        normed = _part(_norm(spec.norm, scope("input_layernorm"), x), lengths)
        cached = [None if cache is None else cache(layer) for cache in caches]
        steps = _attention(attention_spec, scope("self_attn"), normed, normed, cached)
        h = x + np.concatenate([step.output for step in steps])
        mlp = _mlp(spec.mlp, scope("mlp"), _norm(spec.norm, scope("post_attention_layernorm"), h))
        if observe:
            for i, parts in enumerate(zip(_part(x, lengths), steps, _part(mlp, lengths), strict=True)):
                observe(layer, i, LayerSteps(*parts))
        x = h + mlp

    if spec.final_norm:
        x = _norm(spec.norm, weights.scope("norm"), x)
    head = weights.scope("embed_tokens" if spec.tied else "lm_head")
    return _part(_linear(head, x, spec.vocab_size, bias=False), lengths)


def _attention(
    spec: AttentionSpec,
    weights: Weights,
    xs: Sequence[Doubles],
    memories: Sequence[Doubles],
    pasts: Sequence[Past | None],
    mask: ArrayLike | None = None,
    head_mask: ArrayLike | None = None,
) -> list[AttentionSteps]:
    """Each sequence of `xs` attends to its own past and memory: itself, or its context."""

    def project(name: str, inputs: Sequence[Doubles], size: int) -> list[Doubles]:
        bias = spec.out_bias if name == "o" else name in spec.qkv_bias
        y = _linear(weights.scope(f"{name}_proj"), np.concatenate(inputs), size, bias=bias)
        return _part(y, [len(x) for x in inputs])

    def split_heads(x: Doubles) -> Doubles:
        return x.reshape(len(x), x.shape[1] // spec.head_dim, spec.head_dim).swapaxes(0, 1)

    def normed(name: str, x: Doubles) -> Doubles:
        return _norm(NormSpec(eps=spec.qk_norm_eps), weights.scope(f"{name}_norm"), x) if spec.qk_norm else x

    qs = project("q", xs, spec.heads * spec.head_dim)
    ks = project("k", memories, spec.kv_heads * spec.head_dim)
    vs = project("v", memories, spec.kv_heads * spec.head_dim)

    steps = []
    for q, k, v, past in zip(qs, ks, vs, pasts, strict=True):
        start = 0 if past is None else np.shape(past[0])[1]
        queries, unturned = normed("q", split_heads(q)), normed("k", split_heads(k))
        queries, keys = (rotate(spec.rotary, x, start) if spec.rotary else x for x in (queries, unturned))
        all_keys = keys
        values = all_values = split_heads(v)
        if past is not None:
            all_keys = np.concatenate([past[0], keys], axis=1)
            all_values = np.concatenate([past[1], values], axis=1)
        probabilities = _softmax(_scores(spec, queries, all_keys, start, mask))
        if head_mask is not None:
            probabilities *= np.reshape(head_mask, (spec.heads, 1, 1))
        attended = _grouped_matmul(probabilities, all_values).swapaxes(0, 1).reshape(q.shape)
        steps.append((q, k, v, unturned, keys, values, probabilities, attended))

    outputs = project("o", [attended for *_, attended in steps], spec.hidden_size)
    return [AttentionSteps(*step, output) for step, output in zip(steps, outputs, strict=True)]


def _scores(
    spec: AttentionSpec, queries: Doubles, keys: Doubles, start: int, mask: ArrayLike | None
) -> Doubles:
    """[heads, seq, keys], with -inf wherever a key is hidden."""
    scores = _grouped_matmul(queries * (spec.scale or spec.head_dim**-0.5), keys.swapaxes(1, 2))
    if spec.softcap:
        scores = spec.softcap * np.tanh(scores / spec.softcap)
    if mask is not None:
        mask = np.asarray(mask)
        scores += np.where(mask, 0, -np.inf) if mask.dtype == bool else mask.astype(np.float64)

    distance = start + np.arange(queries.shape[1])[:, None] - np.arange(keys.shape[1])
    if spec.causal:
        np.copyto(scores, -np.inf, where=distance < 0)
    if spec.window:
        np.copyto(scores, -np.inf, where=abs(distance) >= spec.window)
    return scores


def _softmax(scores: Doubles) -> Doubles:
    """A query that sees no key gets zeros."""
    peak = scores.max(axis=-1, keepdims=True, initial=-np.inf)
    blind = peak == -np.inf
    odds = np.exp(scores - np.where(blind, 0, peak))
    odds /= np.where(blind, 1, odds.sum(axis=-1, keepdims=True))
    return odds


def _grouped_matmul(a: Doubles, b: Doubles) -> Doubles:
    """`a[i] @ b[i // group]` for each query head `i`, without repeating `b`."""
    heads, seq, size = a.shape
    return (a.reshape(len(b), heads // len(b) * seq, size) @ b).reshape(heads, seq, b.shape[2])


def _mlp(spec: MLPSpec, weights: Weights, x: Doubles) -> Doubles:
    up = _linear(weights.scope("up_proj"), x, spec.inner_size, bias=spec.bias)
    if spec.gated:
        gate = _linear(weights.scope("gate_proj"), x, spec.inner_size, bias=spec.bias)
        inner = _activate(spec.activation, gate) * up
    else:
        inner = _activate(spec.activation, up)
    return _linear(weights.scope("down_proj"), inner, spec.hidden_size, bias=spec.bias)


def _activate(activation: Activation, x: Doubles) -> Doubles:
    """Each is x * (1 + s(x)) / 2 for some s that rises from -1 to 1, a form that cannot overflow."""
    match activation:
        case "relu":
            s = np.sign(x)
        case "silu":
            s = np.tanh(x / 2)
        case "gelu":
            s = np.vectorize(math.erf, otypes=[np.float64])(x / math.sqrt(2))
        case "gelu_tanh":
            s = np.tanh(math.sqrt(2 / math.pi) * x * (1 + 0.044715 * x**2))
    y: Doubles = x * (1 + s) / 2
    return y


def _norm(spec: NormSpec, weights: Weights, x: Doubles) -> Doubles:
    if spec.kind == "layer":
        x = x - x.mean(axis=-1, keepdims=True)
    y: Doubles = x / np.sqrt(np.mean(x**2, axis=-1, keepdims=True) + spec.eps)
    y *= weights.take("weight", x.shape[-1:]).numpy()
    if spec.kind == "layer":
        y += weights.take("bias", x.shape[-1:]).numpy()
    return y


def _linear(weights: Weights, x: Doubles, size: int, *, bias: bool) -> Doubles:
    y, done = np.empty((len(x), size)), 0
    for block in weights.take("weight", (size, x.shape[1])).blocks():
        np.matmul(x, block.astype(np.float64).T, out=y[:, done : done + len(block)])
        done += len(block)
    if bias:
        y += weights.take("bias", (size,)).numpy()
    return y


def _lookup(table: Weight, indices: Sequence[int], what: str) -> Doubles:
    """Reads only the rows that are asked for."""
    for index in indices:
        if not 0 <= index < table.shape[0]:
            raise InputError(f"{what} {index} is outside the model's 0 to {table.shape[0] - 1}")
    rows = {index: table.read(int(index), int(index) + 1) for index in set(indices)}
    return np.concatenate([rows[index] for index in indices], dtype=np.float64)


def _part(stacked: Doubles, lengths: Sequence[int]) -> list[Doubles]:
    return np.split(stacked, np.cumsum(lengths)[:-1])
