"""Moves freshly loaded weights onto huge pages, on Linux.

A decode step reads every weight once, and on small pages each 4 KB of them misses the TLB. onnxruntime has no
option for this, so the kernel is asked afterwards.
"""

import ctypes
import mmap
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

_HUGE_PAGE = 1 << 21
_MADV_COLLAPSE = 25
_POLICY = Path("/sys/kernel/mm/transparent_hugepage/enabled")
# Smaller weights stay in the processor's caches. A larger mapping is someone's reserve of addresses.
_LEAST_WEIGHT_BYTES, _LARGEST_MAPPING = 1 << 24, 1 << 39


@contextmanager
def on_huge_pages(weight_bytes: int) -> Iterator[None]:
    """For the memory that the block maps and fills. It is only advice, so a refusal is not an error."""
    if weight_bytes < _LEAST_WEIGHT_BYTES or not _is_granted_on_request():
        yield
        return
    before = _anonymous_memory()
    yield
    libc, size = ctypes.CDLL(None), ctypes.c_size_t(_HUGE_PAGE)
    resident = (ctypes.c_ubyte * (_HUGE_PAGE // mmap.PAGESIZE))()
    for address in map(ctypes.c_void_p, sorted(_anonymous_memory() - before)):
        # Collapsing a partly used stretch would fill the rest of it.
        if libc.mincore(address, size, resident) == 0 and 0 not in bytes(resident):
            libc.madvise(address, size, _MADV_COLLAPSE)


def _is_granted_on_request() -> bool:
    """Under the other policies, memory is on huge pages already, or the administrator wants none."""
    try:
        return "[madvise]" in _POLICY.read_text()
    except OSError:
        return False


def _anonymous_memory() -> set[int]:
    """The start of each aligned stretch that could be a huge page."""
    starts: set[int] = set()
    for line in Path("/proc/self/maps").read_bytes().splitlines():
        span, permissions, _, _, inode, *_ = line.split()
        start, stop = (int(address, 16) for address in span.split(b"-"))
        if (permissions, inode) == (b"rw-p", b"0") and stop - start <= _LARGEST_MAPPING:
            starts.update(range(start + -start % _HUGE_PAGE, stop - _HUGE_PAGE + 1, _HUGE_PAGE))
    return starts
