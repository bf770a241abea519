"""The forward function of the built-in decoders. A user's own is written in the same way."""

from collections.abc import Callable
from functools import partial

from graphbuilder import ops
from graphbuilder.core.dtypes import FLOAT16, FLOAT32
from graphbuilder.core.weights import Weights
from graphbuilder.layers.attention import Attention, Context
from graphbuilder.layers.blocks import Block, block_type
from graphbuilder.layers.dense import MLP, Norm
from graphbuilder.layers.experts import Experts
from graphbuilder.layers.layer_embeddings import layer_embeddings, with_layer_embedding
from graphbuilder.layers.recurrent import LinearAttention, ShortConv
from graphbuilder.layers.stages import Carried, pipeline
from graphbuilder.layers.streams import Streams
from graphbuilder.layers.tokens import Tokens
from graphbuilder.layers.vocabulary import Embedding, Head
from graphbuilder.ops.lowerings.primitive import cap
from graphbuilder.specs.layers import AttentionSpec
from graphbuilder.specs.models import DecoderSpec
from graphbuilder.specs.recurrent import LinearAttentionSpec, ShortConvSpec
from graphbuilder.tracing.graph import current_graph
from graphbuilder.tracing.tensor import Tensor
from graphbuilder.util.errors import OptionError

# Such as the class `layers.Attention`.
MakeAttention = Callable[[AttentionSpec, Weights], Callable[[Tensor, Tokens], Tensor]]


class Decoder:
    """An embedding, a block for each layer, and a head.

    `embeddings` stand in for the tokens whose ids are negative. `context` is what cross attention reads.
    """

    def __init__(
        self,
        spec: DecoderSpec,
        attention: MakeAttention,
        weights: Weights,
        tokens: Tokens,
        *,
        embeddings: Tensor | None = None,
        context: Context | None = None,
    ) -> None:
        self._spec, self._attention, self._weights, self._tokens = spec, attention, weights, tokens
        self._embeddings, self._context = embeddings, context
        self._dtype = current_graph().dtype
        self._vectors: Tensor | None = None
        self._layer_embeddings: Tensor | None = None
        self._attentions: dict[int, Callable[[Tensor, Tokens], Tensor]] = {}
        self._streams = spec.streams.count if spec.streams else 1
        # The keys that a later layer shares.
        self._chosen: Tensor | None = None
        # Output norms have gains that take Gemma's residual stream past float16's range.
        self._residual = FLOAT32 if spec.output_norms and self._dtype == FLOAT16 else self._dtype

    def logits(self, ids: Tensor) -> Tensor:
        return self._run(ids, lambda x: self._head(self._final_norm(x)), self._spec.vocab_size)

    def states(self, ids: Tensor) -> Tensor:
        """The hidden states, after the final norm."""
        return self._run(ids, self._final_norm, self._spec.hidden_size)

    def logits_and_states(self, ids: Tensor) -> list[Tensor]:
        def both(x: Tensor) -> Tensor:
            states = self._final_norm(x)
            return ops.concat([self._head(states), ops.cast(states, FLOAT32)], 2)

        sizes = [self._spec.vocab_size, self._spec.hidden_size]
        return ops.split(self._run(ids, both, sum(sizes)), sizes)

    def _run(self, ids: Tensor, head: Callable[[Tensor], Tensor], result_size: int) -> Tensor:
        spec = self._spec
        run = partial(
            pipeline,
            ids,
            self._tokens,
            layers=len(spec.layers),
            hidden_size=self._streams * spec.hidden_size,
            dtype=self._residual,
            result_size=result_size,
        )
        if not any(layer.indexer == "shared" for layer in spec.attention):
            return run(partial(self._layer, ids), embed=self._embed, head=head)
        return run(
            partial(self._layer_beside_choice, ids),
            embed=lambda ids: (self._embed(ids), None),
            head=lambda carried: head(carried[0]),
        )

    def _layer_beside_choice(self, ids: Tensor, index: int, carried: Carried) -> Carried:
        """Runs a layer, and passes its choice of keys on while a later layer needs that."""
        x, self._chosen = carried
        x = self._layer(ids, index, x)
        later = [each.indexer for each in self._spec.layers[index + 1 :] if isinstance(each, AttentionSpec)]
        following = next(filter(None, later), None)
        # An estimate skips layers, so there any may come next.
        if following != "shared" and not (following and current_graph().model.sampled_layers):
            return x, None
        own = getattr(self._attentions.get(index), "chosen", None)
        return x, self._chosen if own is None else own

    def _known(self, ids: Tensor) -> Tensor:
        """The ids, with 0 where an embedding stands in."""
        return ids if self._embeddings is None else ops.where(ids < 0, 0, ids)

    def _token_vectors(self, ids: Tensor) -> Tensor:
        spec, given = self._spec, self._embeddings
        if ids.rank == 3:
            # Another runtime has embedded them.
            return ids
        if self._vectors is None:
            table = Embedding(self._weights.scope("embed_tokens"), spec.vocab_size, spec.hidden_size)
            self._vectors = table(self._known(ids)) * spec.embedding_scale
            if given is not None:
                given = given * spec.embedding_scale if spec.scales_given_embeddings else given
                self._vectors = ops.where(ops.unsqueeze(ids < 0, 2), given, self._vectors)
        return self._vectors

    def _embed(self, ids: Tensor) -> Tensor:
        spec, weights, hidden = self._spec, self._weights, self._spec.hidden_size
        x = self._token_vectors(ids)
        if spec.learned_positions:
            table = weights.take("embed_positions.weight", (spec.learned_positions, hidden), "positions")
            # Only padding can stand past the table's end.
            x = x + ops.embedding(ops.minimum(self._tokens.positions(), spec.learned_positions - 1), table)
        if spec.embedding_norm:
            x = Norm(spec.norm, weights.scope("embedding_norm"), hidden)(x)
        current_graph().probe(x, "embedding")
        return ops.cast(ops.concat([x] * self._streams) if spec.streams else x, self._residual)

    def _layer(self, ids: Tensor, index: int, x: Tensor) -> Tensor:
        block = self._block(index)
        x = block(x)
        if size := self._spec.layer_embedding_size:
            if self._layer_embeddings is None:
                self._layer_embeddings = layer_embeddings(
                    self._spec, self._weights, self._known(ids), self._token_vectors(ids)
                )
            x = with_layer_embedding(
                block, x, block.kept(ops.narrow(self._layer_embeddings, 2, index * size, size))
            )
        return (
            x * ops.parameter(block.weights.take("scalar", (1,)), x.dtype) if self._spec.layer_scalars else x
        )

    def _mixer(self, index: int, weights: Weights) -> Callable[[Tensor, Tokens], Tensor]:
        spec = self._spec.layers[index]
        if isinstance(spec, ShortConvSpec):
            return ShortConv(spec, weights.scope("mixer"))
        if isinstance(spec, LinearAttentionSpec):
            return LinearAttention(spec, weights.scope("mixer"))
        if spec.indexer == "shared":
            if (chosen := self._chosen) is None or self._attention is not Attention:
                raise OptionError("this model's layers share their keys, so its attention cannot be replaced")
            return Attention(spec, weights.scope("self_attn"), choose=lambda _: chosen)
        if (source := self._spec.shared_kv.get(index)) is None:
            self._attentions[index] = self._attention(spec, weights.scope("self_attn"))
            return self._attentions[index]
        if source not in self._attentions:
            raise OptionError(
                f"layer {index} reads layer {source}'s cache, so --pp must keep them in one stage"
            )
        if not isinstance(shared := self._attentions[source], Attention):
            raise OptionError("this model's layers share caches, so its attention cannot be replaced")
        return Attention(spec, weights.scope("self_attn"), shares=shared)

    def _block(self, index: int) -> Block:
        spec, weights, tokens = self._spec, self._weights.scope(f"layers.{index}"), self._tokens
        mixer, experts = self._mixer(index, weights), spec.experts_in(index)
        return block_type(spec)(
            spec,
            weights,
            mixer=lambda x: mixer(x, tokens),
            feed_forward=Experts(experts, weights.scope("mlp"))
            if experts
            else MLP(spec.mlp_in(index), weights.scope("mlp")),
            # Nothing attends to the last layer's tokens, so it goes on with only those that get logits.
            kept=tokens.for_logits if index == len(spec.layers) - 1 else lambda x: x,
            dtype=self._dtype,
            residual=self._residual,
            cross_attention=partial(self._cross_attention, index) if spec.cross_attention else None,
        )

    def _cross_attention(self, index: int, x: Tensor) -> Tensor:
        assert self._spec.cross_attention is not None
        graph, weights = current_graph(), self._weights.scope(f"layers.{index}.cross_attn")
        # Its cache and its probes are numbered after those of all the layers.
        graph.facts.layer = number = len(self._spec.layers) + index
        y = Attention(self._spec.cross_attention, weights, index=number)(
            x, self._tokens, context=self._context
        )
        graph.facts.layer = index
        graph.probe(y, "cross attention")
        return y

    def _final_norm(self, x: Tensor) -> Tensor:
        spec = self._spec
        if spec.streams:
            return Streams(spec, self._weights.scope("hyper_connection_mixer"), x).read()
        return Norm(spec.norm, self._weights.scope("norm"), spec.hidden_size)(x) if spec.final_norm else x

    def _head(self, x: Tensor) -> Tensor:
        spec, weights, hidden = self._spec, self._weights, self._spec.hidden_size
        head = Head(weights.scope("embed_tokens" if spec.tied else "lm_head"), spec.vocab_size, hidden)
        return cap(head(ops.cast(x, self._dtype)) * spec.logit_scale, spec.logit_softcap)
