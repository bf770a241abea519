"""Attention from MatMul and Softmax. It takes every problem."""

import math
from typing import Literal, get_args

from graphbuilder.core.dims import product
from graphbuilder.core.dtypes import FLOAT32
from graphbuilder.core.target import Capability
from graphbuilder.ops.arithmetic import cast, log, matmul, reduce_max, softmax, tanh, where
from graphbuilder.ops.lowerings.problem import Problem
from graphbuilder.ops.masks import only_chosen
from graphbuilder.ops.mods import share_beside_sinks
from graphbuilder.ops.shapes import reshape, unsqueeze
from graphbuilder.tracing.tensor import Tensor

NAME = "primitive"
WHY = "MatMul and Softmax take every case"
Stage = Literal["scaled", "capped", "masked", "probabilities"]
STAGES = get_args(Stage)


def declines(problem: Problem) -> str | None:
    return None


def lower(problem: Problem) -> Tensor:
    return lower_with_scores(problem, "probabilities")[0]


def lower_with_scores(problem: Problem, stage: Stage) -> tuple[Tensor, Tensor]:
    plain = problem.plain()
    scaled = cast(grouped_matmul(plain.q, plain.k, transpose_b=True, scale=plain.scale), FLOAT32)
    capped = cap(scaled, plain.softcap)
    bias = plain.mask.bias(plain.q.shape[2], plain.k.shape[2])
    masked = capped if bias is None else capped + bias
    if plain.mods:
        masked = bias = _with_mods(plain, capped, bias)
    if (slots := plain.chosen_slots()) is not None:
        masked = bias = only_chosen(masked, slots, -math.inf)
    probabilities = softmax(masked)
    if plain.sinks is not None:
        probabilities = probabilities * share_beside_sinks(log_sum_exp(masked, probabilities), plain.sinks)
    if bias is not None:
        probabilities = where(sees_a_key(bias), probabilities, 0)
    output = cast(weighted_values(probabilities, plain.v), plain.v.dtype)
    scores = (scaled, capped, masked, probabilities)[STAGES.index(stage)]
    return cast(output, problem.q.dtype), cast(scores, problem.q.dtype)


def _with_mods(plain: Problem, scores: Tensor, bias: Tensor | None) -> Tensor:
    """The scores after the mods. A hidden key's is replaced, since a score_mod may make it NaN."""
    (queries, keys), mods = plain.positions(), plain.mods
    places = mods.heads(scores), unsqueeze(queries, 1, 3), unsqueeze(keys, 1, 2)
    visible = mods.narrowed(places[2] >= 0 if bias is None else bias > -math.inf, scores.shape, *places)
    return where(visible, mods.scores(scores, *places) + (0 if bias is None else bias), -math.inf)


def log_sum_exp(scores: Tensor, probabilities: Tensor) -> Tensor:
    """The scores' log-sum-exp, found from the largest probability to spare a second pass of exp."""
    return reduce_max(scores) - log(reduce_max(probabilities))


def grouped_matmul(a: Tensor, b: Tensor, *, transpose_b: bool = False, scale: float = 1.0) -> Tensor:
    """Each head of `a` times its KV head of `b`. A group's heads become rows, so `b` is never repeated."""
    batch, heads, rows, width = a.shape
    folded = reshape(a, (batch, b.shape[1], product([int(heads) // int(b.shape[1]), rows]), width))
    result = matmul(folded, b, transpose_b=transpose_b, scale=scale)
    return reshape(result, (batch, heads, rows, result.shape[3]))


def weighted_values(probabilities: Tensor, v: Tensor) -> Tensor:
    """Each query's sum over the values. Added up in half precision, a long one would lose its small terms."""
    dtype = v.dtype if v.graph.target.has(Capability.WIDE_SUMS) else FLOAT32
    return grouped_matmul(cast(probabilities, dtype), cast(v, dtype))


def cap(scores: Tensor, softcap: float | None) -> Tensor:
    return tanh(scores / softcap) * softcap if softcap else scores


def sees_a_key(bias: Tensor) -> Tensor:
    return reduce_max(bias) > -math.inf
