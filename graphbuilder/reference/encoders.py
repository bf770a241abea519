"""The references of whole encoders: of tokens, which may be a decoder without its head, and of speech."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from itertools import count

import numpy as np

from graphbuilder.core.signature import Role
from graphbuilder.core.weights import Weights
from graphbuilder.reference.dense import activate, linear, look_up, mlp, norm, unstack
from graphbuilder.reference.interface import EXACT, Arithmetic, Array, Expected, Reference, ReferenceInput
from graphbuilder.reference.models import DecoderReference
from graphbuilder.reference.stack import Stack
from graphbuilder.specs.models import ClassifierSpec, DecoderSpec, EncoderSpec, Encoding


@dataclass(frozen=True)
class EncoderReference(Reference):
    """Each token's output is its hidden state, and then its or its text's logits if there is a classifier."""

    spec: EncoderSpec | DecoderSpec
    encoding: Encoding
    # Other tools' classifiers give only the logits.
    gives_states: bool = True

    @property
    def norm_epsilons(self) -> Collection[float]:
        spec = self.spec
        return DecoderReference(spec).norm_epsilons if isinstance(spec, DecoderSpec) else [spec.norm.eps]

    def run(
        self, weights: Weights, sequences: Sequence[ReferenceInput], arithmetic: Arithmetic
    ) -> list[Expected]:
        spec, stack = self.spec, Stack(sequences, arithmetic)
        if isinstance(spec, DecoderSpec):
            x = DecoderReference(spec).states(weights, stack, arithmetic)
        else:
            x = _states(spec, weights, self._embed(spec, weights, stack, arithmetic), stack, arithmetic)
        if self.encoding.labels is None:
            return stack.expected(x)
        logits = _classify(self.encoding.classifier, self.encoding.labels, weights, x, stack, arithmetic)
        return stack.expected(np.concatenate([x, logits], axis=1) if self.gives_states else logits)

    def _embed(self, spec: EncoderSpec, weights: Weights, stack: Stack, arithmetic: Arithmetic) -> Array:
        def rows(name: str, count: int, indices: Sequence[int], what: str) -> Array:
            table = weights.take(f"{name}.weight", (count, spec.hidden_size))
            return look_up(table, indices, what, arithmetic)

        x = rows("embed_tokens", self.encoding.vocab_size, stack.tokens, "token id")
        if spec.learned_types:
            types = [
                0 * each.tokens if each.token_types is None else each.token_types for each in stack.sequences
            ]
            x += rows("embed_types", self.encoding.token_types, np.concatenate(types).tolist(), "token type")
        if spec.learned_positions:
            positions = [position for sequence in stack.sequences for position in self._positions(sequence)]
            x += rows("embed_positions", spec.learned_positions, positions, "position")
        return x

    def _positions(self, sequence: ReferenceInput) -> list[int]:
        if (padding := self.encoding.padding_token) is None:
            return [sequence.left_padding + index for index in range(len(sequence.tokens))]
        counter = count(padding + 1)
        return [padding if token == padding else next(counter) for token in sequence.tokens]


@dataclass(frozen=True)
class SpeechReference:
    """An encoder of spectrograms, as a function of its inputs by name."""

    spec: EncoderSpec
    weights: Weights

    def __call__(self, input_features: Array) -> dict[str, Array]:
        return {Role.HIDDEN_STATES: np.array([self._encode(each.T) for each in input_features])}

    def _encode(self, x: Array) -> Array:
        """x is [frames, mel_bins]."""
        spec, weights = self.spec, self.weights
        for name, stride in (("conv1", 1), ("conv2", 2)):
            windows = np.lib.stride_tricks.sliding_window_view(np.pad(x, ((1, 1), (0, 0))), 3, axis=0)[
                ::stride
            ]
            y = linear(
                weights.scope(name), windows.reshape(len(windows), -1), spec.hidden_size, EXACT, bias=True
            )
            x = activate("gelu", y)
        x += weights.take("embed_positions.weight", x.shape).numpy()
        return _states(
            spec, weights, x, Stack([ReferenceInput(x)], replace(EXACT, records_steps=False)), EXACT
        )


def _states(spec: EncoderSpec, weights: Weights, x: Array, stack: Stack, arithmetic: Arithmetic) -> Array:
    """The hidden states of embedded tokens."""

    def normed(name: str, x: Array, is_there: bool) -> Array:
        x = arithmetic.round(x)
        return norm(spec.norm, weights.scope(name), x, arithmetic) if is_there else x

    before, after = spec.pre_norm, not spec.pre_norm
    x = stack.recorded(None, "embedding", normed("embedding_norm", x, spec.embedding_norm))
    for layer, attention in enumerate(spec.layers):
        scope = f"layers.{layer}."
        y = normed(f"{scope}input_layernorm", x, before and (layer > 0 or not spec.embedding_norm))
        x = x + stack.attend(attention, weights.scope(f"{scope}self_attn"), y, layer)
        y = normed(f"{scope}post_attention_layernorm", x, True)
        z = stack.recorded(layer, "mlp", mlp(spec.mlp, weights.scope(f"{scope}mlp"), y, arithmetic))
        x = normed(f"{scope}post_mlp_layernorm", (x if before else y) + z, after)
    return normed("norm", x, before)


def _classify(
    spec: ClassifierSpec, labels: int, weights: Weights, x: Array, stack: Stack, arithmetic: Arithmetic
) -> Array:
    """[tokens, labels]. A text's logits stand at each of its tokens."""
    if spec.over != "each":
        texts = zip(unstack(x, stack.lengths), stack.sequences, strict=True)
        x = np.array([_pooled(spec, states, each.tokens) for states, each in texts])
    if spec.activation:
        x = linear(weights.scope("pooler"), x, x.shape[1], arithmetic, bias=spec.pooler_bias)
        x = np.tanh(x) if spec.activation == "tanh" else activate(spec.activation, x)
    if spec.norm:
        x = norm(spec.norm, weights.scope("pooler_norm"), x, arithmetic)
    logits = linear(weights.scope("classifier"), x, labels, arithmetic, bias=spec.bias)
    return logits if spec.over == "each" else logits.repeat(stack.lengths, axis=0)


def _pooled(spec: ClassifierSpec, states: Array, ids: Array) -> Array:
    last = max((place for place, token in enumerate(ids) if token != spec.skipped_token), default=0)
    return np.asarray(states.mean(axis=0) if spec.over == "mean" else states[last * (spec.over == "last")])
