"""One rank's KV caches. Their memory follows use, so a long-context model starts small."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
from numpy.typing import NDArray

from graphbuilder.core.dtypes import UINT8
from graphbuilder.core.errors import InputError
from graphbuilder.core.sharding import ring_count, ring_position
from graphbuilder.core.signature import CacheEntry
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

    def resize(self, capacity: int, kind: str = "self") -> None:
        """A few layers at a time, so that it needs little extra memory.

        After a failure it can be called again.
        """
        entries = [entry for entry in self.entries if entry.kind == kind]
        size = sum(self._bytes(entry, capacity) for entry in entries)
        if size > MAX_CACHE_BYTES:
            raise InputError(
                f"the cache would take {size >> 30} GiB, past the limit of {MAX_CACHE_BYTES >> 30}"
            )
        # One allocation for many layers is large enough for huge pages, which fill and read faster.
        count = max(1, _ALLOCATION_BYTES * len(entries) // max(size, 1))
        try:
            for first in range(0, len(entries), count):
                self._resize_together(entries[first : first + count], capacity)
        except MemoryError:
            raise InputError(f"there is no memory for a cache of {size >> 20} MiB") from None

    def slots(self, start: int, stop: int) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
        """Where this rank keeps the positions from `start` to `stop` that it holds, and those positions."""
        member, ring = self.mesh.index("ring"), self.mesh.ring
        slots = np.arange(ring_count(start, member, ring), ring_count(stop, member, ring))
        return slots, ring_position(slots, member, ring)

    def clear_after(self, lengths: Sequence[int]) -> None:
        """Some kernels read the unused slots, where a NaN would outlive any mask."""
        ends = [ring_count(length, self.mesh.index("ring"), self.mesh.ring) for length in lengths]
        for name in self._names("self"):
            with self.editing(name) as held:
                for row, end in enumerate(ends):
                    held[row, :, end:] = 0

    def copy_rows(self, sources: Sequence[tuple["Caches", int]]) -> None:
        """Fills each row from a row of other caches."""
        for name in (*self._names("self"), *self._names("cross")):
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

    def _names(self, kind: str) -> list[str]:
        names = (name for entry in self.entries if entry.kind == kind for name, _ in entry.names())
        return [name for name in names if name in self.buffers]

    def _bytes(self, entry: CacheEntry, capacity: int) -> int:
        itemsize: int = self._dtypes[entry.names()[0][0]].itemsize
        return 2 * self._rows * entry.heads * capacity * entry.head_dim * itemsize

    def _resize_together(self, entries: Sequence[CacheEntry], capacity: int) -> None:
        memory = Buffer.zeros(HOST, UINT8, (sum(self._bytes(entry, capacity) for entry in entries),)).read()
        for entry in entries:
            for name, output in entry.names():
                own, memory = np.split(memory, [self._bytes(entry, capacity) // 2])
                resized = own.view(self._dtypes[name]).reshape(
                    self._rows, entry.heads, capacity, entry.head_dim
                )
                if name in self.buffers:
                    old = self.buffers[name].read()[:, :, :capacity]
                    resized[:, :, : old.shape[2]] = old
                self.buffers.update(dict.fromkeys((name, output), Buffer.holding(self._device, resized)))
