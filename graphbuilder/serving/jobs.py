"""What passes between the HTTP side and the scheduler.

Jobs also go to the other ranks, so they are plain data.
"""

import threading
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from itertools import count

from graphbuilder.core.errors import Error
from graphbuilder.core.weights import Floats
from graphbuilder.runtime.answer import Completion, Generation, Logprob
from graphbuilder.runtime.prompts import Prompt


@dataclass(frozen=True)
class Limits:
    batch: int
    queue: int
    cache_bytes: int


@dataclass(frozen=True)
class Writing:
    prompt: Prompt
    options: Generation


@dataclass(frozen=True)
class Embedding:
    texts: list[str]


Job = Writing | Embedding


@dataclass(frozen=True)
class Update:
    """More of an answer.

    The last one of a job has its `result`, which for an embedding includes the tokens read.
    """

    text: str = ""
    logprobs: Sequence[Logprob] = ()
    result: Completion | tuple[Floats, int] | Error | None = None


@dataclass
class Orders:
    """What has happened since the last step, by the jobs' numbers."""

    new: dict[int, Job] = field(default_factory=dict)
    cancelled: set[int] = field(default_factory=set)
    closed: bool = False


class BusyError(Error):
    """The queue is full."""


class Desk:
    """Takes jobs from any thread, and hands them to the scheduler's."""

    def __init__(self, limits: Limits) -> None:
        self._most, self._numbers = limits.batch + limits.queue, count()
        self._orders, self._changed = Orders(), threading.Condition()
        self._listeners: dict[int, Callable[[Update], object]] = {}

    @property
    def open_jobs(self) -> int:
        return len(self._listeners)

    def submit(self, jobs: Sequence[tuple[Job, Callable[[Update], object]]]) -> list[int]:
        """All of them or none. Each comes with the function that gets its updates."""
        with self._changed:
            if self.open_jobs + len(jobs) > self._most:
                raise BusyError(
                    f"the server has {self.open_jobs} requests and takes {self._most}; try again later"
                )
            numbers = [next(self._numbers) for _ in jobs]
            for number, (job, listener) in zip(numbers, jobs, strict=True):
                self._orders.new[number], self._listeners[number] = job, listener
            self._changed.notify()
        return numbers

    def cancel(self, number: int) -> None:
        with self._changed:
            if self._listeners.pop(number, None) and not self._orders.new.pop(number, None):
                self._orders.cancelled.add(number)

    def close(self) -> None:
        with self._changed:
            self._orders.closed = True

    def take_orders(self, patience: float) -> Orders:
        with self._changed:
            self._changed.wait_for(lambda: self._orders.new, patience)
            orders, self._orders = self._orders, Orders()
        return orders

    def deliver(self, number: int, update: Update) -> None:
        with self._changed:
            listener = (
                self._listeners.get(number) if update.result is None else self._listeners.pop(number, None)
            )
        if listener:
            listener(update)
