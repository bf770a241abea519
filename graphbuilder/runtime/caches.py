"""One rank's KV caches. Their memory follows use, so a long-context model starts small."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from graphbuilder.core.dtypes import PRECISIONS, UINT8
from graphbuilder.core.errors import InputError
from graphbuilder.core.manifest import CacheEntry, Manifest
from graphbuilder.core.sharding import PADDING_SLACK, ring_count, tokens_per_rank
from graphbuilder.runtime.devices import HOST, Buffer, Device

MAX_CACHE_BYTES = 1 << 40
_SPARE_SLOTS = 64
_ALLOCATION_BYTES = 1 << 27


class Caches:
    """`buffers` maps each cache's input, and its output too, to one buffer: that makes updates in place."""

    def __init__(self, manifest: Manifest, rank: int, device: Device, batch: int, context: int) -> None:
        self.entries = manifest.ranks[rank].caches
        self.mesh = manifest.options.mesh(rank)
        self.buffers: dict[str, Buffer] = {}
        self.capacity = 0
        self._device, self._batch = device, batch
        self._limit = manifest.spec.max_length + PADDING_SLACK
        self._resize("cross", context)

    def reserve(self, past: int, seq: int) -> bool:
        """Makes room for `seq` tokens, padding included, after `past`. Says whether the buffers moved."""
        mesh, needed = self.mesh, past + seq
        if mesh.ring > 1:
            needed = (
                ring_count(past, mesh.index("ring"), mesh.ring) + tokens_per_rank(seq, mesh) * mesh.ulysses
            )
        if needed <= self.capacity:
            return False
        # On the CPU some lowerings read the spare slots too. On a GPU it is growing that is slow.
        spare = needed // 16 if self._device == HOST else needed
        capacity = max(needed, min(needed + spare + _SPARE_SLOTS, self._limit))
        self._resize("self", capacity)
        self.capacity = capacity
        return True

    def read(self, entry: CacheEntry) -> list[NDArray[Any]]:
        """The keys and the values."""
        return [self.buffers[name].read() for name, _ in entry.names()]

    def _resize(self, kind: str, capacity: int) -> None:
        entries = [entry for entry in self.entries if entry.kind == kind]
        size = self._batch * capacity * sum(map(bytes_per_token, entries))
        if size > MAX_CACHE_BYTES:
            raise InputError(
                f"the cache would take {size >> 30} GiB, past the limit of {MAX_CACHE_BYTES >> 30}"
            )
        # One allocation for many layers is large enough for huge pages, which fill and read faster.
        step = max(1, _ALLOCATION_BYTES * len(entries) // max(size, 1))
        for first in range(0, len(entries), step):
            group = entries[first : first + step]
            try:
                memory = Buffer.zeros(
                    HOST, UINT8, (self._batch * capacity * sum(map(bytes_per_token, group)),)
                ).read()
            except MemoryError:
                raise InputError(f"there is no memory for a cache of {size >> 20} MiB") from None
            for entry in group:
                for name, output in entry.names():
                    own, memory = np.split(memory, [self._batch * capacity * bytes_per_token(entry) // 2])
                    grown = own.view(PRECISIONS[entry.dtype]).reshape(
                        self._batch, entry.heads, capacity, entry.head_dim
                    )
                    if name in self.buffers:
                        old = self.buffers[name].read()[:, :, :capacity]
                        np.copyto(grown[:, :, : old.shape[2]], old)
                    self.buffers[name] = self.buffers[output] = Buffer.holding(self._device, grown)


def bytes_per_token(entry: CacheEntry) -> int:
    return 2 * entry.heads * entry.head_dim * PRECISIONS[entry.dtype].itemsize
