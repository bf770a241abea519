"""NumPy's indexing, and the ops that pick entries by their order."""

from numbers import Integral
from typing import Any

import numpy as np

from graphbuilder.core.dims import Dim, broadcast, replaced
from graphbuilder.core.dtypes import FLOAT32, FLOATS, INT64, INTEGERS, NUMBERS
from graphbuilder.ops.arithmetic import cast
from graphbuilder.ops.checks import axis_of, graph_of, mixed_axis, require, require_type
from graphbuilder.ops.shapes import expand, gather, narrow, unsqueeze
from graphbuilder.tracing.tensor import Tensor

# Past the end of any axis, even where a runtime has only 32-bit integers.
_FAR = (1 << 31) - 1


def index(x: Tensor, key: Any) -> Tensor:
    """`x[key]`, with numbers, slices, None, `...` and at most one array or tensor of integers."""
    entries = list(key) if isinstance(key, tuple) else [key]
    used = sum(entry is not None and entry is not ... for entry in entries)
    dots = [place for place, entry in enumerate(entries) if entry is ...]
    require("index", used <= x.rank and len(dots) <= 1, "there are too many indices", x)
    picks = [
        place
        for place, entry in enumerate(entries)
        if not (entry is None or entry is ... or isinstance(entry, slice))
    ]
    arrays = [place for place in picks if not isinstance(entries[place], Integral)]
    # NumPy pairs several arrays up, and moves the axes of one that stands apart from a number.
    is_plain = not arrays or (len(arrays) == 1 and picks[-1] - picks[0] < len(picks))
    require("index", is_plain, "it takes one array, beside any numbers; see ops.take_along_axis", x)
    for place in dots:
        entries[place : place + 1] = [slice(None)] * (x.rank - used)
    axis = 0
    for entry in entries:
        rank = x.rank
        if entry is None:
            x, axis = unsqueeze(x, axis), axis + 1
        else:
            x = _sliced(x, axis, entry) if isinstance(entry, slice) else gather(x, _indices(x, entry), axis)
            axis += x.rank - rank + 1
    return x


def take_along_axis(x: Tensor, indices: Tensor, axis: int = -1) -> Tensor:
    """Picks entries of an axis by `indices`, whose other axes broadcast against those of `x`, as in NumPy."""
    graph, axis = (
        require_type("take_along_axis", indices, dtypes=INTEGERS),
        mixed_axis("take_along_axis", x, axis),
    )
    others = broadcast(replaced(x.shape, axis, 1), replaced(indices.shape, axis, 1))
    if others is None or x.rank != indices.rank:
        graph.refuse("take_along_axis", f"they must broadcast on every axis but {axis}", x, indices)
    x, indices = (expand(each, replaced(others, axis, each.shape[axis])) for each in (x, indices))
    return graph.emit("GatherElements", [x, indices], x.dtype, indices.shape, axis=axis)


def sort(x: Tensor, axis: int = -1, *, descending: bool = False) -> Tensor:
    """The entries of an axis in order."""
    return _sorted("sort", x, axis, descending)[0]


def argsort(x: Tensor, axis: int = -1, *, descending: bool = False) -> Tensor:
    """The indices that sort an axis. Equal entries keep their order."""
    return _sorted("argsort", x, axis, descending)[1]


def _sorted(op: str, x: Tensor, axis: int, descending: bool) -> tuple[Tensor, Tensor]:
    graph, axis = require_type(op, x, dtypes=NUMBERS), mixed_axis(op, x, axis)
    if x.shape[axis] == 0:
        return x, cast(x, INT64)
    wide = cast(x, FLOAT32) if x.dtype in FLOATS else x
    types, count = [(wide.dtype, x.shape), (INT64, x.shape)], graph.size(x.shape[axis])
    values, indices = graph.emit_many("TopK", [wide, count], types, axis=axis, largest=int(descending))
    return cast(values, x.dtype), indices


def _indices(x: Tensor, entry: Any) -> Tensor:
    if isinstance(entry, Tensor):
        require(
            "index", entry.dtype in INTEGERS, "a mask would give an unknown shape; use ops.where", x, entry
        )
        return entry
    require("index", np.asarray(entry).dtype.kind in "iu", f"{entry!r:.40} is not an index", x)
    return x.graph.constant(entry)


def _sliced(x: Tensor, axis: int, part: slice) -> Tensor:
    whole, (start, stop, step) = x.shape[axis_of("index", x, axis)], (part.start, part.stop, part.step)
    if isinstance(stop, str) and start in (None, 0) and step in (None, 1):
        return narrow(x, axis, 0, stop)
    are_numbers = all(isinstance(each, Integral | None) for each in (start, stop, step)) and step != 0
    require("index", are_numbers, "a slice takes whole numbers, or ends at a size; see ops.narrow", x)
    step = 1 if step is None else int(step)
    if isinstance(whole, int):
        kept = range(whole)[part]
        if step == 1 or not kept:
            return narrow(x, axis, kept.start if kept else 0, len(kept))
        return _slice(x, axis, kept.start, kept.stop if kept.stop >= 0 else -_FAR, step, len(kept))
    if (start or 0, stop, step) == (0, None, 1):
        return x
    mixed_axis("index", x, axis)
    if step < 0:
        require("index", (start, stop, step) == (None, None, -1), "a free axis can be reversed only whole", x)
        return _slice(x, axis, -1, -_FAR, -1, whole)
    start = int(start or 0)
    # Slices that always have one length get one name, so that x[1:] - x[:-1] broadcasts.
    cut = f"{start - (stop or 0)}:" if start >= 0 and (stop is None or stop < 0) else f"{start}:{stop}"
    length = f"{whole}[{cut}:{step}]".replace("*", ".")
    return _slice(x, axis, start, _FAR if stop is None else int(stop), step, length)


def _slice(x: Tensor, axis: int, start: int, stop: int, step: int, length: Dim) -> Tensor:
    graph = graph_of("index", x)
    limits = [graph.constant([number]) for number in (start, stop, axis, step)]
    return graph.emit("Slice", [x, *limits], x.dtype, replaced(x.shape, axis, length))
