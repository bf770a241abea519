"""What a whole model computes, and its layers other than attention."""

from typing import Annotated, Any, Literal, Self

from pydantic import Field, model_validator

from graphbuilder.specs.layers import (
    MAX_LAYERS,
    MAX_VOCABULARY,
    Activation,
    AttentionSpec,
    ExpertCount,
    Length,
    Pooling,
    Positive,
    Vocabulary,
    Width,
    check_matrix,
)
from graphbuilder.specs.layers import NormSpec as NormSpec
from graphbuilder.specs.recurrent import LinearAttentionSpec, ShortConvSpec
from graphbuilder.util.records import Record

# Whisper's samples in a second, from one frame of a spectrogram to the next, and in each frame's window.
SAMPLE_RATE, FRAME_SAMPLES, FFT_SAMPLES = 16_000, 160, 400
# The part of a layer that reads other tokens.
MixerSpec = AttentionSpec | LinearAttentionSpec | ShortConvSpec


class ClampedGate(Record):
    """gpt-oss's gating: g * sigmoid(alpha * g) * (u + 1), with g at most `limit`, and u within ±`limit`."""

    alpha: Positive
    limit: Positive


class MLPSpec(Record):
    """down(activation(gate(x)) * up(x)) if gated, and otherwise down(activation(up(x)))."""

    hidden_size: Width
    inner_size: Width
    activation: Activation = "silu"
    gated: bool = True
    bias: bool = False
    clamped: ClampedGate | None = None

    @model_validator(mode="after")
    def _check(self) -> Self:
        check_matrix(self.hidden_size, self.inner_size)
        return self


class StreamsSpec(Record):
    """Hyper-connections: `count` residual streams, which a layer's parts read and add to through gates.

    The reading gates come through a narrow vector of `rank`.
    """

    count: Annotated[int, Field(ge=2, le=64)]
    rank: Width


class ExpertsSpec(Record):
    """A mixture of `count` gated MLPs, of which a router picks `chosen` for each token.

    An expert's weight is its softmax or sigmoid score, over the sum of the chosen ones if `normalize`, times
    `scale`. Sigmoid scores get a learned bias for the choice alone, which is made within the `chosen_groups`
    of `groups` whose two best scores are highest. An MLP of `shared_size` takes every token, and with
    `shared_gate` is weighed by the sigmoid of a projection.
    """

    mlp: MLPSpec
    count: ExpertCount
    chosen: ExpertCount
    scoring: Literal["softmax", "sigmoid"] = "softmax"
    normalize: bool = True
    scale: Positive = 1.0
    groups: ExpertCount = 1
    chosen_groups: ExpertCount = 1
    router_bias: bool = False
    shared_size: Width | None = None
    shared_gate: bool = False
    clamped: ClampedGate | None = None

    @model_validator(mode="after")
    def _check(self) -> Self:
        group_size, left_over = divmod(self.count, self.groups)
        if left_over or self.chosen_groups > self.groups or (self.groups > 1 and group_size < 2):
            raise ValueError(
                f"cannot choose {self.chosen_groups} of {self.groups} groups of {self.count} experts"
            )
        if self.chosen > (eligible := group_size * self.chosen_groups):
            raise ValueError(f"cannot choose {self.chosen} experts among {eligible}")
        if not self.mlp.gated or (self.groups > 1 and self.scoring != "sigmoid"):
            raise ValueError("experts must be gated MLPs, and groups of them need sigmoid scoring")
        return self


class DecoderSpec(Record):
    """A decoder. `layers` has one entry a layer, since windows, rotary and scales may differ.

    Attention and the MLP each have a norm before them with `input_norms`, and after them with `output_norms`.
    A `parallel` MLP reads the layer's input, and not attention's result. docs/architecture.md names the
    weights.
    """

    family: str
    vocab_size: Vocabulary
    hidden_size: Width
    max_length: Length
    learned_positions: Length | None = None
    embedding_scale: Positive = 1.0
    # The scale applies to a caller's own embeddings too, as in Granite.
    scales_given_embeddings: bool = False
    embedding_norm: bool = False
    norm: NormSpec
    input_norms: bool = True
    output_norms: bool = False
    parallel: Literal["one norm", "two norms"] | None = None
    residual_scale: Positive = 1.0
    # They take the place of every norm on the residual stream.
    streams: StreamsSpec | None = None
    final_norm: bool = True
    tied: bool
    logit_scale: Positive = 1.0
    logit_softcap: Positive | None = None
    mlp: MLPSpec
    # They replace the MLP in `expert_layers`.
    experts: ExpertsSpec | None = None
    expert_layers: tuple[int, ...] = ()
    layers: Annotated[tuple[MixerSpec, ...], Field(min_length=1, max_length=MAX_LAYERS)]
    # With it, every layer attends to an encoder's states after its own tokens.
    cross_attention: AttentionSpec | None = None
    # The rest is Gemma 4's. By layer: the earlier one whose keys and values it reads, and its MLP's size.
    shared_kv: dict[int, int] = Field(default_factory=dict)
    mlp_sizes: dict[int, Width] = Field(default_factory=dict)
    # Each layer ends by mixing in an embedding of its own, of this size.
    layer_embedding_size: Width | None = None
    # Each layer's result is multiplied by a learned number.
    layer_scalars: bool = False

    @property
    def attention(self) -> list[AttentionSpec]:
        """Its layers of attention."""
        return [layer for layer in self.layers if isinstance(layer, AttentionSpec)]

    def experts_in(self, layer: int) -> ExpertsSpec | None:
        return self.experts if layer in self.expert_layers else None

    def mlp_in(self, layer: int) -> MLPSpec:
        return self.mlp.replace(inner_size=self.mlp_sizes[layer]) if layer in self.mlp_sizes else self.mlp

    def with_attention(self, **changes: Any) -> Self:
        """The decoder with these fields changed in every layer of attention."""
        layers = [
            each.replace(**changes) if isinstance(each, AttentionSpec) else each for each in self.layers
        ]
        return self.replace(layers=layers)

    def with_max_length(self, length: int) -> Self:
        return self.with_attention(max_length=length).replace(max_length=length)

    @model_validator(mode="after")
    def _check(self) -> Self:
        check_matrix(self.vocab_size, self.hidden_size)
        if (self.parallel and self.output_norms) or not (self.input_norms or self.output_norms):
            raise ValueError("a block needs norms, and a parallel one has them only before its parts")
        if next((layer.indexer for layer in self.attention if layer.indexer), None) == "shared":
            raise ValueError("the first layer that chooses its keys has no earlier choice to share")
        if self.learned_positions and self.max_length > self.learned_positions:
            raise ValueError(
                f"max_length {self.max_length} is past the model's {self.learned_positions} learned positions"
            )
        return self


DenseActivation = Literal["identity", "tanh", "relu"]


class DenseSpec(Record):
    """activation(weight @ x + bias) of a pooled embedding, as sentence-transformers' Dense module has it."""

    size: Width
    activation: DenseActivation
    bias: bool


class ClassifierSpec(Record):
    """The logits of a text's `first`, `last` or `mean` hidden state, or those of `each`.

    With an `activation`, the state first goes through a `pooler`, that activation, and any `norm`.
    """

    over: Literal["first", "last", "mean", "each"] = "first"
    activation: Activation | Literal["tanh"] | None = "tanh"
    pooler_bias: bool = True
    norm: NormSpec | None = None
    bias: bool = True
    # The `last` state is that of the last token other than this one.
    skipped_token: int | None = None
    # The name of each label, for `each`.
    names: tuple[str, ...] = ()


class Encoding(Record):
    """What an encoder takes and gives, and how text reaches it and its results are pooled."""

    vocab_size: Vocabulary
    token_types: Annotated[int, Field(ge=1, le=MAX_VOCABULARY)] = 1
    # RoBERTa counts positions from after this token's id, and skips the token itself.
    padding_token: Annotated[int, Field(ge=0)] | None = None
    # The outputs of its classifier, if it has one.
    labels: Width | None = None
    classifier: ClassifierSpec = ClassifierSpec()
    # Several are put end to end.
    pooling: tuple[Pooling, ...] = ("mean",)
    # These three follow the pooling, in this order.
    dense: tuple[DenseSpec, ...] = ()
    normalize: bool = False
    truncate_dim: Width | None = None
    # Longer texts are cut to this many tokens, if that is fewer than the model can take.
    text_length: Length | None = None
    lower_case: bool = False
    prompt: str = ""
    # If set, texts go through the chat template, with these variables.
    template_options: dict[str, Any] | None = None


class EncoderSpec(Record):
    """An encoder of tokens, which has an `encoding`, or of a spectrogram of `mel_bins`.

    As in BERT, a norm follows each residual sum. With `pre_norm`, one comes before each part instead, and one
    at the end. An `embedding_norm` then serves as the first of them.
    """

    family: str
    hidden_size: Width
    max_length: Length
    learned_positions: Length | None = None
    learned_types: bool = True
    norm: NormSpec
    embedding_norm: bool = True
    pre_norm: bool = False
    mlp: MLPSpec
    layers: Annotated[tuple[AttentionSpec, ...], Field(min_length=1, max_length=MAX_LAYERS)]
    encoding: Encoding | None = None
    mel_bins: Width | None = None

    def with_max_length(self, length: int) -> Self:
        if not self.learned_positions:
            layers = [layer.replace(max_length=length) for layer in self.layers]
            return self.replace(max_length=length, layers=layers)
        if length > self.max_length:
            raise self.error_type(
                f"max_length {length} is past the model's {self.max_length} learned positions"
            )
        return self.replace(max_length=length)


class EncoderDecoderSpec(Record):
    """Two models. The weights of the first start with `encoder.`."""

    encoder: EncoderSpec
    decoder: DecoderSpec

    def with_max_length(self, length: int) -> Self:
        """A spectrogram's length is fixed."""
        encoder = self.encoder if self.encoder.mel_bins else self.encoder.with_max_length(length)
        return self.replace(encoder=encoder, decoder=self.decoder.with_max_length(length))


class Speech(Record):
    """What Whisper hears, and the tokens that steer it.

    An English-only model has no `languages` or `tasks`.
    """

    mel_bins: Width
    # Of 10 ms each, in one window.
    frames: Length
    languages: dict[str, int] = Field(default_factory=dict)
    tasks: dict[str, int] = Field(default_factory=dict)
    # The checkpoint's own choices. Without a language, the model detects it.
    language: str | None = None
    task: str = "transcribe"
    no_timestamps: int | None = None
    # These are never picked, and those never as the first of a text.
    suppressed: tuple[int, ...] = ()
    suppressed_first: tuple[int, ...] = ()
