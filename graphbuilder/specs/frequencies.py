"""The angular frequencies of rotary embedding, under each kind of scaling."""

import math

import numpy as np
from numpy.typing import NDArray

from graphbuilder.specs.layers import (
    LinearScaling,
    Llama3Scaling,
    LongRopeScaling,
    ProportionalScaling,
    RotarySpec,
    YarnScaling,
)


def rotary_frequencies(spec: RotarySpec, head_dim: int) -> tuple[NDArray[np.float64], float]:
    """Radians per position for each pair of channels, and the factor on cosines and sines."""
    size = spec.size(head_dim)
    plain = spec.theta ** -(np.arange(0, size, 2, dtype=np.float64) / size)
    match scaling := spec.scaling:
        case None:
            return plain, 1.0
        case LinearScaling():
            return plain / scaling.factor, 1.0
        case ProportionalScaling():
            return plain * (np.arange(size // 2) < int(scaling.share * size // 2)) / scaling.factor, 1.0
        case Llama3Scaling():
            turns = scaling.original_length * plain / math.tau
            kept = _ramp(turns, scaling.low_freq_factor, scaling.high_freq_factor)
            return plain * (kept + (1 - kept) / scaling.factor), 1.0
        case YarnScaling():
            stretched = _ramp(np.arange(size // 2, dtype=np.float64), *_yarn_band(scaling, spec.theta, size))
            return plain * (1 - stretched + stretched / scaling.factor), scaling.attention_factor
        case LongRopeScaling():
            return plain / np.array(scaling.factors), scaling.gain


def _ramp(x: NDArray[np.float64], low: float, high: float) -> NDArray[np.float64]:
    return np.clip((x - low) / (high - low or 1e-3), 0, 1)


def _yarn_band(scaling: YarnScaling, theta: float, size: int) -> tuple[float, float]:
    """The pairs that make `beta_fast` and `beta_slow` turns over the original context."""
    low, high = (
        size / 2 * math.log(scaling.original_length / (turns * math.tau), theta)
        for turns in (scaling.beta_fast, scaling.beta_slow)
    )
    if scaling.truncate:
        low, high = math.floor(low), math.ceil(high)
    return max(low, 0), min(high, size - 1)
