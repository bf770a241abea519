"""The cache of layers that attend to every earlier token, whose methods are the protocol of all caches."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import groupby
from typing import ClassVar, Self

from graphbuilder.core.dtypes import UINT8, DType
from graphbuilder.core.sharding import PADDING_SLACK, Mesh, ring_count, tokens_per_rank
from graphbuilder.core.signature import CacheEntry
from graphbuilder.runtime.backends.base import Buffer, Shape
from graphbuilder.runtime.backends.cpu import HOST
from graphbuilder.runtime.execution.executor import Executor
from graphbuilder.runtime.execution.program import Program

_UNALLOCATED = HOST.zeros(UINT8, (0, 0, 0, 0))


@dataclass(eq=False)
class CacheTensor:
    """One layer's keys or values on one rank, [rows, heads, capacity, width].

    The graph's input and output of these `names` are bound to one buffer, which makes updates in place.
    """

    program: Program
    entry: CacheEntry
    # 0 for the keys, and 1 for the values.
    part: int
    names: tuple[str, str]
    dtype: DType
    width: int
    ring_member: int
    buffer: Buffer = _UNALLOCATED

    def shape(self, rows: int, capacity: int) -> Shape:
        return rows, self.entry.heads, capacity, self.width

    def bound(self, rows: range) -> Buffer:
        """Some rows, as the graph takes them."""
        return self.buffer.borrow(rows)

    def nbytes(self, rows: int, capacity: int) -> int:
        return math.prod(self.shape(rows, capacity)) * self.dtype.itemsize


@dataclass(frozen=True)
class Snapshot:
    """A copy of one row's `positions`, with a buffer for each tensor of the cache that it came from."""

    positions: range
    buffers: Sequence[Buffer]


class DenseCache:
    """The keys and values of a batch of rows, on every rank of this process.

    A row holds its tokens from position `evicted[row]` on, which is 0 except under a window. The ranks of a
    ring each hold a share of them.

    Another kind of cache is a subclass. It holds the graph's caches of its `pool`, and overrides what
    differs.
    """

    by_pool: ClassVar[dict[str, type["DenseCache"]]] = {}
    pool: ClassVar[str] = "self"
    # The ranks of a ring each hold only a share of a row.
    is_dealt: ClassVar[bool] = True
    # A row drops its oldest tokens, so any of its slots may be in use.
    evicts: ClassVar[bool] = False
    # Each step overwrites a row, which can therefore go back only to a checkpoint.
    is_state: ClassVar[bool] = False

    def __init_subclass__(cls) -> None:
        cls.by_pool[cls.pool] = cls

    def __init__(self, executor: Executor, context_length: int) -> None:
        self._executor, self._context_length = executor, context_length
        self._mesh = executor.mesh if self.is_dealt else Mesh()
        self.tensors = [tensor for program in executor.programs for tensor in self._tensors_of(program)]
        self.evicted: list[int] = []
        # These count every process's ranks, so that all come to the same decisions.
        self.entries = [
            [each for each in rank.caches if each.pool == self.pool] for rank in executor.graph.ranks
        ]
        self.slot_bytes = sum(
            self._token_bytes(rank, entry) for rank, entries in enumerate(self.entries) for entry in entries
        )

    def slots_needed(self, past: int, width: int) -> int:
        """The slots that a row needs for a step of `width` tokens, padding included, after `past` ones."""
        return self._executor.fixed_sizes.get("capacity") or slots_needed(past, width, self._mesh)

    def capacity_for(self, past: int, width: int, expected: int) -> int:
        """The slots to allocate for such a step. `expected` more tokens are likely to follow it."""
        needed = self.slots_needed(past, width)
        if "capacity" in self._executor.fixed_sizes:
            return needed
        roomy = self._executor.device.cache_capacity(needed, expected)
        return max(needed, min(roomy, self._executor.signature.max_length + PADDING_SLACK))

    def snapshot_bytes(self, tokens: int) -> int:
        """The memory of a copy of so many of a row's tokens, on all ranks together."""
        return tokens * self.slot_bytes // self._mesh.ring

    def resize(self, rows: int, capacity: int, lengths: Sequence[int], allocation_bytes: int) -> None:
        """Moves the tensors to buffers of a new shape, a few at a time, so that it needs little more memory.

        After a failure it can be called again.
        """
        stale = [tensor for tensor in self.tensors if tensor.buffer.shape != tensor.shape(rows, capacity)]
        for program, own in groupby(stale, lambda tensor: tensor.program):
            tensors = list(own)
            count = max(1, allocation_bytes // max(1, *(tensor.nbytes(rows, capacity) for tensor in tensors)))
            for first in range(0, len(tensors), count):
                group = tensors[first : first + count]
                buffers = program.allocate_cache([(each.dtype, each.shape(rows, capacity)) for each in group])
                for tensor, buffer in zip(group, buffers, strict=True):
                    for row, length in enumerate(lengths):
                        _copy(buffer, row, 0, tensor.buffer, row, self.slots(tensor, row, 0, length))
                    tensor.buffer = buffer

    def release(self) -> None:
        """Frees the memory now, whoever still refers to this cache."""
        for tensor in self.tensors:
            tensor.buffer = _UNALLOCATED

    def is_ready(self, row: int, length: int, width: int, capacity: int) -> bool:
        """False if a row of `length` tokens needs `make_ready` before a step of `width`."""
        return True

    def make_ready(self, row: int, lengths: list[int]) -> None:
        """Readies a row for its next step. If that fails halfway, it leaves the row's length at 0."""

    def skip_to(self, row: int, length: int) -> None:
        """Starts an empty row at `length` tokens, before its slots are filled."""

    def earliest(self, row: int) -> int:
        """The fewest tokens, besides none, that a row can be trimmed to."""
        return 0

    def reachable(self, row: int, length: int) -> int:
        """The most tokens, up to `length`, that a row can go back to."""
        return length if length >= self.earliest(row) else 0

    def checkpoint(self, row: int, length: int, *, lasting: bool) -> None:
        """Makes a row's present `length` reachable.

        Unless it is `lasting`, the next checkpoint replaces it.
        """

    @property
    def checkpoint_bytes(self) -> int:
        """The memory of all rows' checkpoints."""
        return 0

    def go_back(self, row: int, length: int) -> None:
        """Gives a row what it held after `length` tokens, which is `reachable`."""

    def begin(self) -> None:
        """Starts to keep what `roll_back` needs."""

    def roll_back(self, lengths: Sequence[int]) -> None:
        """Puts the rows back as they were at `begin`, when they had these lengths."""

    def end(self) -> None:
        """Drops what was kept since `begin`."""

    def trim(self, row: int, length: int) -> None:
        """Forgets a row's tokens from `length` on. Later steps write over their slots."""
        if length == 0:
            self.evicted[row] = 0

    def clear(self, row: int, length: int) -> None:
        """Zeroes the slots after a row's tokens. Some kernels read them, and a NaN outlives any mask."""
        for tensor in self.tensors:
            tensor.buffer.clear_slots(row, self.slots(tensor, row, 0, length).stop)

    def copy(self, row: int, source: Self, source_row: int, length: int) -> None:
        """Fills a row from one of `length` tokens, in this cache or another."""
        self.evicted[row] = source.evicted[source_row]
        for tensor, other in zip(self.tensors, source.tensors, strict=True):
            _copy(tensor.buffer, row, 0, other.buffer, source_row, self.slots(tensor, row, 0, length))

    def snapshot(self, row: int, positions: range) -> Snapshot:
        """A copy of some positions that a row holds."""
        buffers = []
        for program, own in groupby(self.tensors, lambda tensor: tensor.program):
            held = {tensor: self.slots(tensor, row, positions.start, positions.stop) for tensor in own}
            copies = program.device.lasting([(each.dtype, each.shape(1, len(held[each]))) for each in held])
            for (tensor, slots), buffer in zip(held.items(), copies, strict=True):
                _copy(buffer, 0, 0, tensor.buffer, row, slots)
            buffers += copies
        return Snapshot(positions, buffers)

    def restore(self, row: int, snapshots: Sequence[Snapshot], positions: range) -> None:
        """Extends a row over `positions`, from snapshots that together cover all up to their end."""
        for snapshot in snapshots:
            start = max(positions.start, snapshot.positions.start)
            stop = min(positions.stop, snapshot.positions.stop)
            for tensor, buffer in zip(self.tensors, snapshot.buffers, strict=True) if start < stop else ():
                slots = self.slots(tensor, row, start, stop)
                skipped = self._share(tensor, start) - self._share(tensor, snapshot.positions.start)
                _copy(tensor.buffer, row, slots.start, buffer, 0, range(skipped, skipped + len(slots)))

    def slots(self, tensor: CacheTensor, row: int, start: int, stop: int) -> range:
        """The slots in which a tensor holds its share of a row's positions from `start` to `stop`."""
        evicted = self.evicted[row]
        return range(self._share(tensor, max(start - evicted, 0)), self._share(tensor, stop - evicted))

    def _share(self, tensor: CacheTensor, tokens: int) -> int:
        return ring_count(tokens, tensor.ring_member, self._mesh.ring)

    def _token_bytes(self, rank: int, entry: CacheEntry) -> int:
        coded = self._executor.coded_caches[rank]
        held = [coded[name] for name, _ in entry.names() if name in coded]
        return entry.heads * sum(dtype.itemsize * width for dtype, width in held) or entry.bytes_per_token

    def _tensors_of(self, program: Program) -> Iterator[CacheTensor]:
        member = self._executor.manifest.options.mesh(program.rank).index("ring") if self.is_dealt else 0
        coded = self._executor.coded_caches[program.rank]
        for entry in self._executor.graph.ranks[program.rank].caches:
            for part, (names, width) in enumerate(zip(entry.names(), entry.sizes.values(), strict=True)):
                if entry.pool == self.pool:
                    dtype, held_width = coded.get(names[0], (program.input_dtypes[names[0]], width))
                    yield CacheTensor(program, entry, part, names, dtype, held_width, member)


DenseCache.by_pool[DenseCache.pool] = DenseCache


def slots_needed(past: int, width: int, mesh: Mesh) -> int:
    """The slots that the fullest rank needs for a step of `width` tokens after `past` ones."""
    if mesh.ring == 1:
        return past + width
    held = max(ring_count(past, member, mesh.ring) for member in (0, mesh.ring - 1))
    return held + tokens_per_rank(width, mesh) * mesh.ulysses


def _copy(target: Buffer, row: int, first: int, source: Buffer, source_row: int, slots: range) -> None:
    if slots:
        target.copy_slots(row, first, source, source_row, slots)
