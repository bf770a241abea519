"""The definitions of the built-in models: a checkpoint's decoder or encoder, and a lone attention layer."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from types import ModuleType

from graphbuilder.checkpoint.config import Config
from graphbuilder.checkpoint.diffusers import refuse_diffusers
from graphbuilder.checkpoint.documents import within
from graphbuilder.checkpoint.generation import read_runtime_config
from graphbuilder.checkpoint.layouts import Renamer
from graphbuilder.checkpoint.opening import Checkpoint, Location, open_checkpoint, outline_checkpoint
from graphbuilder.checkpoint.sentence_transformers import read_dense_weights, read_encoding
from graphbuilder.core.errors import SourceError
from graphbuilder.core.model_specs import DecoderSpec, EncoderSpec
from graphbuilder.core.signature import Role, Signature, Task
from graphbuilder.core.source import Origin, overlaid_text_files
from graphbuilder.core.specs import AttentionSpec
from graphbuilder.core.weights import Weight, Weights
from graphbuilder.layers import Attention
from graphbuilder.layers.decoder import Decoder, MakeAttention
from graphbuilder.layers.encoder import encoder
from graphbuilder.layers.tokens import Tokens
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
    refuse_diffusers(source.path, source.name)
    origin = Origin(
        kind="hub" if source.revision else "folder",
        location=source.name,
        revision=source.revision,
        subfolder=source.subfolder,
        adapter=adapter.name if adapter else None,
        adapter_revision=adapter.revision if adapter else None,
    )
    return _define(open_checkpoint(source, adapter, check=_family), origin, max_length, attention)


def define_outline(source: Location, adapter: Location | None, max_length: int | None) -> Definition:
    """A checkpoint's model from its settings alone, so with no weights."""
    refuse_diffusers(source.path, source.name)
    origin = Origin(kind="folder", location=source.name)
    return _define(outline_checkpoint(source, adapter), origin, max_length, None)


def _define(
    checkpoint: Checkpoint, origin: Origin, max_length: int | None, attention: MakeAttention | None
) -> Definition:
    config = Config(checkpoint.config)
    family = _family(config)
    renamer = Renamer(checkpoint.weights, strip=family.PREFIX)
    with within(checkpoint.folder / "config.json"):
        spec: DecoderSpec | EncoderSpec = family.describe(config, renamer)
    spec = spec if max_length is None else spec.with_max_length(max_length)
    if isinstance(spec, EncoderSpec):
        definition = _define_encoder(
            spec, renamer.weights, checkpoint.folders, origin, attention or Attention
        )
    else:

        def forward(weights: Weights, ids: Tensor, tokens: Tokens) -> Tensor:
            return Decoder(spec, attention or Attention, weights, tokens)(ids)

        model = LanguageModel(forward, spec.vocab_size, renamer.weights, max_length=spec.max_length)
        definition = replace(
            with_text(model.define(), checkpoint.folders),
            name=spec.family,
            origin=origin,
            reference=DecoderReference(spec),
            specs={"decoder": spec},
            may_overflow_fp16=getattr(family, "MAY_OVERFLOW_FP16", False),
        )
    definition = replace(definition, notes=(*checkpoint.notes, *renamer.notes, *definition.notes))
    # With another attention, the spec no longer says what the model computes.
    return replace(definition, reference=None, specs={}) if attention else definition


def _define_encoder(
    spec: EncoderSpec,
    weights: Mapping[str, Weight],
    folders: Sequence[Path],
    origin: Origin,
    attention: MakeAttention,
) -> Definition:
    notes: list[str] = []
    encoding, dense_folders = read_encoding(spec.encoding, folders, notes)
    spec = spec.replace(encoding=encoding)

    def forward(weights: Weights, inputs: ModelInputs) -> dict[Role, Tensor]:
        assert inputs.positions is not None and inputs.token_types is not None
        return encoder(
            spec, attention, weights, inputs.x, inputs.positions, inputs.token_types, inputs.tokens
        )

    signature = Signature(
        task=Task.EMBED,
        width=spec.hidden_size,
        encoding=spec.encoding,
        causal=False,
        max_length=spec.max_length,
    )
    return Definition(
        spec.family,
        forward,
        Weights(weights),
        signature,
        origin,
        EncoderReference(spec),
        {"encoder": spec},
        text_files=overlaid_text_files(folders),
        # An outline has no weights.
        dense_weights=read_dense_weights(encoding, spec.hidden_size, dense_folders) if weights else {},
        runtime_config=read_runtime_config(folders),
        notes=tuple(notes),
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
