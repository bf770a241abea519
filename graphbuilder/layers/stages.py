"""Deals a model's layers out to the stages of a pipeline."""

from collections.abc import Callable, Sequence
from typing import Any

from numpy.typing import DTypeLike

from graphbuilder import ops
from graphbuilder.core.dims import product
from graphbuilder.core.dtypes import FLOAT32, as_dtype
from graphbuilder.core.signature import WANTED_TOKENS, Task
from graphbuilder.layers.tokens import Tokens
from graphbuilder.ops.taps import record_layer_output
from graphbuilder.tracing.graph import current_graph
from graphbuilder.tracing.tensor import Tensor

# What passes from one layer to the next: a tensor, or a tuple of tensors and Nones.
Carried = Any


def pipeline(
    inputs: Tensor,
    tokens: Tokens,
    layer: Callable[[int, Carried], Carried],
    *,
    layers: int,
    hidden_size: int,
    embed: Callable[[Tensor], Carried] = lambda x: x,
    head: Callable[[Carried], Tensor] = lambda x: x,
    dtype: DTypeLike | None = None,
    result_size: int | None = None,
) -> Tensor:
    """Runs `embed`, then `layer(index, x)` for each layer, then `head`, and gives the result on every stage.

    A rank stores only the weights of its own stage. Between layers passes a tensor [batch, tokens,
    hidden_size] of `dtype`, which is the graph's by default. If `embed` gives a tuple, a tuple passes
    instead, of Nones and of any tensors [batch, ...] that have the tokens on some axis, as for a value
    residual or a long skip.

    In a language model, `head` gets only the tokens that need logits. `result_size` is the width of what it
    gives, if that is not the model's own.
    """
    graph = current_graph()
    model, ranks, stage = graph.model, graph.mesh.group("pp"), graph.mesh.index("pp")
    if model.signature is None or graph.facts.layers is not None:
        graph.refuse("pipeline", "call it once, in the forward function of a model")
    dtype = graph.dtype if dtype is None else as_dtype(dtype)
    result_dtype = FLOAT32 if model.signature.task == Task.GENERATE else graph.dtype
    own_layers = graph.facts.layers = graph.mesh.stages(layers)[stage]
    # A receive learns how many tokens to expect from a tensor [batch, tokens].
    every_token = inputs if inputs.rank == 2 else tokens.positions()
    final_tokens = every_token if tokens.logit_positions is None else tokens.logit_positions

    def through(indices: Sequence[int], x: Carried) -> Carried:
        for index in indices:
            graph.facts.layer = index
            graph.enter(f"layers.{index}")
            with graph.within(layer=index):
                x = layer(index, x)
                if not all(isinstance(each, Tensor) for each in _tensors(x)) or not _tensors(x):
                    graph.refuse("pipeline", "a layer must return a tensor, or a tuple of them", x)
                record_layer_output(index, _tensors(x)[0])
            if index == layers - 1 and tokens.logit_positions is not None:
                x = _each(lambda y: _like(tokens.for_logits(_flat(y, tokens)), y, tokens), x)
        graph.enter("pipeline")
        return x

    graph.enter("embedding")
    if stage == 0:
        x = embed(inputs)
    else:
        with graph.rehearsal():
            sent = embed(inputs)
            sent = through(range(own_layers.start), sent) if isinstance(sent, tuple) else None
        graph.enter("pipeline")
        like, source = every_token if own_layers else final_tokens, ranks[stage - 1]
        if sent is None:
            x = ops.receive(source, like, hidden_size, dtype)
        else:
            x = _each(
                lambda y: _like(
                    ops.receive(source, like, int(_flat(y, tokens).shape[2]), y.dtype), y, tokens
                ),
                sent,
            )
    x = through(model.sampled_layers or own_layers, x)

    if stage < len(ranks) - 1:
        if isinstance(x, Tensor) and (x.shape[2:], x.dtype) != ((hidden_size,), dtype):
            graph.refuse("pipeline", f"a stage must give {dtype}[batch, tokens, {hidden_size}]", x)
        for each in _tensors(x):
            ops.send(_flat(each, tokens), ranks[stage + 1])
        width = result_size or model.signature.vocab_size or model.signature.width or hidden_size
        return ops.receive(ranks[-1], final_tokens, width, result_dtype)
    graph.enter("head")
    result = ops.cast(head(x), result_dtype)
    for earlier in ranks[:-1]:
        ops.send(result, earlier)
    return result


def _tensors(x: Carried) -> list[Tensor]:
    return [each for each in (x if isinstance(x, tuple) else [x]) if each is not None]


def _each(change: Callable[[Tensor], Tensor], x: Carried) -> Carried:
    return tuple(None if each is None else change(each) for each in x) if isinstance(x, tuple) else change(x)


def _tokens_first(x: Tensor, tokens: Tokens) -> list[int]:
    """The order of axes that puts the tokens after the batch."""
    axis = next((axis for axis in range(1, x.rank) if x.shape[axis] in (tokens.local, WANTED_TOKENS)), None)
    others = [other for other in range(1, x.rank) if other != axis]
    if axis is None or x.shape[0] != tokens.batch or any(isinstance(x.shape[other], str) for other in others):
        x.graph.refuse("pipeline", "it carries tensors with the batch, this rank's tokens and fixed sizes", x)
    return [0, axis, *others]


def _flat(x: Tensor, tokens: Tokens) -> Tensor:
    """The tensor as [batch, tokens, width]."""
    moved = ops.transpose(x, _tokens_first(x, tokens))
    return ops.reshape(moved, (*moved.shape[:2], product(moved.shape[2:])))


def _like(flat: Tensor, original: Tensor, tokens: Tokens) -> Tensor:
    """Undoes `_flat`, for perhaps other tokens."""
    order = _tokens_first(original, tokens)
    parted = ops.reshape(flat, (*flat.shape[:2], *(original.shape[axis] for axis in order[2:])))
    return ops.transpose(parted, [order.index(axis) for axis in range(len(order))])
