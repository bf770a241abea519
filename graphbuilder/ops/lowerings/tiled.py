"""Attention with a score_mod, a mask_mod, sinks or chosen keys, a tile of queries at a time."""

from graphbuilder.core.target import Capability
from graphbuilder.ops.arithmetic import cast
from graphbuilder.ops.lowerings.problem import Problem
from graphbuilder.ops.partial import Keys, finished, partial_attention
from graphbuilder.ops.shapes import arange, expand, unsqueeze
from graphbuilder.tracing.tensor import Tensor

NAME = "tiled"
WHY = "the scores are computed and changed a tile of queries at a time, so they never exist whole"


def declines(problem: Problem) -> str | None:
    if not problem.changes_scores:
        return "the scores need no changing"
    if not problem.graph.target.has(Capability.CONTROL_FLOW):
        return "the target has no loops"
    if problem.mask.dense is not None:
        return "a dense mask is as large as the scores anyway"
    return None


def lower(problem: Problem) -> Tensor:
    plain, step = problem.plain(), problem.cache.step if problem.cache else None
    batch, mask = plain.q.shape[0], plain.mask
    queries, keys = (expand(at, (batch, at.shape[1])) for at in plain.positions())
    lengths = step.past + step.lengths if step else mask.key_lengths
    real = keys >= 0 if lengths is None else expand(arange(keys.shape[1]) < unsqueeze(lengths, 1), keys.shape)
    partial = partial_attention(
        plain.q,
        queries,
        Keys(plain.k, plain.v, keys, real, plain.chosen_slots()),
        reach=mask.reach,
        scale=plain.scale,
        softcap=plain.softcap,
        lead=0 if mask.causal and mask.query_offset is None else None,
        mods=plain.mods,
    )
    return cast(finished(partial, plain.sinks), problem.q.dtype)
