"""The reference's mixture of experts."""

import numpy as np

from graphbuilder.core.model_specs import ExpertsSpec
from graphbuilder.core.weights import Weights
from graphbuilder.reference.dense import activate, affine, linear, mlp
from graphbuilder.reference.interface import Arithmetic, Array


def experts(spec: ExpertsSpec, weights: Weights, x: Array, arithmetic: Arithmetic) -> Array:
    chosen, shares = _route(spec, weights.scope("router"), x, arithmetic)
    y = np.zeros_like(x)
    for expert in np.unique(chosen).tolist():
        tokens, places = np.nonzero(chosen == expert)
        y[tokens] += shares[tokens, places, None] * _expert(
            spec, weights.scope("experts"), expert, x[tokens], arithmetic
        )
    if spec.shared_size:
        y += mlp(
            spec.mlp.replace(inner_size=spec.shared_size), weights.scope("shared_experts"), x, arithmetic
        )
    return arithmetic.round(y)


def _route(spec: ExpertsSpec, router: Weights, x: Array, arithmetic: Arithmetic) -> tuple[Array, Array]:
    """Each token's experts and their weights, both [tokens, chosen]."""
    logits = linear(router, x, spec.count, arithmetic, bias=spec.router_bias)
    if spec.scoring == "softmax":
        odds = np.exp(logits - logits.max(axis=1, keepdims=True))
        scores, merits = odds / odds.sum(axis=1, keepdims=True), logits
    else:
        scores = np.exp(-np.logaddexp(0, -logits))
        groups = (scores + router.take("choice_bias", (spec.count,)).numpy()).reshape(len(x), spec.groups, -1)
        ranked = np.argsort(-np.sort(groups, axis=2)[..., -2:].sum(axis=2), axis=1)
        groups[np.arange(len(x))[:, None], ranked[:, spec.chosen_groups :]] = -np.inf
        merits = groups.reshape(len(x), -1)
    chosen = np.argsort(-merits, axis=1, kind="stable")[:, : spec.chosen]
    shares = np.take_along_axis(scores, chosen, axis=1)
    return chosen, spec.scale * shares / (shares.sum(axis=1, keepdims=True) if spec.normalize else 1)


def _expert(spec: ExpertsSpec, weights: Weights, index: int, x: Array, arithmetic: Arithmetic) -> Array:
    def project(name: str, x: Array, size: int) -> Array:
        rows, height = range(index * size, (index + 1) * size), spec.count * size
        bias = weights.take(f"{name}.bias", (height,)).rows(rows) if spec.mlp.bias else None
        return affine(x, weights.take(f"{name}.weight", (height, x.shape[1])).rows(rows), bias, arithmetic)

    both = project("gate_up_proj", x, 2 * spec.mlp.inner_size)
    gate, up = both[:, 0::2], both[:, 1::2]
    if clamped := spec.clamped:
        gate = activate("silu", clamped.alpha * gate.clip(max=clamped.limit)) / clamped.alpha
        up = up.clip(-clamped.limit, clamped.limit) + 1
    else:
        gate = activate(spec.mlp.activation, gate)
    return project("down_proj", arithmetic.round(gate * up), spec.mlp.hidden_size)
