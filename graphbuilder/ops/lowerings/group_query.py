"""onnxruntime's GroupQueryAttention: rotary, the cache's write and causal attention in one kernel."""

from collections.abc import Sequence
from typing import Any

from graphbuilder.core.dims import replaced
from graphbuilder.core.dtypes import INT32
from graphbuilder.core.target import MICROSOFT, Capability, Feature
from graphbuilder.ops.arithmetic import cast
from graphbuilder.ops.control import branch
from graphbuilder.ops.lowerings.problem import Problem
from graphbuilder.ops.shapes import merge_heads, size, size_on_device, split_heads
from graphbuilder.tracing.origins import whole_of
from graphbuilder.tracing.tensor import Tensor

NAME = "group_query"
WHY = "GroupQueryAttention does the rotary, the cache's write and attention in one kernel"
_INT8_CACHE: dict[str, Any] = {
    "k_quant_type": "PER_CHANNEL",
    "v_quant_type": "PER_CHANNEL",
    "kv_cache_bit_width": 8,
}


def declines(problem: Problem) -> str | None:
    target, mask, cache = problem.graph.target, problem.mask, problem.cache
    if not target.has(Capability.CONTRIB_OPS):
        return "the target allows only standard ops"
    if cache is None or not mask.causal:
        return "it is for causal attention with a cache"
    if cache.capacity in target.shapes:
        return "a padded step may not fit in a cache of a fixed size"
    if cache.present:
        return "it would write a cache that another attention has written"
    if mask.dense is not None:
        return "a dense mask rules out its fused kernel"
    if problem.mods:
        return "it has no way to change the scores"
    if problem.softcap and not target.has(Capability.GQA_SOFTCAP):
        return "it ignores a soft cap on this target"
    if problem.sinks is not None and not target.has(Feature.GQA_SINKS):
        return "it has no sinks before onnxruntime 1.24"
    if cache.entry.value_dim is not None:
        return "it needs keys and values of their own, and of one size"
    if not problem.whole_step:
        return "the queries are a slice of the step"
    if cache.dtype not in target.cache_dtypes:
        return f"it has no {cache.dtype} kernel on this target"
    if problem.head_dim % 8:
        return f"the head size {problem.head_dim} does not divide by 8"
    if mask.window is not None and not (target.has(Feature.GQA_WINDOW) or cache.step.grows_to):
        return "its window is off by one before onnxruntime 1.24"
    return None


def lower(problem: Problem) -> Tensor:
    cache = problem.cache
    assert cache is not None

    def in_floats() -> list[Tensor]:
        output, *present = emit(problem, cache.decoded(cache.keys, cache.values))
        return [output, *cache.encoded(*present)]

    # The kernel for an int8 cache is the faster one for a single token, and several times slower for a
    # prompt.
    output, *present = (
        branch(size(problem.q.shape[2]) <= 1, lambda: emit(problem), in_floats)
        if cache.scales
        else emit(problem)
    )
    cache.commit(*present)
    return split_heads(output, problem.heads)


def emit(problem: Problem, past: Sequence[Tensor] = ()) -> list[Tensor]:
    """The output with its heads merged, and the new keys and values. `past` stands in for the cache's own."""
    cache, dtype = problem.cache, problem.q.dtype
    assert cache is not None
    step = cache.step
    if not _fuses_rotary(problem):
        problem = problem.rotated()
    parts = [merge_heads(x) for x in (problem.q, problem.k, problem.v)]
    # Where they are slices of one projection, joining them again costs nothing.
    packed = whole_of(parts, 2)
    q, k, v = (
        (cast(x, cache.dtype) for x in parts) if packed is None else (cast(packed, cache.dtype), None, None)
    )
    table, (back, _) = problem.rotary, problem.mask.reach
    target, seq, needs = problem.graph.target, problem.q.shape[2], []
    window = bias = query_lengths = sinks = None
    if problem.sinks is not None:
        sinks = cast(problem.sinks, cache.dtype)
        needs.append(Feature.GQA_SINKS)
    if back is not None and target.has(Feature.GQA_WINDOW):
        window = back + 1
        needs.append(Feature.GQA_WINDOW)
    elif back is not None:
        assert step.grows_to is not None
        hidden = problem.cached_mask().bias(seq, step.grows_to)
        assert hidden is not None
        bias = cast(hidden, cache.dtype)
    if target.has(Feature.GQA_QUERY_LENGTHS):
        ends, query_lengths = step.past + step.lengths, cast(step.lengths, INT32)
        needs.append(Feature.GQA_QUERY_LENGTHS)
    else:
        # Padding passes for real tokens. None of those sees it, and the next step writes over it.
        ends = step.past + size_on_device(seq)
    scales: Sequence[Tensor | None] = cache.scales if cache.scales and not past else [None, None]
    past = past or (cache.keys, cache.values)
    quantized = {} if scales[0] is None else _INT8_CACHE
    present = (past[0].dtype, replaced(cache.keys.shape, 2, cache.capacity))
    output, keys, values = problem.graph.emit_many(
        "GroupQueryAttention",
        [
            *(q, k, v, *past),
            cast(ends - 1, INT32),
            step.total,
            *((table.cos, table.sin) if table else (None, None)),
            # position_ids, attention_bias and head_sink; the cache's scales; and the weights of a Q/K norm.
            *(None, bias, sinks),
            *scales,
            *(None, None),
            query_lengths,
        ],
        [(cache.dtype, parts[0].shape), present, present],
        domain=MICROSOFT,
        num_heads=problem.heads,
        kv_num_heads=problem.kv_heads,
        scale=problem.scale,
        softcap=problem.softcap and float(problem.softcap),
        local_window_size=window,
        needs=needs,
        **quantized,
        do_rotary=int(table is not None),
        rotary_interleaved=int(table is not None and table.interleaved),
    )
    return [cast(output, dtype), keys, values]


def _fuses_rotary(problem: Problem) -> bool:
    table, cache = problem.rotary, problem.cache
    return (
        table is not None
        and cache is not None
        and cache.step.positions is None
        and cache.step.evicted is None
        and table.cos.rank == 2
        and table.coarse is None
        and table.cos.dtype == cache.dtype
        and problem.head_dim % 16 == 0
        and int(table.cos.shape[1]) % 8 == 0
    )
