"""The forward function of the built-in encoders."""

from graphbuilder import ops
from graphbuilder.core.model_specs import EncoderSpec
from graphbuilder.core.signature import Role
from graphbuilder.core.weights import Weights
from graphbuilder.layers.decoder import MakeAttention
from graphbuilder.layers.dense import MLP, Linear, Norm
from graphbuilder.layers.stages import pipeline
from graphbuilder.layers.tokens import Tokens
from graphbuilder.layers.vocabulary import Embedding
from graphbuilder.tracing.graph import current_graph
from graphbuilder.tracing.tensor import Tensor


def encoder(
    spec: EncoderSpec,
    attention: MakeAttention,
    weights: Weights,
    ids: Tensor,
    positions: Tensor,
    token_types: Tensor,
    tokens: Tokens,
) -> dict[Role, Tensor]:
    hidden, encoding = spec.hidden_size, spec.encoding

    def embed(ids: Tensor) -> Tensor:
        x = Embedding(weights.scope("embed_tokens"), encoding.vocab_size, hidden)(ids)
        types = weights.take("embed_types.weight", (encoding.token_types, hidden), "positions")
        places = weights.take("embed_positions.weight", (spec.learned_positions, hidden), "positions")
        x = x + ops.embedding(token_types, types) + ops.embedding(positions, places)
        x = Norm(spec.norm, weights.scope("embedding_norm"), hidden)(x)
        current_graph().probe(x, "embedding")
        return x

    def layer(index: int, x: Tensor) -> Tensor:
        scope = weights.scope(f"layers.{index}").scope
        x = x + attention(spec.layers[index], scope("self_attn"))(x, tokens)
        x = Norm(spec.norm, scope("post_attention_layernorm"), hidden)(x)
        return Norm(spec.norm, scope("post_mlp_layernorm"), hidden)(x + MLP(spec.mlp, scope("mlp"))(x))

    states = pipeline(ids, tokens, layer, layers=len(spec.layers), hidden_size=hidden, embed=embed)
    if encoding.labels is None:
        return {Role.HIDDEN_STATES: states}
    first = tokens.select(states, ops.expand(ops.constant([[0]]), (tokens.batch, 1)))
    pooled = ops.tanh(Linear(weights.scope("pooler"), hidden, hidden, bias=True, purpose="classifier")(first))
    logits = Linear(weights.scope("classifier"), hidden, encoding.labels, bias=True, purpose="classifier")(
        pooled
    )
    return {Role.LOGITS: ops.reshape(logits, (tokens.batch, encoding.labels)), Role.HIDDEN_STATES: states}
