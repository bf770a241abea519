"""The cache of sliding-window layers, which evicts the tokens that no query can see again."""

from collections.abc import Sequence

from graphbuilder.core.signature import REWIND_TOKENS
from graphbuilder.runtime.cache.dense import DenseCache, Snapshot, slots_needed
from graphbuilder.runtime.execution.executor import Executor


class WindowCache(DenseCache):
    """A cache whose rows each slide on their own, when they run out of slots."""

    pool, evicts = "window", True

    def __init__(self, executor: Executor, context_length: int) -> None:
        super().__init__(executor, context_length)
        self._size = max(entry.window or 0 for entries in self.entries for entry in entries)
        # From `begin` to `end`, each row as it was before it first slid.
        self._before_sliding: dict[int, Snapshot] | None = None

    def slots_needed(self, past: int, width: int) -> int:
        return super().slots_needed(min(past, most_held(self._size, self._mesh.ring)), width)

    def capacity_for(self, past: int, width: int, expected: int) -> int:
        return super().capacity_for(past, width, 0)

    def is_ready(self, row: int, length: int, width: int, capacity: int) -> bool:
        return slots_needed(length - self.evicted[row], width, self._mesh) <= capacity

    def make_ready(self, row: int, lengths: list[int]) -> None:
        self.slide(row, lengths)

    def slide(self, row: int, lengths: list[int]) -> None:
        """Evicts all that a row can spare."""
        length, first = lengths[row], self._first_needed(lengths[row])
        if first <= self.evicted[row]:
            return
        if self._before_sliding is not None and row not in self._before_sliding:
            self._before_sliding[row] = self.snapshot(row, range(self.evicted[row], length))
        kept = [self.slots(tensor, row, first, length) for tensor in self.tensors]
        # An interruption then leaves an empty row, and not half of each.
        lengths[row], self.evicted[row] = 0, 0
        for tensor, slots in zip(self.tensors, kept, strict=True):
            tensor.buffer.copy_slots(row, 0, tensor.buffer, row, slots)
        self.evicted[row], lengths[row] = first, length

    def begin(self) -> None:
        self._before_sliding = {}

    def end(self) -> None:
        self._before_sliding = None

    def roll_back(self, lengths: Sequence[int]) -> None:
        for row, snapshot in (self._before_sliding or {}).items():
            self.evicted[row] = snapshot.positions.start
            super().restore(row, [snapshot], snapshot.positions)

    def earliest(self, row: int) -> int:
        return self.evicted[row] + self._size if self.evicted[row] else 0

    def restore(self, row: int, snapshots: Sequence[Snapshot], positions: range) -> None:
        self.skip_to(row, positions.stop)
        super().restore(row, snapshots, range(self.evicted[row], positions.stop))

    def skip_to(self, row: int, length: int) -> None:
        self.evicted[row] = self._first_needed(length)

    def _first_needed(self, length: int) -> int:
        # A ring's zigzag repeats after this many tokens, so evicting a multiple leaves each on its rank.
        period = 2 * self._mesh.ring
        return max(length - self._size - REWIND_TOKENS, 0) // period * period


def most_held(window: int, ring: int) -> int:
    """The most tokens that a row holds once it has slid."""
    return window + REWIND_TOKENS + 2 * ring - 1
