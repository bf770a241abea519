"""The caches of the rows that can run in one step."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from copy import deepcopy
from functools import partial
from typing import NamedTuple, TypeVar

from graphbuilder.runtime.backends.base import Buffer
from graphbuilder.runtime.cache.dense import DenseCache, Snapshot
from graphbuilder.runtime.cache.token_values import TokenValues
from graphbuilder.runtime.execution.executor import Executor
from graphbuilder.runtime.ranks.joining import together
from graphbuilder.util.errors import DamageError, InputError

MAX_CACHE_BYTES = 1 << 40
# The most that is allocated at once, and so about what a cache takes twice while it is resized.
ALLOCATION_BYTES = 1 << 27
T = TypeVar("T")


class Layout(NamedTuple):
    """A batch's rows, and the slots of a row in each kind of cache."""

    rows: int
    capacities: tuple[int, ...]


class BatchCache:
    """A cache of each kind that the model has, and the tokens that each of their rows holds.

    `layout` may be changed at will. The memory follows it when it is next used.
    """

    def __init__(
        self, executor: Executor, context_length: int = 0, allocation_bytes: int = ALLOCATION_BYTES
    ) -> None:
        self._executor, self._context_length = executor, context_length
        self._allocation_bytes = allocation_bytes
        pools = {entry.pool for entry in executor.graph.caches}
        if unknown := pools - DenseCache.by_pool.keys():
            raise DamageError(f"the build has a cache of the unknown kind '{min(unknown)}'")
        self.kinds = [DenseCache.by_pool[pool](executor, context_length) for pool in sorted(pools)]
        self.states = [kind for kind in self.kinds if kind.is_state]
        self.evicts = any(kind.evicts for kind in self.kinds)
        self.lengths: list[int] = []
        self.token_values = TokenValues()
        self._layout = Layout(0, (0,) * len(self.kinds))
        self._allocated: Layout | None = None
        # It rises whenever the buffers move.
        self.version = 0
        self.may_hold_nan = False
        # The rows that are being changed, or that a failure has left half changed.
        self.unsettled: set[int] = set()

    @property
    def layout(self) -> Layout:
        return self._layout

    @layout.setter
    def layout(self, layout: Layout) -> None:
        for by_row in (self.lengths, *(kind.evicted for kind in self.kinds)):
            by_row[:] = by_row[: layout.rows] + [0] * (layout.rows - len(by_row))
        self._layout = layout

    def nbytes(self, layout: Layout | None = None) -> int:
        """The memory of this batch, or of one with another layout, on all ranks together."""
        rows, capacities = layout or self._layout
        return rows * sum(kind.slot_bytes * slots for kind, slots in zip(self.kinds, capacities, strict=True))

    def has_room(self, past: int, width: int) -> bool:
        """True if a row of `past` tokens has the slots for a step of `width`."""
        kinds = zip(self.kinds, self._layout.capacities, strict=True)
        return all(kind.slots_needed(past, width) <= capacity for kind, capacity in kinds)

    def grown(self, past: int, width: int, expected: int = 0) -> Layout:
        """The layout that has room for such a step. `expected` more tokens are likely to follow it."""
        capacities = (
            held if kind.slots_needed(past, width) <= held else kind.capacity_for(past, width, expected)
            for kind, held in zip(self.kinds, self._layout.capacities, strict=True)
        )
        return Layout(self._layout.rows, tuple(capacities))

    def reserve(self, past: int, width: int) -> None:
        """Grows the layout until it has room for such a step."""
        if not self.has_room(past, width):
            self.layout = self.grown(past, width)

    def allocate(self) -> None:
        """Brings the memory into line with the layout. If that fails, the next call tries again."""
        if self._allocated == self._layout:
            return
        if (size := self.nbytes()) > MAX_CACHE_BYTES:
            raise InputError(
                f"the cache would take {size >> 30} GiB, past the limit of {MAX_CACHE_BYTES >> 30}"
            )

        def resize() -> None:
            rows = self._layout.rows + -self._layout.rows % self._executor.fixed_sizes.get("batch", 1)
            for kind, capacity in zip(self.kinds, self._layout.capacities, strict=True):
                kind.resize(rows, capacity, self.lengths, self._allocation_bytes)

        self._allocated, self.version = None, self.version + 1
        self._on_all_ranks("growing the cache", resize, size)
        self._allocated = self._layout

    def shrink(self, needed: Layout) -> None:
        """Frees the rows and the slots beyond `needed`."""
        capacities = (
            held if kind.evicts else min(held, slots)
            for kind, held, slots in zip(self.kinds, self._layout.capacities, needed.capacities, strict=True)
        )
        self.layout = Layout(needed.rows, tuple(capacities))
        self.allocate()

    def prepare(self, rows: range, past: int, width: int) -> None:
        """Readies some rows, of at most `past` tokens, for a step of `width`."""
        self.reserve(past, width)
        self.allocate()
        if self.may_hold_nan:
            for kind in self.kinds:
                for row, length in enumerate(self.lengths):
                    kind.clear(row, length)
            self.may_hold_nan = False
        for kind, capacity in zip(self.kinds, self._layout.capacities, strict=True):
            for row in rows:
                if not kind.is_ready(row, self.lengths[row], width, capacity):
                    make_ready = partial(kind.make_ready, row, self.lengths)
                    self._on_all_ranks("readying a row", make_ready, self.nbytes())

    def buffers(self, rows: range) -> list[dict[str, Buffer]]:
        """For each rank of this process, views of some rows that hold until `version` changes."""
        by_program: dict[object, dict[str, Buffer]] = {program: {} for program in self._executor.programs}
        for tensor in (tensor for kind in self.kinds for tensor in kind.tensors):
            by_program[tensor.program] |= dict.fromkeys(tensor.names, tensor.bound(rows))
        return list(by_program.values())

    def earliest(self, row: int) -> int:
        """The fewest tokens, besides none, that a row can be trimmed to."""
        return max((kind.earliest(row) for kind in self.kinds), default=0)

    def first_held(self, row: int) -> int:
        """The first position from which every kind of cache still holds a row's tokens."""
        return max((kind.evicted[row] for kind in self.kinds), default=0)

    def reachable(self, row: int, length: int) -> int:
        """The most tokens, up to `length`, that a row can be trimmed to."""
        if length >= self.lengths[row] and row not in self.unsettled:
            return length
        while (least := min((kind.reachable(row, length) for kind in self.kinds), default=length)) < length:
            length = least
        return length

    @property
    def state_bytes(self) -> int:
        """The memory of one checkpoint of a row."""
        return sum(kind.slot_bytes for kind in self.states)

    def checkpoint(self, row: int, *, lasting: bool) -> None:
        """Makes a row's present length one that it can be trimmed back to."""
        for kind in self.states if self.lengths[row] else ():
            self.allocate()
            keep = partial(kind.checkpoint, row, self.lengths[row], lasting=lasting)
            self._on_all_ranks("copying a state", keep, kind.slot_bytes)

    def trim(self, row: int, length: int) -> None:
        """Takes a row back to a `reachable` length."""
        if length < self.lengths[row] or row in self.unsettled:
            self.unsettled.add(row)
            for kind in self.kinds:
                kind.go_back(row, length)
        self.lengths[row] = length
        self.unsettled.discard(row)
        for kind in self.kinds:
            kind.trim(row, length)
        self.may_hold_nan |= not self._executor.check_finite

    def recover(self) -> None:
        """Takes each row that a failed pass has touched back to a length at which it is whole."""
        for row in sorted(self.unsettled):
            self.trim(row, self.reachable(row, self.lengths[row]))

    def move(self, source_row: int, row: int) -> None:
        """Moves a row's tokens to an empty row, which lies before it."""
        for kind in self.kinds:
            kind.copy(row, kind, source_row, self.lengths[source_row])
        self.lengths[row] = self.lengths[source_row]
        self.trim(source_row, 0)

    def copy(self) -> "BatchCache":
        """An independent copy."""
        twin = BatchCache(self._executor, self._context_length)
        twin.layout, twin.token_values = self._layout, deepcopy(self.token_values)
        if self.version:
            self.allocate()
            twin.allocate()
            for kind, own in zip(twin.kinds, self.kinds, strict=True):
                for row, length in enumerate(self.lengths):
                    kind.copy(row, own, row, length)
            twin.lengths[:] = self.lengths
        return twin

    def snapshot_bytes(self, tokens: int) -> int:
        return sum(kind.snapshot_bytes(tokens) for kind in self.kinds)

    def snapshot(self, row: int, start: int) -> list[Snapshot]:
        """A copy of a row's tokens from `start` on, in each kind of cache."""
        positions = range(start, self.lengths[row])
        return self._on_all_ranks(
            "copying the cache",
            lambda: [kind.snapshot(row, positions) for kind in self.kinds],
            self.snapshot_bytes(len(positions)),
        )

    def restore(self, row: int, snapshots: Sequence[Sequence[Snapshot]], length: int) -> None:
        """Extends a row to `length` tokens, from snapshots that together cover them all."""
        self.reserve(length, 1)
        self.allocate()
        positions, self.lengths[row] = range(self.lengths[row], length), 0
        for kind, own in zip(self.kinds, zip(*snapshots, strict=True), strict=True):
            kind.restore(row, own, positions)
        self.lengths[row] = length

    @contextmanager
    def all_or_nothing(self, counts: Sequence[int]) -> Iterator[None]:
        """Puts the rows back as they were if anything inside fails. They are to get `counts` more tokens."""
        for row, count in enumerate(counts):
            self.checkpoint(row, lasting=count > 1)
        lengths = list(self.lengths)
        for kind in self.kinds:
            kind.begin()
        try:
            yield
        except BaseException:
            self.lengths[:], self.may_hold_nan = lengths, True
            for kind in self.kinds:
                kind.roll_back(lengths)
            self.unsettled.clear()
            raise
        finally:
            for kind in self.kinds:
                kind.end()

    def _on_all_ranks(self, label: str, allocate: Callable[[], T], size: int) -> T:
        def attempt() -> T:
            try:
                return allocate()
            except MemoryError:
                raise InputError(f"there is no memory for a cache of {size >> 20} MiB") from None

        return together(self._executor.world, label, attempt)
