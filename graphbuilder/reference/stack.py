"""Runs layers on all sequences' tokens at once, for the references of decoders and encoders."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from graphbuilder.core.weights import Weights
from graphbuilder.reference.attention import attention
from graphbuilder.reference.choice import Choice
from graphbuilder.reference.dense import unstack
from graphbuilder.reference.heads import Projected
from graphbuilder.reference.interface import Arithmetic, Array, Expected, ReferenceInput, Router, Routing
from graphbuilder.reference.recurrent import linear_attention, short_conv
from graphbuilder.specs.layers import AttentionSpec, IndexerSpec
from graphbuilder.specs.recurrent import LinearAttentionSpec, ShortConvSpec


class Stack:
    """Several sequences' tokens, stacked, and a record of each step's results for each sequence."""

    def __init__(self, sequences: Sequence[ReferenceInput], arithmetic: Arithmetic) -> None:
        self.sequences, self._arithmetic, self._records = sequences, arithmetic, arithmetic.records_steps
        self.lengths = [len(sequence.tokens) for sequence in sequences]
        self.tokens = [token for sequence in sequences for token in sequence.tokens]
        self._insides: list[dict[tuple[int | None, str], Array]] = [{} for _ in sequences]
        self._projections: dict[int, list[Projected]] = {}
        self._routings: list[dict[Router, Routing]] = [{} for _ in sequences]
        self._choice_errors: list[dict[int, Array]] = [{} for _ in sequences]
        # Each sequence's keys, as the last indexer chose them.
        self._chosen: list[Array] = []

    def attend(
        self, spec: AttentionSpec, weights: Weights, x: Array, layer: int, kv_layer: int | None = None
    ) -> Array:
        """With a `kv_layer`, it reads that layer's keys and values, or keeps its own if it is that layer."""
        inputs, kept = unstack(x, self.lengths), None if kv_layer is None else self._projections
        source = layer if kv_layer is None else kv_layer
        if isinstance(spec.indexer, IndexerSpec):
            choices = (Choice.of(spec, weights, row, self._arithmetic) for row in inputs)
            self._chosen = [self._choose(number, layer, choice) for number, choice in enumerate(choices)]
        chosen = self._chosen if spec.indexer else None
        results = attention(spec, weights, inputs, self.sequences, self._arithmetic, source, kept, chosen)
        for inside, steps in zip(self._insides, results, strict=True) if self._records else ():
            inside |= {(layer, step): values for step, values in steps.items()}
        return np.concatenate([steps["output"] for steps in results])

    def _choose(self, number: int, layer: int, choice: Choice) -> Array:
        """The keys that a sequence sees: any that it was given, and else the best."""
        if (given := self.sequences[number].choices.get(layer)) is not None:
            self._choice_errors[number][layer] = choice.errors(given)
            return given
        routing = choice.routing()
        chosen = routing.nudged(self._arithmetic.router_nudges.get((layer, "keys"), 0))
        if self._records:
            self._routings[number][layer, "keys"] = replace(routing, chosen=chosen)
        return choice.visible(chosen)

    def attend_to_context(self, spec: AttentionSpec, weights: Weights, x: Array, layer: int) -> Array:
        results = attention(spec, weights, unstack(x, self.lengths), self.sequences, self._arithmetic)
        return self.recorded(layer, "cross attention", np.concatenate([steps["output"] for steps in results]))

    def mix(self, spec: LinearAttentionSpec | ShortConvSpec, weights: Weights, x: Array, layer: int) -> Array:
        results = [
            short_conv(spec, weights, row, self._arithmetic)
            if isinstance(spec, ShortConvSpec)
            else linear_attention(spec, weights, row, self._arithmetic)
            for row in unstack(x, self.lengths)
        ]
        return self.recorded(layer, "output", np.concatenate(results))

    def recorded(self, layer: int | None, step: str, x: Array) -> Array:
        for inside, part in (
            zip(self._insides, unstack(x, self.lengths), strict=True) if self._records else ()
        ):
            inside[layer, step] = part
        return x

    def record_routing(self, layer: int, routing: Routing) -> None:
        parts = (unstack(array, self.lengths) for array in (routing.merits, routing.chosen))
        for routings, merits, chosen in zip(self._routings, *parts, strict=True):
            routings[layer, "experts"] = Routing(merits, chosen, routing.choose)

    def expected(self, outputs: Array) -> list[Expected]:
        starts = (sequence.start for sequence in self.sequences)
        return list(
            map(
                Expected,
                unstack(outputs, self.lengths),
                starts,
                self._insides,
                self._routings,
                self._choice_errors,
            )
        )
