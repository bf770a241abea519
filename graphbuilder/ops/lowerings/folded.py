"""One-token decode with each group's query heads folded into rows of one head.

GroupQueryAttention reads a KV head once for each of its query heads. Folded, it is read once. An If sends
longer steps to GroupQueryAttention, so both share one graph and one copy of the weights.
"""

from dataclasses import replace

from graphbuilder.core.dtypes import FLOAT32
from graphbuilder.core.regions import Kind
from graphbuilder.core.target import Capability
from graphbuilder.ops.arithmetic import matmul, softmax, where
from graphbuilder.ops.control import branch
from graphbuilder.ops.lowerings import group_query
from graphbuilder.ops.lowerings.primitive import cap
from graphbuilder.ops.lowerings.problem import Problem
from graphbuilder.ops.rope import rotary
from graphbuilder.ops.shapes import arange, concat, merge_heads, reshape, size, split, split_heads, unsqueeze
from graphbuilder.tracing.graph import current_graph
from graphbuilder.tracing.tensor import Tensor

NAME = "folded"
WHY = "decode reads each KV head once for its whole group; longer steps use GroupQueryAttention"
# The cost rule. Folding saves (group - 1) reads of the cache, and costs a branch, ten small nodes and a
# slower kind of matmul. Smaller groups gain only where the heads are so many that a whole model's cache lies
# in memory.
MIN_GROUP = 6
MIN_GROUP_IF_WIDE, WIDE = 4, 1024


def declines(problem: Problem) -> str | None:
    if reason := group_query.declines(problem):
        return reason
    assert problem.cache is not None
    if problem.graph.target.has(Capability.SHARED_KV_READS):
        return "GPU kernels already share a KV head within a group"
    if {problem.q.dtype, problem.cache.dtype} != {FLOAT32}:
        return "the CPU's matmul is fast only in float32"
    if problem.cache.step.grows_to:
        return "it reads the whole cache, and other runtimes allocate a growing cache at full length"
    if problem.mask.window is not None:
        return "it reads the whole cache, and a window needs only its end"
    if problem.sinks is not None:
        return "it has no sinks"
    if problem.cache.scales:
        return "GroupQueryAttention reads an int8 cache without decoding all of it first"
    least = MIN_GROUP_IF_WIDE if problem.heads * problem.head_dim >= WIDE else MIN_GROUP
    if problem.heads // problem.kv_heads < least:
        return f"groups of fewer than {least} query heads gain less than the branch costs"
    return None


def lower(problem: Problem) -> Tensor:
    cache, heads, kv_heads = problem.cache, problem.heads, problem.kv_heads
    assert cache is not None
    step, (batch, _, seq, head_dim) = cache.step, problem.q.shape
    packed = concat([merge_heads(x) for x in (problem.q, problem.k, problem.v)])
    # Made outside the branches, once for all layers.
    bias = problem.cached_mask().bias(1, cache.capacity)
    positions = step.token_positions(1)
    real = unsqueeze(arange(seq) < unsqueeze(step.lengths, 1), 2)
    assert bias is not None

    def decode() -> list[Tensor]:
        token = packed.graph.emit(
            "Reshape",
            [packed, packed.graph.constant([0, -1, 1, int(head_dim)])],
            FLOAT32,
            (batch, heads + 2 * kv_heads, 1, head_dim),
        )
        if problem.rotary:
            qk, v = split(token, [heads + kv_heads, kv_heads], axis=1)
            q, k = split(rotary(qk, positions, problem.rotary), [heads, kv_heads], axis=1)
        else:
            q, k, v = split(token, [heads, kv_heads, kv_heads], axis=1)
        keys, values = cache.written(k, v)
        rows = reshape(q, (batch, kv_heads, -1, head_dim))
        scores = cap(matmul(rows, keys, transpose_b=True, scale=problem.scale), problem.softcap)
        return [reshape(matmul(softmax(scores + bias), values), (batch, 1, -1)), keys, values]

    def longer() -> list[Tensor]:
        # Decode reads past each row's end, where a NaN from padding would outlive the mask.
        zeroed = where(real, packed, 0)
        current_graph().region(
            Kind.ZEROED_PADDING, zeroed, {"x": packed, "lengths": step.lengths}, {"real": real}
        )
        parts = split(zeroed, [int(head_dim) * n for n in (heads, kv_heads, kv_heads)])
        q, k, v = map(split_heads, parts, (heads, kv_heads, kv_heads))
        return group_query.emit(replace(problem, q=q, k=k, v=v))

    output, *present = branch(size(seq) <= 1, decode, longer)
    cache.commit(*present)
    return split_heads(output, heads)
