"""A vision-language model as the three graphs that transformers.js joins itself."""

from collections.abc import Mapping

from graphbuilder import layers, ops
from graphbuilder.core.options import Options
from graphbuilder.core.signature import IMAGE_FEATURES, PIXELS, Role
from graphbuilder.core.weights import Weights
from graphbuilder.export.graphs import declare_growing_step
from graphbuilder.export.runtimes import transformers_js
from graphbuilder.export.runtimes.encoder_decoders import Half, graph_for
from graphbuilder.models.definition import Definition, ModelInputs
from graphbuilder.specs.images import ImageInput
from graphbuilder.specs.models import DecoderSpec
from graphbuilder.tracing.graph import Graph
from graphbuilder.util.errors import OptionError


def require_plain_positions(images: ImageInput) -> None:
    if images.is_two_way or images.rotary_axes:
        raise OptionError("transformers.js cannot place this model's image tokens; pass --text-only")


def runtime_graphs(
    model: Definition, stored: Mapping[str, Weights], options: Options
) -> dict[tuple[str, str], Graph]:
    """The graphs that the runtime needs beside the build's own, by the names of their two files."""
    tower, decoder = (Half(each, stored[name]) for name, each in model.graphs.items())
    if not isinstance(spec := model.specs.get("decoder"), DecoderSpec) or model.score_mod or model.mask_mod:
        raise OptionError(
            "a vision-language model for transformers.js takes no attention or mods of your own"
        )
    graphs = {
        "vision_encoder": _tower(tower, options),
        "embed_tokens": _embedding(decoder, spec, options),
        "decoder_model_merged": _decoder(decoder, spec, options),
    }
    return {transformers_js.file_names(options, stem): graph for stem, graph in graphs.items()}


def _tower(tower: Half, options: Options) -> Graph:
    """Idefics3's processor gives the tiles an axis of their own."""
    _, *image = tower.model.inputs[PIXELS].shape
    has_tiles = tower.model.signature.images is not None and tower.model.signature.images.style == "tiles"
    with graph_for(tower.model, options) as graph:
        pixels = graph.input(PIXELS, "float32", ["batch", *(["tiles"] if has_tiles else []), *image])
        features = tower.model.forward(tower.weights, {PIXELS: ops.reshape(pixels, (-1, *image))})
        graph.output(IMAGE_FEATURES, features[IMAGE_FEATURES])
    return graph


def _embedding(decoder: Half, spec: DecoderSpec, options: Options) -> Graph:
    with graph_for(decoder.model, options) as graph:
        table = layers.Embedding(decoder.weights.scope("embed_tokens"), spec.vocab_size, spec.hidden_size)
        vectors = table(graph.input(Role.TOKEN_IDS, "int64", ["batch", "seq"])) * spec.embedding_scale
        graph.output(Role.EMBEDDINGS, ops.cast(vectors, "float32"))
    return graph


def _decoder(decoder: Half, spec: DecoderSpec, options: Options) -> Graph:
    with graph_for(decoder.model, options) as graph, graph.mixing_tokens():
        vectors = graph.input(Role.EMBEDDINGS, "float32", ["batch", "seq", spec.hidden_size])
        step, order, places = declare_growing_step(graph, options)
        inputs = ModelInputs(
            ops.cast(ops.take(vectors, order), graph.dtype), layers.Tokens("batch", "seq", step=step)
        )
        graph.output(
            Role.LOGITS, ops.take(decoder.model.forward(decoder.weights, inputs)[Role.LOGITS], places)
        )
    return graph
