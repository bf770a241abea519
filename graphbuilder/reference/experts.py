"""The reference's mixture of experts."""

from dataclasses import replace
from functools import partial

import numpy as np

from graphbuilder.core.weights import Weights
from graphbuilder.reference.dense import affine, gated, linear, mlp, sigmoid
from graphbuilder.reference.interface import Arithmetic, Array, Routing
from graphbuilder.specs.models import ExpertsSpec


def experts(
    spec: ExpertsSpec, weights: Weights, x: Array, arithmetic: Arithmetic, layer: int
) -> tuple[Array, Routing]:
    """The mixture's result, and what its router decided."""
    scores, merits = _scores(spec, weights.scope("router"), x, arithmetic)
    routing = Routing(merits, _best(spec, merits), partial(_best, spec))
    chosen = routing.nudged(arithmetic.router_nudges.get((layer, "experts"), 0))
    shares = spec.scale * scores / ((scores * chosen).sum(axis=1, keepdims=True) if spec.normalize else 1)
    y = np.zeros_like(x)
    for expert in np.flatnonzero(chosen.any(axis=0)).tolist():
        tokens = chosen[:, expert]
        result = _expert(spec, weights.scope("experts"), expert, x[tokens], arithmetic)
        y[tokens] += shares[tokens, expert, None] * result
    if spec.shared_size:
        shared = mlp(
            spec.mlp.replace(inner_size=spec.shared_size), weights.scope("shared_experts"), x, arithmetic
        )
        y += shared * (
            sigmoid(linear(weights.scope("shared_expert_gate"), x, 1, arithmetic)) if spec.shared_gate else 1
        )
    return arithmetic.round(y), replace(routing, chosen=chosen)


def _scores(spec: ExpertsSpec, router: Weights, x: Array, arithmetic: Arithmetic) -> tuple[Array, Array]:
    """Each expert's score, and the merit by which it is chosen. Both are [tokens, experts]."""
    logits = linear(router, x, spec.count, arithmetic, bias=spec.router_bias)
    if spec.scoring == "softmax":
        odds = np.exp(logits - logits.max(axis=1, keepdims=True))
        return odds / odds.sum(axis=1, keepdims=True), logits
    scores = np.exp(-np.logaddexp(0, -logits))
    return scores, scores + router.take("choice_bias", (spec.count,)).numpy()


def _best(spec: ExpertsSpec, merits: Array) -> Array:
    """A mask of each token's best experts, within its best groups."""
    tokens, groups = np.arange(len(merits))[:, None], merits.reshape(len(merits), spec.groups, -1).copy()
    ranked = np.argsort(-np.sort(groups, axis=2)[..., -2:].sum(axis=2), axis=1)
    groups[tokens, ranked[:, spec.chosen_groups :]] = -np.inf
    chosen = np.zeros(merits.shape, bool)
    chosen[tokens, np.argsort(-groups.reshape(merits.shape), axis=1, kind="stable")[:, : spec.chosen]] = True
    return chosen


def _expert(spec: ExpertsSpec, weights: Weights, index: int, x: Array, arithmetic: Arithmetic) -> Array:
    def project(name: str, x: Array, size: int) -> Array:
        rows, height = range(index * size, (index + 1) * size), spec.count * size
        bias = weights.take(f"{name}.bias", (height,)).rows(rows) if spec.mlp.bias else None
        return affine(x, weights.take(f"{name}.weight", (height, x.shape[1])).rows(rows), bias, arithmetic)

    both = project("gate_up_proj", x, 2 * spec.mlp.inner_size)
    inner = gated(spec.mlp.activation, spec.clamped, both[:, 0::2], both[:, 1::2], arithmetic)
    return project("down_proj", arithmetic.round(inner), spec.mlp.hidden_size)
