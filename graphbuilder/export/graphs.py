"""Traces one rank's graph: the inputs and outputs that a signature calls for, around the forward function."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial

import numpy as np
import onnx_ir as ir

from graphbuilder import ops
from graphbuilder.core.graphs import operands
from graphbuilder.core.options import Options
from graphbuilder.core.runtimes import cache_for
from graphbuilder.core.signature import ALL_TOKENS, CONTEXT_TOKENS, WANTED_TOKENS, Role, Signature, Task
from graphbuilder.core.weights import Weights
from graphbuilder.layers import Context, Tokens
from graphbuilder.models.definition import Definition, ModelInputs
from graphbuilder.ops.arithmetic import reduce_sum
from graphbuilder.ops.padding import real_tokens_first
from graphbuilder.ops.shapes import tail
from graphbuilder.specs.models import Encoding
from graphbuilder.tracing.graph import Graph
from graphbuilder.tracing.model_scope import CacheScales
from graphbuilder.tracing.tensor import Tensor
from graphbuilder.util.errors import OptionError


def trace_rank(
    definition: Definition,
    weights: Weights,
    options: Options,
    rank: int,
    cache_scales: CacheScales | None = None,
    sampled_layers: Sequence[int] | None = None,
) -> Graph:
    """Traces one rank's graph. With `sampled_layers`, only those of a stage's layers are traced."""
    graph = Graph(
        options.graph_target, dtype=options.dtype, quantize=options.quantize, mesh=options.mesh(rank)
    )
    trace = _trace_function if definition.signature.task == Task.FUNCTION else _trace_sequence
    with (
        graph,
        graph.within(
            signature=definition.signature,
            cache_scales=cache_scales or {},
            sampled_layers=sampled_layers,
            for_runtime=partial(cache_for, options.runtime),
            score_mod=definition.score_mod,
            mask_mod=definition.mask_mod,
            records_steps=not definition.specs and definition.origin.kind != "onnx",
        ),
    ):
        graph.enter("inputs")
        trace(graph, definition, weights, options)
    if options.pp > 1 and graph.facts.layers is None:
        raise OptionError("--pp needs layers to deal out: a checkpoint's, or those given to layers.pipeline")
    return graph


def _trace_function(graph: Graph, definition: Definition, weights: Weights, options: Options) -> None:
    ports = definition.inputs.items()
    inputs = {name: graph.typed_input(name, np.dtype(port.dtype), port.shape) for name, port in ports}
    outputs = definition.forward(weights, inputs)
    if not (
        isinstance(outputs, Mapping) and outputs and all(isinstance(y, Tensor) for y in outputs.values())
    ):
        graph.refuse("Function", "forward must return its outputs by name, as in {'y': y}")
    graph.enter("outputs")
    for name, y in outputs.items():
        if any(map(graph.model.why_tokens_are_missing, y.shape)):
            graph.refuse("Function", f"'{name}' is only this rank's tokens; return tokens.join({name})", y)
        graph.output(name, y)


def _trace_sequence(graph: Graph, definition: Definition, weights: Weights, options: Options) -> None:
    signature = definition.signature
    with graph.mixing_tokens():
        inputs, places = _declare_inputs(graph, signature, options)
    token_inputs = {
        name: graph.input(name, dtype, ["batch", ALL_TOKENS])
        for name, dtype in signature.token_inputs.items()
    }
    with inputs.tokens.of_the_model(), graph.within(token_inputs=token_inputs):
        outputs = definition.forward(weights, inputs)
    graph.enter("outputs")
    for role, tensor in outputs.items():
        with graph.mixing_tokens():
            _declare_output(graph, role, tensor, inputs, places, options)


def reads_context_every_step(graph: Graph) -> bool:
    """Whether the context reaches a result by any other way than through cross attention's caches."""
    caches = {
        graph.outputs[name].value
        for cache in graph.facts.caches
        if cache.kind == "cross"
        for _, name in cache.names()
    }
    traced = graph.traced()
    derived: set[ir.Value] = {graph.inputs[Role.CONTEXT].value}
    for node in traced.nodes:
        if not derived.isdisjoint(operands(node)):
            if node.op_type == "Send":
                return True
            derived.update(set(node.outputs) - caches)
    return not derived.isdisjoint(traced.outputs)


def _declare_inputs(
    graph: Graph, signature: Signature, options: Options
) -> tuple[ModelInputs, Tensor | None]:
    """Declares a decoder's inputs, and says where each token went if they had to be moved."""
    if signature.task == Task.EMBED:
        assert signature.encoding is not None
        return _declare_encoder_inputs(graph, signature.encoding)
    if signature.takes_tokens:
        x = graph.input(Role.TOKEN_IDS, "int64", ["batch", "seq"])
    else:
        x = graph.input(Role.VECTORS, graph.dtype, ["batch", "seq", signature.width or 0])
    step = lengths = order = places = logit_positions = embeddings = None
    if signature.embedding_size:
        embeddings = graph.input(Role.EMBEDDINGS, graph.dtype, ["batch", "seq", signature.embedding_size])
    if not signature.causal:
        lengths = graph.input(Role.LENGTHS, "int64", ["batch"])
    elif options.cache == "static":
        step = ops.Step.declare()
    else:
        step, order, places = declare_growing_step(graph, options)
        x, embeddings = ops.take(x, order), None if embeddings is None else ops.take(embeddings, order)
    if signature.task == Task.GENERATE and places is None:
        logit_positions = graph.input(Role.LOGIT_POSITIONS, "int64", ["batch", WANTED_TOKENS])
    elif options.prune_lm_head and step is not None:
        last = ops.unsqueeze(ops.maximum(step.lengths - 1, 0), 1)
        logit_positions = replace(last, shape=("batch", graph.define(WANTED_TOKENS, ops.size(1))))
    elif signature.task == Task.GENERATE and places is not None:
        logit_positions = replace(places, shape=("batch", graph.define(WANTED_TOKENS, ops.size("seq"))))
    tokens = Tokens("batch", "seq", step=step, lengths=lengths, logit_positions=logit_positions)

    if signature.images and signature.images.rotary_axes:
        offsets = graph.input(Role.ROTARY_OFFSETS, "int64", ["batch", "seq", 3])
        tokens.turn_by_axes(
            offsets if order is None else ops.take(offsets, order), signature.images.rotary_axes
        )
    if signature.images and signature.images.is_two_way:
        lookahead = graph.input(Role.LOOKAHEAD, "int64", ["batch", "seq"])
        tokens.lookahead = lookahead if order is None else ops.take(lookahead, order)

    context = mask = head_mask = None
    if signature.context_size:
        states = graph.input(Role.CONTEXT, graph.dtype, ["batch", CONTEXT_TOKENS, signature.context_size])
        context = Context(
            states, graph.input(Role.CONTEXT_LENGTHS, "int64", ["batch"]), cached=not options.shapes
        )
    if signature.mask and signature.heads:
        keys = "keys" if signature.causal or signature.context_size else "seq"
        dtype = "bool" if signature.mask == "boolean" else "float32"
        mask = graph.input(Role.MASK, dtype, ["batch", signature.heads, "seq", keys])
    if signature.head_mask and signature.heads:
        head_mask = graph.input(Role.HEAD_MASK, graph.dtype, [signature.heads])
    embeddings = None if embeddings is None else tokens.split(embeddings)
    return ModelInputs(tokens.split(x), tokens, context, mask, head_mask, embeddings=embeddings), places


def _declare_encoder_inputs(graph: Graph, encoding: Encoding) -> tuple[ModelInputs, Tensor]:
    """Declares an encoder's inputs, which are transformers', with padding anywhere."""
    ids, mask = (
        graph.input(role, "int64", ["batch", "seq"]) for role in (Role.TOKEN_IDS, Role.ATTENTION_MASK)
    )
    types = graph.input(Role.TOKEN_TYPES, "int64", ["batch", "seq"]) if encoding.token_types > 1 else ids * 0
    order, places = real_tokens_first(mask)
    positions = order
    if encoding.padding_token is not None:
        counted = ops.cast(ids != encoding.padding_token, "int64")
        positions = ops.take(ops.cumsum(counted) * counted + encoding.padding_token, order)
    tokens = Tokens("batch", "seq", lengths=ops.reshape(reduce_sum(mask), ("batch",)))
    ids, types = (tokens.split(ops.take(x, order)) for x in (ids, types))
    return ModelInputs(ids, tokens, positions=tokens.split(positions), token_types=types), places


def declare_growing_step(graph: Graph, options: Options) -> tuple[ops.Step, Tensor, Tensor]:
    """The step, the order that moves its padding to the right, and the inverse of that order."""
    mask = graph.input(Role.ATTENTION_MASK, "int64", ["batch", "total"])
    order, places = real_tokens_first(tail(mask, 1, "seq"))
    positions = None
    if not options.runtime_generates:
        positions = ops.maximum(ops.take(graph.input(Role.POSITION_IDS, "int64", ["batch", "seq"]), order), 0)
    return ops.Step.from_mask(mask, "seq", positions), order, places


def _declare_output(
    graph: Graph, role: Role, y: Tensor, inputs: ModelInputs, places: Tensor | None, options: Options
) -> None:
    tokens, signature = inputs.tokens, graph.model.signature
    assert signature is not None
    if signature.task == Task.EMBED and places is not None:
        graph.output(role, ops.cast(y if y.rank == 2 else ops.take(tokens.join(y), places), "float32"))
        return
    if role == Role.OUTPUT_VECTORS:
        if not isinstance(y, Tensor) or y.shape != inputs.x.shape:
            graph.refuse("Block", "forward must return a tensor of its input's shape", inputs.x, y)
        y = tokens.join(y) if places is None else ops.take(tokens.join(y), places)
    elif role == Role.LOGITS:
        shapes = [("batch", count, signature.vocab_size) for count in (tokens.local, WANTED_TOKENS)]
        if not isinstance(y, Tensor) or y.shape not in shapes:
            graph.refuse(
                "LanguageModel", f"forward must return logits [batch, tokens, {signature.vocab_size}]", y
            )
        y = ops.cast(tokens.for_logits(y), "float32")
    graph.output(role, y)
    if role == Role.LOGITS and graph.target.is_gpu and options.cache == "static":
        # So that greedy decoding copies one number from the device. It is -1 after a NaN or an infinity.
        graph.output(Role.NEXT_TOKEN, ops.where(ops.reduce_sum(y - y) <= 0, ops.argmax(y), -1))
