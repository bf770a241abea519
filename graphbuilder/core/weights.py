"""Weights as declarations: a name and a shape now, the numbers only when someone reads them."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace

import numpy as np
from numpy.typing import ArrayLike, NDArray

from graphbuilder.core.errors import SourceError

Floats = NDArray[np.float32]
BLOCK_ELEMENTS = 1 << 20


@dataclass(frozen=True)
class Weight:
    """A tensor that is read by rows: `read(start, stop)` gives that part of axis 0 as float32."""

    name: str
    shape: tuple[int, ...]
    read: Callable[[int, int], Floats]
    # Tells apart two arrays that were given one name.
    identity: int | None = None

    @staticmethod
    def from_array(name: str, array: ArrayLike) -> "Weight":
        array = np.asarray(array)
        return Weight(name, array.shape, lambda start, stop: array[start:stop].astype(np.float32), id(array))

    @staticmethod
    def stack(name: str, parts: Sequence["Weight"]) -> "Weight":
        """The parts one below another, along axis 0."""

        def read(start: int, stop: int) -> Floats:
            pieces, offset = [], 0
            for part in parts:
                first, last = max(start - offset, 0), min(stop - offset, part.shape[0])
                if first < last:
                    pieces.append(part.read(first, last))
                offset += part.shape[0]
            return np.concatenate(pieces)

        return Weight(name, (sum(part.shape[0] for part in parts), *parts[0].shape[1:]), read)

    def numpy(self) -> Floats:
        return self.read(0, self.shape[0])

    def blocks(self) -> Iterator[Floats]:
        """All rows, a few megabytes at a time."""
        rows = max(1, BLOCK_ELEMENTS // math.prod(self.shape[1:]))
        for start in range(0, self.shape[0], rows):
            yield self.read(start, min(start + rows, self.shape[0]))

    def rows(self, share: range) -> "Weight":
        if len(share) == self.shape[0]:
            return self
        return Weight(
            f"{self.name}[{share.start}:{share.stop}]",
            (len(share), *self.shape[1:]),
            lambda start, stop: self.read(share.start + start, share.start + stop),
            self.identity,
        )

    def columns(self, share: range) -> "Weight":
        if len(share) == self.shape[1]:
            return self
        return Weight(
            f"{self.name}[:,{share.start}:{share.stop}]",
            (self.shape[0], len(share)),
            lambda start, stop: self.read(start, stop)[:, share.start : share.stop],
            self.identity,
        )


@dataclass(frozen=True)
class Weights:
    """A model's weights by name, seen from `path`. It remembers which have been taken."""

    entries: Mapping[str, Weight]
    path: str = ""
    taken: set[str] = field(default_factory=set)

    def scope(self, name: str) -> "Weights":
        """The weights under `name.`."""
        return replace(self, path=self.qualified(name))

    def qualified(self, name: str) -> str:
        return f"{self.path}.{name}" if self.path else name

    def take(self, name: str, shape: Sequence[int]) -> Weight:
        """The weight `name`, which must exist and have this shape."""
        key = self.qualified(name)
        if key not in self.entries:
            raise SourceError(f"the weight '{key}' is missing")
        weight = self.entries[key]
        if weight.shape != tuple(shape):
            raise SourceError(
                f"the weight '{weight.name}' has shape {list(weight.shape)}, "
                f"but the model needs {list(shape)}"
            )
        self.taken.add(key)
        return replace(weight, name=key)

    def check_all_taken(self) -> None:
        """A weight that nothing uses means that the model was misread."""
        if unused := sorted(weight.name for key, weight in self.entries.items() if key not in self.taken):
            more = f" and {len(unused) - 3} more" if len(unused) > 3 else ""
            raise SourceError(f"the model does not use these weights: {', '.join(unused[:3])}{more}")
