"""The definitions of the built-in models: a checkpoint's decoder or encoder, and a lone attention layer."""

from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from pathlib import Path
from types import ModuleType

from graphbuilder.checkpoint.config import Config
from graphbuilder.checkpoint.documents import within
from graphbuilder.checkpoint.layouts import Renamer
from graphbuilder.checkpoint.opening import Checkpoint, Location, config_of, open_checkpoint
from graphbuilder.checkpoint.sentence_transformers import with_text_settings
from graphbuilder.core.errors import SourceError
from graphbuilder.core.model_specs import DecoderSpec, EncoderSpec
from graphbuilder.core.signature import Role, Signature
from graphbuilder.core.source import Origin, read_text_files
from graphbuilder.core.specs import AttentionSpec
from graphbuilder.core.weights import Weight, Weights
from graphbuilder.layers import Attention
from graphbuilder.layers.decoder import MakeAttention, decoder
from graphbuilder.layers.encoder import encoder
from graphbuilder.models.custom import LanguageModel
from graphbuilder.models.definition import Definition, ModelInputs
from graphbuilder.models.families import FAMILIES
from graphbuilder.models.text import with_text
from graphbuilder.reference.encoders import EncoderReference
from graphbuilder.reference.models import AttentionReference, DecoderReference
from graphbuilder.tracing.tensor import Tensor

# These change the arithmetic, so they are refused unless a family's HONOURS names them.
_RARE_KEYS = (
    "add_cross_attention",
    "attn_logit_softcapping",
    "final_logit_softcapping",
    "per_layer_config",
    "use_bidirectional_attention",
)


def define_checkpoint(
    source: Location, adapter: Location | None, max_length: int | None, attention: MakeAttention | None = None
) -> Definition:
    origin = Origin(
        kind="hub" if source.revision else "folder",
        location=source.name,
        revision=source.revision,
        subfolder=source.subfolder,
        adapter=adapter.name if adapter else None,
        adapter_revision=adapter.revision if adapter else None,
    )
    checkpoint = open_checkpoint(source, adapter, check=_family)
    model = _define(checkpoint, origin, max_length, attention)
    return (
        with_text(model, [checkpoint.folder, *checkpoint.adapter_folders])
        if model.signature.vocab_size
        else model
    )


def outline_checkpoint(source: Location, max_length: int | None) -> Definition:
    """From its config alone, so it has no weights."""
    checkpoint = Checkpoint(*config_of(source), weights={})
    if checkpoint.config.get("quantization_config"):
        checkpoint.notes.append(
            "it is pre-quantized, and a matrix that keeps its own codes may take less than this"
        )
    return _define(checkpoint, Origin(kind="folder", location=source.name), max_length, None)


def _define(
    checkpoint: Checkpoint, origin: Origin, max_length: int | None, attention: MakeAttention | None
) -> Definition:
    folder, config = checkpoint.folder, Config(checkpoint.config)
    renamer = Renamer(checkpoint.weights, strip=_family(config).PREFIX)
    with within(folder / "config.json"):
        spec: DecoderSpec | EncoderSpec = _family(config).describe(config, renamer)
    weights = renamer.weights
    spec = spec if max_length is None else spec.with_max_length(max_length)
    if isinstance(spec, EncoderSpec):
        definition = _define_encoder(spec, weights, folder, origin, attention or Attention)
    else:
        forward = partial(decoder, spec, attention or Attention)
        model = LanguageModel(forward, spec.vocab_size, weights, max_length=spec.max_length)
        definition = replace(
            model.define(),
            name=spec.family,
            origin=origin,
            reference=DecoderReference(spec),
            specs={"decoder": spec},
        )
    definition = replace(definition, notes=(*checkpoint.notes, *renamer.notes))
    # With another attention, the spec no longer says what the model computes.
    return replace(definition, reference=None, specs={}) if attention else definition


def _define_encoder(
    spec: EncoderSpec, weights: Mapping[str, Weight], folder: Path, origin: Origin, attention: MakeAttention
) -> Definition:
    with within(folder):
        spec = spec.replace(encoding=with_text_settings(spec.encoding, folder))

    def forward(weights: Weights, inputs: ModelInputs) -> dict[Role, Tensor]:
        assert inputs.positions is not None and inputs.token_types is not None
        return encoder(
            spec, attention, weights, inputs.x, inputs.positions, inputs.token_types, inputs.tokens
        )

    signature = Signature(
        width=spec.hidden_size, encoding=spec.encoding, causal=False, max_length=spec.max_length
    )
    reference, text_files = EncoderReference(spec), read_text_files(folder)
    return Definition(
        spec.family, forward, Weights(weights), signature, origin, reference, {"encoder": spec}, text_files
    )


def define_attention(spec: AttentionSpec, weights: Mapping[str, Weight], origin: Origin) -> Definition:
    def forward(weights: Weights, inputs: ModelInputs) -> dict[Role, Tensor]:
        layer, x, tokens = Attention(spec, weights), inputs.x, inputs.tokens
        context, mask, head_mask = inputs.context, inputs.mask, inputs.head_mask
        if not spec.probabilities:
            return {Role.OUTPUT_VECTORS: layer(x, tokens, context=context, mask=mask, head_mask=head_mask)}
        y, probabilities = layer.with_probabilities(
            x, tokens, context=context, mask=mask, head_mask=head_mask
        )
        return {Role.PROBABILITIES: probabilities, Role.OUTPUT_VECTORS: y}

    signature, reference = Signature.of_attention(spec), AttentionReference(spec)
    return Definition(
        "attention", forward, Weights(weights), signature, origin, reference, {"attention": spec}
    )


def _family(config: Config) -> ModuleType:
    if (kind := config.typed("model_type", str)) not in FAMILIES:
        raise SourceError(f"the architecture '{kind}' is not one of {', '.join(FAMILIES)}")
    honoured = getattr(FAMILIES[kind], "HONOURS", ())
    config.refuse(*(key for key in _RARE_KEYS if key not in honoured))
    if "is_causal" not in honoured and not config.flag("is_causal", True):
        raise SourceError("is_causal = false is not supported")
    return FAMILIES[kind]
