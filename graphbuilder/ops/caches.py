"""The KV cache, and the description of a step that says where new tokens go in it."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import cycle
from typing import Literal, cast

from numpy.typing import DTypeLike

from graphbuilder.core.dims import Dim, replaced
from graphbuilder.core.dtypes import FLOAT32, FLOATS, INT8, INT32, INT64, PRECISIONS, as_dtype
from graphbuilder.core.regions import Kind
from graphbuilder.core.signature import LOCAL_TOKENS, REWIND_TOKENS, CacheEntry, Role
from graphbuilder.core.target import Feature
from graphbuilder.ops import arithmetic
from graphbuilder.ops.checks import axis_of, mixed_axis, require, require_type
from graphbuilder.ops.parameters import named_constant
from graphbuilder.ops.shapes import (
    concat,
    expand,
    iota,
    merge_heads,
    one_if_positive,
    size,
    size_on_device,
    sizes,
    split_heads,
    tail,
    take,
    unsqueeze,
)
from graphbuilder.specs.layers import Precision
from graphbuilder.tracing.graph import current_graph
from graphbuilder.tracing.origins import before_split_heads
from graphbuilder.tracing.tensor import Tensor

_CAPACITIES = {
    "self": "capacity",
    "index": "capacity",
    "window": "window_capacity",
    "cross": "context_capacity",
}


@dataclass(frozen=True)
class Step:
    """One forward step: row `b` has `past[b]` tokens cached and `lengths[b]` new ones, right-padded.

    `total` is int32[1] on the host: at least the longest past plus the padded step, and equal to the step
    only when no row has a past. A cache grows to `grows_to` if that is set. `positions` [batch, seq], if
    given, replace the natural ones for rotary. Where a window has `evicted` [batch] tokens, `past` leaves
    those out.
    """

    past: Tensor
    lengths: Tensor
    total: Tensor
    grows_to: Dim | None = None
    positions: Tensor | None = None
    evicted: Tensor | None = None

    def __post_init__(self) -> None:
        require_type("Step", self.past, self.lengths, dtypes=(INT64,), rank=1)
        require_type("Step", self.total, dtypes=(INT32,), rank=1)

    @classmethod
    def declare(cls, batch: Dim = "batch") -> "Step":
        """The step that new graph inputs describe: `past_lengths`, `lengths` and `total_length`."""
        graph = current_graph()
        past, lengths = (graph.input(name, INT64, [batch]) for name in (Role.PAST_LENGTHS, Role.LENGTHS))
        return cls(past, lengths, graph.input(Role.TOTAL_LENGTH, INT32, [1]))

    @classmethod
    def from_mask(cls, attention_mask: Tensor, seq: Dim, positions: Tensor | None = None) -> "Step":
        """The step that a mask [batch, past + seq] describes. Each row of the cache stays compact."""
        require_type("Step", attention_mask, dtypes=(INT64,), rank=2)
        batch, total = attention_mask.shape

        def count(mask: Tensor) -> Tensor:
            return mask.graph.emit("ReduceSum", [mask, mask.graph.constant([1])], INT64, (batch,), keepdims=0)

        lengths = count(tail(attention_mask, 1, seq))
        past = count(attention_mask) - lengths
        return cls(past, lengths, arithmetic.cast(size(total), INT32), total, positions)

    def token_positions(self, seq: Dim) -> Tensor:
        """Each new token's position, [batch, seq]."""
        if self.positions is not None:
            return self.positions
        first = unsqueeze(self.past if self.evicted is None else self.past + self.evicted, 1)
        return first if seq == 1 else first + iota(seq)


def scatter(
    cache: Tensor, update: Tensor, start: Tensor, *, axis: int = -2, circular: bool = False
) -> Tensor:
    """`cache` with row `b` of `update` written from `start[b]` along `axis`; `circular` wraps around.

    It is in place when the result is bound to the cache's own buffer.
    """
    graph, axis = (
        require_type("scatter", cache, update, dtypes=(*FLOATS, INT8)),
        axis_of("scatter", cache, axis),
    )
    require_type("scatter", start, dtypes=(INT64,))
    fits = axis > 0 and replaced(update.shape, axis, cache.shape[axis]) == cache.shape
    require("scatter", fits, f"they may differ only on axis {axis}, which cannot be the batch", cache, update)
    require("scatter", start.shape == cache.shape[:1], "there must be one start for each row", cache, start)
    if cache.shape[axis] in graph.target.shapes and not circular:
        return _scatter_within(cache, update, start, axis)
    if not graph.target.has(Feature.TENSOR_SCATTER):
        return _scatter_by_index(cache, update, start, axis, circular)
    options = {"axis": axis, "mode": "circular" if circular else "linear", "needs": [Feature.TENSOR_SCATTER]}
    return graph.emit("TensorScatter", [cache, update, start], cache.dtype, cache.shape, **options)


def _scatter_within(cache: Tensor, update: Tensor, start: Tensor, axis: int) -> Tensor:
    """`scatter` into a cache of a fixed size, past whose end a padded step may reach."""
    with current_graph().mixing_tokens():
        count, places = size_on_device(update.shape[axis]), iota(cache.shape[axis]) - unsqueeze(start, 1)
        is_new = unsqueeze((places >= 0) & (places < count), *(i for i in range(1, cache.rank) if i != axis))
        # Where has no kernel for int8.
        new, old = (
            arithmetic.cast(x, INT32) if x.dtype == INT8 else x
            for x in (take(update, arithmetic.clip(places, 0, count - 1), axis), cache)
        )
        return arithmetic.cast(arithmetic.where(is_new, new, old), cache.dtype)


def _scatter_by_index(
    cache: Tensor, update: Tensor, start: Tensor, axis: int, circular: bool = False
) -> Tensor:
    """`scatter` as a ScatterND, which every runtime has."""
    grid = update.shape[: axis + 1]

    def along(index: int, values: Tensor) -> Tensor:
        return unsqueeze(values, *(other for other in range(len(grid) + 1) if other != index))

    slots = along(0, start) + along(axis, iota(grid[axis]))
    if circular:
        capacity = size_on_device(cache.shape[axis])
        slots = slots - slots.divide_towards_zero(capacity) * capacity
    coordinates = [*(along(index, iota(grid[index])) for index in range(axis)), slots]
    indices = concat([expand(coordinate, (*grid, 1)) for coordinate in coordinates])
    return cache.graph.emit("ScatterND", [cache, indices, update], cache.dtype, cache.shape)


def without_padding(x: Tensor, lengths: Tensor) -> Tensor:
    """Zeroes the padding of x [batch, heads, seq, head_dim].

    Fused kernels leave padded rows unwritten, and a NaN among the values outlives any mask.
    """
    real = iota(x.shape[2]) < unsqueeze(lengths, 1)
    if before_split_heads(x) is not None:
        return split_heads(arithmetic.where(unsqueeze(real, 2), merge_heads(x), 0), cast(int, x.shape[1]))
    return arithmetic.where(unsqueeze(real, 1, 3), x, 0)


class KVCache:
    """One layer's keys and values, each [batch, heads, capacity, head_dim].

    They come in as `past_key_values.{index}.key|value` and go out as `present.{index}.key|value`.
    `first_head` says which of the model's KV heads a rank holds. With a `value_dim` of 0, the keys serve as
    the values too. A `window` promises that older tokens are never read, so a model's static cache may evict
    them.

    The first attention that is given the cache writes the step's keys and values. Later ones only read.
    """

    def __init__(
        self,
        step: Step,
        heads: int,
        head_dim: int,
        *,
        index: int | None = None,
        dtype: DTypeLike | None = None,
        first_head: int = 0,
        kind: Literal["self", "cross", "index"] = "self",
        value_dim: int | None = None,
        window: int | None = None,
    ) -> None:
        graph = self._graph = current_graph()
        self.step = step
        self.dtype = graph.dtype if dtype is None else as_dtype(dtype)
        if self.dtype not in PRECISIONS.values():
            graph.refuse("KVCache", f"it holds floats, not {self.dtype}")
        if index is None:
            index = graph.facts.free_cache_index(*([kind] if kind == "index" else ["self", "cross"]))
        scales = graph.model.cache_scales.get(graph.facts.place_cache(index)) if kind == "self" else None
        precision = next(cast(Precision, name) for name, dtype in PRECISIONS.items() if dtype == self.dtype)
        entry = CacheEntry(
            index=index,
            kind=kind,
            first_head=first_head,
            heads=heads,
            head_dim=head_dim,
            dtype=precision if scales is None else "int8",
            value_dim=None if value_dim == head_dim else value_dim,
            window=window if window and self._may_evict(window) else None,
        )
        self.entry = entry = graph.model.for_runtime(entry)
        capacity = "past" if step.grows_to else _CAPACITIES[entry.pool]
        if kind == "index" and graph.mesh.ring > 1:
            capacity = "index_capacity"
        self._held = [
            graph.inputs[name]
            if name == graph.model.first_past
            else graph.input(
                name, self.dtype if scales is None else INT8, (step.past.shape[0], heads, capacity, size)
            )
            for (name, _), size in zip(entry.names(), entry.sizes.values(), strict=True)
        ]
        self.keys, self.values = self._held[0], self._held[-1]
        # The keys and values with the step's own, once those are written.
        self.present: tuple[Tensor, Tensor] | None = None
        # Those of the keys and of the values, if the cache holds 8-bit codes.
        self.scales: list[Tensor] = []
        if scales is not None:
            own = [part[None, first_head : first_head + heads, None] for part in scales]
            self.scales = [named_constant(*each) for each in zip(entry.scale_names(), own, strict=False)]
        if entry.window:
            self.step = self._after_eviction(step)
        graph.facts.caches.append(entry)

    def _may_evict(self, window: int) -> bool:
        """True if the runtime may evict slots. Without query_seqlens, the kernel needs the exact total."""
        signature = self._graph.model.signature
        return (
            signature is not None
            and window + REWIND_TOKENS < signature.max_length
            and self.step.grows_to is None
            and not self._graph.target.shapes
            and self._graph.target.has(Feature.GQA_QUERY_LENGTHS)
        )

    def _after_eviction(self, step: Step) -> Step:
        """The step in cache slots, once the runtime has dropped the oldest ones on every rank."""
        graph, rows = self._graph, step.past.shape
        given = graph.optional_input(Role.EVICTED, ["evicted_rows"], [0])
        evicted = graph.emit("Expand", [given, sizes(rows)], INT64, rows)
        total = arithmetic.cast(size(self.keys.shape[2]), INT32)
        return replace(
            step, past=step.past - evicted.divide_towards_zero(graph.mesh.ring), total=total, evicted=evicted
        )

    def check_whole_step(self, keys: Tensor) -> None:
        """Refuses one rank's share of a step: the cache would silently lack the other tokens."""
        if keys.shape[2] == LOCAL_TOKENS:
            mixed_axis("KVCache", keys, 2)

    @property
    def capacity(self) -> Dim:
        """The cache's slots after this step. A growing cache with room to spare keeps its size."""
        held = self.keys.shape[2]
        if self.step.grows_to is None:
            return held
        missing = size(self.step.grows_to) - size(held)
        return self._graph.define("present", size(held) + missing * one_if_positive(missing))

    def written(self, keys: Tensor, values: Tensor) -> tuple[Tensor, Tensor]:
        """The cache as it is stored, with the step's keys and values in it."""
        present = list(map(self._written, self._held, self.encoded(keys, values)))
        return present[0], present[-1]

    def encoded(self, *parts: Tensor) -> list[Tensor]:
        """Keys and values [batch, heads, tokens, head_dim] as the cache stores them."""
        if not self.scales:
            return [arithmetic.cast(part, self.dtype) for part in parts]
        one, zero = self._graph.constant(1, FLOAT32), self._graph.constant(0, INT8)
        scaled = [arithmetic.cast(part, FLOAT32) / scale for part, scale in zip(parts, cycle(self.scales))]
        return [self._graph.emit("QuantizeLinear", [part, one, zero], INT8, part.shape) for part in scaled]

    def decoded(self, *parts: Tensor) -> list[Tensor]:
        """The inverse of `encoded`."""
        if not self.scales:
            return list(parts)
        return list(map(self._scaled, parts, cycle(self.scales)))

    def _scaled(self, codes: Tensor, scales: Tensor) -> Tensor:
        floats = arithmetic.cast(codes, FLOAT32) * scales
        self._graph.region(Kind.CACHE_READ, floats, {"codes": codes, "scales": scales})
        return arithmetic.cast(floats, self.dtype)

    def _written(self, held: Tensor, new: Tensor) -> Tensor:
        if self.step.grows_to is None:
            return scatter(held, new, self.step.past)
        # Not Pad, in which OpenVINO crashes on an empty past; nor TensorScatter, which warns that it copies.
        added = self._graph.define("added", size(self.capacity) - size(held.shape[2]))
        zeros = expand(self._graph.constant([[[[0]]]], self.dtype), replaced(held.shape, 2, added))
        grown = self._graph.emit(
            "Concat", [held, zeros], self.dtype, replaced(held.shape, 2, self.capacity), axis=2
        )
        return _scatter_by_index(grown, new, self.step.past, 2)

    def commit(self, keys: Tensor, values: Tensor) -> None:
        """Makes these the cache's outputs."""
        self.present = keys, values
        for (_, name), tensor in zip(self.entry.names(), (keys, values), strict=False):
            self._graph.output(name, tensor)

    def write(self, keys: Tensor, values: Tensor) -> tuple[Tensor, Tensor]:
        """Scatters the step's keys and values in, unless that is done, and returns the whole cache."""
        self.check_whole_step(keys)
        if (present := self.present) is None:
            present = self.written(*(without_padding(x, self.step.lengths) for x in (keys, values)))
            self._record_writes(present, (keys, values))
            self.commit(*present)
        keys, values = self.decoded(*present)
        return keys, values

    def _record_writes(self, present: Sequence[Tensor], new: Sequence[Tensor]) -> None:
        if self.step.grows_to or self._graph.target.shapes:
            return
        for part, held in enumerate(self._held):
            merged = before_split_heads(new[part])
            inputs = {"cache": held, "new": new[part] if merged is None else merged}
            inputs |= {"past": self.step.past, "lengths": self.step.lengths}
            inputs |= {"scales": self.scales[part]} if self.scales else {}
            self._graph.region(Kind.CACHE_WRITE, present[part], inputs)
