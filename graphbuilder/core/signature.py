"""What a model takes and gives, and the role of each input and output of its graphs.

The builder declares a graph from a signature, and the runtime drives it by roles. Neither spells a tensor's
name.
"""

from collections.abc import Mapping
from enum import StrEnum
from typing import Annotated, Literal, Self

from pydantic import Field, model_validator

from graphbuilder.core.dims import evaluated
from graphbuilder.core.dtypes import PRECISIONS
from graphbuilder.specs.images import ImageInput
from graphbuilder.specs.layers import (
    DEFAULT_MAX_LENGTH,
    MAX_VOCABULARY,
    AttentionSpec,
    HeadCount,
    Length,
    Precision,
    Width,
)
from graphbuilder.specs.models import Encoding, Speech
from graphbuilder.util.records import Record


class Role(StrEnum):
    """Each value is also the name that the builder gives the tensor. docs/format.md has their shapes."""

    TOKEN_IDS = "input_ids"
    TOKEN_TYPES = "token_type_ids"
    VECTORS = "x"
    EMBEDDINGS = "inputs_embeds"
    # For each token: how far its rotary positions are from its own, and how many later tokens it sees.
    ROTARY_OFFSETS = "rotary_offsets"
    LOOKAHEAD = "lookahead"
    CONTEXT = "context"
    CONTEXT_LENGTHS = "context_lengths"
    MASK = "mask"
    HEAD_MASK = "head_mask"
    # Where a step stands in a static cache.
    PAST_LENGTHS = "past_lengths"
    LENGTHS = "lengths"
    TOTAL_LENGTH = "total_length"
    LOGIT_POSITIONS = "logit_positions"
    EVICTED = "evicted"
    # The same, for a growing cache.
    ATTENTION_MASK = "attention_mask"
    POSITION_IDS = "position_ids"
    # Outputs.
    LOGITS = "logits"
    NEXT_TOKEN = "next_token"
    OUTPUT_VECTORS = "y"
    HIDDEN_STATES = "last_hidden_state"
    PROBABILITIES = "probabilities"


class Task(StrEnum):
    """What a model is for."""

    # Token ids to logits.
    GENERATE = "generate"
    # Token ids to hidden states, and perhaps a classifier's logits.
    EMBED = "embed"
    # Vectors to vectors.
    TENSORS = "tensors"
    # Arrays of any shape, by name, to others.
    FUNCTION = "function"


# The graph that gives a model's results.
MAIN_GRAPH = "main"
# The input of an encoder of speech.
SPECTROGRAM = "input_features"
# The input of an image encoder, its outputs for a whole image, and its output for a language model.
PIXELS, POOLED, IMAGE_EMBEDDING, IMAGE_FEATURES = (
    "pixel_values",
    "pooler_output",
    "image_embeds",
    "image_features",
)
# Dimensions that mean the same in every graph.
LOCAL_TOKENS = "local"  # a rank's share of a step's tokens, under sequence parallelism
WANTED_TOKENS = "wanted"  # the tokens whose logits are asked for
CONTEXT_TOKENS = "context_seq"
ALL_TOKENS = "all_tokens"  # at least as many as the longest row has, with the cached ones
# A windowed cache keeps this many tokens more than its window, so that a state can rewind by as many.
REWIND_TOKENS = 32


class Port(Record):
    """One of a graph's inputs or outputs. An axis is a size, or the name of one."""

    name: str
    dtype: str
    shape: tuple[int | str, ...]

    def with_sizes(self, sizes: Mapping[str, int]) -> Self:
        """The port, with these of its axes fixed."""
        return self.replace(shape=[evaluated(dim, sizes) for dim in self.shape]) if sizes else self


class Wire(Record):
    """The `output` of one of a model's graphs is the input `to_input` of another."""

    graph: str
    output: str
    to_graph: str
    to_input: str


class Signature(Record):
    """A model's task, and the sizes and limits of its inputs.

    A model that generates has a `vocab_size`, and a function has no sizes. Any other gives vectors of
    `width`. One that embeds has an `encoding`.
    """

    task: Task
    vocab_size: Annotated[int, Field(ge=1, le=MAX_VOCABULARY)] | None = None
    width: Width | None = None
    encoding: Encoding | None = None
    # It keeps a KV cache, so each step continues the one before.
    causal: bool
    max_length: Length
    # Without a cache or a table of positions, nothing stops an input from passing `max_length`.
    any_length: bool = False
    context_size: Width | None = None
    # Only cross attention's cache reads the context, so only the first step needs it.
    context_is_cached: bool = False
    # Where another graph makes the context: the most tokens that it has, and the one that an answer starts
    # from.
    context_length: Length | None = None
    start_token: Annotated[int, Field(ge=0)] | None = None
    speech: Speech | None = None
    images: ImageInput | None = None
    # The width of the embeddings that a decoder takes for negative ids, and of the hidden states that it
    # gives.
    embedding_size: Width | None = None
    state_size: Width | None = None
    # The heads that a mask, a head mask and the probabilities have.
    heads: HeadCount | None = None
    mask: Literal["additive", "boolean"] | None = None
    head_mask: bool = False
    probabilities: bool = False
    # The dtype of each input that has a value for every token, which mods read.
    token_inputs: dict[str, Literal["int64", "int32", "float32", "bool"]] = Field(default_factory=dict)

    @model_validator(mode="after")
    def _check(self) -> Self:
        generates, embeds = self.task == Task.GENERATE, self.task == Task.EMBED
        if (bool(self.vocab_size), bool(self.width), bool(self.encoding)) != (
            generates,
            embeds or self.task == Task.TENSORS,
            embeds,
        ):
            raise ValueError(f"its vocab_size, width and encoding do not suit the task '{self.task}'")
        return self

    @property
    def takes_tokens(self) -> bool:
        return self.task in (Task.GENERATE, Task.EMBED)

    @property
    def is_conditioned(self) -> bool:
        """True if another graph makes the prompt into this one's context."""
        return self.context_length is not None

    @property
    def input_vocabulary(self) -> int:
        """How many token ids there are, which is 0 if it takes none."""
        return self.encoding.vocab_size if self.encoding else self.vocab_size or 0

    @staticmethod
    def of_function(max_length: int = DEFAULT_MAX_LENGTH) -> "Signature":
        return Signature(task=Task.FUNCTION, causal=False, max_length=max_length, any_length=True)

    @staticmethod
    def of_attention(spec: AttentionSpec) -> "Signature":
        shared = ("causal", "max_length", "context_size", "heads", "mask", "head_mask", "probabilities")
        return Signature(
            task=Task.TENSORS,
            width=spec.hidden_size,
            any_length=not (spec.causal or spec.rotary),
            context_is_cached=spec.context_size is not None,
            **{name: getattr(spec, name) for name in shared},
        )


class CacheEntry(Record):
    """One layer's keys and values on one rank, each [batch, heads, capacity, head_dim].

    A `conv` or a `recurrent` one is a single state instead, [batch, heads, slots, head_dim].
    """

    index: int
    # "self", "cross", "index", "conv" or "recurrent".
    kind: str
    first_head: int
    heads: int
    head_dim: int
    dtype: Precision | Literal["int8"]
    # The size of a value, if it differs. It is 0 where the keys serve as the values too.
    value_dim: int | None = None
    # If set, older tokens may be evicted.
    window: int | None = None
    slots: int | None = None
    # The input and the output of each tensor, where a runtime has names of its own for them.
    ports: tuple[tuple[str, str], ...] = ()
    # The graph has a `conv` state as [batch, head_dim, slots].
    channels_first: bool = False

    @property
    def sizes(self) -> dict[str, int]:
        """The head size of each tensor that it has."""
        if self.slots:
            return {self.kind: self.head_dim}
        if self.kind == "index":
            return {"index_key": self.head_dim}
        if self.value_dim == 0:
            return {"key": self.head_dim}
        return {"key": self.head_dim, "value": self.value_dim or self.head_dim}

    @property
    def pool(self) -> str:
        """The name of the runtime's class of cache that holds it. The caches of a pool have one capacity."""
        return "state" if self.slots else "window" if self.window else self.kind

    def names(self) -> list[tuple[str, str]]:
        """The input and the output, of the keys and then of the values."""
        past = "past" if self.slots else "past_key_values"
        return [*self.ports] or [
            (f"{past}.{self.index}.{p}", f"present.{self.index}.{p}") for p in self.sizes
        ]

    def scale_names(self) -> list[str]:
        """The initializers [1, heads, 1, head_dim] that scale an int8 cache's keys and values."""
        return [f"cache_scales.{self.index}.{part}.heads_from_{self.first_head}" for part in self.sizes]

    @property
    def bytes_per_token(self) -> int:
        return 0 if self.slots else self._slot_bytes

    def bytes_in_ring(self, ring: int) -> int:
        """What a token of the row itself takes, on all ranks of a ring together."""
        return self.bytes_per_token * {"self": 1, "index": ring}.get(self.kind, 0)

    @property
    def state_bytes(self) -> int:
        """What one row's state takes, however long the row is."""
        return (self.slots or 0) * self._slot_bytes

    @property
    def _slot_bytes(self) -> int:
        itemsize = 1 if self.dtype == "int8" else PRECISIONS[self.dtype].itemsize
        return self.heads * sum(self.sizes.values()) * itemsize
