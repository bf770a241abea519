"""A pre-norm decoder, or the part of one that a pipeline stage holds."""

from collections.abc import Sequence

from graphbuilder import ops
from graphbuilder.core.quantization import mlp_mode
from graphbuilder.core.specs import DecoderSpec
from graphbuilder.core.tensor import Tensor
from graphbuilder.core.weights import Weights
from graphbuilder.layers.attention import Attention
from graphbuilder.layers.dense import MLP, Norm
from graphbuilder.layers.tokens import Tokens
from graphbuilder.layers.vocabulary import Embedding, Head


def decoder(
    spec: DecoderSpec, weights: Weights, stages: Sequence[range], ids: Tensor, tokens: Tokens, wanted: Tensor
) -> Tensor:
    """The logits of the step's tokens `wanted` [batch, n], on every stage."""
    graph, hidden = ids.graph, spec.hidden_size
    pipeline, stage = graph.mesh.group("pp"), graph.mesh.index("pp")
    layers, ids = stages[stage], tokens.split(ids)
    if stage == 0:
        x = _embed(spec, weights, ids, tokens)
    else:
        x = ops.receive(pipeline[stage - 1], ids if layers else wanted, hidden, graph.dtype)

    # Each branch's result is added to the residual inside the next norm, which is one kernel.
    residual: Tensor | None = None
    for index in layers:
        scope = weights.scope(f"layers.{index}").scope
        x, residual = Norm(spec.norm, scope("input_layernorm"), hidden).of_sum(x, residual)
        x = Attention(spec.layers[index], scope("self_attn"), index=index)(x, tokens)
        if index == len(spec.layers) - 1:
            # No later token attends to these, so only the wanted ones need go on.
            x, residual = tokens.select(x + residual, wanted), None
        x, residual = Norm(spec.norm, scope("post_attention_layernorm"), hidden).of_sum(x, residual)
        with graph.quantizing(mlp_mode(graph.quantize, index, len(spec.layers))):
            x = MLP(spec.mlp, scope("mlp"))(x)

    is_last = stage == len(stages) - 1
    if is_last and spec.final_norm:
        x, _ = Norm(spec.norm, weights.scope("norm"), hidden).of_sum(x, residual)
    elif residual is not None:
        x = x + residual
    if not is_last:
        ops.send(x, pipeline[stage + 1])
        return ops.receive(pipeline[-1], wanted, spec.vocab_size, "float32")
    logits = Head(weights.scope("embed_tokens" if spec.tied else "lm_head"), spec.vocab_size, hidden)(x)
    for earlier in pipeline[:-1]:
        ops.send(logits, earlier)
    return logits


def _embed(spec: DecoderSpec, weights: Weights, ids: Tensor, tokens: Tokens) -> Tensor:
    x = Embedding(weights.scope("embed_tokens"), spec.vocab_size, spec.hidden_size)(ids)
    if spec.learned_positions:
        table = weights.take("embed_positions.weight", (spec.learned_positions, spec.hidden_size))
        # Only padding can stand past the table's end.
        positions = ops.minimum(tokens.positions(), spec.learned_positions - 1)
        with ids.graph.quantizing(None):
            x = x + ops.embedding(positions, table)
    with ids.graph.scope("embed_tokens"):
        ids.graph.probe(x, "embedding")
    return x
