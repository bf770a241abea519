"""The reference of a whole encoder."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from itertools import count
from types import MappingProxyType

import numpy as np

from graphbuilder.core.model_specs import EncoderSpec
from graphbuilder.core.specs import AttentionSpec
from graphbuilder.core.weights import Weights
from graphbuilder.reference.dense import linear, look_up, mlp, norm
from graphbuilder.reference.interface import Arithmetic, Array, Expected, ReferenceInput
from graphbuilder.reference.stack import Stack


@dataclass(frozen=True)
class EncoderReference:
    """Each token's output is its hidden state, and then the sequence's logits if there is a classifier."""

    spec: EncoderSpec
    # Other tools' classifiers give only the logits.
    gives_states: bool = True
    is_opaque = False
    cached_layers = ()
    attention_layers = MappingProxyType[int, AttentionSpec]({})

    @property
    def norm_epsilons(self) -> Collection[float]:
        return [self.spec.norm.eps]

    def run(
        self,
        weights: Weights,
        sequences: Sequence[ReferenceInput],
        arithmetic: Arithmetic,
        *,
        inside: bool = True,
    ) -> list[Expected]:
        spec, encoding, stack = self.spec, self.spec.encoding, Stack(sequences, arithmetic, inside)

        def normed(name: str, x: Array) -> Array:
            return norm(spec.norm, weights.scope(name), arithmetic.round(x), arithmetic)

        def rows(name: str, count: int, indices: Sequence[int], what: str) -> Array:
            return look_up(
                weights.take(f"{name}.weight", (count, spec.hidden_size)), indices, what, arithmetic
            )

        types = np.concatenate([0 * p.tokens if p.token_types is None else p.token_types for p in sequences])
        positions = [position for sequence in sequences for position in self._positions(sequence)]
        x = rows("embed_tokens", encoding.vocab_size, stack.tokens, "token id")
        x += rows("embed_types", encoding.token_types, types.tolist(), "token type")
        x += rows("embed_positions", spec.learned_positions, positions, "position")
        x = stack.recorded(None, "embedding", normed("embedding_norm", x))
        for layer, layer_spec in enumerate(spec.layers):
            scope = weights.scope(f"layers.{layer}").scope
            x = normed(
                f"layers.{layer}.post_attention_layernorm",
                x + stack.attend(layer_spec, scope("self_attn"), x, layer),
            )
            y = stack.recorded(layer, "mlp", mlp(spec.mlp, scope("mlp"), x, arithmetic))
            x = normed(f"layers.{layer}.post_mlp_layernorm", x + y)
        if encoding.labels is None:
            return stack.expected(x)

        firsts = x[np.cumsum([0, *stack.lengths[:-1]])]
        pooled = np.tanh(linear(weights.scope("pooler"), firsts, spec.hidden_size, arithmetic, bias=True))
        logits = linear(weights.scope("classifier"), pooled, encoding.labels, arithmetic, bias=True).repeat(
            stack.lengths, axis=0
        )
        return stack.expected(np.concatenate([x, logits], axis=1) if self.gives_states else logits)

    def _positions(self, sequence: ReferenceInput) -> list[int]:
        if (padding := self.spec.encoding.padding_token) is None:
            return [sequence.left_padding + index for index in range(len(sequence.tokens))]
        counter = count(padding + 1)
        return [padding if token == padding else next(counter) for token in sequence.tokens]
