"""The cache of layers that keep a state of a fixed size, which cannot be trimmed."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Self

from graphbuilder.runtime.backends.addressed import AddressedBuffer
from graphbuilder.runtime.backends.base import Buffer, Shape
from graphbuilder.runtime.cache.dense import CacheTensor, DenseCache, Snapshot
from graphbuilder.runtime.execution.executor import Executor
from graphbuilder.runtime.execution.program import Program
from graphbuilder.util.errors import DeviceError

# A row keeps so many checkpoints from before its prompts, and one more from before its latest short step.
_LASTING_CHECKPOINTS = 3


@dataclass(frozen=True)
class Checkpoint:
    """A row's state after `length` tokens. One that is not `lasting` gives way to the next."""

    length: int
    snapshot: Snapshot
    lasting: bool


@dataclass(eq=False)
class _StateTensor(CacheTensor):
    def shape(self, rows: int, capacity: int) -> Shape:
        return rows, self.entry.heads, self.entry.slots or 0, self.width

    def bound(self, rows: range) -> Buffer:
        """Only the graph reads a state's numbers, so it may keep them in another order."""
        view = self.buffer.borrow(rows)
        if self.entry.channels_first:
            if not isinstance(view, AddressedBuffer):
                raise DeviceError("a build of a hybrid for genai runs only on the CPU and on CUDA")
            view.shape = (len(rows), self.width, self.entry.slots or 0)
        return view


class RecurrentCache(DenseCache):
    """Each row's state counts as one slot.

    A row goes back only to one of its `checkpoints`, or to its start.
    """

    pool, is_state = "state", True

    def __init__(self, executor: Executor, context_length: int) -> None:
        super().__init__(executor, context_length)
        self.slot_bytes = sum(entry.state_bytes for entries in self.entries for entry in entries)
        # By row, the shortest first. They never change, so rows and batches can share them.
        self.checkpoints: dict[int, tuple[Checkpoint, ...]] = {}
        self._at_begin: dict[int, tuple[Checkpoint, ...]] = {}

    def is_ready(self, row: int, length: int, width: int, capacity: int) -> bool:
        return length > 0

    def make_ready(self, row: int, lengths: list[int]) -> None:
        self.clear(row, 0)

    def begin(self) -> None:
        self._at_begin = dict(self.checkpoints)

    def roll_back(self, lengths: Sequence[int]) -> None:
        self.checkpoints = self._at_begin
        for row, length in enumerate(lengths):
            self.go_back(row, length)

    def end(self) -> None:
        self._at_begin = {}

    def slots_needed(self, past: int, width: int) -> int:
        return 1

    def capacity_for(self, past: int, width: int, expected: int) -> int:
        return 1

    def snapshot_bytes(self, tokens: int) -> int:
        return self.slot_bytes

    def slots(self, tensor: CacheTensor, row: int, start: int, stop: int) -> range:
        return range(tensor.buffer.shape[2] if stop else 0)

    @property
    def checkpoint_bytes(self) -> int:
        return self.slot_bytes * sum(map(len, self.checkpoints.values()))

    def checkpoint(self, row: int, length: int, *, lasting: bool) -> None:
        held = self.checkpoints.get(row, ())
        same = next((each for each in held if each.length == length), None)
        snapshot = same.snapshot if same else self.snapshot(row, range(length))
        earlier = [each for each in held if each.lasting and each.length < length]
        new = Checkpoint(length, snapshot, lasting or bool(same and same.lasting))
        self.checkpoints[row] = (*earlier[-_LASTING_CHECKPOINTS:], new)

    def reachable(self, row: int, length: int) -> int:
        return max(
            (each.length for each in self.checkpoints.get(row, ()) if each.length <= length), default=0
        )

    def go_back(self, row: int, length: int) -> None:
        held = self.checkpoints[row] = tuple(
            each for each in self.checkpoints.get(row, ()) if each.length <= length
        )
        if length:
            self.restore(row, [held[-1].snapshot], range(length))

    def copy(self, row: int, source: Self, source_row: int, length: int) -> None:
        super().copy(row, source, source_row, length)
        self.checkpoints[row] = source.checkpoints.get(source_row, ())

    def restore(self, row: int, snapshots: Sequence[Snapshot], positions: range) -> None:
        """The last snapshot, which must end where `positions` do, has the whole state."""
        for tensor, buffer in zip(self.tensors, snapshots[-1].buffers, strict=True):
            tensor.buffer.copy_slots(row, 0, buffer, 0, range(buffer.shape[2]))

    def _tensors_of(self, program: Program) -> Iterator[CacheTensor]:
        return (_StateTensor(**vars(tensor)) for tensor in super()._tensors_of(program))
