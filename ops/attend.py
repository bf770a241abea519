"""Scaled dot-product attention: checks the operands, and hands them to the fastest lowering that fits."""

from graphbuilder.core.annotations import Lowering
from graphbuilder.ops.caches import KVCache
from graphbuilder.ops.checks import fixed, mixed_axis, require, require_type
from graphbuilder.ops.lowerings import folded, group_query, multi_head, primitive, standard
from graphbuilder.ops.lowerings.problem import Problem
from graphbuilder.ops.masks import Mask
from graphbuilder.ops.rotation import RotaryTable, check_table
from graphbuilder.tracing.tensor import Tensor

# Fastest first. Each has NAME, WHY, `declines(problem)` and `lower(problem)`; the last declines nothing.
_LOWERINGS = (folded, group_query, multi_head, standard, primitive)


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
) -> Tensor:
    """Attention over [batch, heads, seq, head_dim]. Query head `i` reads KV head `i // group`.

    `rotary` turns q and k first. With a `cache`, k and v are the step's new ones: they are written to it,
    and the queries follow the cached tokens and see them too.
    """
    problem = _problem(q, k, v, mask, scale, softcap, rotary, cache)
    declined: dict[str, str] = {}
    for lowering in _LOWERINGS:
        if (reason := lowering.declines(problem)) is None:
            break
        declined[lowering.NAME] = reason
    graph = problem.graph
    graph.model.lowerings.append(
        Lowering(layer=graph.path, chosen=lowering.NAME, why=lowering.WHY, declined=declined)
    )
    with graph.model.mixing_tokens():
        result: Tensor = lowering.lower(problem)
    return result


def attention_and_scores(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Mask | None = None,
    *,
    scale: float | None = None,
    softcap: float | None = None,
    rotary: RotaryTable | None = None,
    cache: KVCache | None = None,
    stage: primitive.Stage = "probabilities",
) -> tuple[Tensor, Tensor]:
    """`attention`, and its scores [batch, heads, queries, keys] at one stage on their way.

    The stages are "scaled", "capped", "masked" and "probabilities".
    """
    problem = _problem(q, k, v, mask, scale, softcap, rotary, cache)
    require("attention", stage in primitive.STAGES, f"the stage {stage!r} is not in {primitive.STAGES}", q)
    declined = {lowering.NAME: "the scores are an output" for lowering in _LOWERINGS[:-1]}
    graph = problem.graph
    graph.model.lowerings.append(
        Lowering(layer=graph.path, chosen=primitive.NAME, why=primitive.WHY, declined=declined)
    )
    with graph.model.mixing_tokens():
        return primitive.lower_with_scores(problem, stage)


def check_operands(op: str, q: Tensor, k: Tensor, v: Tensor) -> None:
    for x in (q, k, v):
        require_type(op, x, rank=4)
    heads, kv_heads = fixed(op, q, 1), fixed(op, k, 1)
    for holds, problem in (
        (q.shape[0] == k.shape[0], "q and k must have the same batch"),
        (fixed(op, q, 3) == k.shape[3], "q and k must have the same head size"),
        (k.shape[:3] == v.shape[:3], "k and v may differ only in head size"),
        (kv_heads > 0 and heads % kv_heads == 0, f"{heads} query heads do not divide by {kv_heads} KV heads"),
    ):
        require(op, holds, problem, q, k, v)


def _problem(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Mask | None,
    scale: float | None,
    softcap: float | None,
    rotary: RotaryTable | None,
    cache: KVCache | None,
) -> Problem:
    check_operands("attention", q, k, v)
    mask = Mask() if mask is None else mask
    require("attention", isinstance(mask, Mask), "the mask must be an ops.Mask, such as Mask(dense=...)", q)
    mask.check(q, k.shape[2] if cache is None else cache.keys.shape[2])
    require("attention", softcap is None or softcap > 0, "softcap must be above 0", q)
    if rotary:
        check_table("attention", q, rotary)
        fits = q.shape[2] == k.shape[2] and mask.query_offset is None
        require("attention", fits, "rotary needs q and k at the same positions; use ops.rotary on each", q, k)
    if cache is None:
        mixed_axis("attention", k, 2)
    else:
        cache.check_whole_step(k)
        fits = all(x.shape[:2] + x.shape[3:] == cache.keys.shape[:2] + cache.keys.shape[3:] for x in (k, v))
        require("attention", fits, "k and v do not fit the cache", k, v, cache.keys)
        require("attention", mask.key_lengths is None, "a cache's step already gives the key lengths", q)
    scale = fixed("attention", q, 3) ** -0.5 if scale is None else float(scale)
    return Problem(q, k, v, mask, scale, softcap, rotary, cache)
