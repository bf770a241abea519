"""The reference of an embedder's steps after the encoder."""

from collections.abc import Mapping

import numpy as np

from graphbuilder.core.weights import Weight
from graphbuilder.reference.interface import Array
from graphbuilder.specs.models import Encoding


def pooled(encoding: Encoding, states: Array) -> Array:
    """One text's hidden states [tokens, hidden] as one vector. All modes but `max` are weighted sums."""
    count = len(states)
    ranks = np.arange(1, count + 1)
    shares = {
        "cls": ranks == 1,
        "lasttoken": ranks == count,
        "mean": np.full(count, 1 / count),
        "mean_sqrt_len_tokens": np.full(count, count**-0.5),
        "weightedmean": ranks / ranks.sum(),
    }
    return np.concatenate(
        [states.max(0) if mode == "max" else shares[mode] @ states for mode in encoding.pooling]
    )


def embedding(encoding: Encoding, dense_weights: Mapping[str, Weight], states: Array) -> Array:
    """What `embed` should give for a text with these hidden states."""
    x = pooled(encoding, states)
    for index, dense in enumerate(encoding.dense):
        x = dense_weights[f"{index}.weight"].numpy() @ x
        x = x + dense_weights[f"{index}.bias"].numpy() if dense.bias else x
        x = {"identity": x, "tanh": np.tanh(x), "relu": x.clip(min=0)}[dense.activation]
    return (x / (np.sqrt(x @ x) or 1) if encoding.normalize else x)[: encoding.truncate_dim]
