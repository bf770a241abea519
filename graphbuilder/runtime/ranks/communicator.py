"""What the runtime needs of a transport between ranks. Threads and MPI both provide it."""

from collections.abc import Callable, Sequence
from typing import Any, NoReturn, Protocol, TypeVar

import numpy as np
from numpy.typing import NDArray

DEFAULT_TIMEOUT = 60.0

T = TypeVar("T")
# World ranks, in the order in which a collective lays out their parts.
Group = tuple[int, ...]
# Flat and contiguous: a NumPy array, or an object with `__cuda_array_interface__` where that is taken.
Buffer = Any


class Transfer(Protocol):
    def wait(self) -> None:
        """Returns once the buffer may be read or reused."""


class Communicator(Protocol):
    """One rank's end. Buffers are bytes unless said otherwise, and `label` names the call in errors."""

    @property
    def rank(self) -> int: ...

    @property
    def takes_device_buffers(self) -> bool: ...

    def all_reduce(self, label: str, group: Group, send: Buffer, receive: Buffer) -> None:
        """The float32 sum, with the same bits on every rank."""

    def all_gather(self, label: str, group: Group, send: Buffer, receive: Buffer) -> None:
        """Equal parts, one after another."""

    def all_to_all(
        self,
        label: str,
        group: Group,
        send: Buffer,
        send_sizes: Sequence[int],
        receive: Buffer,
        receive_sizes: Sequence[int],
    ) -> None:
        """The i-th part of `send` goes to `group[i]`, and the i-th part of `receive` comes from it."""

    def start_send(self, label: str, peer: int, buffer: Buffer) -> Transfer:
        """Messages between two ranks arrive in the order in which they were started."""

    def start_receive(self, label: str, peer: int, buffer: Buffer) -> Transfer: ...


class World(Protocol):
    """The ranks of a job, of which this process runs some."""

    @property
    def communicators(self) -> Sequence[Communicator]:
        """One for each rank that runs here."""

    @property
    def size(self) -> int:
        """How many ranks the job has."""

    @property
    def processes(self) -> int: ...

    @property
    def host_rank(self) -> int:
        """How many earlier processes of the job are on this host."""

    @property
    def cores_per_rank(self) -> int:
        """A fair share of this host's cores for each rank that runs here."""

    @property
    def timeout(self) -> float:
        """The seconds that a rank may wait for another."""

    @property
    def outlives_failure(self) -> bool:
        """True if the world can run again after the RankError that it has just raised."""

    @property
    def failures_before_run(self) -> int:
        """How many runs had failed when the current one began."""

    def fail_stalled(self, rank: int, label: str, peer: int) -> NoReturn:
        """Ends the `run` in which `rank` has waited too long for `peer`."""

    def exchange(self, label: str, value: T) -> list[T]:
        """Every process's `value`, in order. It is for small Python objects, never tensors."""

    def run(self, work: Callable[[int], T]) -> list[T]:
        """Calls `work(i)` for each of `communicators`, side by side.

        A rank that raises, dies or stalls ends the job, with a message that names it or the collective.
        """

    def from_first_rank(self, values: NDArray[np.int64]) -> NDArray[np.int64]:
        """Rank 0's values, on every process."""

    def close(self) -> None: ...


def stall_message(rank: int, label: str, peers: Sequence[int], timeout: float) -> str:
    others = [str(peer) for peer in peers if peer != rank]
    whom = f"rank {others[0]}" if len(others) == 1 else f"ranks {', '.join(others)}"
    return (
        f"rank {rank} waited {timeout:g} s for {whom} in {label}; if the work is just slow, raise --timeout"
    )
