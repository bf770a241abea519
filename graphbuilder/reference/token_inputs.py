"""The token inputs that `verify` gives a model. They depend only on position, however rows are cut."""

import numpy as np
from numpy.typing import DTypeLike

from graphbuilder.reference.interface import Array

_RUN = 7


def sample_token_input(dtype: DTypeLike, tokens: int) -> Array:
    """Runs of 0, 1 and 2 in turn, which suit documents, kinds of token and weights alike."""
    return (np.arange(tokens) // _RUN % 3).astype(dtype)
