"""The two graphs of an encoder-decoder, as onnxruntime-genai and transformers.js each take them.

Neither gives the decoder a mask of its own tokens, and each keeps the cross caches in its own way. So these
graphs stand beside the build's own.
"""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import NamedTuple

from graphbuilder import ops
from graphbuilder.core.options import Options
from graphbuilder.core.sharding import HeadPlan
from graphbuilder.core.signature import CONTEXT_TOKENS, SPECTROGRAM, CacheEntry, Role
from graphbuilder.core.weights import Weights
from graphbuilder.export.graphs import trace_rank
from graphbuilder.export.runtimes import transformers_js
from graphbuilder.layers.attention_core import LentContext
from graphbuilder.layers.heads import Projections
from graphbuilder.layers.tokens import Tokens
from graphbuilder.models.definition import Definition, ModelInputs
from graphbuilder.ops.arithmetic import reduce_sum
from graphbuilder.ops.shapes import tail
from graphbuilder.specs.layers import AttentionSpec
from graphbuilder.specs.models import DecoderSpec
from graphbuilder.tracing.graph import Graph
from graphbuilder.tracing.tensor import Tensor
from graphbuilder.util.errors import OptionError

_PARTS = ("key", "value")


class Half(NamedTuple):
    """An encoder or a decoder, and its weights as they are stored."""

    model: Definition
    weights: Weights


def runtime_graphs(
    model: Definition, stored: Mapping[str, Weights], options: Options
) -> dict[tuple[str, str], Graph]:
    """The graphs that the runtime needs beside the build's own, by the names of their two files."""
    encoder, decoder = (Half(each, stored[name]) for name, each in model.graphs.items())
    if (
        not isinstance(spec := decoder.model.specs.get("decoder"), DecoderSpec)
        or decoder.model.score_mod
        or decoder.model.mask_mod
    ):
        raise OptionError(f"an encoder-decoder for {options.runtime} takes no attention or mods of your own")
    assert spec.cross_attention is not None
    cross, layers = spec.cross_attention, len(spec.layers)
    if options.runtime == "genai":
        return {
            ("encoder.onnx", "encoder.onnx.data"): _genai_encoder(encoder, decoder, cross, layers, options),
            ("decoder.onnx", "decoder.onnx.data"): _genai_decoder(decoder, cross, layers, options),
        }
    first = trace_rank(encoder.model, encoder.weights, options, 0)
    return {
        transformers_js.file_names(options, "encoder_model"): first,
        transformers_js.file_names(options, "decoder_model_merged"): _merged_decoder(
            decoder, cross, layers, options
        ),
    }


def _genai_encoder(
    encoder: Half, decoder: Half, cross: AttentionSpec, layers: int, options: Options
) -> Graph:
    """It gives every layer's cross keys and values too."""
    with graph_for(encoder.model, options) as graph:
        features = graph.input("audio_features", graph.dtype, encoder.model.inputs[SPECTROGRAM].shape)
        states = encoder.model.forward(encoder.weights, {SPECTROGRAM: features})[Role.HIDDEN_STATES]
        states, heads = ops.cast(states, graph.dtype), HeadPlan.for_rank(cross, graph.mesh).projected
        for index in range(layers):
            _, *kv = Projections(cross, decoder.weights.scope(f"layers.{index}.cross_attn"), heads)(
                states, states
            )
            for part, tensor in zip(_PARTS, kv, strict=True):
                graph.output(f"present_{part}_cross_{index}", tensor)
        graph.output("hidden_states", states)
    return graph


def _genai_decoder(decoder: Half, cross: AttentionSpec, layers: int, options: Options) -> Graph:
    with graph_for(decoder.model, options) as graph:
        shape = ("batch", cross.kv_heads, decoder.model.signature.context_length or 0, cross.head_dim)

        def given(index: int | None, *_: Tensor) -> tuple[Tensor, Tensor]:
            k, v = (
                graph.input(f"past_{part}_cross_{(index or 0) - layers}", graph.dtype, shape)
                for part in _PARTS
            )
            return k, v

        ids = ops.cast(graph.input(Role.TOKEN_IDS, "int32", ["batch", "seq"]), "int64")
        # Nothing that is projected from these states reaches an output.
        unread = ops.expand(ops.constant([[[0]]], graph.dtype), ("batch", 1, cross.context_size or 0))
        context = LentContext(unread, kv=given)
        _decode(
            graph,
            decoder,
            cross,
            ids,
            context,
            lambda when, index, part: f"{when}_{part}_self_{index}",
            "past",
        )
    return graph


def _merged_decoder(decoder: Half, cross: AttentionSpec, layers: int, options: Options) -> Graph:
    """It gets the encoder's states in every step, and projects only those that its cross caches lack."""
    with graph_for(decoder.model, options) as graph:
        ids = graph.input(Role.TOKEN_IDS, "int64", ["batch", "seq"])
        states = graph.input(
            "encoder_hidden_states", "float32", ["batch", CONTEXT_TOKENS, cross.context_size or 0]
        )
        lengths, shape = None, ("batch", cross.kv_heads, "cached_context", cross.head_dim)
        if not decoder.model.signature.speech:
            mask = graph.input("encoder_attention_mask", "int64", ["batch", CONTEXT_TOKENS])
            lengths = ops.reshape(reduce_sum(mask), ("batch",))
        pasts = [
            [graph.input(f"past_key_values.{index}.encoder.{part}", graph.dtype, shape) for part in _PARTS]
            for index in range(layers)
        ]
        lacking = graph.define("new_context", ops.size(CONTEXT_TOKENS) - ops.size("cached_context"))

        def joined(index: int | None, *new: Tensor) -> tuple[Tensor, Tensor]:
            layer = (index or 0) - layers
            # transformers.js keeps those of the first step, and drops the later, empty ones.
            for part, tensor in zip(_PARTS, new, strict=True):
                graph.output(f"present.{layer}.encoder.{part}", tensor)
            k, v = (ops.concat(pair, 2) for pair in zip(pasts[layer], new, strict=True))
            return k, v

        context = LentContext(ops.cast(tail(states, 1, lacking), graph.dtype), lengths, kv=joined)
        _decode(
            graph,
            decoder,
            cross,
            ids,
            context,
            lambda when, index, part: f"{when}.{index}.decoder.{part}",
            "past_key_values",
        )
    return graph


def _decode(
    graph: Graph,
    decoder: Half,
    heads: AttentionSpec,
    ids: Tensor,
    context: LentContext,
    name: Callable[[str, int, str], str],
    past: str,
) -> None:
    """Traces the decoder, whose own caches are called `name(past or "present", layer, "key" or "value")`."""

    def renamed(entry: CacheEntry) -> CacheEntry:
        return entry.replace(
            ports=[(name(past, entry.index, each), name("present", entry.index, each)) for each in _PARTS]
        )

    graph.input(
        first_past := name(past, 0, "key"), graph.dtype, ["batch", heads.kv_heads, "past", heads.head_dim]
    )
    total = graph.define("total", graph.size("past") + graph.size("seq"))
    step = ops.Step.from_mask(ops.expand(ops.constant([[1]]), ("batch", total)), "seq")
    tokens = Tokens("batch", "seq", step=step)
    with graph.within(for_runtime=renamed, first_past=first_past):
        outputs = decoder.model.forward(decoder.weights, ModelInputs(ids, tokens, context))
    graph.output(Role.LOGITS, outputs[Role.LOGITS])


@contextmanager
def graph_for(model: Definition, options: Options) -> Iterator[Graph]:
    with (
        Graph(options.graph_target, dtype=options.dtype, quantize=options.quantize) as graph,
        graph.within(signature=model.signature),
    ):
        yield graph
