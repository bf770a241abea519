"""Joins a built-in model's spec to its forward function, its signature and its reference."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from graphbuilder import ops
from graphbuilder.checkpoint.generation import read_runtime_config, read_speech, read_start_token
from graphbuilder.checkpoint.sentence_transformers import read_dense_weights, read_encoding
from graphbuilder.core.signature import MAIN_GRAPH, SPECTROGRAM, Port, Role, Signature, Task, Wire
from graphbuilder.core.source import Origin, overlaid_text_files
from graphbuilder.core.weights import Weight, Weights
from graphbuilder.layers.classifier import classify
from graphbuilder.layers.decoder import Decoder, MakeAttention
from graphbuilder.layers.encoder import Encoder
from graphbuilder.layers.tokens import Tokens
from graphbuilder.models.definition import Definition, ModelInputs, TaskSettings
from graphbuilder.models.text import with_text
from graphbuilder.reference.encoders import EncoderReference, SpeechReference
from graphbuilder.reference.models import DecoderReference
from graphbuilder.specs.models import DecoderSpec, EncoderDecoderSpec, EncoderSpec, Encoding
from graphbuilder.tracing.tensor import Tensor

_ENCODER = "encoder."


def define_decoder(
    spec: DecoderSpec,
    weights: Mapping[str, Weight],
    origin: Origin,
    attention: MakeAttention,
    ends: TaskSettings,
) -> Definition:
    def forward(weights: Weights, inputs: ModelInputs) -> dict[Role, Tensor]:
        decoder = Decoder(
            spec, attention, weights, inputs.tokens, embeddings=inputs.embeddings, context=inputs.context
        )
        if ends.hidden_states:
            logits, states = decoder.logits_and_states(inputs.x)
            return {Role.LOGITS: logits, Role.HIDDEN_STATES: states}
        return {Role.LOGITS: decoder.logits(inputs.x)}

    signature = Signature(
        task=Task.GENERATE,
        vocab_size=spec.vocab_size,
        causal=True,
        max_length=spec.max_length,
        embedding_size=spec.hidden_size if ends.inputs_embeds else None,
        state_size=spec.hidden_size if ends.hidden_states else None,
    )
    reference = DecoderReference(spec)
    return Definition(spec.family, forward, Weights(weights), signature, origin, reference, {"decoder": spec})


def define_embedder(
    spec: EncoderSpec | DecoderSpec,
    encoding: Encoding,
    weights: Mapping[str, Weight],
    folders: Sequence[Path],
    origin: Origin,
    attention: MakeAttention,
) -> Definition:
    """An encoder, or a decoder without its head, with the tokenizer and the pooling of its checkpoint."""
    notes: list[str] = []
    encoding, dense_folders = read_encoding(encoding, folders, notes)
    spec = spec.replace(encoding=encoding) if isinstance(spec, EncoderSpec) else spec
    return replace(
        _define_token_encoder(spec, encoding, weights, origin, attention),
        text_files=overlaid_text_files(folders),
        # An outline has no weights.
        dense_weights=read_dense_weights(encoding, spec.hidden_size, dense_folders) if weights else {},
        runtime_config=read_runtime_config(folders),
        notes=tuple(notes),
    )


def define_encoder_decoder(
    spec: EncoderDecoderSpec,
    weights: Mapping[str, Weight],
    folders: Sequence[Path],
    origin: Origin,
    attention: MakeAttention,
) -> Definition:
    """Defines the decoder, with the encoder as a graph that gives it its context."""
    first = spec.encoder
    of_encoder = {name.removeprefix(_ENCODER): w for name, w in weights.items() if name.startswith(_ENCODER)}
    of_decoder = {name: weight for name, weight in weights.items() if not name.startswith(_ENCODER)}
    if first.encoding:
        encoder = _define_token_encoder(first, first.encoding, of_encoder, origin, attention)
    else:
        encoder = _define_speech_encoder(first, Weights(of_encoder), origin, attention)
    decoder, vocab_size = (
        define_decoder(spec.decoder, of_decoder, origin, attention, TaskSettings()),
        spec.decoder.vocab_size,
    )
    signature = decoder.signature.replace(
        context_size=first.hidden_size,
        context_length=first.max_length,
        start_token=read_start_token(folders, vocab_size),
        speech=first.mel_bins and read_speech(folders, first.mel_bins, 2 * first.max_length, vocab_size),
    )
    wire = Wire(graph="encoder", output=Role.HIDDEN_STATES, to_graph=MAIN_GRAPH, to_input=Role.CONTEXT)
    return with_text(
        replace(decoder, signature=signature, upstream={wire.graph: encoder}, wires=(wire,)), folders
    )


def _define_token_encoder(
    spec: EncoderSpec | DecoderSpec,
    encoding: Encoding,
    weights: Mapping[str, Weight],
    origin: Origin,
    attention: MakeAttention,
) -> Definition:
    def forward(weights: Weights, inputs: ModelInputs) -> dict[Role, Tensor]:
        ids, tokens = inputs.x, inputs.tokens
        if isinstance(spec, DecoderSpec):
            states = Decoder(spec, attention, weights, tokens).states(ids)
        else:
            assert inputs.positions is not None and inputs.token_types is not None
            states = Encoder(spec, attention, weights, tokens).of_tokens(
                ids, inputs.positions, inputs.token_types
            )
        if encoding.labels is None:
            return {Role.HIDDEN_STATES: states}
        logits = classify(encoding.classifier, encoding.labels, weights, states, ids, tokens)
        return {Role.LOGITS: logits, Role.HIDDEN_STATES: states}

    signature = Signature(
        task=Task.EMBED, width=spec.hidden_size, encoding=encoding, causal=False, max_length=spec.max_length
    )
    specs = {"decoder" if isinstance(spec, DecoderSpec) else "encoder": spec}
    reference = EncoderReference(spec, encoding)
    return Definition(spec.family, forward, Weights(weights), signature, origin, reference, specs)


def _define_speech_encoder(
    spec: EncoderSpec, weights: Weights, origin: Origin, attention: MakeAttention
) -> Definition:
    def forward(weights: Weights, inputs: Mapping[str, Tensor]) -> dict[str, Tensor]:
        tokens = Tokens("batch", spec.max_length)
        states = Encoder(spec, attention, weights, tokens).of_spectrogram(inputs[SPECTROGRAM])
        return {Role.HIDDEN_STATES.value: ops.cast(tokens.join(states), "float32")}

    port = Port(name=SPECTROGRAM, dtype="float32", shape=("batch", spec.mel_bins, 2 * spec.max_length))
    return Definition(
        spec.family,
        forward,
        weights,
        Signature.of_function(spec.max_length),
        origin,
        specs={"encoder": spec},
        inputs={SPECTROGRAM: port},
        oracle=SpeechReference(spec, weights),
    )
