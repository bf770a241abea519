"""The reference's layers that treat each token alone. Each matrix is read a few megabytes at a time."""

import math
from collections.abc import Sequence

import numpy as np

from graphbuilder.core.weights import Weight, Weights
from graphbuilder.reference.interface import Arithmetic, Array
from graphbuilder.specs.layers import Activation
from graphbuilder.specs.models import ClampedGate, MLPSpec, NormSpec
from graphbuilder.util.errors import InputError


def linear(weights: Weights, x: Array, size: int, arithmetic: Arithmetic, *, bias: bool = False) -> Array:
    weight = weights.take("weight", (size, x.shape[1]))
    return affine(x, weight, weights.take("bias", (size,)) if bias else None, arithmetic)


def affine(x: Array, weight: Weight, bias: Weight | None, arithmetic: Arithmetic) -> Array:
    y = np.empty((len(x), weight.height), arithmetic.dtype)
    for rows in weight.chunk_ranges():
        y[:, rows.start : rows.stop] = x @ arithmetic.round(weight.read(rows.start, rows.stop)).T
    y = arithmetic.as_summed(y, x.shape[1])
    if bias:
        y += arithmetic.round(bias.numpy())
    return arithmetic.round(y)


def norm(spec: NormSpec, weights: Weights, x: Array, arithmetic: Arithmetic) -> Array:
    if spec.kind == "layer":
        x = x - x.mean(axis=-1, keepdims=True)
    y = x / np.sqrt(np.mean(x**2, axis=-1, keepdims=True) + spec.eps)
    y *= arithmetic.round(weights.take("weight", x.shape[-1:]).numpy())
    if spec.has_bias:
        y += arithmetic.round(weights.take("bias", x.shape[-1:]).numpy())
    return arithmetic.round(y)


def mlp(spec: MLPSpec, weights: Weights, x: Array, arithmetic: Arithmetic) -> Array:
    up = linear(weights.scope("up_proj"), x, spec.inner_size, arithmetic, bias=spec.bias)
    if spec.gated:
        gate = linear(weights.scope("gate_proj"), x, spec.inner_size, arithmetic, bias=spec.bias)
        inner = gated(spec.activation, spec.clamped, gate, up, arithmetic)
    else:
        inner = activate(spec.activation, up)
    return linear(
        weights.scope("down_proj"), arithmetic.round(inner), spec.hidden_size, arithmetic, bias=spec.bias
    )


def gated(
    activation: Activation, clamped: ClampedGate | None, gate: Array, up: Array, arithmetic: Arithmetic
) -> Array:
    if clamped:
        gate = activate("silu", clamped.alpha * gate.clip(max=clamped.limit)) / clamped.alpha
        up = up.clip(-clamped.limit, clamped.limit) + 1
    else:
        gate = activate(activation, gate)
    product: Array = arithmetic.round(gate) * up
    return product


def activate(activation: Activation, x: Array) -> Array:
    """Each is x * (1 + s(x)) / 2 for some s that rises from -1 to 1, a form that cannot overflow."""
    match activation:
        case "relu":
            s = np.sign(x)
        case "silu":
            s = np.tanh(x / 2)
        case "quick_gelu":
            s = np.tanh(1.702 * x / 2)
        case "gelu":
            s = np.vectorize(math.erf, otypes=[x.dtype])(x / math.sqrt(2))
        case "gelu_tanh":
            s = np.tanh(math.sqrt(2 / math.pi) * x * (1 + 0.044715 * x**2))
    y: Array = x * (1 + s) / 2
    return y


def sigmoid(x: Array) -> Array:
    y: Array = (1 + np.tanh(x / 2)) / 2
    return y


def look_up(table: Weight, indices: Sequence[int], what: str, arithmetic: Arithmetic) -> Array:
    """Reads only the rows that are asked for."""
    for index in indices:
        if not 0 <= index < table.height:
            raise InputError(f"{what} {index} is outside the model's 0 to {table.height - 1}")
    rows = {index: table.read(int(index), int(index) + 1) for index in set(indices)}
    return arithmetic.round(np.concatenate([rows[index] for index in indices]))


def unstack(stacked: Array, lengths: Sequence[int]) -> list[Array]:
    """Sequences are never padded.

    Their tokens are stacked for the matmuls, and parted again for attention.
    """
    return np.split(stacked, np.cumsum(lengths)[:-1])
