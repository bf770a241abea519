"""The forward function of the built-in decoders. A user's own is written in the same way."""

from collections.abc import Callable

from graphbuilder import ops
from graphbuilder.core.specs import AttentionSpec, DecoderSpec
from graphbuilder.core.weights import Weights
from graphbuilder.layers.dense import MLP, Norm
from graphbuilder.layers.stages import pipeline
from graphbuilder.layers.tokens import Tokens
from graphbuilder.layers.vocabulary import Embedding, Head
from graphbuilder.tracing.graph import current_graph
from graphbuilder.tracing.tensor import Tensor

# Such as the class `layers.Attention`.
MakeAttention = Callable[[AttentionSpec, Weights], Callable[[Tensor, Tokens], Tensor]]


def decoder(
    spec: DecoderSpec, attention: MakeAttention, weights: Weights, ids: Tensor, tokens: Tokens
) -> Tensor:
    hidden = spec.hidden_size

    def norm(scope: Weights, x: Tensor) -> Tensor:
        return Norm(spec.norm, scope, hidden)(x)

    def embed(ids: Tensor) -> Tensor:
        x = Embedding(weights.scope("embed_tokens"), spec.vocab_size, hidden)(ids)
        if spec.learned_positions:
            table = weights.take("embed_positions.weight", (spec.learned_positions, hidden))
            # Only padding can stand past the table's end.
            x = x + ops.embedding(ops.minimum(tokens.positions(), spec.learned_positions - 1), table)
        current_graph().probe(x, "embedding")
        return x

    def layer(index: int, x: Tensor) -> Tensor:
        scope = weights.scope(f"layers.{index}").scope
        x = x + attention(spec.layers[index], scope("self_attn"))(norm(scope("input_layernorm"), x), tokens)
        if index == len(spec.layers) - 1:
            # No later layer attends to these tokens, so the last MLP needs only those that get logits.
            x = tokens.for_logits(x)
        return x + MLP(spec.mlp, scope("mlp"))(norm(scope("post_attention_layernorm"), x))

    def head(x: Tensor) -> Tensor:
        x = norm(weights.scope("norm"), x) if spec.final_norm else x
        return Head(weights.scope("embed_tokens" if spec.tied else "lm_head"), spec.vocab_size, hidden)(x)

    return pipeline(ids, tokens, layer, layers=len(spec.layers), hidden_size=hidden, embed=embed, head=head)
