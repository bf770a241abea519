"""The references of whole models: a decoder, and a lone attention layer."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from graphbuilder.core.weights import Weights
from graphbuilder.reference.dense import activate, linear, look_up, mlp, norm, unstack
from graphbuilder.reference.experts import experts
from graphbuilder.reference.interface import Arithmetic, Array, Expected, Reference, ReferenceInput
from graphbuilder.reference.stack import Stack
from graphbuilder.reference.streams import Streams
from graphbuilder.specs.layers import AttentionSpec, IndexerSpec
from graphbuilder.specs.models import DecoderSpec, MixerSpec
from graphbuilder.specs.recurrent import LinearAttentionSpec, ShortConvSpec


@dataclass(frozen=True)
class DecoderReference(Reference):
    spec: DecoderSpec

    @property
    def attention_layers(self) -> Mapping[int, AttentionSpec]:
        layers = enumerate(self.spec.layers)
        return {index: layer.as_cached for index, layer in layers if isinstance(layer, AttentionSpec)}

    @property
    def cached_layers(self) -> Sequence[AttentionSpec]:
        # A recurrent state, an index or a context's cache cannot be made up.
        layers = self.attention_layers
        is_plain = len(layers) == len(self.spec.layers) and not self.spec.cross_attention
        return [*layers.values()] if is_plain and not any(each.indexer for each in layers.values()) else []

    @property
    def norm_epsilons(self) -> Collection[float]:
        return {self.spec.norm.eps, *(eps for layer in self.spec.layers for eps in _epsilons(layer))}

    def run(
        self, weights: Weights, sequences: Sequence[ReferenceInput], arithmetic: Arithmetic
    ) -> list[Expected]:
        spec, stack = self.spec, Stack(sequences, arithmetic)
        x = stack.recorded(None, "hidden states", self.states(weights, stack, arithmetic))
        # A graph may store a tied head apart from its embedding, and round the two differently.
        head = weights.scope("lm_head" if "lm_head.weight" in weights.entries else "embed_tokens")
        logits = linear(head, x, spec.vocab_size, arithmetic)
        logits *= spec.logit_scale
        return stack.expected(
            spec.logit_softcap * np.tanh(logits / spec.logit_softcap) if spec.logit_softcap else logits
        )

    def states(self, weights: Weights, stack: Stack, arithmetic: Arithmetic) -> Array:
        """All tokens' hidden states, after the final norm."""
        spec = self.spec
        x = stack.recorded(None, "embedding", self._embed(weights, stack, arithmetic))
        if spec.streams:
            return self._through_streams(weights, np.tile(x, spec.streams.count), stack, arithmetic)
        embeddings = self._layer_embeddings(weights, stack.tokens, x, arithmetic)
        for layer in range(len(spec.layers)):
            scope = weights.scope(f"layers.{layer}")
            x = self._layer(layer, scope, x, stack, arithmetic)
            x = x if embeddings is None else self._with_embedding(scope, x, embeddings[:, layer], arithmetic)
            x = arithmetic.round(x * scope.take("scalar", (1,)).numpy()) if spec.layer_scalars else x
        return norm(spec.norm, weights.scope("norm"), x, arithmetic) if spec.final_norm else x

    def _layer(self, layer: int, weights: Weights, x: Array, stack: Stack, arithmetic: Arithmetic) -> Array:
        spec = self.spec

        def normed(name: str, x: Array, is_there: bool) -> Array:
            return norm(spec.norm, weights.scope(name), x, arithmetic) if is_there else x

        attention_input = normed("input_layernorm", x, spec.input_norms)
        y = self._mix(layer, weights, attention_input, stack)
        total = arithmetic.round(
            x + spec.residual_scale * normed("attention_output_norm", y, spec.output_norms)
        )
        if spec.cross_attention:
            queries = normed("cross_attention_norm", total, True)
            y = stack.attend_to_context(spec.cross_attention, weights.scope("cross_attn"), queries, layer)
            total = arithmetic.round(total + spec.residual_scale * y)
        if spec.parallel == "one norm":
            mlp_input = attention_input
        else:
            mlp_input = normed("post_attention_layernorm", x if spec.parallel else total, spec.input_norms)
        y = self._feed_forward(layer, weights, mlp_input, stack, arithmetic)
        return arithmetic.round(total + spec.residual_scale * normed("mlp_output_norm", y, spec.output_norms))

    def _mix(self, layer: int, weights: Weights, x: Array, stack: Stack) -> Array:
        spec = self.spec
        if not isinstance(mixer := spec.layers[layer], AttentionSpec):
            return stack.mix(mixer, weights.scope("mixer"), x, layer)
        kv_layer = spec.shared_kv.get(layer, layer if layer in spec.shared_kv.values() else None)
        return stack.attend(mixer, weights.scope("self_attn"), x, layer, kv_layer)

    def _feed_forward(
        self, layer: int, weights: Weights, x: Array, stack: Stack, arithmetic: Arithmetic
    ) -> Array:
        if mixture := self.spec.experts_in(layer):
            y, routing = experts(mixture, weights.scope("mlp"), x, arithmetic, layer)
            stack.record_routing(layer, routing)
        else:
            y = mlp(self.spec.mlp_in(layer), weights.scope("mlp"), x, arithmetic)
        return stack.recorded(layer, "mlp", y)

    def _through_streams(self, weights: Weights, x: Array, stack: Stack, arithmetic: Arithmetic) -> Array:
        """The hidden states of a model with hyper-connections."""
        for layer in range(len(self.spec.layers)):
            scope = weights.scope(f"layers.{layer}")
            streams = Streams(self.spec, scope.scope("attn_hyper_connection"), x, arithmetic)
            x = streams.added(self._mix(layer, scope, streams.read(), stack))
            streams = Streams(self.spec, scope.scope("mlp_hyper_connection"), x, arithmetic)
            x = streams.added(self._feed_forward(layer, scope, streams.read(), stack, arithmetic))
        return Streams(self.spec, weights.scope("hyper_connection_mixer"), x, arithmetic).read()

    def _layer_embeddings(
        self, weights: Weights, ids: Sequence[int], x: Array, arithmetic: Arithmetic
    ) -> Array | None:
        """[tokens, layers, size]"""
        spec, size = self.spec, self.spec.layer_embedding_size
        if size is None:
            return None
        shape, width = (len(x), -1, size), len(spec.layers) * size
        table = weights.take("embed_tokens_per_layer.weight", (spec.vocab_size, width))
        projected = (
            linear(weights.scope("per_layer_model_projection"), x, width, arithmetic) / spec.hidden_size**0.5
        )
        normed = norm(
            spec.norm, weights.scope("per_layer_projection_norm"), projected.reshape(shape), arithmetic
        )
        return arithmetic.round(
            (normed + size**0.5 * look_up(table, ids, "token id", arithmetic).reshape(shape)) / 2**0.5
        )

    def _with_embedding(self, weights: Weights, x: Array, embedding: Array, arithmetic: Arithmetic) -> Array:
        spec = self.spec
        gate = linear(weights.scope("per_layer_input_gate"), x, embedding.shape[1], arithmetic)
        gated = arithmetic.round(activate(spec.mlp.activation, gate) * embedding)
        y = linear(weights.scope("per_layer_projection"), gated, spec.hidden_size, arithmetic)
        return arithmetic.round(
            x + norm(spec.norm, weights.scope("post_per_layer_input_norm"), y, arithmetic)
        )

    def _embed(self, weights: Weights, stack: Stack, arithmetic: Arithmetic) -> Array:
        spec = self.spec
        table = weights.take("embed_tokens.weight", (spec.vocab_size, spec.hidden_size))
        rows = look_up(table, stack.tokens, "token id", arithmetic)
        x = rows * spec.embedding_scale
        stack.recorded(None, "inputs_embeds", rows if spec.scales_given_embeddings else x.copy())
        for sequence, own in zip(stack.sequences, unstack(x, stack.lengths), strict=True):
            for place, vector in sequence.embeddings.items():
                own[place] = vector * (spec.embedding_scale if spec.scales_given_embeddings else 1)
        if spec.learned_positions:
            positions = [each.start + i for each in stack.sequences for i in range(len(each.tokens))]
            table = weights.take("embed_positions.weight", (spec.learned_positions, spec.hidden_size))
            x += look_up(table, positions, "position", arithmetic)
        x = arithmetic.round(x)
        return norm(spec.norm, weights.scope("embedding_norm"), x, arithmetic) if spec.embedding_norm else x


@dataclass(frozen=True)
class AttentionReference(Reference):
    spec: AttentionSpec

    @property
    def cached_layers(self) -> Sequence[AttentionSpec]:
        return [self.spec.as_cached] if self.spec.causal and not self.spec.indexer else []

    @property
    def norm_epsilons(self) -> Collection[float]:
        return _epsilons(self.spec)

    def run(
        self, weights: Weights, sequences: Sequence[ReferenceInput], arithmetic: Arithmetic
    ) -> list[Expected]:
        stack = Stack(sequences, arithmetic)
        x = arithmetic.round(np.concatenate([sequence.tokens for sequence in sequences]))
        return stack.expected(stack.attend(self.spec, weights, x, 0))


def _epsilons(layer: MixerSpec) -> list[float]:
    if isinstance(layer, ShortConvSpec):
        return []
    if isinstance(layer, LinearAttentionSpec):
        # The second makes an RMS norm of the delta rule's unit vectors.
        return [layer.eps, 1e-6 / layer.key_dim]
    index = (layer.indexer.q_norm, layer.indexer.k_norm) if isinstance(layer.indexer, IndexerSpec) else ()
    own = [layer.latent.eps] if layer.latent else [layer.qk_norm_eps] * (layer.qk_norm or layer.v_norm)
    return own + [each.eps for each in index if each]
