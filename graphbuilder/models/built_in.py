"""Picks the built-in model that a checkpoint holds, and defines a lone attention layer."""

from collections.abc import Mapping
from dataclasses import replace

from graphbuilder.checkpoint.classifiers import with_classifier
from graphbuilder.checkpoint.config import Config
from graphbuilder.checkpoint.config_keys import check_unread_keys
from graphbuilder.checkpoint.diffusers import refuse_diffusers
from graphbuilder.checkpoint.documents import within
from graphbuilder.checkpoint.layouts import Renamer
from graphbuilder.checkpoint.opening import Checkpoint, Location, open_checkpoint, outline_checkpoint
from graphbuilder.checkpoint.wrappers import note_left_out
from graphbuilder.core.dtypes import BFLOAT16, FLOAT16
from graphbuilder.core.signature import Role, Signature
from graphbuilder.core.source import Origin
from graphbuilder.core.weights import Weight, Weights
from graphbuilder.layers import Attention
from graphbuilder.layers.decoder import MakeAttention
from graphbuilder.models.assembly import define_decoder, define_embedder, define_encoder_decoder
from graphbuilder.models.definition import Definition, ModelInputs, TaskSettings
from graphbuilder.models.families import FAMILIES
from graphbuilder.models.text import with_text
from graphbuilder.models.towers import IMAGE_ENCODERS
from graphbuilder.models.vision import TOWER, define_image_encoder, with_tower
from graphbuilder.reference.models import AttentionReference
from graphbuilder.specs.layers import AttentionSpec
from graphbuilder.specs.models import (
    ClassifierSpec,
    DecoderSpec,
    EncoderDecoderSpec,
    EncoderSpec,
    Encoding,
)
from graphbuilder.tracing.tensor import Tensor
from graphbuilder.util.errors import OptionError, SourceError
from graphbuilder.util.records import Record

_HALVES = {"bfloat16": BFLOAT16, "float16": FLOAT16}


def define_checkpoint(
    source: Location,
    adapter: Location | None,
    max_length: int | None,
    attention: MakeAttention | None = None,
    ends: TaskSettings | None = None,
    *,
    has_weights: bool = True,
) -> Definition:
    """A checkpoint's model. One without weights is made from the settings alone."""
    if source.is_gguf:
        if adapter:
            raise OptionError("--adapter is not for a GGUF file; merge it with llama-export-lora")
        # Imported here, since the gguf package takes long to load.
        from graphbuilder.models.gguf import define_gguf

        own = max_length, attention or Attention, ends or TaskSettings()
        definition = define_gguf(source, *own, downloads=has_weights)
        return _without_spec(definition) if attention else definition
    refuse_diffusers(source.path, source.name)
    origin = source.origin(adapter)
    checkpoint = (
        open_checkpoint(source, adapter, check=_check_family)
        if has_weights
        else outline_checkpoint(source, adapter)
    )
    config, ends = Config(checkpoint.config), ends or TaskSettings()
    if _check_family(config) in IMAGE_ENCODERS:
        if max_length is not None or ends.task == "generate" or ends.inputs_embeds or ends.hidden_states:
            raise OptionError("an image encoder takes no flag about text or lengths")
        definition = define_image_encoder(checkpoint, origin, attention or Attention)
    else:
        definition = _define_text_model(checkpoint, origin, max_length, attention or Attention, ends)
    saved_in = {**checkpoint.outer_config, **checkpoint.config}
    saved_as = _HALVES.get(str(saved_in.get("dtype") or saved_in.get("torch_dtype")))
    definition = replace(
        definition,
        saved_as=saved_as,
        upstream={name: replace(each, saved_as=saved_as) for name, each in definition.upstream.items()},
        notes=(*checkpoint.notes, *definition.notes),
    )
    return _without_spec(definition) if attention else definition


def _define_text_model(
    checkpoint: Checkpoint, origin: Origin, max_length: int | None, make: MakeAttention, ends: TaskSettings
) -> Definition:
    config = Config(checkpoint.config)
    family = FAMILIES[config.typed("model_type", str)]
    renamer = Renamer(checkpoint.weights, strip=family.PREFIX)
    with within(checkpoint.folder / "config.json"):
        spec: DecoderSpec | EncoderSpec | EncoderDecoderSpec = family.describe(config, renamer)
        if not isinstance(spec, DecoderSpec):
            config.asked.add("is_causal")
        check_unread_keys(config, renamer.notes)
    spec = spec if max_length is None else spec.with_max_length(max_length)
    encoding = _encoding_of(spec, checkpoint, family.PREFIX, ends)
    for location in checkpoint.locations if checkpoint.weights else ():
        location.with_text(generates=not encoding)
        if encoding:
            location.with_modules()
    if ends.task == ("generate" if encoding else "embed"):
        raise OptionError(f"a {config.values['model_type']} model cannot be built to {ends.task}")
    if (ends.inputs_embeds or ends.hidden_states) and (encoding or not isinstance(spec, DecoderSpec)):
        raise OptionError("--inputs-embeds and --hidden-states are for a decoder that generates")
    if isinstance(spec, EncoderDecoderSpec):
        definition = define_encoder_decoder(spec, renamer.weights, checkpoint.folders, origin, make)
    elif encoding:
        if isinstance(spec, DecoderSpec):
            renamer.drop("lm_head.")
            renamer.move("score", "classifier")
        definition = define_embedder(spec, encoding, renamer.weights, checkpoint.folders, origin, make)
    else:
        assert isinstance(spec, DecoderSpec)
        definition = with_text(define_decoder(spec, renamer.weights, origin, make, ends), checkpoint.folders)
    if "vision_config" in checkpoint.outer_config and not (encoding or ends.text_only):
        try:
            definition = with_tower(definition, checkpoint)
        except SourceError as reason:
            renamer.notes.append(f"this build takes only text, since {reason}")
    if not definition.signature.images:
        note_left_out(checkpoint.senses, "read images or sound", renamer.notes)
    may_overflow = getattr(family, "MAY_OVERFLOW_FP16", False)
    return replace(definition, notes=(*renamer.notes, *definition.notes), may_overflow_fp16=may_overflow)


def _encoding_of(spec: Record, checkpoint: Checkpoint, prefix: str, ends: TaskSettings) -> Encoding | None:
    """How a model embeds or classifies, or None if it generates."""
    if isinstance(spec, EncoderSpec):
        return spec.encoding
    if not isinstance(spec, DecoderSpec) or ends.task == "generate":
        return None
    config = Config(checkpoint.config)
    padding = config.integer("pad_token_id", least=-1) if config.has("pad_token_id") else None
    encoding = with_classifier(
        Encoding(vocab_size=spec.vocab_size, pooling=["lasttoken"]),
        config,
        ClassifierSpec(over="last", activation=None, bias=False, skipped_token=padding),
        ClassifierSpec(activation=None, bias=config.flag("token_classification_bias", True)),
    )
    # A model that was saved without a head has no prefix either.
    is_headless = not any(name.startswith((prefix, "lm_head.")) for name in checkpoint.weights)
    for location in (
        checkpoint.locations if checkpoint.weights and is_headless and not spec.learned_positions else ()
    ):
        location.with_modules()
    has_modules = any((folder / "modules.json").exists() for folder in checkpoint.folders)
    return encoding if ends.task or encoding.labels or (is_headless and has_modules) else None


def _without_spec(definition: Definition) -> Definition:
    """With another attention, the spec no longer says what the model computes."""
    upstream = {
        name: each if name == TOWER else _without_spec(each) for name, each in definition.upstream.items()
    }
    return replace(definition, reference=None, oracle=None, specs={}, upstream=upstream)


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


def _check_family(config: Config) -> str:
    if (kind := config.typed("model_type", str)) not in (known := sorted({*FAMILIES, *IMAGE_ENCODERS})):
        raise SourceError(f"the architecture '{kind}' is not one of {', '.join(known)}")
    return kind
