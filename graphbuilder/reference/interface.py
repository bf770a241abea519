"""What `verify` asks of a model's reference, and what it gets back."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray

from graphbuilder.core.annotations import RecordedMods
from graphbuilder.core.dtypes import FLOAT32, DType
from graphbuilder.core.weights import Weights
from graphbuilder.specs.layers import AttentionSpec

Array = NDArray[Any]
# Given a layer's number, its cached keys (after rotary) and values, each [kv_heads, tokens, head_dim].
Past = Callable[[int], tuple[Array, Array]]
# A layer, and what it chooses: its "experts" or its "keys".
Router = tuple[int, str]


@dataclass(frozen=True)
class Arithmetic:
    """How a reference computes. Running it twice, exactly and not, shows what rounding can explain."""

    dtype: DType = field(default_factory=lambda: np.dtype(np.float64))
    # Weights and intermediate results are rounded to this.
    precision: DType | None = None
    # Other tools compute rotary angles in float32, which is coarse at far positions.
    angle_dtype: DType = field(default_factory=lambda: np.dtype(np.float64))
    # Keys and values are rounded to 8 bits, with a scale for each channel.
    int8_cache: bool = False
    # How far each router's favourites are set back, so that every near tie goes the other way.
    router_nudges: Mapping[Router, float] = field(default_factory=dict)
    # A matmul rounds its running sums to `precision` too, each time it has added this many terms.
    terms_per_rounding: int | None = None
    # The results inside each layer are kept too.
    records_steps: bool = True

    def as_summed(self, y: Array, terms: int) -> Array:
        """A matmul's results [tokens, outputs], with noise like that of rounding their running sums."""
        if self.terms_per_rounding is None:
            return y
        # A running sum is a random walk, and each rounding is uniform within half a spacing.
        typical = np.sqrt(np.mean(y**2, axis=1, keepdims=True) / 2)
        spread = typical * float(np.finfo(self.precision).eps) * np.sqrt(terms / self.terms_per_rounding / 12)
        noisy: Array = y + spread * np.random.default_rng(0).standard_normal(y.shape)
        return noisy

    def as_cached(self, x: Array) -> Array:
        """x is [heads, tokens, head_dim].

        A build's scales must allow for a whole context, so they are coarser.
        """
        if not self.int8_cache:
            return x
        step = 2 * np.abs(x).max(axis=1, keepdims=True) / 127 + 1e-30
        rounded: Array = np.rint(x / step) * step
        return rounded

    def round(self, x: Array) -> Array:
        if self.precision is not None and self.precision != self.dtype:
            with np.errstate(over="ignore"):
                rounded = x.astype(self.precision)
            # A graph may keep large values in float32. If it does not, its own infinities fail it.
            x = np.where(np.isfinite(rounded), rounded, x)
        return x.astype(self.dtype, copy=False)


EXACT, FAST = Arithmetic(), Arithmetic(FLOAT32, records_steps=False)


@dataclass(frozen=True)
class ReferenceInput:
    """One sequence: token ids [n] or vectors [n, width], which follow `start` tokens that are in `past`."""

    tokens: Array
    start: int = 0
    past: Past | None = None
    context: Array | None = None
    # It broadcasts to [heads, n, keys], and is boolean (true is visible) or additive.
    mask: Array | None = None
    head_mask: Array | None = None
    token_types: Array | None = None
    mods: RecordedMods | None = None
    # The padding tokens before it, which BERT's positions count.
    left_padding: int = 0
    # The vectors that stand in for some tokens, by their places.
    embeddings: Mapping[int, Array] = field(default_factory=dict)
    # In place of those of each token's position: its angles [n, pairs], or its positions for each pair.
    angles: Array | None = None
    pair_positions: Array | None = None
    # [n]: how many later tokens each sees in a causal layer.
    lookahead: Array | None = None
    # By layer, a mask [groups, n, n] of the keys that a graph chose. They are judged, and then attended to.
    choices: Mapping[int, Array] = field(default_factory=dict)


@dataclass(frozen=True)
class Routing:
    """A router's decision. `merits` and the mask `chosen` are [tokens, experts]."""

    merits: Array
    chosen: Array
    choose: Callable[[Array], Array]

    def nudged(self, nudge: float) -> Array:
        """The experts that are chosen once the favourites have been set back by `nudge`."""
        return self.choose(self.merits - nudge * self.chosen)


@dataclass
class Expected:
    """`inside` maps a layer and a step to [n, channels], for the tokens from position `start`."""

    outputs: Array
    start: int = 0
    inside: dict[tuple[int | None, str], Array] = field(default_factory=dict)
    routing: dict[Router, Routing] = field(default_factory=dict)
    # By layer, how wrong each token's given choice of keys is.
    choice_errors: dict[int, Array] = field(default_factory=dict)
    # The steps of a user's reference by name, in whatever shapes it gave them, with an array for each call.
    named: dict[str, list[Array]] = field(default_factory=dict)


class Reference(ABC):
    """What a model of sequences should compute."""

    # It ignores the weights and the arithmetic that it is given.
    is_opaque = False

    @property
    def attention_layers(self) -> Mapping[int, AttentionSpec]:
        """The layers that have a KV cache, by number."""
        return dict(enumerate(self.cached_layers))

    @property
    def cached_layers(self) -> Sequence[AttentionSpec]:
        """Every layer, if a sequence's `past` can fill all of their caches, and otherwise none."""
        return ()

    @property
    def norm_epsilons(self) -> Collection[float]:
        """The epsilons of all its norms, if they are known."""
        return ()

    @abstractmethod
    def run(
        self, weights: Weights, sequences: Sequence[ReferenceInput], arithmetic: Arithmetic
    ) -> list[Expected]:
        """The results of each sequence."""


def by_token(heads: Array) -> Array:
    """[heads, tokens, head_dim] to [tokens, heads * head_dim]"""
    return heads.swapaxes(0, 1).reshape(heads.shape[1], heads.shape[0] * heads.shape[2])


def by_head(tokens: Array, head_dim: int) -> Array:
    """The inverse of `by_token`."""
    return tokens.reshape(len(tokens), tokens.shape[1] // head_dim, head_dim).swapaxes(0, 1)
