"""Thins a test's matrix to a covering set, in which each value of each parameter comes at least once."""

import re
import zlib
from collections import defaultdict


def uncovering(items, is_dear):
    """The dear tests that have no value of any parameter to themselves. Every run chooses the same."""
    seen, dropped = defaultdict(set), []
    for item in sorted(items, key=lambda item: (is_dear(item), zlib.crc32(item.nodeid.encode()))):
        values, earlier = _values(item), seen[item.nodeid.partition("[")[0]]
        if is_dear(item) and values and values <= earlier:
            dropped.append(item)
        earlier |= values
    return dropped


def _values(item):
    """Each parameter's name and value. A function, which has only an address, makes its case unique."""
    parameters = item.callspec.params if hasattr(item, "callspec") else {}
    return {(name, re.sub(r"0x\w+", lambda _: item.name, repr(value))) for name, value in parameters.items()}
