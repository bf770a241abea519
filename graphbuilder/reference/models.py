"""The references of whole models: a decoder, a lone attention layer, and a function that a user wrote."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike

from graphbuilder.core.specs import AttentionSpec, DecoderSpec
from graphbuilder.core.weights import Weights
from graphbuilder.reference.attention import attention
from graphbuilder.reference.dense import linear, look_up, mlp, norm, unstack
from graphbuilder.reference.interface import Arithmetic, Array, Expected, Passage


@dataclass(frozen=True)
class DecoderReference:
    spec: DecoderSpec
    is_opaque = False

    @property
    def cached_layers(self) -> Sequence[AttentionSpec]:
        return self.spec.layers

    @property
    def norm_epsilons(self) -> Collection[float]:
        return {self.spec.norm.eps, *(layer.qk_norm_eps for layer in self.spec.layers if layer.qk_norm)}

    def run(
        self, weights: Weights, passages: Sequence[Passage], arithmetic: Arithmetic, *, inside: bool = True
    ) -> list[Expected]:
        spec, lengths = self.spec, [len(passage.tokens) for passage in passages]
        insides: list[dict[tuple[int | None, str], Array]] = [{} for _ in passages]

        def record(layer: int | None, step: str, parts: Sequence[Array]) -> None:
            for steps, part in zip(insides, parts, strict=True) if inside else ():
                steps[layer, step] = part

        x = self._embed(weights, passages, arithmetic)
        record(None, "embedding", unstack(x, lengths))
        for layer, layer_spec in enumerate(spec.layers):
            scope = weights.scope(f"layers.{layer}").scope
            normed = unstack(norm(spec.norm, scope("input_layernorm"), x, arithmetic), lengths)
            attended = attention(layer_spec, scope("self_attn"), normed, passages, arithmetic, layer)
            for step in attended[0]:
                record(layer, step, [steps[step] for steps in attended])
            x = arithmetic.round(x + np.concatenate([steps["output"] for steps in attended]))
            y = mlp(
                spec.mlp,
                scope("mlp"),
                norm(spec.norm, scope("post_attention_layernorm"), x, arithmetic),
                arithmetic,
            )
            record(layer, "mlp", unstack(y, lengths))
            x = arithmetic.round(x + y)

        if spec.final_norm:
            x = norm(spec.norm, weights.scope("norm"), x, arithmetic)
        # A graph may store a tied head apart from its embedding, and round the two differently.
        head = weights.scope("lm_head" if "lm_head.weight" in weights.entries else "embed_tokens")
        logits = unstack(linear(head, x, spec.vocab_size, arithmetic), lengths)
        return [Expected(*each) for each in zip(logits, (p.start for p in passages), insides, strict=True)]

    def _embed(self, weights: Weights, passages: Sequence[Passage], arithmetic: Arithmetic) -> Array:
        spec = self.spec
        table = weights.take("embed_tokens.weight", (spec.vocab_size, spec.hidden_size))
        x = look_up(
            table, [token for passage in passages for token in passage.tokens], "token id", arithmetic
        )
        if spec.learned_positions:
            positions = [passage.start + i for passage in passages for i in range(len(passage.tokens))]
            table = weights.take("embed_positions.weight", (spec.learned_positions, spec.hidden_size))
            x += look_up(table, positions, "position", arithmetic)
        return arithmetic.round(x)


@dataclass(frozen=True)
class AttentionReference:
    spec: AttentionSpec
    is_opaque = False

    @property
    def cached_layers(self) -> Sequence[AttentionSpec]:
        return [self.spec] if self.spec.causal else []

    @property
    def norm_epsilons(self) -> Collection[float]:
        return [self.spec.qk_norm_eps] if self.spec.qk_norm else []

    def run(
        self, weights: Weights, passages: Sequence[Passage], arithmetic: Arithmetic, *, inside: bool = True
    ) -> list[Expected]:
        results = attention(
            self.spec, weights, [arithmetic.round(p.tokens) for p in passages], passages, arithmetic
        )
        return [
            Expected(steps["output"], passage.start, {(0, step): values for step, values in steps.items()})
            for steps, passage in zip(results, passages, strict=True)
        ]


@dataclass(frozen=True)
class FunctionReference:
    """`function(tokens)` gives one whole sequence's outputs. With cross attention it gets the context too."""

    function: Callable[..., ArrayLike]
    is_opaque = True
    cached_layers = norm_epsilons = ()

    def run(
        self, weights: Weights, passages: Sequence[Passage], arithmetic: Arithmetic, *, inside: bool = True
    ) -> list[Expected]:
        calls = [[p.tokens.copy()] + ([] if p.context is None else [p.context.copy()]) for p in passages]
        return [Expected(np.asarray(self.function(*arguments), np.float64)) for arguments in calls]
