"""The cache of sliding-window layers, which evicts the tokens that no query can see again."""

from collections.abc import Sequence

from graphbuilder.core.signature import REWIND_TOKENS
from graphbuilder.runtime.cache.dense import DenseCache, Snapshot, slots_needed
from graphbuilder.runtime.execution.executor import Executor


class WindowCache(DenseCache):
    """A cache whose rows each slide on their own, when they run out of slots.

    While `before_sliding` is a dict, it gets each row as it was before it first slid.
    """

    pool = "window"

    def __init__(self, executor: Executor) -> None:
        super().__init__(executor)
        self._size = max(entry.window or 0 for entries in self.entries for entry in entries)
        self.before_sliding: dict[int, Snapshot] | None = None

    def slots_needed(self, past: int, width: int) -> int:
        return super().slots_needed(min(past, most_held(self._size, self._mesh.ring)), width)

    def capacity_for(self, past: int, width: int, expected: int) -> int:
        return super().capacity_for(past, width, 0)

    def is_full(self, row: int, length: int, width: int, capacity: int) -> bool:
        """True if a row of `length` tokens must slide before a step of `width`."""
        return slots_needed(length - self.evicted[row], width, self._mesh) > capacity

    def slide(self, row: int, lengths: list[int]) -> None:
        """Evicts all that a row can spare."""
        length, first = lengths[row], self._first_needed(lengths[row])
        if first <= self.evicted[row]:
            return
        if self.before_sliding is not None and row not in self.before_sliding:
            self.before_sliding[row] = self.snapshot(row, range(self.evicted[row], length))
        kept = [self.slots(tensor, row, first, length) for tensor in self.tensors]
        # An interruption then leaves an empty row, and not half of each.
        lengths[row], self.evicted[row] = 0, 0
        for tensor, slots in zip(self.tensors, kept, strict=True):
            tensor.buffer.copy_slots(row, 0, tensor.buffer, row, slots)
        self.evicted[row], lengths[row] = first, length

    def undo_sliding(self) -> None:
        """Puts the rows in `before_sliding` back."""
        for row, snapshot in (self.before_sliding or {}).items():
            self.evicted[row] = snapshot.positions.start
            super().restore(row, [snapshot], snapshot.positions)

    def earliest(self, row: int) -> int:
        return self.evicted[row] + self._size if self.evicted[row] else 0

    def restore(self, row: int, snapshots: Sequence[Snapshot], positions: range) -> None:
        self.skip_to(row, positions.stop)
        super().restore(row, snapshots, range(self.evicted[row], positions.stop))

    def skip_to(self, row: int, length: int) -> None:
        """Counts all that a row of `length` tokens can spare as evicted, before its slots are filled."""
        self.evicted[row] = self._first_needed(length)

    def _first_needed(self, length: int) -> int:
        # A ring's zigzag repeats after this many tokens, so evicting a multiple leaves each on its rank.
        period = 2 * self._mesh.ring
        return max(length - self._size - REWIND_TOKENS, 0) // period * period


def most_held(window: int, ring: int) -> int:
    """The most tokens that a row holds once it has slid."""
    return window + REWIND_TOKENS + 2 * ring - 1
