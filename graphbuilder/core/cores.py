"""Using the processor's cores."""

import os
from collections import Counter, deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from fractions import Fraction
from typing import TypeVar

from graphbuilder.core.errors import OptionError

T = TypeVar("T")
# Past this, Python's own share of the work leaves the other threads waiting.
_MOST_THREADS = 16


def check_threads(threads: object) -> None:
    if threads is not None and (isinstance(threads, bool) or not isinstance(threads, int) or threads < 1):
        raise OptionError(f"threads must be a whole number from 1 up, not {threads!r}")


def allowed_cores() -> set[int]:
    return os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else set(range(os.cpu_count() or 1))


def usable_cores() -> int:
    return len(allowed_cores())


def fair_share(own: set[int], everyones: Sequence[set[int]]) -> int:
    """How many of its `own` cores a process should use, if each is split among all that may use it."""
    users = Counter(core for cores in everyones for core in cores)
    return max(1, int(sum(Fraction(1, users[core]) for core in own)))


def on_all_cores(jobs: Iterable[Callable[[], T]]) -> Iterator[T]:
    """Their results in order. Only a few run ahead of the reader, so memory stays bounded."""
    threads, started = min(usable_cores(), _MOST_THREADS), deque[Future[T]]()
    with ThreadPoolExecutor(threads) as pool:
        for job in jobs:
            started.append(pool.submit(job))
            if len(started) > threads:
                yield started.popleft().result()
        while started:
            yield started.popleft().result()
