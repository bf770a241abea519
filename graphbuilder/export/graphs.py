"""One rank's graph for each kind of model: the inputs and outputs around the layers."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass

from numpy.typing import ArrayLike

from graphbuilder import ops
from graphbuilder.core.errors import OptionError
from graphbuilder.core.graph import Graph
from graphbuilder.core.options import Options
from graphbuilder.core.specs import DEFAULT_MAX_LENGTH, AttentionSpec, BlockSpec, DecoderSpec
from graphbuilder.core.tensor import Tensor
from graphbuilder.core.weights import Weights
from graphbuilder.layers import Attention, Context, Tokens
from graphbuilder.layers.decoder import decoder
from graphbuilder.ops.padding import real_tokens_first

Forward = Callable[[Weights, Tensor, Tokens, Context | None], Tensor]


@dataclass(frozen=True)
class Block:
    """A model of your own, from [batch, seq, hidden_size] to the same shape, to pass to `build`.

    `forward(weights, x, tokens, context)` is called once for each rank, with that rank's tokens.
    A `causal` block keeps KV caches of up to `max_length` tokens between steps.
    """

    forward: Forward
    hidden_size: int
    weights: Mapping[str, ArrayLike]
    context_size: int | None = None
    causal: bool = False
    max_length: int = DEFAULT_MAX_LENGTH


def decoder_graph(graph: Graph, options: Options, spec: DecoderSpec, weights: Weights) -> None:
    ids = graph.input("input_ids", "int64", ["batch", "seq"])
    ids, tokens, wanted = _declare_step(options, ids, causal=True)
    if wanted is None:
        wanted = graph.input("logit_positions", "int64", ["batch", "wanted"])
    logits = decoder(spec, weights, options.stages(len(spec.layers)), ids, tokens, wanted)
    graph.output("logits", logits)
    if options.target == "cuda" and options.cache == "static":
        # So that greedy decoding copies one number from the device. It is -1 after a NaN or an infinity.
        finite = ops.reduce_sum(logits - logits) <= 0
        graph.output("next_token", ops.where(finite, ops.argmax(logits), -1))


def attention_graph(graph: Graph, options: Options, spec: AttentionSpec, weights: Weights) -> None:
    x, tokens, context, restore = _declare_layer(graph, options, spec)
    mask = head_mask = None
    if spec.mask:
        keys = "keys" if spec.causal or spec.context_size else "seq"
        dtype = "bool" if spec.mask == "boolean" else "float32"
        mask = graph.input("mask", dtype, ["batch", spec.heads, "seq", keys])
    if spec.head_mask:
        head_mask = graph.input("head_mask", graph.dtype, [spec.heads])
    layer = Attention(spec, weights)
    if spec.probabilities:
        y, probabilities = layer.with_probabilities(
            x, tokens, context=context, mask=mask, head_mask=head_mask
        )
        graph.output("probabilities", probabilities)
    else:
        y = layer(x, tokens, context=context, mask=mask, head_mask=head_mask)
    graph.output("y", restore(y))


def block_graph(graph: Graph, options: Options, spec: BlockSpec, weights: Weights, forward: Forward) -> None:
    x, tokens, context, restore = _declare_layer(graph, options, spec)
    y = forward(weights, x, tokens, context)
    if not isinstance(y, Tensor) or y.shape != x.shape:
        graph.refuse("Block", "forward must return a tensor of its input's shape", x, y)
    graph.output("y", restore(y))


def _declare_layer(
    graph: Graph, options: Options, spec: AttentionSpec | BlockSpec
) -> tuple[Tensor, Tokens, Context | None, Callable[[Tensor], Tensor]]:
    """This rank's tokens, the context, and the function that gives a result the input's layout."""
    if options.pp > 1:
        raise OptionError("--pp needs a decoder's layers to deal out")
    x = graph.input("x", graph.dtype, ["batch", "seq", spec.hidden_size])
    x, tokens, order = _declare_step(options, x, causal=spec.causal)
    context = None
    if spec.context_size:
        states = graph.input("context", graph.dtype, ["batch", "context_seq", spec.context_size])
        context = Context(states, graph.input("context_lengths", "int64", ["batch"]), cached=True)

    def restore(y: Tensor) -> Tensor:
        return tokens.join(y) if order is None else ops.take(tokens.join(y), order)

    return tokens.split(x), tokens, context, restore


def _declare_step(options: Options, x: Tensor, *, causal: bool) -> tuple[Tensor, Tokens, Tensor | None]:
    """`x` padded on the right, its tokens, and, if it may have moved, where each of its tokens went."""
    graph = x.graph
    if not causal:
        return x, Tokens("batch", "seq", lengths=graph.input("lengths", "int64", ["batch"])), None
    if options.cache == "static":
        return x, Tokens("batch", "seq", step=ops.Step.declare()), None

    # The ecosystem pads on either side, and the kernels only on the right.
    mask = graph.input("attention_mask", "int64", ["batch", "total"])
    order, places = real_tokens_first(ops.narrow(mask, 1, ops.size("total") - ops.size("seq"), "seq"))
    positions = None
    if not options.runtime_generates:
        positions = ops.maximum(ops.take(graph.input("position_ids", "int64", ["batch", "seq"]), order), 0)
    return ops.take(x, order), Tokens("batch", "seq", step=ops.Step.from_mask(mask, "seq", positions)), places
