"""All-reduces that run inside a session, on our kernel, where all ranks share memory."""

import ctypes
from collections.abc import Iterator
from contextlib import contextmanager

from graphbuilder.core.dtypes import FLOAT32
from graphbuilder.kernels.library import Library
from graphbuilder.runtime.execution.collectives import Collective
from graphbuilder.runtime.ranks.communicator import World


class _Link(ctypes.Structure):
    """As in csrc/all_reduce.c."""

    _fields_ = (
        ("memory", ctypes.c_void_p),
        ("rank", ctypes.c_size_t),
        ("ranks", ctypes.c_size_t),
        ("timeout", ctypes.c_double),
        ("calls", ctypes.c_size_t),
        ("bytes_sent", ctypes.c_size_t),
        ("late_rank", ctypes.c_ssize_t),
    )


class SharedAllReduce:
    """One rank's end of the AllReduce kernel."""

    def __init__(self, library: Library, world: World, rank: int, address: int) -> None:
        self._attach, self._world = library.exports.attach_link, world
        self._link = _Link(address, rank, world.size, world.timeout)
        self._labels: list[str] = []

    @staticmethod
    def for_ranks(library: Library | None, world: World) -> "dict[int, SharedAllReduce]":
        """The end of each rank in this process, or none. Every process of the world must call it."""
        if world.size == 1:
            return {}
        everyone_has_kernels = all(world.exchange("choosing kernels", library is not None))
        if library is None or not everyone_has_kernels:
            return {}
        memory = world.shared_memory(library.exports.shared_memory_bytes(ctypes.c_size_t(world.size)))
        if memory is None:
            return {}
        ranks = [communicator.rank for communicator in world.communicators]
        return {rank: SharedAllReduce(library, world, rank, memory.ctypes.data) for rank in ranks}

    @property
    def bytes_sent(self) -> int:
        return int(self._link.bytes_sent)

    def adopts(self, collective: Collective) -> bool:
        """Whether the kernel will carry out this collective. Ask for each of a graph's, in order."""
        is_over_all_ranks = sorted(collective.group) == list(range(self._world.size))
        if adopted := collective.op == "AllReduce" and collective.dtype == FLOAT32 and is_over_all_ranks:
            self._labels.append(collective.label)
        return adopted

    @contextmanager
    def attached(self) -> Iterator[None]:
        """Lets this thread run the graph once."""
        link = self._link
        link.calls, link.late_rank = 0, -1
        self._attach(ctypes.byref(link))
        try:
            yield
        finally:
            self._attach(None)
            if link.late_rank >= 0:
                self._world.fail_stalled(link.rank, self._labels[link.calls], link.late_rank)
