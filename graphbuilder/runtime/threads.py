"""All ranks inside one process, a thread each."""

import threading
import time
from collections import defaultdict, deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from queue import SimpleQueue
from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray

from graphbuilder.core.errors import Error, RankError
from graphbuilder.core.sharding import consecutive
from graphbuilder.runtime.communicator import Buffer, Group, stall_message
from graphbuilder.runtime.sessions import summary

T = TypeVar("T")


class ThreadWorld:
    """After any rank fails, every later call fails too: messages may still be on their way."""

    host_rank = 0

    def __init__(self, size: int, timeout: float) -> None:
        self.communicators = [_Endpoint(self, rank) for rank in range(size)]
        self.host_ranks = size
        self._timeout = timeout
        self._changed = threading.Condition()
        self._mail: defaultdict[tuple[int, int], deque[NDArray[Any]]] = defaultdict(deque)
        self._progress = time.monotonic()
        self._failure: Error | None = None
        self._jobs: list[SimpleQueue[Callable[[], None] | None]] = [SimpleQueue() for _ in range(size)]
        # Daemons, so that a stalled rank cannot keep the process alive.
        for rank, jobs in enumerate(self._jobs if size > 1 else []):
            threading.Thread(target=_serve, args=(jobs,), name=f"rank {rank}", daemon=True).start()

    def exchange(self, label: str, value: T) -> list[T]:
        return [value]

    def from_first_rank(self, values: NDArray[np.int64]) -> NDArray[np.int64]:
        return values

    def run(self, work: Callable[[int], T]) -> list[T]:
        ranks = range(len(self.communicators))
        if len(ranks) == 1:
            return [work(0)]
        results: dict[int, T] = {}

        def attempt(rank: int) -> None:
            try:
                result = work(rank)
            except BaseException as error:
                self._fail(RankError(f"rank {rank} failed: {summary(error)}"))
                return
            with self._changed:
                results[rank] = result
                self._announce()

        def late() -> str | None:
            # While no rank has finished, slowness is only work.
            missing = [str(rank) for rank in ranks if rank not in results]
            return f"rank {', '.join(missing)} made no progress for {self._timeout:g} s" if results else None

        with self._changed:
            self._raise_failure()
            self._announce()
            for rank in ranks:
                self._jobs[rank].put(partial(attempt, rank))
            try:
                self._wait(lambda: len(results) == len(ranks), late)
            except KeyboardInterrupt:
                self._fail(RankError("the ranks were interrupted in mid-step; load the model again"))
                raise
        return [results[rank] for rank in ranks]

    def close(self) -> None:
        self._fail(RankError("the model is closed"))
        for jobs in self._jobs:
            jobs.put(None)

    def post(self, source: int, target: int, data: NDArray[Any]) -> None:
        with self._changed:
            self._mail[source, target].append(data)
            self._announce()

    def collect(self, label: str, source: int, target: int, size: int) -> NDArray[Any]:
        with self._changed:
            box = self._mail[source, target]
            self._wait(lambda: bool(box), lambda: stall_message(target, label, [source], self._timeout))
            data = box.popleft()
        if data.size != size:
            raise RankError(f"in {label}, rank {source} sent {data.size} items and {size} were expected")
        return data

    def _wait(self, done: Callable[[], bool], complaint: Callable[[], str | None]) -> None:
        while not done():
            self._raise_failure()
            left = self._progress + self._timeout - time.monotonic()
            if left <= 0 and (message := complaint()):
                self._fail(RankError(message))
            else:
                self._changed.wait(min(left if left > 0 else self._timeout, threading.TIMEOUT_MAX))

    def _announce(self) -> None:
        self._progress = time.monotonic()
        self._changed.notify_all()

    def _fail(self, error: Error) -> None:
        with self._changed:
            self._failure = self._failure or error
            self._changed.notify_all()

    def _raise_failure(self) -> None:
        if self._failure:
            raise RankError(str(self._failure))


def _serve(jobs: "SimpleQueue[Callable[[], None] | None]") -> None:
    while job := jobs.get():
        job()
        # It holds the step's buffers.
        del job


@dataclass(frozen=True)
class _Transfer:
    wait: Callable[[], None]


class _Endpoint:
    """Every collective is built from messages, which are copied when they are sent and so never block."""

    takes_device_buffers = False

    def __init__(self, world: ThreadWorld, rank: int) -> None:
        self._world, self.rank = world, rank

    def all_reduce(self, label: str, group: Group, send: Buffer, receive: Buffer) -> None:
        # One order of addition on every rank, so that all get the same bits.
        first, *others = self._trade(label, group, [send.copy()] * len(group), [send.size] * len(group))
        receive[...] = first
        with np.errstate(all="ignore"):
            for part in others:
                receive += part

    def all_gather(self, label: str, group: Group, send: Buffer, receive: Buffer) -> None:
        np.concatenate(
            self._trade(label, group, [send.copy()] * len(group), [send.size] * len(group)), out=receive
        )

    def all_to_all(
        self,
        label: str,
        group: Group,
        send: Buffer,
        send_sizes: Sequence[int],
        receive: Buffer,
        receive_sizes: Sequence[int],
    ) -> None:
        parts = [send[part.start : part.stop].copy() for part in consecutive(tuple(send_sizes))]
        np.concatenate(self._trade(label, group, parts, receive_sizes), out=receive)

    def start_send(self, label: str, peer: int, buffer: Buffer) -> _Transfer:
        self._world.post(self.rank, peer, buffer.copy())
        return _Transfer(lambda: None)

    def start_receive(self, label: str, peer: int, buffer: Buffer) -> _Transfer:
        return _Transfer(lambda: np.copyto(buffer, self._world.collect(label, peer, self.rank, buffer.size)))

    def _trade(self, label: str, group: Group, parts: Sequence[Buffer], sizes: Sequence[int]) -> list[Buffer]:
        for peer, part in zip(group, parts, strict=True):
            self._world.post(self.rank, peer, part)
        return [
            self._world.collect(label, peer, self.rank, size) for peer, size in zip(group, sizes, strict=True)
        ]
