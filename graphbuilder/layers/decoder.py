"""The forward function of the built-in decoders. A user's own is written in the same way."""

from collections.abc import Callable

from graphbuilder import ops
from graphbuilder.core.dtypes import FLOAT16, FLOAT32
from graphbuilder.core.model_specs import DecoderSpec
from graphbuilder.core.specs import AttentionSpec
from graphbuilder.core.weights import Weights
from graphbuilder.layers.dense import MLP, Norm
from graphbuilder.layers.experts import Experts
from graphbuilder.layers.stages import pipeline
from graphbuilder.layers.tokens import Tokens
from graphbuilder.layers.vocabulary import Embedding, Head
from graphbuilder.ops.lowerings.primitive import cap
from graphbuilder.tracing.graph import current_graph
from graphbuilder.tracing.tensor import Tensor

# Such as the class `layers.Attention`.
MakeAttention = Callable[[AttentionSpec, Weights], Callable[[Tensor, Tokens], Tensor]]


def decoder(
    spec: DecoderSpec, attention: MakeAttention, weights: Weights, ids: Tensor, tokens: Tokens
) -> Tensor:
    hidden, dtype = spec.hidden_size, current_graph().dtype
    # Norms after attention and the MLP have gains that take Gemma's residual stream past float16's range.
    residual_dtype = FLOAT32 if spec.output_norms and dtype == FLOAT16 else dtype

    def norm(scope: Weights, x: Tensor) -> Tensor:
        return Norm(spec.norm, scope, hidden)(x)

    def embed(ids: Tensor) -> Tensor:
        x = Embedding(weights.scope("embed_tokens"), spec.vocab_size, hidden)(ids) * spec.embedding_scale
        if spec.learned_positions:
            table = weights.take("embed_positions.weight", (spec.learned_positions, hidden), "positions")
            # Only padding can stand past the table's end.
            x = x + ops.embedding(ops.minimum(tokens.positions(), spec.learned_positions - 1), table)
        if spec.embedding_norm:
            x = norm(weights.scope("embedding_norm"), x)
        current_graph().probe(x, "embedding")
        return ops.cast(x, residual_dtype)

    def layer(index: int, x: Tensor) -> Tensor:
        scope = weights.scope(f"layers.{index}").scope

        def before(name: str, x: Tensor) -> Tensor:
            return ops.cast(norm(scope(name), x) if spec.input_norms else x, dtype)

        def after(name: str, y: Tensor) -> Tensor:
            y = ops.cast(y, residual_dtype)
            return (norm(scope(name), y) if spec.output_norms else y) * spec.residual_scale

        def kept(x: Tensor) -> Tensor:
            """Nothing attends to the last layer's tokens, so its MLP needs only those that get logits."""
            return tokens.for_logits(x) if index == len(spec.layers) - 1 else x

        attended = attention(spec.layers[index], scope("self_attn"))(before("input_layernorm", x), tokens)
        total = kept(x + after("attention_output_norm", attended))
        experts = spec.experts_in(index)
        mlp = Experts(experts, scope("mlp")) if experts else MLP(spec.mlp, scope("mlp"))
        mlp_norm = "input_layernorm" if spec.parallel == "one norm" else "post_attention_layernorm"
        return total + after("mlp_output_norm", mlp(before(mlp_norm, kept(x) if spec.parallel else total)))

    def head(x: Tensor) -> Tensor:
        x = ops.cast(norm(weights.scope("norm"), x) if spec.final_norm else x, dtype)
        logits = Head(weights.scope("embed_tokens" if spec.tied else "lm_head"), spec.vocab_size, hidden)(x)
        return cap(logits * spec.logit_scale, spec.logit_softcap)

    return pipeline(
        ids,
        tokens,
        layer,
        layers=len(spec.layers),
        hidden_size=hidden,
        embed=embed,
        head=head,
        dtype=residual_dtype,
    )
