"""One rank's KV caches. Their memory follows use, so a long-context model starts small."""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
from numpy.typing import NDArray

from graphbuilder.core.dtypes import UINT8
from graphbuilder.core.errors import InputError
from graphbuilder.core.sharding import ring_count, ring_position
from graphbuilder.core.signature import CacheEntry, Pool
from graphbuilder.folder.manifest import Manifest
from graphbuilder.runtime.execution.devices import HOST, Buffer
from graphbuilder.runtime.execution.program import Program

MAX_CACHE_BYTES = 1 << 40
_ALLOCATION_BYTES = 1 << 27


class Caches:
    """`buffers` maps each cache's input, and its output too, to one buffer: that makes updates in place."""

    def __init__(self, manifest: Manifest, program: Program, rows: int, context_length: int) -> None:
        self.entries = manifest.ranks[program.rank].caches
        self.mesh = manifest.options.mesh(program.rank)
        self.buffers: dict[str, Buffer] = {}
        self._device, self._dtypes, self._rows = program.device, program.input_dtypes, rows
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
            with self.editing(name) as held:
                for row, end in enumerate(ends):
                    held[row, :, end:] = 0

    def buffers_of(self, pool: Pool) -> dict[str, Buffer]:
        pairs = (pair for entry in self.entries if entry.pool == pool for pair in entry.names())
        return {name: self.buffers[name] for pair in pairs for name in pair if name in self.buffers}

    def copy_rows(self, sources: Sequence[tuple["Caches", int]]) -> None:
        """Fills each row from a row of other caches."""
        for name in self._names("self", "window", "cross"):
            arrays = {caches: caches.buffers[name].read() for caches, _ in sources if name in caches.buffers}
            with self.editing(name) as held:
                for row, (caches, other_row) in enumerate(sources):
                    if caches in arrays:
                        kept = arrays[caches][other_row, :, : held.shape[2]]
                        held[row, :, : kept.shape[1]] = kept

    @contextmanager
    def editing(self, name: str) -> Iterator[NDArray[Any]]:
        """The cache's memory itself, or a copy that goes back to the GPU."""
        array = self.buffers[name].read()
        yield array
        if self._device != HOST:
            self.buffers[name].write(array)

    def _names(self, *pools: Pool) -> list[str]:
        names = (name for entry in self.entries if entry.pool in pools for name, _ in entry.names())
        return [name for name in names if name in self.buffers]

    def _bytes(self, entry: CacheEntry, capacity: int) -> int:
        itemsize: int = self._dtypes[entry.names()[0][0]].itemsize
        return self._rows * entry.heads * capacity * sum(entry.sizes.values()) * itemsize

    def _resize_together(self, entries: Sequence[CacheEntry], capacity: int, dropped: Sequence[int]) -> None:
        memory = Buffer.zeros(HOST, UINT8, (sum(self._bytes(entry, capacity) for entry in entries),)).read()
        for entry in entries:
            for (name, output), size in zip(entry.names(), entry.sizes.values(), strict=True):
                shape, dtype = (self._rows, entry.heads, capacity, size), self._dtypes[name]
                own, memory = np.split(memory, [math.prod(shape) * dtype.itemsize])
                resized = own.view(dtype).reshape(shape)
                for row, old in enumerate(self.buffers[name].read() if name in self.buffers else ()):
                    kept = old[:, dropped[row] // self.mesh.ring if dropped else 0 :][:, :capacity]
                    resized[row, :, : kept.shape[1]] = kept
                self.buffers.update(dict.fromkeys((name, output), Buffer.holding(self._device, resized)))
