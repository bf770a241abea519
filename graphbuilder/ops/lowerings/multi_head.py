"""onnxruntime's MultiHeadAttention, whose unmasked float32 kernel on the CPU works in tiles."""

from dataclasses import replace

from graphbuilder.core.dtypes import FLOAT32
from graphbuilder.core.target import MICROSOFT, Capability
from graphbuilder.ops.arithmetic import reduce_max
from graphbuilder.ops.control import branch
from graphbuilder.ops.lowerings import primitive, standard
from graphbuilder.ops.lowerings.problem import Problem
from graphbuilder.ops.shapes import merge_heads, reshape, size, split_heads
from graphbuilder.tracing.origins import before_split_heads
from graphbuilder.tracing.tensor import Tensor

NAME = "multi_head"
WHY = "MultiHeadAttention never holds the whole score matrix; steps with padding take a later lowering"


def declines(problem: Problem) -> str | None:
    target, mask = problem.graph.target, problem.mask
    if not target.has(Capability.CONTRIB_OPS):
        return "the target allows only standard ops"
    if not target.has(Capability.TILED_MULTI_HEAD) or {problem.q.dtype, problem.k.dtype, problem.v.dtype} != {
        FLOAT32
    }:
        return "its tiled kernel is for float32 on the CPU"
    if problem.cache or mask.reach != (None, None) or mask.dense is not None or problem.softcap:
        return "its tiled kernel takes no cache, mask or softcap"
    if problem.changes_scores:
        return "it has no way to change the scores"
    if problem.heads != problem.kv_heads or problem.v.shape[3] != problem.head_dim:
        return "it needs q, k and v with the same heads"
    return None


def lower(problem: Problem) -> Tensor:
    problem = problem.rotated()

    def unpadded() -> list[Tensor]:
        q = merge_heads(problem.q)
        fresh = all(before_split_heads(x) is not None for x in (problem.k, problem.v))
        k, v = (merge_heads(x) if fresh else x for x in (problem.k, problem.v))
        options = {"num_heads": problem.heads, "scale": problem.scale}
        return [q.graph.emit("MultiHeadAttention", [q, k, v], q.dtype, q.shape, domain=MICROSOFT, **options)]

    def padded() -> list[Tensor]:
        q, k, v = (_split_here(x) for x in (problem.q, problem.k, problem.v))
        lowering = primitive if standard.declines(problem) else standard
        return [merge_heads(lowering.lower(replace(problem, q=q, k=k, v=v)))]

    if (lengths := problem.mask.key_lengths) is None:
        return split_heads(unpadded()[0], problem.heads)
    most_padding = reduce_max(size(problem.k.shape[2]) - lengths)
    (output,) = branch(most_padding <= 0, unpadded, padded)
    return split_heads(output, problem.heads)


def _split_here(x: Tensor) -> Tensor:
    """Transposes heads inside the current branch, so that the other branch does not pay for it."""
    if before_split_heads(x) is None:
        return x
    batch, heads, seq, head_dim = x.shape
    parted = reshape(merge_heads(x), (batch, seq, heads, head_dim))
    return x.graph.emit("Transpose", [parted], x.dtype, x.shape, unique=True, perm=[0, 2, 1, 3])
