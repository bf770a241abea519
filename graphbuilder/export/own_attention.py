"""Holds a user's `attention=` on the build's mesh to the same layer on one rank.

A folder cannot hold that function, so `verify` could not do this later.
"""

from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np

from graphbuilder.core.options import Options
from graphbuilder.core.weights import Floats, Weights
from graphbuilder.layers import Tokens
from graphbuilder.layers.decoder import MakeAttention
from graphbuilder.models import Definition
from graphbuilder.models.custom import Block
from graphbuilder.reference.token_inputs import sample_token_input
from graphbuilder.specs.layers import AttentionSpec
from graphbuilder.tracing.tensor import Tensor
from graphbuilder.util.errors import GraphError

_TOKENS, _TOLERANCE = 19, 1e-3
Compile = Callable[[Definition, Options, Path], Path]


class OwnAttention:
    """A user's function that makes attention layers, and the layers that it has been asked for."""

    def __init__(self, make: MakeAttention) -> None:
        self._make = make
        self._layers: dict[str, tuple[AttentionSpec, Weights]] = {}

    def __call__(self, spec: AttentionSpec, weights: Weights) -> Callable[[Tensor, Tokens], Tensor]:
        self._layers.setdefault(f"{spec.causal}:{weights.path}", (spec, weights))
        return self._make(spec, weights)

    def check_sharding(self, model: Definition, options: Options, compile_model: Compile) -> None:
        """Raises GraphError if any layer gives another result on these ranks than on one."""
        sharded = Options(tp=options.tp, ulysses=options.ulysses, ring=options.ring, patch=options.patch)
        for spec, weights in list(self._layers.values()) if sharded.ranks > 1 else ():
            layer = self._alone(spec, weights)
            layer = replace(
                layer, signature=layer.signature.replace(token_inputs=model.signature.token_inputs)
            )
            whole, split = (_output(layer, each, compile_model) for each in (Options(), sharded))
            if not (error := np.abs(split - whole).max() / (np.abs(whole).max() or 1)) <= _TOLERANCE:
                raise GraphError(
                    f"your attention in {weights.path} is off by {error:.2g} on {sharded.ranks} ranks, "
                    "against its result on one. Each rank has only its own heads and tokens, so whatever "
                    "mixes those needs a collective"
                )

    def _alone(self, spec: AttentionSpec, weights: Weights) -> Definition:
        def forward(own: Weights, x: Tensor, tokens: Tokens, _: object) -> Tensor:
            return self._make(spec, own.scope(weights.path))(x, tokens)

        entries = {
            name: weight for name, weight in weights.entries.items() if name.startswith(f"{weights.path}.")
        }
        return Block(
            forward, spec.hidden_size, entries, causal=spec.causal, max_length=spec.max_length
        ).define()


def _output(layer: Definition, options: Options, compile_model: Compile) -> Floats:
    """The layer's results for a prompt, and if it is causal, for one more token."""
    from graphbuilder.runtime.model import load

    signature = layer.signature
    count = min(_TOKENS, signature.max_length)
    x = np.random.default_rng(0).standard_normal((1, count, signature.width or 0), np.float32)
    values = {name: sample_token_input(dtype, count)[None] for name, dtype in signature.token_inputs.items()}
    steps = [slice(-1), slice(-1, None)] if signature.causal and count > 1 else [slice(None)]
    with (
        TemporaryDirectory() as scratch,
        load(compile_model(layer, options, Path(scratch)), kernels="stock") as model,
    ):
        state, outputs = model.start(), []
        for step in steps:
            given: dict[str, Any] = {name: row[:, step] for name, row in values.items()}
            outputs.append(state.feed(x[:, step], **given))
    return np.concatenate(outputs, axis=1)
