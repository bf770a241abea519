"""One rank's KV caches. Their memory follows use, so a long-context model starts small."""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
from numpy.typing import NDArray

from graphbuilder.core.errors import InputError
from graphbuilder.core.sharding import ring_count, ring_position
from graphbuilder.core.signature import CacheEntry, Pool
from graphbuilder.folder.manifest import Manifest
from graphbuilder.runtime.execution import cudart
from graphbuilder.runtime.execution.buffers import Buffer
from graphbuilder.runtime.execution.devices import HOST
from graphbuilder.runtime.execution.program import Program

MAX_CACHE_BYTES = 1 << 40
_ALLOCATION_BYTES, _ALIGNMENT = 1 << 27, 256


class Caches:
    """`buffers` maps each cache's input, and its output too, to one buffer: that makes updates in place."""

    def __init__(self, manifest: Manifest, program: Program, rows: int, context_length: int) -> None:
        self.entries = manifest.ranks[program.rank].caches
        self.mesh = manifest.options.mesh(program.rank)
        self.buffers: dict[str, Buffer] = {}
        self.rows, self._dtypes, self._allocate = rows, program.input_dtypes, program.cache_memory
        self.resize(context_length, "cross")

    def resize(self, capacity: int, pool: Pool = "self", dropped: Sequence[int] = ()) -> None:
        """A few layers at a time, so that it needs little extra memory. It never writes to the old buffers.

        Each row loses its oldest `dropped` tokens. Without those, it can be called again after a failure.
        """
        entries = [entry for entry in self.entries if entry.pool == pool]
        size = sum(self._bytes(entry, capacity) for entry in entries)
        if size > MAX_CACHE_BYTES:
            raise InputError(
                f"the cache would take {size >> 30} GiB, past the limit of {MAX_CACHE_BYTES >> 30}"
            )
        # One allocation for many layers is large enough for huge pages, which fill and read faster.
        count = max(1, _ALLOCATION_BYTES * len(entries) // max(size, 1))
        try:
            for first in range(0, len(entries), count):
                self._resize_together(entries[first : first + count], capacity, dropped)
        except MemoryError:
            raise InputError(f"there is no memory for a cache of {size >> 20} MiB") from None

    def slots(self, start: int, stop: int, evicted: int = 0) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
        """Where this rank keeps the positions from `start` to `stop` that it holds, and those positions."""
        member, ring = self.mesh.index("ring"), self.mesh.ring
        slots = np.arange(ring_count(max(start, evicted), member, ring), ring_count(stop, member, ring))
        return slots - evicted // ring, ring_position(slots, member, ring)

    def clear_after(self, lengths: Sequence[int], pool: Pool) -> None:
        """Some kernels read the unused slots, where a NaN would outlive any mask."""
        ends = [ring_count(length, self.mesh.index("ring"), self.mesh.ring) for length in lengths]
        for name in self._names(pool):
            for row, end in enumerate(ends):
                _clear_slots(self.buffers[name].row(row), end)

    def buffers_of(self, pool: Pool) -> dict[str, Buffer]:
        pairs = (pair for entry in self.entries if entry.pool == pool for pair in entry.names())
        return {name: self.buffers[name] for pair in pairs for name in pair if name in self.buffers}

    def copy_rows(self, sources: Sequence[tuple["Caches", int]]) -> None:
        """Fills each row from a row of other caches."""
        for name in self._names("self", "window", "cross"):
            for row, (caches, other_row) in enumerate(sources):
                if name in caches.buffers:
                    _copy_slots(self.buffers[name].row(row), caches.buffers[name].row(other_row))

    @contextmanager
    def editing(self, name: str) -> Iterator[NDArray[Any]]:
        """The cache's memory itself, or a copy that goes back to the GPU."""
        array = self.buffers[name].read()
        yield array
        if self.buffers[name].device != HOST:
            self.buffers[name].write(array)

    def _names(self, *pools: Pool) -> list[str]:
        names = (name for entry in self.entries if entry.pool in pools for name, _ in entry.names())
        return [name for name in names if name in self.buffers]

    def _bytes(self, entry: CacheEntry, capacity: int) -> int:
        itemsize: int = self._dtypes[entry.names()[0][0]].itemsize
        return self.rows * entry.heads * capacity * sum(entry.sizes.values()) * itemsize

    def _resize_together(self, entries: Sequence[CacheEntry], capacity: int, dropped: Sequence[int]) -> None:
        layout, size = [], 0
        for entry in entries:
            for names, width in zip(entry.names(), entry.sizes.values(), strict=True):
                shape, dtype = (self.rows, entry.heads, capacity, width), self._dtypes[names[0]]
                layout.append((names, size, dtype, shape))
                size += -(-math.prod(shape) * dtype.itemsize // _ALIGNMENT) * _ALIGNMENT
        memory = self._allocate(size)
        for names, offset, dtype, shape in layout:
            resized, old = memory.part(offset, dtype, shape), self.buffers.get(names[0])
            if old and any(dropped):
                for row, tokens in enumerate(dropped):
                    _copy_slots(resized.row(row), old.row(row), tokens // self.mesh.ring)
            elif old:
                _copy_slots(resized, old)
            self.buffers.update(dict.fromkeys(names, resized))


def _copy_slots(target: Buffer, source: Buffer, first: int = 0) -> None:
    """Fills the target's first slots from the source's `first` on, as far as both go."""
    rows, heads, capacity, width = target.shape
    count, slot = min(source.shape[2] - first, capacity), width * target.dtype.itemsize
    if count <= 0:
        return
    if target.device == HOST:
        target.read()[:, :, :count] = source.read()[:, :, first : first + count]
        return
    cudart.copy_strided(
        target.device.index,
        *(target.pointer, capacity * slot),
        *(source.pointer + first * slot, source.shape[2] * slot),
        count * slot,
        rows * heads,
    )


def _clear_slots(cache: Buffer, first: int) -> None:
    rows, heads, capacity, width = cache.shape
    slot = width * cache.dtype.itemsize
    if cache.device == HOST:
        cache.read()[:, :, first:] = 0
    elif first < capacity:
        start, size = cache.pointer + first * slot, (capacity - first) * slot
        cudart.zero_strided(cache.device.index, start, capacity * slot, size, rows * heads)
