"""The reference's rotary embedding, derived apart from the compiler's so that a mistake cannot be shared."""

import math

import numpy as np
from numpy.typing import NDArray

from graphbuilder.reference.interface import EXACT, Arithmetic, Array
from graphbuilder.specs.layers import (
    LinearScaling,
    Llama3Scaling,
    LongRopeScaling,
    ProportionalScaling,
    RotarySpec,
    YarnScaling,
)

Doubles = NDArray[np.float64]


def turns(spec: RotarySpec, head_dim: int, positions: Array, arithmetic: Arithmetic = EXACT) -> Array:
    """[positions, pairs]: the complex number that multiplies each pair of channels."""
    gain = spec.scaling.attention_factor if isinstance(spec.scaling, YarnScaling) else 1.0
    gain = spec.scaling.gain if isinstance(spec.scaling, LongRopeScaling) else gain
    frequencies = _frequencies(spec, spec.size(head_dim)).astype(arithmetic.angle_dtype)
    by_pair = positions if positions.ndim == 2 else positions[:, None]
    angles = (by_pair.astype(arithmetic.angle_dtype) * frequencies).astype(np.float64)
    result: Array = arithmetic.round(gain * np.cos(angles)) + 1j * arithmetic.round(gain * np.sin(angles))
    return result


def rotate(spec: RotarySpec, x: Array, start: int, arithmetic: Arithmetic = EXACT) -> Array:
    """`x` [heads, seq, head_dim] from position `start`, each pair of channels turned as a complex number."""
    return multiply_pairs(
        spec, x, turns(spec, x.shape[-1], start + np.arange(x.shape[1]), arithmetic), arithmetic
    )


def multiply_pairs(spec: RotarySpec, x: Array, factors: Array, arithmetic: Arithmetic = EXACT) -> Array:
    size = spec.size(x.shape[-1])
    if spec.interleaved:
        real, imaginary = slice(0, size, 2), slice(1, size, 2)
    else:
        real, imaginary = slice(0, size // 2), slice(size // 2, size)
    turned = (x[..., real] + 1j * x[..., imaginary]) * factors
    y = x.copy()
    y[..., real], y[..., imaginary] = turned.real, turned.imag
    return arithmetic.round(y)


def _frequencies(spec: RotarySpec, size: int) -> Doubles:
    """Radians a position, for each pair."""
    pairs = np.arange(size // 2, dtype=np.float64)
    plain: Doubles = spec.theta ** (-2 * pairs / size)
    match scaling := spec.scaling:
        case None:
            return plain
        case LinearScaling():
            return plain / scaling.factor
        case ProportionalScaling():
            plain[math.floor(scaling.share * size / 2) :] = 0
            return plain / scaling.factor
        case LongRopeScaling():
            return plain / np.array(scaling.factors, np.float64)
        # These two keep the pairs that turned many times within the original context, and slow the others.
        case Llama3Scaling():
            turns = plain * scaling.original_length / math.tau
            slowed = 1 - _ramp(turns, scaling.low_freq_factor, scaling.high_freq_factor)
        case YarnScaling():
            slowed = _ramp(pairs, *_yarn_range(scaling, spec.theta, size))
    return (1 - slowed) * plain + slowed * plain / scaling.factor


def _yarn_range(scaling: YarnScaling, theta: float, size: int) -> tuple[float, float]:
    """The pairs that make `beta_fast` and `beta_slow` turns within the original context."""
    first, last = (
        size / 2 * math.log(scaling.original_length / (math.tau * turns), theta)
        for turns in (scaling.beta_fast, scaling.beta_slow)
    )
    if scaling.truncate:
        first, last = math.floor(first), math.ceil(last)
    # YaRN's own code clips to the channels, not the pairs, and models were trained with that.
    return max(first, 0), min(last, size - 1)


def _ramp(x: Doubles, start: float, stop: float) -> Doubles:
    """0 up to `start`, 1 from `stop`, and a straight line between."""
    if start == stop:
        return (x > start).astype(np.float64)
    return np.clip((x - start) / (stop - start), 0, 1)
