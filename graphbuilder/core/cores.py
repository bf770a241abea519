"""Using the processor's cores."""

import os
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TypeVar

T = TypeVar("T")
# Past this, Python's own share of the work leaves the other threads waiting.
_MOST_THREADS = 16


def usable_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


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
