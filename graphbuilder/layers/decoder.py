"""The forward function of the built-in decoders. A user's own is written in the same way."""

from collections.abc import Callable

from graphbuilder import ops
from graphbuilder.core.dtypes import FLOAT16, FLOAT32
from graphbuilder.core.model_specs import DecoderSpec
from graphbuilder.core.specs import AttentionSpec
from graphbuilder.core.weights import Weights
from graphbuilder.layers.blocks import Block, block_type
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


class Decoder:
    """An embedding, a block for each layer, and a head. Calling it gives the logits of token ids."""

    def __init__(self, spec: DecoderSpec, attention: MakeAttention, weights: Weights, tokens: Tokens) -> None:
        self._spec, self._attention, self._weights, self._tokens = spec, attention, weights, tokens
        self._dtype = current_graph().dtype
        # Output norms have gains that take Gemma's residual stream past float16's range.
        self._residual = FLOAT32 if spec.output_norms and self._dtype == FLOAT16 else self._dtype

    def __call__(self, ids: Tensor) -> Tensor:
        return pipeline(
            ids,
            self._tokens,
            lambda index, x: self._block(index)(x),
            layers=len(self._spec.layers),
            hidden_size=self._spec.hidden_size,
            embed=self._embed,
            head=self._head,
            dtype=self._residual,
        )

    def _embed(self, ids: Tensor) -> Tensor:
        spec, weights, hidden = self._spec, self._weights, self._spec.hidden_size
        x = Embedding(weights.scope("embed_tokens"), spec.vocab_size, hidden)(ids) * spec.embedding_scale
        if spec.learned_positions:
            table = weights.take("embed_positions.weight", (spec.learned_positions, hidden), "positions")
            # Only padding can stand past the table's end.
            x = x + ops.embedding(ops.minimum(self._tokens.positions(), spec.learned_positions - 1), table)
        if spec.embedding_norm:
            x = Norm(spec.norm, weights.scope("embedding_norm"), hidden)(x)
        current_graph().probe(x, "embedding")
        return ops.cast(x, self._residual)

    def _block(self, index: int) -> Block:
        spec, weights, tokens = self._spec, self._weights.scope(f"layers.{index}"), self._tokens
        attention, experts = (
            self._attention(spec.layers[index], weights.scope("self_attn")),
            spec.experts_in(index),
        )
        return block_type(spec)(
            spec,
            weights,
            mixer=lambda x: attention(x, tokens),
            feed_forward=Experts(experts, weights.scope("mlp"))
            if experts
            else MLP(spec.mlp, weights.scope("mlp")),
            # Nothing attends to the last layer's tokens, so it goes on with only those that get logits.
            kept=tokens.for_logits if index == len(spec.layers) - 1 else lambda x: x,
            dtype=self._dtype,
            residual=self._residual,
        )

    def _head(self, x: Tensor) -> Tensor:
        spec, weights, hidden = self._spec, self._weights, self._spec.hidden_size
        if spec.final_norm:
            x = Norm(spec.norm, weights.scope("norm"), hidden)(x)
        head = Head(weights.scope("embed_tokens" if spec.tied else "lm_head"), spec.vocab_size, hidden)
        return cap(head(ops.cast(x, self._dtype)) * spec.logit_scale, spec.logit_softcap)
