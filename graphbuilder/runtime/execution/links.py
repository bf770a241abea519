"""Links between ranks, over which our library carries out the collectives inside each rank's one session."""

import ctypes
import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from ctypes import c_double, c_size_t, c_void_p
from typing import Any

from graphbuilder.kernels.library import Library
from graphbuilder.runtime.ranks.communicator import World
from graphbuilder.runtime.ranks.mpi import MPIWorld
from graphbuilder.runtime.ranks.threads import ThreadWorld


class _LinkState(ctypes.Structure):
    """The first fields of Link in csrc/ranks/link.h."""

    _fields_ = (("bytes_sent", c_size_t), ("late_rank", ctypes.c_ssize_t), ("label", ctypes.c_char * 128))


class _Handle:
    """An object of the library's, which `opener` makes, and `close` frees when the handle goes."""

    def __init__(self, opener: Any, close: Any, *arguments: object) -> None:
        opener.restype = c_void_p
        self.pointer = c_void_p(opener(*arguments))
        if not self.pointer:
            raise MemoryError
        # A stalled rank may still be using it at exit.
        weakref.finalize(self, close, self.pointer).atexit = False


class Link:
    """One rank's end. It keeps the post office of a world of threads alive."""

    def __init__(self, library: Library, world: World, rank: int, office: _Handle | None) -> None:
        exports, timeout = library.exports, c_double(world.timeout)
        self._attach, self._world, self._rank, self._office = exports.attach_link, world, rank, office
        if office:
            arguments = (office.pointer, c_size_t(rank), timeout)
            self._handle = _Handle(exports.open_thread_link, exports.close_link, *arguments)
        else:
            assert isinstance(world, MPIWorld)
            self._handle = _Handle(exports.open_mpi_link, exports.close_link, *world.handles(), timeout)
        self._state = _LinkState.from_address(self._handle.pointer.value or 0)

    @property
    def bytes_sent(self) -> int:
        return int(self._state.bytes_sent)

    @contextmanager
    def attached(self) -> Iterator[None]:
        """Lets this thread run the graph once."""
        self._attach(self._handle.pointer, c_size_t(self._world.failures_before_run))
        try:
            yield
        finally:
            self._attach(None, c_size_t(0))
            if self._state.late_rank >= 0:
                self._world.fail_stalled(self._rank, self._state.label.decode(), self._state.late_rank)


def open_links(library: Library | None, world: World) -> dict[int, Link]:
    """The link of each rank in this process, or none unless all have our kernels.

    Every process must call it.
    """
    if world.size == 1 or not all(world.exchange("choosing kernels", library is not None)) or library is None:
        return {}
    office = None
    if isinstance(world, ThreadWorld):
        exports, failures = library.exports, ctypes.byref(world.failures)
        office = _Handle(exports.open_post_office, exports.close_post_office, c_size_t(world.size), failures)
    return {each.rank: Link(library, world, each.rank, office) for each in world.communicators}
