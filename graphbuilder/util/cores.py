"""Using the processor's cores."""

import math
import os
import re
from collections import Counter, deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from fractions import Fraction
from pathlib import Path
from typing import TypeVar

from graphbuilder.util.errors import OptionError

T = TypeVar("T")
# Past this, Python's own share of the work leaves the other threads waiting.
_MOST_THREADS = 16
_CPUS, _CGROUPS, _CGROUP_ROOT = map(Path, ("/sys/devices/system/cpu", "/proc/self/cgroup", "/sys/fs/cgroup"))


def check_threads(threads: object) -> None:
    if threads is not None and (isinstance(threads, bool) or not isinstance(threads, int) or threads < 1):
        raise OptionError(f"threads must be a whole number from 1 up, not {threads!r}")


def allowed_cores() -> set[int]:
    """The physical cores that this process may run on, each by its first hardware thread."""
    if not hasattr(os, "sched_getaffinity"):
        # Imported here, since only other systems than Linux need it.
        import psutil

        return set(range(psutil.cpu_count(logical=False) or 1))
    siblings = {
        cpu: _words(_CPUS / f"cpu{cpu}/topology/thread_siblings_list") for cpu in os.sched_getaffinity(0)
    }
    return {int(listed[0]) if listed else cpu for cpu, listed in siblings.items()}


def cpu_quota() -> float:
    """How many cores' worth of time this process's cgroup and its parents allow, as a container sets it."""
    quotas = [math.inf]
    for line in _CGROUPS.read_text().splitlines() if _CGROUPS.exists() else ():
        _, controllers, name = line.split(":", 2)
        group = Path(name.lstrip("/"))
        for folder in (_CGROUP_ROOT / controllers / each for each in (group, *group.parents)):
            files = ("cpu.max", "cpu.cfs_quota_us", "cpu.cfs_period_us")
            match [word for file in files for word in _words(folder / file)]:
                case [quota, period] if quota.isdecimal():
                    quotas.append(int(quota) / int(period))
    return min(quotas)


def usable_cores() -> int:
    """How many threads can compute at once here."""
    return max(1, int(min(len(allowed_cores()), cpu_quota())))


def fair_share(own: set[int], everyones: Sequence[set[int]]) -> int:
    """How many of its `own` cores a process should use, if each is split among all that may use it."""
    users = Counter(core for cores in everyones for core in cores)
    return max(1, int(min(sum(Fraction(1, users[core]) for core in own), cpu_quota() / len(everyones))))


def _words(path: Path) -> list[str]:
    """The words of one of the kernel's files, which are parted by spaces, commas or the dash of a range."""
    try:
        return re.split(r"(?<=\w)[ ,-]", path.read_text().strip())
    except OSError:
        return []


def on_all_cores(jobs: Iterable[Callable[[], T]], *, ahead: int = 0) -> Iterator[T]:
    """Runs the jobs, and gives their results in order.

    To bound memory, only one for each thread and `ahead` more run ahead of the reader.
    """
    threads, started = min(usable_cores(), _MOST_THREADS), deque[Future[T]]()
    with ThreadPoolExecutor(threads) as pool:
        for job in jobs:
            started.append(pool.submit(job))
            if len(started) > threads + ahead:
                yield started.popleft().result()
        while started:
            yield started.popleft().result()
