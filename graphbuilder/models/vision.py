"""Defines an image encoder, and gives a language model the tower of its checkpoint."""

from collections.abc import Mapping
from dataclasses import replace

from graphbuilder.checkpoint.config import Config
from graphbuilder.checkpoint.config_keys import check_unread_keys
from graphbuilder.checkpoint.documents import read_document, within
from graphbuilder.checkpoint.image_processors import PROCESSOR_FILES, read_preprocessing
from graphbuilder.checkpoint.layouts import Renamer
from graphbuilder.checkpoint.opening import Checkpoint
from graphbuilder.core.signature import IMAGE_FEATURES, MAIN_GRAPH, PIXELS, Port, Role, Signature, Wire
from graphbuilder.core.source import Origin
from graphbuilder.core.weights import Weight, Weights
from graphbuilder.layers import Attention
from graphbuilder.layers.decoder import MakeAttention
from graphbuilder.layers.vision import VisionTransformer
from graphbuilder.models.definition import Definition
from graphbuilder.models.towers import IMAGE_ENCODERS, VISION_LANGUAGE
from graphbuilder.models.towers.vit import labels_of
from graphbuilder.reference.models import DecoderReference
from graphbuilder.reference.vision import VisionReference
from graphbuilder.specs.images import ImageInput, Preprocessing, VisionSpec
from graphbuilder.tracing.tensor import Tensor
from graphbuilder.util.errors import SourceError

TOWER = "vision"


def define_image_encoder(checkpoint: Checkpoint, origin: Origin, attention: MakeAttention) -> Definition:
    config, renamer = Config(checkpoint.config), Renamer(checkpoint.weights | checkpoint.senses)
    family = IMAGE_ENCODERS[config.typed("model_type", str)]
    with within(checkpoint.folder / "config.json"):
        spec: VisionSpec = family.describe(config, renamer)
        images = ImageInput(stride=spec.patch_size, labels=labels_of(config))
        check_unread_keys(config, renamer.notes)
    images = images.replace(preprocessing=_preprocessing(checkpoint, family.PROCESSOR))
    return replace(_define(spec, images, renamer.weights, origin, attention), notes=tuple(renamer.notes))


def with_tower(decoder: Definition, checkpoint: Checkpoint) -> Definition:
    """The language model, with a graph whose output takes the place of its image tokens.

    It raises SourceError if the checkpoint's tower is not one that we have.
    """
    config, renamer = Config(checkpoint.outer_config), Renamer(checkpoint.senses)
    if (family := VISION_LANGUAGE.get(kind := config.typed("model_type", str))) is None:
        raise SourceError(f"we have no tower for '{kind}'")
    if (preprocessing := _preprocessing(checkpoint, family.PROCESSOR)) is None:
        raise SourceError(f"the checkpoint has no {PROCESSOR_FILES[1]}")
    if checkpoint.weights and not checkpoint.senses:
        raise SourceError("the checkpoint has no weights for its tower")
    reference = decoder.reference
    assert isinstance(reference, DecoderReference)
    spec, images = family.describe(config, renamer, reference.spec)
    images = images.replace(preprocessing=preprocessing)
    paths = (folder / name for folder in checkpoint.folders for name in PROCESSOR_FILES)
    return replace(
        decoder,
        signature=decoder.signature.replace(images=images, embedding_size=reference.spec.hidden_size),
        upstream={TOWER: _define(spec, images, renamer.weights, decoder.origin, Attention)},
        wires=(Wire(graph=TOWER, output=IMAGE_FEATURES, to_graph=MAIN_GRAPH, to_input=Role.EMBEDDINGS),),
        processor_files={path.name: read_document(path) for path in paths if path.is_file()},
        notes=(*decoder.notes, *renamer.notes),
    )


def _preprocessing(checkpoint: Checkpoint, usual_kind: str) -> Preprocessing | None:
    for location in checkpoint.locations:
        location.with_processor()
    return read_preprocessing(checkpoint.folders, usual_kind)


def _define(
    spec: VisionSpec,
    images: ImageInput,
    weights: Mapping[str, Weight],
    origin: Origin,
    attention: MakeAttention,
) -> Definition:
    def forward(weights: Weights, inputs: Mapping[str, Tensor]) -> dict[str, Tensor]:
        return VisionTransformer(spec, attention, weights, inputs[PIXELS]).outputs()

    sides = ("height", "width") if spec.resizes_table else (spec.image_size,) * 2
    return Definition(
        spec.family,
        forward,
        Weights(weights),
        Signature.of_function().replace(images=images),
        origin,
        specs={"vision": spec},
        inputs={PIXELS: Port(name=PIXELS, dtype="float32", shape=("batch", 3, *sides))},
        oracle=VisionReference(spec, Weights(weights)),
    )
