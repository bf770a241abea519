"""Which keys a query sees. As data, so that a fused kernel can take it without a dense mask."""

import math
from dataclasses import dataclass
from functools import reduce
from operator import and_

from graphbuilder.core.dims import Dim, Shape, broadcast
from graphbuilder.core.dtypes import BOOL, FLOAT32, FLOATS, INT64
from graphbuilder.ops.arithmetic import cast, where
from graphbuilder.ops.checks import require, require_type
from graphbuilder.ops.shapes import expand, gather, iota, narrow, pad, size, size_on_device, unsqueeze
from graphbuilder.tracing.graph import current_graph
from graphbuilder.tracing.tensor import Tensor

Reach = tuple[int | None, int | None]


@dataclass(frozen=True, kw_only=True)
class Mask:
    """The keys that each query sees. Query `i` of row `b` is at `query_offset[b] + i`, and key `j` at `j`.

    A `window` of n shows the keys less than n away; a pair is how far back and ahead a query sees, with None
    for no limit. `key_lengths[b]` keys are real. `dense` broadcasts to [batch, heads, queries, keys], and is
    boolean (true is visible) or added to the scores; keys past its end are hidden. A query that sees no key
    gives zeros.

    `chosen` [batch, 1 or kv_heads, queries, n] lists the positions of the only keys that each query may see,
    in any order. A negative entry stands for none.
    """

    causal: bool = False
    window: int | Reach | None = None
    key_lengths: Tensor | None = None
    query_offset: Tensor | None = None
    dense: Tensor | None = None
    chosen: Tensor | None = None

    @property
    def reach(self) -> Reach:
        back, ahead = (self.window - 1,) * 2 if isinstance(self.window, int) else self.window or (None, None)
        return back, 0 if self.causal else ahead

    @property
    def farthest(self) -> int | None:
        """The distance up to which a window shows keys, or twice the number that are chosen."""
        return max(filter(None, (*self.reach, 2 * (self.chosen_keys or 0))), default=None)

    @property
    def chosen_keys(self) -> int | None:
        return None if self.chosen is None else int(self.chosen.shape[3])

    def check(self, q: Tensor, keys: Dim, kv_heads: Dim) -> None:
        batch, heads, queries, _ = q.shape
        if (chosen := self.chosen) is not None:
            check_chosen(chosen, q, kv_heads)
        limits = [limit for limit in Mask(window=self.window).reach if limit is not None]
        require("attention", min(limits, default=0) >= 0, f"the window {self.window} shows no key", q)
        for name, rows in (("key_lengths", self.key_lengths), ("query_offset", self.query_offset)):
            if rows is not None:
                require_type("attention", rows, dtypes=(INT64,))
                require("attention", rows.shape in ((batch,), (1,)), f"{name} must be [batch]", q, rows)
        if (dense := self.dense) is not None:
            require_type("attention", dense, dtypes=(BOOL, *FLOATS))
            rows_shape: Shape = (batch, heads, queries)
            fits = 1 <= dense.rank <= 4 and broadcast(dense.shape[:-1], rows_shape) == rows_shape
            length = dense.shape[-1] if fits else 0
            too_long = isinstance(length, int) and isinstance(keys, int) and length > keys
            require("attention", fits and not too_long, "the mask does not fit the scores", q, dense)

    def bias(self, queries: Dim, keys: Dim) -> Tensor | None:
        """The mask as a float32 bias with 4 axes, which is -inf where a key is hidden."""
        visible = self._visible(queries, keys)
        if (dense := self.dense) is None:
            return None if visible is None else where(visible, 0, -math.inf)
        dense = where(dense, 0, -math.inf) if dense.dtype == BOOL else cast(dense, FLOAT32)
        if dense.shape[-1] == 1:
            dense = expand(dense, (*dense.shape[:-1], keys))
        dense = pad(dense, -1, keys, value=-math.inf)
        if dense.rank < 4:
            dense = unsqueeze(dense, *range(4 - dense.rank))
        return dense if visible is None else where(visible, dense, -math.inf)

    def _visible(self, queries: Dim, keys: Dim) -> Tensor | None:
        key = unsqueeze(iota(keys), 0, 1, 2)
        query = unsqueeze(iota(queries), 0, 1, 3)
        if self.query_offset is not None:
            query = query + unsqueeze(self.query_offset, 1, 2, 3)
        back, ahead = self.reach
        rules = []
        if back is not None:
            rules.append(key >= query - back)
        if ahead is not None:
            rules.append(key <= query + ahead)
        if self.key_lengths is not None:
            rules.append(key < unsqueeze(self.key_lengths, 1, 2, 3))
        return reduce(and_, rules) if rules else None


def check_chosen(chosen: Tensor, q: Tensor, kv_heads: Dim) -> None:
    require_type("attention", chosen, dtypes=(INT64,), rank=4)
    batch, groups, queries, count = chosen.shape
    fits = (
        (batch, queries) == q.shape[::2] and groups in (1, kv_heads) and isinstance(count, int) and count > 0
    )
    require("attention", fits, f"the chosen keys must be [batch, 1 or {kv_heads}, queries, n]", q, chosen)


def only_chosen(scores: Tensor, slots: Tensor, hidden: float) -> Tensor:
    """The scores [batch, heads, queries, keys], with `hidden` for each key that `slots` does not list."""
    graph, (_, heads, _, keys), groups = current_graph(), scores.shape, int(slots.shape[1])
    # The entries that stand for no key mark one more column.
    spare = size_on_device(keys)
    blank = expand(
        graph.constant([[[[0]]]], FLOAT32), (*slots.shape[:3], graph.define("marked", size(keys) + 1))
    )
    columns, ones = (
        where((slots >= 0) & (slots < spare), slots, spare),
        expand(graph.constant([[[[1]]]], FLOAT32), slots.shape),
    )
    marks = narrow(
        graph.emit("ScatterElements", [blank, columns, ones], FLOAT32, blank.shape, axis=3), 3, 0, keys
    )
    if groups not in (1, heads):
        marks = gather(marks, graph.constant([head * groups // int(heads) for head in range(int(heads))]), 1)
    return where(marks > 0, scores, hidden)
