"""What a graph is told about the model that is traced into it, and what the trace finds out."""

from collections.abc import Callable, Mapping, Sequence
from copy import copy
from dataclasses import dataclass, field
from typing import Any

import onnx_ir as ir

from graphbuilder.core.annotations import Lowering, Partition, Tap
from graphbuilder.core.dims import Dim, factors
from graphbuilder.core.sharding import Heads
from graphbuilder.core.signature import LOCAL_TOKENS, CacheEntry, Signature
from graphbuilder.core.weights import Floats
from graphbuilder.tracing.tensor import Tensor

# They take (score, head, query, key) and (head, query, key), and then any token inputs that they name.
ScoreMod = Callable[..., Tensor]
MaskMod = Callable[..., Tensor]
# A cache's layer, and how many caches that layer made before it. Unlike its index, this holds on any mesh.
CachePlace = tuple[int, int]
CacheScales = Mapping[CachePlace, Sequence[Floats]]


@dataclass(frozen=True)
class ModelScope:
    """What holds for the code that is being traced. A graph made from bare ops has no `signature`."""

    signature: Signature | None = None
    # If set, these layers are traced in place of the stage's own, to estimate its sizes.
    sampled_layers: Sequence[int] | None = None
    # The build's mods, for every self-attention layer, and what they can look up, each [batch, all tokens].
    score_mod: ScoreMod | None = None
    mask_mod: MaskMod | None = None
    token_inputs: Mapping[str, Tensor] = field(default_factory=dict)
    # Gives a cache's inputs and outputs the names that a runtime has for them.
    for_runtime: Callable[[CacheEntry], CacheEntry] = lambda entry: entry
    # A cache's input that was declared before its layer, since only its shape tells where a step stands.
    first_past: str | None = None
    # For an int8 cache, the scales [kv_heads, head_dim] of all heads' keys and values.
    cache_scales: CacheScales = field(default_factory=dict)
    # The graph is a score_mod or a mask_mod, which is given only some heads, queries and keys at a time.
    is_pointwise: bool = False
    # The model has no reference of ours, so each layer notes its result for the user's.
    records_steps: bool = False
    # The number of the layer that `layers.pipeline` has called.
    layer: int | None = None
    # The code knows how the tokens are dealt over ranks and steps.
    is_trusted: bool = False

    def why_tokens_are_missing(self, dim: Dim) -> str | None:
        """An op that mixes the entries of such an axis would see only some of a sequence's tokens."""
        names = factors(dim)[1]
        if self.is_trusted or self.signature is None:
            return None
        if LOCAL_TOKENS in names:
            return "this rank holds only its share of the tokens; use layers.attend, or tokens.join(x) first"
        if self.signature.causal and "seq" in names:
            return "earlier steps' tokens are only in a cache; use layers.attend or an ops.KVCache"
        return None


@dataclass
class ModelFacts:
    """What the layers have said of themselves so far. A finished trace returns it."""

    # The number of the layer that is being traced, and all that this rank holds. `layers.pipeline` sets them.
    layer: int = 0
    layers: range | None = None
    # The heads of the first attention layer.
    heads: Heads | None = None
    caches: list[CacheEntry] = field(default_factory=list)
    # The caches of `layers.attend`, by what was written to them.
    caches_by_content: dict[object, Any] = field(default_factory=dict)
    # The place of each self-attention cache, by its index.
    cache_places: dict[int, CachePlace] = field(default_factory=dict)
    lowerings: list[Lowering] = field(default_factory=list)
    # What `build` should warn of.
    notes: list[str] = field(default_factory=list)
    # Whether any layer has taken the build's mods.
    mods_taken: bool = False
    # How an imported graph was split.
    partition: Partition | None = None
    # For calibration: by layer, the channels that rotary turns into each other, and what each matrix
    # multiplies.
    rotary_pairs: dict[int, set[tuple[int, int]]] = field(default_factory=dict)
    matrix_inputs: dict[str, Tensor] = field(default_factory=dict)
    # The shortest of its tables of positions.
    position_limit: int | None = None

    taps: list[tuple[ir.Value, Tap]] = field(default_factory=list)

    def copy(self) -> "ModelFacts":
        """A copy that can be added to alone."""
        return ModelFacts(**{name: copy(value) for name, value in vars(self).items()})

    def place_cache(self, index: int) -> CachePlace:
        """Records a new cache of the current layer."""
        place = self.layer, sum(layer == self.layer for layer, _ in self.cache_places.values())
        return self.cache_places.setdefault(index, place)

    def free_cache_index(self, *kinds: str) -> int:
        """The current layer's number, so that it does not depend on the pipeline, or the next one free."""
        taken, index = {cache.index for cache in self.caches if cache.kind in kinds}, self.layer
        while index in taken:
            index += 1
        return index
