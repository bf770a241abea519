"""Neutral descriptions of a model: what it computes, whatever its checkpoint calls things."""

from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, field_validator, model_validator

from graphbuilder.core.records import Record

# Limits well above real models. Past them a file is refused before anything is allocated.
MAX_WIDTH = 1 << 18
MAX_HEADS = 1 << 12
MAX_LAYERS = 1 << 10
MAX_LENGTH = 1 << 24
MAX_VOCABULARY = 1 << 22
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
Positive = Annotated[float, Field(gt=0), NOT_BOOLEAN]
Precision = Literal["fp32", "fp16", "bf16"]
Activation = Literal["silu", "gelu", "gelu_tanh", "relu"]


class LinearScaling(Record):
    """Positions are divided by `factor`."""

    type: Literal["linear"] = "linear"
    factor: Positive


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
    """LongRoPE up to its switch point: frequency `j` is divided by `short_factor[j]`."""

    type: Literal["longrope"] = "longrope"
    short_factor: tuple[Positive, ...]
    original_length: Length
    attention_factor: Positive


Scaling = Annotated[
    LinearScaling | Llama3Scaling | YarnScaling | LongRopeScaling, Field(discriminator="type")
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

    def problem(self, head_dim: int, max_length: int) -> str | None:
        """Why this rotary does not suit such a head and context, if it does not."""
        size = self.size(head_dim)
        if size < 2 or size % 2:
            return f"rotary turns pairs of channels, but {self.fraction:g} of head_dim {head_dim} is {size}"
        if isinstance(self.scaling, LongRopeScaling):
            if len(self.scaling.short_factor) != size // 2:
                return f"longrope needs {size // 2} short factors, not {len(self.scaling.short_factor)}"
            if max_length > (switch := self.scaling.original_length):
                return (
                    f"longrope changes its frequencies after {switch} tokens, which a KV cache cannot "
                    f"follow; build with --max-length {switch} or less"
                )
        return None


def _default_head_dim(fields: dict[str, Any]) -> int:
    return int(fields.get("hidden_size", 1) // fields.get("heads", 1))


class AttentionSpec(Record):
    """One attention layer: multi-head, grouped or multi-query; self or cross."""

    hidden_size: Width
    heads: HeadCount
    kv_heads: HeadCount = Field(default_factory=lambda fields: fields.get("heads", 1))
    head_dim: Width = Field(default_factory=_default_head_dim)
    context_size: Width | None = None
    causal: bool = Field(default_factory=lambda fields: fields.get("context_size") is None)
    max_length: Length = DEFAULT_MAX_LENGTH
    qkv_bias: tuple[Literal["q", "k", "v"], ...] = ()
    out_bias: bool = False
    scale: Positive | None = None
    window: Length | None = None
    softcap: Positive | None = None
    qk_norm: bool = False
    qk_norm_eps: Positive = 1e-6
    mask: Literal["additive", "boolean"] | None = None
    head_mask: bool = False
    probabilities: bool = False
    cache_dtype: Precision | None = None
    rotary: RotarySpec | None = None

    @field_validator("qkv_bias", mode="before")
    @classmethod
    def _all_or_no_biases(cls, value: Any) -> Any:
        return {True: ("q", "k", "v"), False: ()}[value] if isinstance(value, bool) else value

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
        if self.heads * self.head_dim > MAX_WIDTH:
            raise ValueError(f"heads x head_dim is past the limit of {MAX_WIDTH}")
        _check_matrix(self.heads * self.head_dim, max(self.hidden_size, self.context_size or 0))
        if self.context_size and (self.causal or self.rotary or self.window):
            raise ValueError("cross attention (context_size) cannot be causal, or have rotary or a window")
        if self.rotary and (problem := self.rotary.problem(self.head_dim, self.max_length)):
            raise ValueError(problem)
        return self


class NormSpec(Record):
    """RMS norm has a `weight`; layer norm has a `weight` and a `bias`."""

    kind: Literal["rms", "layer"] = "rms"
    eps: Annotated[float, Field(ge=0)] = 1e-5


class MLPSpec(Record):
    """down(activation(gate(x)) * up(x)) if gated, and otherwise down(activation(up(x)))."""

    hidden_size: Width
    inner_size: Width
    activation: Activation = "silu"
    gated: bool = True
    bias: bool = False

    @model_validator(mode="after")
    def _check(self) -> Self:
        _check_matrix(self.hidden_size, self.inner_size)
        return self


class DecoderSpec(Record):
    """A pre-norm decoder. `layers` has one entry a layer, since windows and scales may differ.

    Its weights, with every matrix stored [out, in]:
    `embed_tokens.weight`, `embed_positions.weight`, `norm`, `lm_head.weight` (unless tied), and under
    `layers.N.`: `input_layernorm`, `self_attn.{q,k,v,o}_proj`, `self_attn.{q,k}_norm`,
    `post_attention_layernorm` and `mlp.{gate,up,down}_proj`.
    """

    family: str
    vocab_size: Annotated[int, Field(ge=1, le=MAX_VOCABULARY)]
    hidden_size: Width
    max_length: Length
    learned_positions: Length | None = None
    norm: NormSpec
    final_norm: bool = True
    tied: bool
    mlp: MLPSpec
    layers: Annotated[tuple[AttentionSpec, ...], Field(min_length=1, max_length=MAX_LAYERS)]

    @model_validator(mode="after")
    def _check(self) -> Self:
        _check_matrix(self.vocab_size, self.hidden_size)
        if self.learned_positions and self.max_length > self.learned_positions:
            raise ValueError(
                f"max_length {self.max_length} is past the model's {self.learned_positions} learned positions"
            )
        return self


def _check_matrix(rows: int, columns: int) -> None:
    if rows * columns > MAX_MATRIX_ELEMENTS:
        raise ValueError(f"a {rows} x {columns} matrix is past the limit of {MAX_MATRIX_ELEMENTS} elements")
