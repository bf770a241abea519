"""One rank in each process, over MPI.

Calls block, since those are MPI's fastest. A watchdog thread ends the job when one outlasts the deadline.
"""

import ctypes
import faulthandler
import os
import sys
import threading
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NoReturn, TypeVar

import numpy as np
from numpy.typing import NDArray

from graphbuilder.core.sharding import consecutive
from graphbuilder.runtime.ranks.communicator import Buffer, Group, stall_message
from graphbuilder.util.cores import allowed_cores, fair_share
from graphbuilder.util.errors import OptionError, summary

T = TypeVar("T")
_EXIT_STATUS, _ABORT_SECONDS = 2, 3
# Before MPI 4, counts and offsets are 32-bit, so a larger buffer goes in pieces of so many items.
_PIECE = 1 << 28
_CUDA_SWITCH = "GRAPHBUILDER_CUDA_AWARE_MPI"
# The variables by which MPIs are told to take device pointers. Sites set them whichever MPI is loaded.
_CUDA_SWITCHES_BY_MPI = {
    "CRAY MPICH": "MPICH_GPU_SUPPORT_ENABLED",
    "MVAPICH": "MV2_USE_CUDA",
    "OPEN MPI": "OMPI_MCA_opal_cuda_support",
}


@dataclass(frozen=True)
class _Transfer:
    wait: Callable[[], None]


class MPIWorld:
    """The world, and its one communicator in this process."""

    # A failure ends the job.
    outlives_failure, failures_before_run = False, 0

    def __init__(self, comm: Any, timeout: float) -> None:
        from mpi4py import MPI

        if not isinstance(comm, MPI.Intracomm) or comm == MPI.COMM_NULL:
            raise OptionError("comm must be an mpi4py communicator, such as MPI.COMM_WORLD")
        self.rank: int = comm.Get_rank()
        self.size: int = comm.Get_size()
        self.communicators, self.processes = [self], self.size
        self.takes_device_buffers = _takes_device_buffers(MPI)
        self._everyone, self.timeout = tuple(range(self.size)), timeout
        self._waiting: tuple[str, Sequence[int], float] | None = None
        self._groups: dict[Group, Any] = {}
        self._closed, self._wait_for_all = threading.Event(), MPI.Request.Waitall
        self._comm: Any = comm
        threading.Thread(target=self._watch, name="MPI deadline", daemon=True).start()
        # A copy of our own, so that our messages never meet the caller's.
        self._comm = self._call("start-up", self._everyone, comm.Dup)
        host = self._call("start-up", self._everyone, self._comm.Split_type, MPI.COMM_TYPE_SHARED)
        self.host_rank: int = host.Get_rank()
        # The launcher may have bound each rank to cores of its own.
        own = allowed_cores()
        self.cores_per_rank = fair_share(own, self._call("start-up", self._everyone, host.allgather, own))
        host.Free()

    def exchange(self, label: str, value: T) -> list[T]:
        return list(self._call(label, self._everyone, self._comm.allgather, value))

    def handles(self) -> tuple[ctypes.c_void_p, ctypes.c_size_t]:
        """For C code: a loaded library through which it finds this MPI, and the communicator."""
        from mpi4py import MPI

        return ctypes.c_void_p(ctypes.CDLL(MPI.__file__)._handle), ctypes.c_size_t(self._comm.handle)

    def fail_stalled(self, rank: int, label: str, peer: int) -> NoReturn:
        end_job(self._comm, stall_message(rank, label, [peer], self.timeout))

    def run(self, work: Callable[[int], T]) -> list[T]:
        try:
            return [work(0)]
        except BaseException as error:
            end_job(self._comm, f"rank {self.rank} failed: {summary(error)}")

    def from_first_rank(self, values: NDArray[np.int64]) -> NDArray[np.int64]:
        shared = np.array(values, np.int64)
        self._call("the broadcast of the next token", self._everyone, self._comm.Bcast, shared)
        return shared

    def close(self) -> None:
        from mpi4py import MPI

        if not self._closed.is_set() and not MPI.Is_finalized():
            for handle in filter(None, (*self._groups.values(), self._comm)):
                self._call("shutdown", self._everyone, handle.Free)
        self._closed.set()

    def all_reduce(self, label: str, group: Group, send: Buffer, receive: Buffer) -> None:
        comm = self._group(label, group)
        if send.size <= _PIECE:
            self._call(label, group, comm.Allreduce, send, receive)
            return
        for pieces in zip(_pieces(send), _pieces(receive), strict=True):
            self._call(label, group, comm.Allreduce, *pieces)

    def all_gather(self, label: str, group: Group, send: Buffer, receive: Buffer) -> None:
        if receive.size <= _PIECE:
            self._call(label, group, self._group(label, group).Allgather, send, receive)
        else:
            self._trade(label, group, [send] * len(group), _parts(receive, [send.size] * len(group)))

    def all_to_all(
        self,
        label: str,
        group: Group,
        send: Buffer,
        send_sizes: Sequence[int],
        receive: Buffer,
        receive_sizes: Sequence[int],
    ) -> None:
        # Not Alltoallv: a rank cannot tell whether another's sizes are too large for it.
        self._trade(label, group, _parts(send, send_sizes), _parts(receive, receive_sizes))

    def start_send(self, label: str, peer: int, buffer: Buffer) -> _Transfer:
        return self._start(label, [peer], [(self._comm.Isend, buffer, peer)])

    def start_receive(self, label: str, peer: int, buffer: Buffer) -> _Transfer:
        return self._start(label, [peer], [(self._comm.Irecv, buffer, peer)])

    def _trade(self, label: str, group: Group, outgoing: list[Buffer], incoming: list[Buffer]) -> None:
        comm = self._group(label, group)
        messages = [(comm.Irecv, part, member) for member, part in enumerate(incoming)]
        messages += [(comm.Isend, part, member) for member, part in enumerate(outgoing)]
        self._start(label, group, messages).wait()

    def _start(self, label: str, peers: Sequence[int], messages: list[tuple[Any, Buffer, int]]) -> _Transfer:
        requests = [
            self._call(label, peers, start, piece, peer)
            for start, buffer, peer in messages
            for piece in _pieces(buffer)
        ]
        return _Transfer(partial(self._call, label, peers, self._wait_for_all, requests))

    def _group(self, label: str, group: Group) -> Any:
        """Made on first use, which involves only its members."""
        if group not in self._groups:
            members = self._comm.Get_group().Incl(group)
            self._groups[group] = self._call(label, group, self._comm.Create_group, members)
        return self._groups[group]

    def _call(self, label: str, peers: Sequence[int], function: Callable[..., Any], *arguments: Any) -> Any:
        self._waiting = (label, peers, time.monotonic())
        try:
            return function(*arguments)
        except RuntimeError as error:  # MPI.Exception
            end_job(self._comm, f"rank {self.rank} failed in {label}: {summary(error)}")
        finally:
            self._waiting = None

    def _watch(self) -> None:
        while not self._closed.wait(min(self.timeout / 4, 1)):
            if (waiting := self._waiting) and time.monotonic() - waiting[2] > self.timeout:
                end_job(self._comm, stall_message(self.rank, waiting[0], waiting[1], self.timeout))


def _takes_device_buffers(mpi: Any) -> bool:
    """What our variable says, or else the loaded MPI's own, unless that MPI says that it lacks CUDA."""
    if _CUDA_SWITCH in os.environ:
        return os.environ[_CUDA_SWITCH].lower() in ("1", "true")
    version = mpi.Get_library_version().upper()
    switches = (
        os.environ.get(name, "") for mpi_name, name in _CUDA_SWITCHES_BY_MPI.items() if mpi_name in version
    )
    if not any(value.lower() in ("1", "true") for value in switches):
        return False
    has_cuda = getattr(ctypes.CDLL(mpi.__file__), "MPIX_Query_cuda_support", None)
    return has_cuda is None or bool(has_cuda())


def _pieces(buffer: Buffer) -> list[Buffer]:
    return [buffer[first : first + _PIECE] for first in range(0, buffer.size, _PIECE)]


def _parts(buffer: Buffer, sizes: Sequence[int]) -> list[Buffer]:
    return [buffer[part.start : part.stop] for part in consecutive(tuple(sizes))]


def end_job(comm: Any, message: str) -> NoReturn:
    print(f"error: {message}", file=sys.stderr, flush=True)
    # Abort can wait for ever on a dead link, holding the GIL. This timer needs no GIL to end the process.
    faulthandler.dump_traceback_later(_ABORT_SECONDS, file=os.open(os.devnull, os.O_WRONLY), exit=True)
    # Lets the launcher pass the message on first.
    time.sleep(0.2)
    comm.Abort(_EXIT_STATUS)
    os._exit(_EXIT_STATUS)
