"""Rotary position embedding."""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from graphbuilder.core.dtypes import FLOAT32, INT64, DType
from graphbuilder.core.sharding import PADDING_SLACK
from graphbuilder.core.target import MICROSOFT, Capability, Feature
from graphbuilder.core.weights import Floats, Weight
from graphbuilder.ops.arithmetic import cast
from graphbuilder.ops.checks import fixed, require, require_type
from graphbuilder.ops.parameters import parameter
from graphbuilder.ops.shapes import (
    arange,
    concat,
    expand,
    gather,
    merge_heads,
    narrow,
    reshape,
    split,
    split_heads,
    unsqueeze,
)
from graphbuilder.specs.frequencies import rotary_frequencies
from graphbuilder.specs.layers import DEFAULT_MAX_LENGTH, ROTARY_STRIDE, RotarySpec
from graphbuilder.tracing.graph import current_graph
from graphbuilder.tracing.origins import before_split_heads
from graphbuilder.tracing.tensor import Tensor

# The most that one table holds: 8 MB. A longer context gets two short tables, which the fused kernel cannot
# take.
_MOST_ANGLES = 1 << 21


@dataclass(frozen=True)
class RotaryTable:
    """Cosines and sines [positions, pairs]. The pairs are the first channels of each head.

    Pair `j` is the channels (2j, 2j + 1) if `interleaved`, and (j, j + pairs) if not. Tables of shape
    [batch, seq, pairs] hold each token's own angles. With `coarse` tables, for every 1,024th position, these
    two hold only the first 1,024.
    """

    cos: Tensor
    sin: Tensor
    interleaved: bool = False
    coarse: tuple[Tensor, Tensor] | None = None


def rotary_table(
    head_dim: int, spec: RotarySpec | None = None, max_length: int = DEFAULT_MAX_LENGTH
) -> RotaryTable:
    """The table that all layers share. Its angles are computed in float64, whatever the dtype.

    In a model, the table is at least as long as the model's own `max_length`.
    """
    spec, model, facts = spec or RotarySpec(), current_graph().model, current_graph().facts
    spec = spec.for_context(max_length)
    if model.signature and spec.for_context(model.signature.max_length) == spec:
        max_length = max(max_length, model.signature.max_length)
    facts.position_limit = min(facts.position_limit or max_length, max_length)
    if problem := spec.problem(head_dim):
        current_graph().refuse("rotary_table", problem)
    frequencies, factor = rotary_frequencies(spec, head_dim)
    pairs, length = len(frequencies), max_length + PADDING_SLACK
    facts.rotary_pairs.setdefault(facts.layer, set()).update(
        (2 * j, 2 * j + 1) if spec.interleaved else (j, j + pairs) for j in range(pairs)
    )

    def tables(rows: int, stride: int, gain: float, dtype: DType | None) -> tuple[Tensor, Tensor]:
        identity = hashlib.sha256(np.array([*frequencies, gain, rows, stride]).tobytes()).hexdigest()[:8]

        def read(function: np.ufunc, start: int, stop: int) -> Floats:
            return np.asarray(
                function(np.outer(np.arange(start, stop) * stride, frequencies)) * gain, np.float32
            )

        cos, sin = (
            Weight(f"rotary.{identity}.{f.__name__}", (rows, pairs), partial(read, f))
            for f in (np.cos, np.sin)
        )
        return parameter(cos, dtype), parameter(sin, dtype)

    if length * pairs <= _MOST_ANGLES:
        return RotaryTable(*tables(length, 1, factor, None), spec.interleaved)
    coarse = tables(length // ROTARY_STRIDE + 1, ROTARY_STRIDE, 1.0, FLOAT32)
    return RotaryTable(*tables(ROTARY_STRIDE, 1, factor, FLOAT32), spec.interleaved, coarse)


def multimodal_table(table: RotaryTable, positions: Tensor, axes: Sequence[int]) -> RotaryTable:
    """Each token's own angles, from `positions` [batch, seq, axes]. Pair `j` turns by the axis `axes[j]`."""
    graph, (batch, seq, count) = positions.graph, positions.shape
    each = for_tokens(table, reshape(positions, (batch, -1)))
    places = graph.constant([axis * len(axes) + pair for pair, axis in enumerate(axes)])
    cos, sin = (
        gather(reshape(x, (batch, seq, int(count) * len(axes))), places, 2) for x in (each.cos, each.sin)
    )
    return RotaryTable(cos, sin, table.interleaved)


def for_tokens(table: RotaryTable, positions: Tensor) -> RotaryTable:
    """Each token's own angles, which may be the sum of a coarse and a fine one."""
    if table.coarse is None:
        return RotaryTable(gather(table.cos, positions), gather(table.sin, positions), table.interleaved)
    strides = positions.divide_towards_zero(ROTARY_STRIDE)
    cos, sin = (gather(part, positions - strides * ROTARY_STRIDE) for part in (table.cos, table.sin))
    far_cos, far_sin = (gather(part, strides) for part in table.coarse)
    return RotaryTable(cos * far_cos - sin * far_sin, sin * far_cos + cos * far_sin, table.interleaved)


def rotary(x: Tensor, positions: Tensor | None = None, table: RotaryTable | None = None) -> Tensor:
    """Turns x [batch, heads, seq, head_dim] to `positions` [batch, seq], which are 0, 1, ... by default."""
    graph = require_type("rotary", x, rank=4)
    batch, _, seq, _ = x.shape
    heads, head_dim = fixed("rotary", x, 1), fixed("rotary", x, 3)
    table = table or rotary_table(head_dim)
    pairs = check_table("rotary", x, table)
    if table.cos.rank == 3:
        fits = positions is None and table.cos.shape[:2] == (batch, seq)
        require(
            "rotary", fits, "a table for each token is [batch, seq, pairs], without positions", x, table.cos
        )
    else:
        if positions is None:
            known = not graph.model.why_tokens_are_missing(seq)
            require("rotary", known, "these tokens do not start at position 0; pass tokens.positions()", x)
            positions = expand(unsqueeze(arange(seq), 0), (batch, seq))
        require_type("rotary", positions, dtypes=(INT64,))
        require("rotary", positions.shape == (batch, seq), "positions must be [batch, seq]", x, positions)

    if table.coarse and positions is not None:
        table, positions = for_tokens(table, positions), None

    # The op takes merged heads too, which saves both transposes around it.
    merged = before_split_heads(x) is not None
    source = merge_heads(x) if merged else x
    dtype = x.dtype if graph.target.has(Capability.HALF_KERNELS) else np.dtype(np.float32)
    source, cos, sin = (cast(operand, dtype) for operand in (source, table.cos, table.sin))
    more: dict[str, Any]
    options = {"interleaved": int(table.interleaved), "num_heads": heads, "rotary_embedding_dim": 2 * pairs}
    if graph.target.has(Feature.ROTARY):
        inputs, more = [source, cos, sin, positions], {"needs": [Feature.ROTARY]}
    elif graph.target.has(Capability.CONTRIB_OPS) and positions is not None:
        inputs, more = [source, positions, cos, sin], {"domain": MICROSOFT}
    else:
        return cast(
            _from_primitives(cast(x, dtype), positions, RotaryTable(cos, sin, table.interleaved)), x.dtype
        )
    turned = cast(graph.emit("RotaryEmbedding", inputs, dtype, source.shape, **options, **more), x.dtype)
    return split_heads(turned, heads) if merged else turned


def _from_primitives(x: Tensor, positions: Tensor | None, table: RotaryTable) -> Tensor:
    pairs, head_dim = int(table.cos.shape[-1]), int(x.shape[3])
    cos, sin = (
        unsqueeze(angles if positions is None else gather(angles, positions), 1)
        for angles in (table.cos, table.sin)
    )
    turning = narrow(x, 3, 0, 2 * pairs)
    # The two channels of a pair lie along an axis of their own.
    axis, layout = (4, (pairs, 2)) if table.interleaved else (3, (2, pairs))
    first, second = split(reshape(turning, (*x.shape[:3], *layout)), [1, 1], axis)
    cos, sin = unsqueeze(cos, axis), unsqueeze(sin, axis)
    turned = reshape(concat([first * cos - second * sin, second * cos + first * sin], axis), turning.shape)
    return (
        turned if head_dim == 2 * pairs else concat([turned, narrow(x, 3, 2 * pairs, head_dim - 2 * pairs)])
    )


def check_table(op: str, x: Tensor, table: RotaryTable) -> int:
    """Checks a rotary table against the heads, and returns its number of pairs."""
    require_type(op, table.cos, table.sin)
    pairs = fixed(op, table.cos, -1)
    fits = table.cos.shape == table.sin.shape and table.cos.rank in (2, 3) and 2 * pairs <= fixed(op, x, -1)
    require(op, fits, "the rotary table does not fit the heads", x, table.cos, table.sin)
    return pairs
