"""The reference's mixers that keep a state. Each takes one whole sequence [tokens, hidden]."""

import numpy as np

from graphbuilder.core.weights import Weights
from graphbuilder.reference.dense import activate, linear, norm, sigmoid
from graphbuilder.reference.interface import Arithmetic, Array
from graphbuilder.specs.models import NormSpec
from graphbuilder.specs.recurrent import LinearAttentionSpec, ShortConvSpec


def short_conv(spec: ShortConvSpec, weights: Weights, x: Array, arithmetic: Arithmetic) -> Array:
    def project(name: str, x: Array) -> Array:
        return linear(weights.scope(f"{name}_proj"), x, spec.hidden_size, arithmetic, bias=spec.bias)

    mixed = _convolved(weights, arithmetic.round(project("b", x) * project("x", x)), spec.kernel, spec.bias)
    return project("o", arithmetic.round(project("c", x) * mixed))


def linear_attention(spec: LinearAttentionSpec, weights: Weights, x: Array, arithmetic: Arithmetic) -> Array:
    def project(name: str, size: int, x: Array = x) -> Array:
        return linear(weights.scope(f"{name}_proj"), x, size, arithmetic, bias=spec.bias)

    def of_heads(name: str) -> Array:
        return weights.take(name, (spec.heads,)).numpy().astype(x.dtype)

    keys, values = spec.key_heads * spec.key_dim, spec.heads * spec.value_dim
    projected = np.hstack([project("q", keys), project("k", keys), project("v", values)])
    q, k, v = np.hsplit(
        activate("silu", _convolved(weights, projected, spec.kernel, spec.conv_bias)), [keys, 2 * keys]
    )
    q, k = (y.reshape(len(x), -1, spec.key_dim).repeat(spec.heads // spec.key_heads, axis=1) for y in (q, k))
    v, z = v.reshape(len(x), spec.heads, -1), project("z", values)
    gate = activate("silu", z) if spec.gate == "silu" else sigmoid(z)
    steps = np.logaddexp(0, project("a", spec.heads) + of_heads("dt_bias"))
    decay = np.exp(-np.exp(of_heads("A_log")) * steps)
    if spec.rule == "gated_delta":
        q, k = (y / np.sqrt(np.sum(y**2, axis=-1, keepdims=True) + 1e-6) for y in (q, k))
        y = _recurrence(q / spec.key_dim**0.5, k, v, decay, sigmoid(project("b", spec.heads)))
        y = norm(NormSpec(eps=spec.eps), weights.scope("norm"), y, arithmetic).reshape(gate.shape) * gate
    else:
        y = _recurrence(q, k, v * steps[..., None], decay, None) + v * of_heads("D")[:, None]
        y = (y.reshape(gate.shape) * gate).reshape(len(x), spec.key_heads, -1)
        y = (y / np.sqrt(np.mean(y**2, axis=-1, keepdims=True) + spec.eps)).reshape(gate.shape)
        y *= weights.take("norm.weight", (values,)).numpy()
    return project("o", spec.hidden_size, arithmetic.round(y))


def _convolved(weights: Weights, x: Array, kernel: int, has_bias: bool) -> Array:
    channels = x.shape[1]
    windows = np.lib.stride_tricks.sliding_window_view(np.pad(x, ((kernel - 1, 0), (0, 0))), kernel, axis=0)
    y: Array = np.sum(windows * weights.take("conv.weight", (channels, kernel)).numpy(), axis=-1)
    return y + weights.take("conv.bias", (channels,)).numpy() if has_bias else y


def _recurrence(q: Array, k: Array, v: Array, decay: Array, beta: Array | None) -> Array:
    """Each is [tokens, heads, ...]."""
    state, y = np.zeros((*k.shape[1:], v.shape[2]), v.dtype), np.empty_like(v)
    for t in range(len(v)):
        state *= decay[t, :, None, None]
        update = v[t] if beta is None else beta[t, :, None] * (v[t] - np.einsum("hk,hkv->hv", k[t], state))
        state += k[t, :, :, None] * update[:, None]
        y[t] = np.einsum("hk,hkv->hv", q[t], state)
    return y
