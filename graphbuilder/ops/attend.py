"""Scaled dot-product attention: checks the operands, and hands them to the fastest lowering that fits."""

from typing import Any

from graphbuilder.core.dtypes import FLOAT32
from graphbuilder.ops.arithmetic import cast
from graphbuilder.ops.caches import KVCache
from graphbuilder.ops.checks import fixed, mixed_axis, require, require_type, require_whole_length
from graphbuilder.ops.lowerings import folded, group_query, multi_head, primitive, standard, tiled
from graphbuilder.ops.lowerings.primitive import Stage
from graphbuilder.ops.lowerings.problem import Problem, check_operands
from graphbuilder.ops.masks import Mask
from graphbuilder.ops.mods import Mods
from graphbuilder.ops.rope import RotaryTable, check_table
from graphbuilder.tracing.model_scope import MaskMod, ScoreMod
from graphbuilder.tracing.tensor import Tensor

# Fastest first. Each has NAME, WHY, `declines(problem)` and `lower(problem)`; the last declines nothing.
_LOWERINGS = (folded, group_query, multi_head, standard, tiled, primitive)


def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Mask | None = None,
    *,
    scale: float | None = None,
    softcap: float | None = None,
    rotary: RotaryTable | None = None,
    cache: KVCache | None = None,
    score_mod: ScoreMod | None = None,
    mask_mod: MaskMod | None = None,
    sinks: Tensor | None = None,
    first_head: int = 0,
) -> Tensor:
    """Attention over [batch, heads, seq, head_dim]. Query head `i` reads KV head `i // group`.

    `rotary` turns q and k first. With a `cache`, k and v are the step's new ones: they are written to it,
    and the queries follow the cached tokens and see them too.

    `score_mod(score, head, query, key)` changes each scaled and capped score, and `mask_mod(head, query,
    key)` hides more keys. Heads are numbered from `first_head`. `sinks` [heads] each join their head's
    softmax as one more score, which has no value.
    """
    problem = _problem(q, k, v, mask, scale, softcap, rotary, cache, score_mod, mask_mod, sinks, first_head)
    declined: dict[str, str] = {}
    for lowering in _LOWERINGS:
        lacks_choice = problem.mask.chosen is not None and lowering not in (tiled, primitive)
        if (reason := "the keys are chosen" if lacks_choice else lowering.declines(problem)) is None:
            break
        declined[lowering.NAME] = reason
    problem.record(lowering.NAME, lowering.WHY, declined)
    with problem.graph.mixing_tokens():
        result: Tensor = lowering.lower(problem)
    return result


def attention_and_scores(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Mask | None = None,
    *,
    stage: Stage = "probabilities",
    **options: Any,
) -> tuple[Tensor, Tensor]:
    """Gives the result of `attention` with its `options`, and the scores [batch, heads, queries, keys].

    Their `stage` is "scaled", "capped", "masked" or "probabilities".
    """
    problem = _problem(q, k, v, mask, **options)
    require("attention", stage in primitive.STAGES, f"the stage {stage!r} is not in {primitive.STAGES}", q)
    declined = {lowering.NAME: "the scores are an output" for lowering in _LOWERINGS[:-1]}
    problem.record(primitive.NAME, primitive.WHY, declined)
    with problem.graph.mixing_tokens():
        return primitive.lower_with_scores(problem, stage)


def _problem(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Mask | None,
    scale: float | None = None,
    softcap: float | None = None,
    rotary: RotaryTable | None = None,
    cache: KVCache | None = None,
    score_mod: ScoreMod | None = None,
    mask_mod: MaskMod | None = None,
    sinks: Tensor | None = None,
    first_head: int = 0,
) -> Problem:
    check_operands("attention", q, k, v)
    mods = Mods(score_mod, mask_mod, first_head)
    mask = Mask() if mask is None else mask
    require("attention", isinstance(mask, Mask), "the mask must be an ops.Mask, such as Mask(dense=...)", q)
    mask.check(q, k.shape[2] if cache is None else cache.keys.shape[2], k.shape[1])
    require("attention", softcap is None or softcap > 0, "softcap must be above 0", q)
    if rotary:
        check_table("attention", q, rotary)
        fits = q.shape[2] == k.shape[2] and mask.query_offset is None
        require("attention", fits, "rotary needs q and k at the same positions; use ops.rotary on each", q, k)
    if cache is None:
        mixed_axis("attention", k, 2)
        if (mods or mask.reach != (None, None)) and mask.query_offset is None:
            require_whole_length("attention", q.shape[2])
    else:
        cache.check_whole_step(k)
        pairs = ((k.shape, cache.keys.shape), (v.shape, cache.values.shape))
        fits = all(new[:2] + new[3:] == held[:2] + held[3:] for new, held in pairs)
        require("attention", fits, "k and v do not fit the cache", k, v, cache.keys)
        require("attention", mask.key_lengths is None, "a cache's step already gives the key lengths", q)
    scale = fixed("attention", q, 3) ** -0.5 if scale is None else float(scale)
    if sinks is not None:
        require_type("attention", sinks)
        require("attention", sinks.shape == q.shape[1:2], "there must be one sink for each head", q, sinks)
        sinks = cast(sinks, FLOAT32)
    return Problem(q, k, v, mask, scale, softcap, rotary, cache, mods, sinks)
