"""Attention over one block of keys, in a form that can be merged with other blocks'."""

from dataclasses import dataclass

from graphbuilder.core.dims import Dim, product, replaced
from graphbuilder.core.dtypes import FLOAT32, INT64
from graphbuilder.core.regions import Kind
from graphbuilder.core.target import MICROSOFT, Capability
from graphbuilder.ops.arithmetic import cast, exp, log, matmul, maximum, reduce_max, softmax, where
from graphbuilder.ops.checks import graph_of, require, require_type
from graphbuilder.ops.control import branch
from graphbuilder.ops.lowerings.primitive import cap, grouped_matmul, log_sum_exp, weighted_values
from graphbuilder.ops.lowerings.problem import check_operands
from graphbuilder.ops.masks import Reach, only_chosen
from graphbuilder.ops.mods import Mods, share_beside_sinks
from graphbuilder.ops.shapes import (
    arange,
    concat,
    expand,
    merge_heads,
    narrow,
    one_if_positive,
    pad,
    reshape,
    size,
    sizes,
    split,
    split_heads,
    transpose,
    unsqueeze,
)
from graphbuilder.ops.tiles import over_query_tiles
from graphbuilder.tracing.graph import current_graph
from graphbuilder.tracing.tensor import Tensor

# Finite, so that a block in which a query sees nothing merges with no weight instead of as NaN.
HIDDEN = -1e30
# A probability that float32 still holds with all its digits.
_LEAST_SHARE = 1e-25


@dataclass(frozen=True)
class Keys:
    """Keys and values [batch, kv_heads, n, head_dim], with `positions` and `real` [batch, n].

    `chosen` [batch, groups, queries, count] lists by their slots the only ones that each query may see.
    """

    k: Tensor
    v: Tensor
    positions: Tensor
    real: Tensor
    chosen: Tensor | None = None


def partial_attention(
    q: Tensor,
    positions: Tensor,
    keys: Keys,
    *,
    reach: Reach,
    scale: float,
    softcap: float | None,
    lead: int | None,
    mods: Mods,
) -> Tensor:
    """float32 [batch, heads, queries, value size + 1]: the output, then the log-sum-exp of its scores.

    Queries go a tile at a time, so the scores never exist whole. `lead` promises that query `i` sees no key
    after number `i + lead`, which lets each tile skip the rest.
    """
    check_operands("partial_attention", q, keys.k, keys.v)
    require_type("partial_attention", positions, keys.positions, dtypes=(INT64,), rank=2)
    fits = positions.shape == (q.shape[0], q.shape[2])
    require("partial_attention", fits, "there must be one position for each query", q, positions)
    target = q.graph.target

    def in_tiles() -> list[Tensor]:
        return [_in_tiles(q, positions, keys, reach, scale, softcap, lead, mods)]

    unmasked = reach == (None, None) and not softcap and not mods and keys.chosen is None
    if not (unmasked and target.has(Capability.TILED_MULTI_HEAD) and q.dtype == keys.k.dtype == FLOAT32):
        return in_tiles()[0]
    weighted, mass, first_share, first_score = _through_fused_kernel(q, keys, scale)
    unusable = reduce_max(reshape(where(first_share > _LEAST_SHARE, 0, 1), (-1,)))
    return branch(
        unusable < 1, lambda: [concat([weighted / mass, first_score - log(first_share / mass)])], in_tiles
    )[0]


def _through_fused_kernel(q: Tensor, keys: Keys, scale: float) -> list[Tensor]:
    """`partial_attention` on MultiHeadAttention, which is fast but gives no log-sum-exp.

    Two more channels of V recover both: one sums the probabilities of the real keys, and one picks out the
    first key's, which is exp(its score - log-sum-exp). That fails only where it underflows.
    Returns the output before dividing by that sum, the sum, and the first key's probability and score.
    """
    batch, heads, queries, head_dim = q.shape
    _, kv_heads, count, value_dim = keys.v.shape
    ones = pad(keys.v, 3, int(value_dim) + 1, value=1)
    first = expand(unsqueeze(where(arange(count) < 1, 1, 0), 0, 1, 3), (batch, kv_heads, count, 1))
    v = where(unsqueeze(keys.real, 1, 3), concat([ones, first]), 0)
    rows = merge_heads(reshape(q, (batch, kv_heads, -1, head_dim)))
    merged = q.graph.emit(
        "MultiHeadAttention",
        [rows, merge_heads(keys.k), merge_heads(v)],
        FLOAT32,
        replaced(rows.shape, 2, product([kv_heads, v.shape[3]])),
        domain=MICROSOFT,
        num_heads=kv_heads,
        scale=float(scale),
    )
    results = reshape(split_heads(merged, int(kv_heads)), (batch, heads, queries, -1))
    first_score = grouped_matmul(q, narrow(keys.k, 2, 0, 1), transpose_b=True, scale=scale)
    return [*split(results, [int(value_dim), 1, 1]), first_score]


def _in_tiles(
    q: Tensor,
    positions: Tensor,
    keys: Keys,
    reach: Reach,
    scale: float,
    softcap: float | None,
    lead: int | None,
    mods: Mods,
) -> Tensor:
    graph = graph_of("partial_attention", q)
    q, key_bias = cast(q, keys.k.dtype), unsqueeze(where(keys.real, 0, HIDDEN), 1, 2)
    # A mod may look its keys up in a table, which the spare slots' positions would run past.
    key_positions = unsqueeze(where(keys.real, keys.positions, 0) if mods else keys.positions, 1, 2)

    def attend(q: Tensor, positions: Tensor, end: Tensor | None, chosen: Tensor | None = None) -> Tensor:
        k, v, bias, key = keys.k, keys.v, key_bias, key_positions
        # On a GPU, the end would have to be copied to the host to cut by it.
        if end is not None and lead is not None and chosen is None and not graph.target.is_gpu:
            # Slice stops at the end of an axis, so this bound may overshoot.
            visible = graph.define("visible", end + lead)
            k, v, bias, key = (
                narrow(x, axis, 0, visible) for x, axis in ((k, 2), (v, 2), (bias, 3), (key, 3))
            )
        query = unsqueeze(positions, 1, 3)
        back, ahead = reach
        if back is not None:
            bias = where(key >= query - back, bias, HIDDEN)
        if ahead is not None:
            bias = where(key <= query + ahead, bias, HIDDEN)
        products = grouped_matmul(q, k, transpose_b=True, scale=scale)
        scores = cap(cast(products, FLOAT32), softcap)
        if mods:
            places = mods.heads(scores), query, key
            mask = mods.narrowed(bias > HIDDEN, scores.shape, *places)
            # A hidden key's score is replaced and not added to, since a score_mod may make it NaN.
            scores = where(mask, maximum(mods.scores(scores, *places), HIDDEN), HIDDEN)
        else:
            scores, mask = scores + bias, bias
        inputs, inner = (
            {"q": q, "k": keys.k, "v": keys.v},
            {"scores": products, "masked": scores, "mask": mask},
        )
        if chosen is not None:
            scores, inputs["chosen"] = only_chosen(scores, chosen, HIDDEN), chosen
        probabilities = softmax(scores)
        log_sum = log_sum_exp(scores, probabilities)
        result = concat([cast(weighted_values(probabilities, v), FLOAT32), log_sum])
        if not graph.target.has(Capability.CONTROL_FLOW):
            return result
        return graph.region(Kind.ATTENTION_TILE, result, inputs, inner, scale=float(scale))

    return over_query_tiles(attend, q, positions, chosen=keys.chosen)


def merge_partials(a: Tensor, b: Tensor) -> Tensor:
    """The partial result over both blocks of keys."""
    (a_output, a_log), (b_output, b_log) = parts_of(a), parts_of(b)
    peak = maximum(a_log, b_log)
    a_weight, b_weight = exp(a_log - peak), exp(b_log - peak)
    both = a_weight + b_weight
    return concat([a_output * (a_weight / both) + b_output * (b_weight / both), peak + log(both)])


def merge_stacked(partials: Tensor) -> Tensor:
    """`merge_partials` of all that lie along axis 0."""
    outputs, log_sums = parts_of(transpose(partials, (1, 2, 3, 0, 4)))
    scores = reshape(log_sums, log_sums.shape[:4])
    shares = softmax(scores)
    output = reshape(matmul(unsqueeze(shares, 3), outputs), (*scores.shape[:3], outputs.shape[4]))
    return concat([output, log_sum_exp(scores, shares)])


def nothing_seen(q: Tensor, value_dim: int) -> Tensor:
    """The partial result over no keys."""
    empty = q.graph.constant([[[[0.0] * value_dim + [HIDDEN]]]], FLOAT32)
    return expand(empty, replaced(q.shape, 3, value_dim + 1))


def finished(partial: Tensor, sinks: Tensor | None) -> Tensor:
    """The output, once every block is merged in. A query that saw no key gives zeros."""
    output, log_sum = parts_of(partial)
    share = where(log_sum > HIDDEN / 2, 1, 0)
    inputs = {"partial": partial}
    if sinks is not None:
        inputs["sinks"] = cast(sinks, FLOAT32)
        share *= share_beside_sinks(log_sum, inputs["sinks"])
    return current_graph().region(Kind.FINISHED_ATTENTION, output * share, inputs)


def parts_of(partial: Tensor) -> list[Tensor]:
    """The output and the log-sum-exp."""
    return split(partial, [int(partial.shape[-1]) - 1, 1])


def asking_queries(total: Tensor, seq: Dim, queries: Dim) -> Dim:
    """How many of a rank's queries must ask the ring's caches.

    One will do in a first step, which finds nothing there, and in decode, where the others are padding.
    """
    graph = graph_of("asking_queries", total)
    if graph.target.is_gpu:
        return queries
    needs_all = (cast(total, INT64) > size(seq)) & (size(seq) > 1)
    return graph.define("asking", where(needs_all, size(queries), 1))


def unless_decoding(seq: Dim, count: Dim) -> Dim:
    """`count`, or 0 in a step of one token."""
    return current_graph().define("travelling", size(count) * one_if_positive(size(seq) - 1))


def for_every_query(partial: Tensor, queries: Dim) -> Tensor:
    """Undoes `asking_queries`: a lone query's result stands for them all."""
    if partial.shape[2] == queries:
        return partial
    shape = replaced(partial.shape, 2, queries)
    return partial.graph.emit("Expand", [partial, sizes((1, 1, queries, 1))], partial.dtype, shape)
