"""All ranks inside one process, a thread each."""

import atexit
import ctypes
import os
import threading
import time
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from queue import Empty, SimpleQueue
from typing import Any, NoReturn, TypeVar

import numpy as np
from numpy.typing import NDArray

from graphbuilder.core.sharding import consecutive
from graphbuilder.runtime.ranks.communicator import Buffer, Group, stall_message
from graphbuilder.util.cores import usable_cores
from graphbuilder.util.errors import RankError, summary

T = TypeVar("T")
# The sender, the receiver, and the group of a collective, or None for a message between the two alone.
Channel = tuple[int, int, Group | None]
# A channel's message, by its number.
Key = tuple[Channel, int]
# In a larger group, the first member sorts everyone's parts, so that wake-ups do not grow with the square.
_MOST_PEERS = 4


@dataclass
class _Round:
    """One call of `run`.

    Its messages end with it, so a round that fails leaves nothing for the next to find.
    """

    # A message wakes only the rank that waits for it. None says that the round has failed.
    inboxes: list["SimpleQueue[tuple[Key, NDArray[Any]] | None]"]
    # What has arrived before it was waited for. Each key is written by one rank only, so these need no lock.
    early: dict[Key, NDArray[Any]] = field(default_factory=dict)
    sent: Counter[Channel] = field(default_factory=Counter)
    expected: Counter[Channel] = field(default_factory=Counter)
    running: set[int] = field(default_factory=set)
    failure: str | None = None
    stalled: bool = False
    # The rank that each waiting one expects its next message from.
    awaited: dict[int, int] = field(default_factory=dict)

    def holding_up(self, rank: int) -> int:
        """The rank at the end of the chain that this one waits for."""
        chain = [rank]
        while (awaited := self.awaited.get(chain[-1], rank)) not in chain:
            chain.append(awaited)
        return chain[-1]


class ThreadWorld:
    processes, host_rank = 1, 0

    def __init__(self, size: int, timeout: float) -> None:
        self.communicators = [_Endpoint(self, rank) for rank in range(size)]
        self.size, self.cores_per_rank = size, max(1, usable_cores() // size)
        self.timeout, self._process = timeout, os.getpid()
        self._changed = threading.Condition()
        self._round = _Round([])
        self._progress = time.monotonic()
        self._closed = False
        # Ranks that wait inside our library watch this count.
        self.failures, self.failures_before_run = ctypes.c_size_t(0), 0
        self._jobs: list[SimpleQueue[Callable[[], None] | None]] = [SimpleQueue() for _ in range(size)]
        if size > 1:
            # Daemons, so that a stalled rank cannot keep the process alive.
            for rank, jobs in enumerate(self._jobs):
                threading.Thread(target=_serve, args=(jobs,), name=f"rank {rank}", daemon=True).start()
            atexit.register(self.close)

    def exchange(self, label: str, value: T) -> list[T]:
        return [value]

    @property
    def outlives_failure(self) -> bool:
        return not (self._closed or self._round.stalled)

    def fail_stalled(self, rank: int, label: str, peer: int) -> NoReturn:
        self._round.stalled = True
        self._fail(self._round, stall_message(rank, label, [peer], self.timeout))
        raise RankError(self._round.failure)

    def from_first_rank(self, values: NDArray[np.int64]) -> NDArray[np.int64]:
        return values

    def run(self, work: Callable[[int], T]) -> list[T]:
        ranks = range(len(self.communicators))
        if len(ranks) == 1:
            return [work(0)]
        if os.getpid() != self._process:
            raise RankError("the ranks' threads do not survive a fork; load the model in the child process")
        if self._closed or self._round.running:
            raise RankError(
                "the model is closed" if self._closed else "a rank is still stalled; load the model again"
            )
        self.failures_before_run = self.failures.value
        results: dict[int, T] = {}
        this_round = self._round = _Round([SimpleQueue() for _ in ranks])

        def attempt(rank: int) -> None:
            try:
                with self._changed:
                    # After an interruption, the caller may have left before this rank began.
                    if this_round.failure:
                        return
                    this_round.running.add(rank)
                results[rank] = work(rank)
            except BaseException as error:
                self._fail(this_round, f"rank {rank} failed: {summary(error)}")
            finally:
                with self._changed:
                    this_round.running.discard(rank)
                    self._announce()

        def late() -> str | None:
            # While no rank has finished, slowness is only work.
            missing = [str(rank) for rank in ranks if rank not in results]
            return f"rank {', '.join(missing)} made no progress for {self.timeout:g} s" if results else None

        try:
            with self._changed:
                self._announce()
                for rank in ranks:
                    self._jobs[rank].put(partial(attempt, rank))
                self._wait(lambda: len(results) == len(ranks) and not this_round.running, late)
        except BaseException:
            self._end_round()
            raise
        return [results[rank] for rank in ranks]

    def close(self) -> None:
        atexit.unregister(self.close)
        if not self._closed and os.getpid() == self._process:
            self._closed = True
            self._end_round()
            for jobs in self._jobs:
                jobs.put(None)

    def post(self, channel: Channel, data: NDArray[Any]) -> None:
        this_round = self._round
        this_round.sent[channel] += 1
        this_round.inboxes[channel[1]].put(((channel, this_round.sent[channel]), data))
        self._progress = time.monotonic()

    def expect(self, label: str, channel: Channel, size: int) -> Callable[[], NDArray[Any]]:
        """Claims the channel's next message now, whenever the function that waits for it is called."""
        self._round.expected[channel] += 1
        return partial(self._collect, label, (channel, self._round.expected[channel]), size)

    def _collect(self, label: str, key: Key, size: int) -> NDArray[Any]:
        this_round, (source, target, _) = self._round, key[0]
        this_round.awaited[target] = source
        while key not in this_round.early:
            if this_round.failure:
                raise RankError(this_round.failure)
            left = self._progress + self.timeout - time.monotonic()
            try:
                if message := this_round.inboxes[target].get(
                    timeout=min(max(left, 0), threading.TIMEOUT_MAX)
                ):
                    this_round.early[message[0]] = message[1]
            except Empty:
                if time.monotonic() > self._progress + self.timeout:
                    self.fail_stalled(target, label, this_round.holding_up(target))
        del this_round.awaited[target]
        data = this_round.early.pop(key)
        _check_size(label, source, data, size)
        return data

    def _wait(self, done: Callable[[], bool], complaint: Callable[[], str | None]) -> None:
        while not done():
            if self._round.failure:
                raise RankError(self._round.failure)
            left = self._progress + self.timeout - time.monotonic()
            if left <= 0 and (message := complaint()):
                self._round.stalled = True
                self._fail(self._round, message)
            else:
                self._changed.wait(min(left if left > 0 else self.timeout, threading.TIMEOUT_MAX))

    def _end_round(self) -> None:
        """Waits for the ranks to leave onnxruntime.

        They write to the caches there, and would abort an exit.
        """
        self._fail(self._round, "the step was interrupted")
        with self._changed:
            patience = 0 if self._round.stalled else min(self.timeout, threading.TIMEOUT_MAX)
            self._changed.wait_for(lambda: not self._round.running, patience)

    def _announce(self) -> None:
        self._progress = time.monotonic()
        self._changed.notify_all()

    def _fail(self, failed: _Round, message: str) -> None:
        with self._changed:
            self.failures.value += not failed.failure
            failed.failure = failed.failure or message
            for inbox in failed.inboxes:
                inbox.put(None)
            self._changed.notify_all()


def _serve(jobs: "SimpleQueue[Callable[[], None] | None]") -> None:
    while job := jobs.get():
        job()
        # It holds the step's buffers.
        del job


def _check_size(label: str, source: int, data: Buffer, size: int) -> None:
    if data.size != size:
        raise RankError(f"in {label}, rank {source} sent {data.size} items and {size} were expected")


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
        self._world.post((self.rank, peer, None), buffer.copy())
        return _Transfer(lambda: None)

    def start_receive(self, label: str, peer: int, buffer: Buffer) -> _Transfer:
        arrival = self._world.expect(label, (peer, self.rank, None), buffer.size)
        return _Transfer(lambda: np.copyto(buffer, arrival()))

    def _trade(self, label: str, group: Group, parts: Sequence[Buffer], sizes: Sequence[int]) -> list[Buffer]:
        """Gives each member its part, and returns the part that each has for this rank."""
        world, me = self._world, self.rank
        if len(group) > _MOST_PEERS:
            arrived = list(self._trade_through_first(label, group, np.fromiter(parts, object)))
            for peer, part, size in zip(group, arrived, sizes, strict=True):
                _check_size(label, peer, part, size)
            return arrived
        for peer, part in zip(group, parts, strict=True):
            if peer != me:
                world.post((me, peer, group), part)
        arrivals = zip(group, parts, sizes, strict=True)
        return [
            own if peer == me else world.expect(label, (peer, me, group), size)()
            for peer, own, size in arrivals
        ]

    def _trade_through_first(
        self, label: str, group: Group, parts: NDArray[np.object_]
    ) -> NDArray[np.object_]:
        world, me, (first, *others) = self._world, self.rank, group
        if me != first:
            world.post((me, first, group), parts)
            return world.expect(label, (first, me, group), len(group))()
        by_sender = [parts, *(world.expect(label, (peer, me, group), len(group))() for peer in others)]
        own, *theirs = np.stack(by_sender, axis=1)
        for peer, share in zip(others, theirs, strict=True):
            world.post((me, peer, group), share)
        return np.asarray(own)
