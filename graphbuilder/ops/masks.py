"""Which keys a query sees. As data, so that a fused kernel can take it without a dense mask."""

import math
from dataclasses import dataclass
from functools import reduce
from operator import and_

from graphbuilder.core.dims import Dim, Shape, broadcast
from graphbuilder.core.dtypes import BOOL, FLOAT32, FLOATS, INT64
from graphbuilder.ops.arithmetic import cast, where
from graphbuilder.ops.checks import require, require_type
from graphbuilder.ops.shapes import expand, iota, pad, unsqueeze
from graphbuilder.tracing.tensor import Tensor

Reach = tuple[int | None, int | None]


@dataclass(frozen=True, kw_only=True)
class Mask:
    """The keys that each query sees. Query `i` of row `b` is at `query_offset[b] + i`, and key `j` at `j`.

    A `window` of n shows the keys less than n away; a pair is how far back and ahead a query sees, with None
    for no limit. `key_lengths[b]` keys are real. `dense` broadcasts to [batch, heads, queries, keys], and is
    boolean (true is visible) or added to the scores; keys past its end are hidden. A query that sees no key
    gives zeros.
    """

    causal: bool = False
    window: int | Reach | None = None
    key_lengths: Tensor | None = None
    query_offset: Tensor | None = None
    dense: Tensor | None = None

    @property
    def reach(self) -> Reach:
        back, ahead = (self.window - 1,) * 2 if isinstance(self.window, int) else self.window or (None, None)
        return back, 0 if self.causal else ahead

    @property
    def farthest(self) -> int | None:
        """The distance of the farthest key that the window shows, if there is a window."""
        return max(filter(None, self.reach), default=None)

    def check(self, q: Tensor, keys: Dim) -> None:
        batch, heads, queries, _ = q.shape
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
