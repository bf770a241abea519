"""Deals a model's layers out to the stages of a pipeline."""

from collections.abc import Callable

from numpy.typing import DTypeLike

from graphbuilder import ops
from graphbuilder.core.dtypes import FLOAT32, as_dtype
from graphbuilder.core.signature import Task
from graphbuilder.layers.tokens import Tokens
from graphbuilder.tracing.graph import current_graph
from graphbuilder.tracing.tensor import Tensor


def pipeline(
    inputs: Tensor,
    tokens: Tokens,
    layer: Callable[[int, Tensor], Tensor],
    *,
    layers: int,
    hidden_size: int,
    embed: Callable[[Tensor], Tensor] = lambda x: x,
    head: Callable[[Tensor], Tensor] = lambda x: x,
    dtype: DTypeLike | None = None,
    result_size: int | None = None,
) -> Tensor:
    """`embed`, then `layer(index, x)` for each layer, then `head`: the model's result, on every stage.

    A rank calls only the functions of its own stage, and so stores only their weights. Between them pass
    tensors [batch, tokens, hidden_size] of `dtype`, which is the graph's by default. In a language model,
    `head` gets only the tokens that need logits. `result_size` is the width of what it gives, if that is not
    the model's own.
    """
    graph = current_graph()
    model, facts, ranks, stage = graph.model, graph.facts, graph.mesh.group("pp"), graph.mesh.index("pp")
    if model.signature is None or facts.layers is not None:
        graph.refuse("pipeline", "call it once, in the forward function of a model")
    dtype = graph.dtype if dtype is None else as_dtype(dtype)
    result_dtype = FLOAT32 if model.signature.task == Task.GENERATE else graph.dtype
    own_layers = facts.layers = graph.mesh.stages(layers)[stage]
    # A receive learns how many tokens to expect from a tensor [batch, tokens].
    every_token = inputs if inputs.rank == 2 else tokens.positions()
    final_tokens = every_token if tokens.logit_positions is None else tokens.logit_positions

    if stage == 0:
        x = embed(inputs)
    else:
        x = ops.receive(ranks[stage - 1], every_token if own_layers else final_tokens, hidden_size, dtype)
    for index in model.sampled_layers or own_layers:
        facts.layer = index
        x = layer(index, x)
        if index == layers - 1:
            x = tokens.for_logits(x)

    if stage < len(ranks) - 1:
        if (x.shape[2:], x.dtype) != ((hidden_size,), dtype):
            graph.refuse("pipeline", f"a stage must give {dtype}[batch, tokens, {hidden_size}]", x)
        ops.send(x, ranks[stage + 1])
        width = result_size or model.signature.vocab_size or model.signature.width or hidden_size
        return ops.receive(ranks[-1], final_tokens, width, result_dtype)
    result = ops.cast(head(x), result_dtype)
    for earlier in ranks[:-1]:
        ops.send(result, earlier)
    return result
