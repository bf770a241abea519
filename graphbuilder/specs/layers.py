"""What an attention layer computes, whatever its checkpoint calls things, and the limits on all sizes."""

from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, ValidationInfo, field_validator, model_validator

from graphbuilder.util.records import Record

# Limits well above real models. Past them a file is refused before anything is allocated.
MAX_WIDTH = 1 << 18
MAX_HEADS = 1 << 12
MAX_LAYERS = 1 << 10
MAX_EXPERTS = 1 << 12
MAX_LENGTH = 1 << 24
MAX_VOCABULARY = 1 << 22
MAX_CHOSEN_KEYS = 1 << 18
MAX_MATRIX_ELEMENTS = 1 << 33
DEFAULT_MAX_LENGTH = 8192
# A long context's rotary tables hold every position up to this, and from there only its multiples.
ROTARY_STRIDE = 1024


def _not_boolean(value: Any) -> Any:
    if isinstance(value, bool):
        raise ValueError("must be a number, not true or false")
    return value


NOT_BOOLEAN = BeforeValidator(_not_boolean)
Width = Annotated[int, Field(ge=1, le=MAX_WIDTH), NOT_BOOLEAN]
HeadCount = Annotated[int, Field(ge=1, le=MAX_HEADS), NOT_BOOLEAN]
Length = Annotated[int, Field(ge=1, le=MAX_LENGTH), NOT_BOOLEAN]
ExpertCount = Annotated[int, Field(ge=1, le=MAX_EXPERTS), NOT_BOOLEAN]
Vocabulary = Annotated[int, Field(ge=1, le=MAX_VOCABULARY)]
Positive = Annotated[float, Field(gt=0), NOT_BOOLEAN]
Precision = Literal["fp32", "fp16", "bf16"]
Pooling = Literal["cls", "max", "mean", "mean_sqrt_len_tokens", "weightedmean", "lasttoken"]
Activation = Literal["silu", "gelu", "gelu_tanh", "quick_gelu", "relu"]


class LinearScaling(Record):
    """Positions are divided by `factor`."""

    type: Literal["linear"] = "linear"
    factor: Positive


class ProportionalScaling(Record):
    """Only the fastest `share` of the pairs turn, and positions are divided by `factor`, as in Gemma 4."""

    type: Literal["proportional"] = "proportional"
    share: Annotated[Positive, Field(le=1)]
    factor: Positive = 1.0


class Llama3Scaling(Record):
    """Long wavelengths are stretched by `factor`, short ones kept, and those between blended."""

    type: Literal["llama3"] = "llama3"
    factor: Positive
    low_freq_factor: Positive
    high_freq_factor: Positive
    original_length: Length

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.high_freq_factor < self.low_freq_factor:
            raise ValueError("high_freq_factor must not be below low_freq_factor")
        return self


class YarnScaling(Record):
    """YaRN. `attention_factor` multiplies the cosines and sines."""

    type: Literal["yarn"] = "yarn"
    factor: Positive
    original_length: Length
    attention_factor: Positive
    beta_fast: Positive = 32.0
    beta_slow: Positive = 1.0
    truncate: bool = True


class LongRopeScaling(Record):
    """LongRoPE: frequency `j` is divided by `short_factor[j]`, and `attention_factor` multiplies the tables.

    A context past `original_length` has the two `long_` values instead, at every position, as in vLLM.
    """

    type: Literal["longrope"] = "longrope"
    short_factor: tuple[Positive, ...]
    original_length: Length
    attention_factor: Positive
    long_factor: tuple[Positive, ...] | None = None
    long_attention_factor: Positive | None = None
    # The layer's `max_length` sets it.
    is_long: bool = False

    @property
    def factors(self) -> tuple[float, ...]:
        return self.long_factor or () if self.is_long else self.short_factor

    @property
    def gain(self) -> float:
        return (
            self.long_attention_factor
            if self.is_long and self.long_attention_factor
            else self.attention_factor
        )


Scaling = Annotated[
    LinearScaling | ProportionalScaling | Llama3Scaling | YarnScaling | LongRopeScaling,
    Field(discriminator="type"),
]


class RotarySpec(Record):
    """Rotary position embedding over the first `fraction` of each head."""

    fraction: Annotated[Positive, Field(le=1)] = 1.0
    interleaved: bool = False
    theta: Annotated[Positive, Field(gt=1)] = 10000.0
    scaling: Scaling | None = None

    def size(self, head_dim: int) -> int:
        """How many channels of a head are turned."""
        return int(head_dim * self.fraction + 1e-9)

    def for_context(self, max_length: int) -> Self:
        """The rotary of a layer that takes so many tokens."""
        if not isinstance(scaling := self.scaling, LongRopeScaling):
            return self
        return self.replace(scaling=scaling.replace(is_long=max_length > scaling.original_length))

    def problem(self, head_dim: int) -> str | None:
        """Why this rotary does not suit such a head, if it does not."""
        size = self.size(head_dim)
        if size < 2 or size % 2:
            return f"rotary turns pairs of channels, but {self.fraction:g} of head_dim {head_dim} is {size}"
        if isinstance(scaling := self.scaling, LongRopeScaling) and len(scaling.factors) != size // 2:
            kind = (
                f"long factors past {scaling.original_length} tokens" if scaling.is_long else "short factors"
            )
            return f"longrope needs {size // 2} {kind}, not {len(scaling.factors)}"
        return None


class RelativeBiasSpec(Record):
    """T5's learned bias for each head and bucket of distances. Buckets widen up to `max_distance`."""

    buckets: Annotated[int, Field(ge=4, le=1 << 12)] = 32
    max_distance: Annotated[int, Field(ge=4, le=1 << 16)] = 128


class LatentSpec(Record):
    """DeepSeek's latent attention: every head's key and value are made from one vector of `kv_rank`.

    The last `rotary_dim` channels of a head are turned, and all heads share those of the key. With `q_rank`,
    the queries pass through a narrow vector too.
    """

    kv_rank: Width
    rotary_dim: Width
    q_rank: Width | None = None
    eps: Positive = 1e-6


class NormSpec(Record):
    """RMS norm has a `weight`; layer norm has a `weight` and, with `bias`, a `bias`."""

    kind: Literal["rms", "layer"] = "rms"
    eps: Annotated[float, Field(ge=0)] = 1e-5
    bias: bool = True

    @property
    def has_bias(self) -> bool:
        return self.kind == "layer" and self.bias


class IndexerSpec(Record):
    """A learned `layers.Index`, whose `heads` share one key.

    Queries and keys are projected, normed and turned. A `pooled` block's key is the mean of the projected
    ones, and is then normed, and turned to the block's start. A product may go through `relu`, and be
    `weighted` by a projection of the layer's input.
    """

    heads: HeadCount
    head_dim: Width
    top_k: Width
    rotary: RotarySpec
    q_norm: NormSpec | None = None
    k_norm: NormSpec | None = None
    relu: bool = False
    weighted: bool = False
    block: Width = 1
    pooled: bool = False
    recent: Annotated[int, Field(ge=0)] = 0
    per_kv_head: bool = False

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.top_k * self.block > MAX_CHOSEN_KEYS or self.recent > self.top_k:
            raise ValueError(f"an indexer keeps at most {MAX_CHOSEN_KEYS} keys, its recent blocks among them")
        if self.heads * self.head_dim > MAX_WIDTH:
            raise ValueError(f"the indexer's heads x head_dim is past the limit of {MAX_WIDTH}")
        if problem := self.rotary.problem(self.head_dim):
            raise ValueError(problem)
        return self


def _default_head_dim(fields: dict[str, Any]) -> int:
    return int(fields.get("hidden_size", 1) // fields.get("heads", 1))


class QueryGrowth(Record):
    """Llama 4's and Ministral 3's scale on a query: 1 + beta * log(1 + position // period)."""

    beta: Positive
    period: Length


class AttentionSpec(Record):
    """One attention layer: multi-head, grouped or multi-query; self or cross."""

    hidden_size: Width
    heads: HeadCount
    kv_heads: HeadCount = Field(default_factory=lambda fields: fields.get("heads", 1))
    head_dim: Width = Field(default_factory=_default_head_dim)
    v_head_dim: Width | None = None
    context_size: Width | None = None
    causal: bool = Field(default_factory=lambda fields: fields.get("context_size") is None)
    max_length: Length = DEFAULT_MAX_LENGTH
    qkv_bias: tuple[Literal["q", "k", "v"], ...] = ()
    out_bias: bool = False
    scale: Positive | None = None
    query_growth: QueryGrowth | None = None
    window: Length | None = None
    softcap: Positive | None = None
    qk_norm: bool = False
    qk_norm_eps: Positive = 1e-6
    qk_norm_over: Literal["head", "width"] = "head"
    # An RMS norm without a gain on each head of V.
    v_norm: bool = False
    # The result is multiplied by the sigmoid of a projection of the input.
    gate: bool = False
    alibi: bool = False
    relative_bias: RelativeBiasSpec | None = None
    sinks: bool = False
    mask: Literal["additive", "boolean"] | None = None
    head_mask: bool = False
    probabilities: bool = False
    cache_dtype: Precision | None = None
    rotary: RotarySpec | None = None
    latent: LatentSpec | None = None
    # A query sees only the keys that this chooses. In a decoder, "shared" is the choice of the last one
    # before.
    indexer: IndexerSpec | Literal["shared"] | None = None

    @property
    def value_dim(self) -> int:
        return self.v_head_dim or self.head_dim

    @property
    def as_cached(self) -> "AttentionSpec":
        """The layer as its cache sees it.

        Latent attention is multi-query attention there, on one vector that is both key and value: the rotary
        channels, then the latent.
        """
        if self.latent is None or self.rotary is None:
            return self
        size = self.latent.rotary_dim + self.latent.kv_rank
        return self.replace(
            kv_heads=1,
            head_dim=size,
            v_head_dim=None,
            scale=self.scale or self.head_dim**-0.5,
            rotary=self.rotary.replace(fraction=self.latent.rotary_dim / size),
            latent=None,
        )

    @field_validator("qkv_bias", mode="before")
    @classmethod
    def _all_or_no_biases(cls, value: Any) -> Any:
        return {True: ("q", "k", "v"), False: ()}[value] if isinstance(value, bool) else value

    @field_validator("rotary")
    @classmethod
    def _for_its_context(cls, rotary: RotarySpec | None, info: ValidationInfo) -> RotarySpec | None:
        return rotary and rotary.for_context(info.data.get("max_length", 1))

    @field_validator("mask", mode="before")
    @classmethod
    def _additive_by_default(cls, value: Any) -> Any:
        return {True: "additive", False: None}[value] if isinstance(value, bool) else value

    @model_validator(mode="after")
    def _check(self) -> Self:
        if "head_dim" not in self.model_fields_set and self.hidden_size % self.heads:
            raise ValueError(
                f"hidden_size {self.hidden_size} does not divide into {self.heads} heads; state head_dim"
            )
        if self.heads % self.kv_heads:
            raise ValueError(f"heads ({self.heads}) must be a multiple of kv_heads ({self.kv_heads})")
        if (widest := self.heads * max(self.head_dim, self.value_dim)) > MAX_WIDTH:
            raise ValueError(f"heads x head_dim is past the limit of {MAX_WIDTH}")
        check_matrix(widest, max(self.hidden_size, self.context_size or 0))
        if self.context_size and (
            self.causal or self.rotary or self.window or self.alibi or self.relative_bias
        ):
            raise ValueError(
                "cross attention (context_size) cannot be causal, or have rotary or a window or a bias"
            )
        if self.indexer and not self.causal:
            raise ValueError("an indexer is for causal attention")
        if self.qk_norm_over != "head" and not self.qk_norm:
            raise ValueError("qk_norm_over needs qk_norm = true")
        if self.latent:
            self._check_latent(self.latent)
        turned = self.latent.rotary_dim if self.latent else self.head_dim
        if self.rotary and (problem := self.rotary.problem(turned)):
            raise ValueError(problem)
        return self

    def _check_latent(self, latent: LatentSpec) -> None:
        if self.rotary is None or self.rotary.fraction != 1 or latent.rotary_dim >= self.head_dim:
            raise ValueError(
                "latent attention needs rotary with no fraction, and a rotary_dim below head_dim"
            )
        if self.kv_heads != self.heads or self.qk_norm or self.v_norm:
            raise ValueError("latent attention has no kv_heads of its own, and no qk_norm")
        check_matrix(self.heads * (self.head_dim + self.value_dim), max(latent.kv_rank, latent.q_rank or 0))


def check_matrix(rows: int, columns: int) -> None:
    if rows * columns > MAX_MATRIX_ELEMENTS:
        raise ValueError(f"a {rows} x {columns} matrix is past the limit of {MAX_MATRIX_ELEMENTS} elements")
