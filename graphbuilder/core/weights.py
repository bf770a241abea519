"""Weights as declarations: a name and a shape now, the numbers only when someone reads them."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import groupby
from typing import Any, Literal, get_args

import numpy as np
from numpy.typing import ArrayLike, NDArray

from graphbuilder.core.dtypes import DType
from graphbuilder.util.errors import GraphError, SourceError

Floats = NDArray[np.float32]
# "float", or the name of a row in quantization/formats.py.
Storage = str
# What a layer uses a matrix for, which decides how it is stored. quantization/policy.py has the rules.
Purpose = Literal[
    "projection",
    "value projection",
    "mlp",
    "experts",
    "embedding",
    "head",
    "positions",
    "router",
    "gate",
    "convolution",
    "classifier",
]
# A matrix is [out, in]. This ends the name of one that an ONNX file stores as [in, out].
TRANSPOSED = ".T"
_CHUNK_ELEMENTS = 1 << 20


@dataclass(frozen=True)
class Rounded:
    """weight = (code - zero) * scale. Without `zeros`, that is the middle code: 8 or 128."""

    codes: NDArray[np.uint8]  # [rows, columns], filled up to whole blocks
    scales: Floats  # [rows, blocks]
    zeros: NDArray[Any] | None = None  # [rows, blocks], codes or floats

    @staticmethod
    def stack(parts: Sequence["Rounded"]) -> "Rounded":
        zeros = [part.zeros for part in parts if part.zeros is not None]
        codes, scales = (
            np.concatenate([part.codes for part in parts]),
            np.concatenate([part.scales for part in parts]),
        )
        return Rounded(codes, scales, np.concatenate(zeros) if zeros else None)

    def columns(self, held: range, block_size: int | None) -> "Rounded":
        blocks = slice(held.start // block_size, held.stop // block_size) if block_size else slice(1)
        zeros = None if self.zeros is None else self.zeros[:, blocks]
        return Rounded(self.codes[:, held.start : held.stop], self.scales[:, blocks], zeros)


@dataclass(frozen=True, eq=False)
class Rounding:
    """What is known of a matrix that helps to quantize it.

    `importance` weighs the errors of each column. With `column_scales` and `mean_row`, what is quantized is
    (matrix - mean_row) / column_scales. `prepared` gives rows that are already rounded, as `prepared_as`.
    `rounds_inputs` is whether the source rounds what it multiplies them by to 8 bits, if it says.
    """

    importance: "Weight | None" = None
    column_scales: "Weight | None" = None
    mean_row: "Weight | None" = None
    prepared: Callable[[range], Rounded] | None = None
    prepared_as: Storage | None = None
    rounds_inputs: bool | None = None


@dataclass(frozen=True)
class Segment:
    """Consecutive rows of a Weight: where in the model's weight `name` they lie, and how they are stored.

    A `storage` of None leaves that to the graph's `quantize`. Floats are kept as `half`, if that is set.
    """

    name: str
    rows: range
    columns: range
    storage: Storage | None = None
    rounding: Rounding = field(default_factory=Rounding)
    half: DType | None = None


@dataclass(frozen=True)
class Weight:
    """A tensor that is read by rows: `read(start, stop)` gives that part of axis 0 as float32.

    A scalar is read as one row.
    """

    name: str
    shape: tuple[int, ...]
    read: Callable[[int, int], Floats]
    # Tells apart two arrays that were given one name.
    identity: int | None = None
    segments: tuple[Segment, ...] = ()

    def __post_init__(self) -> None:
        if not self.segments:
            object.__setattr__(self, "segments", (Segment(self.name, range(self.height), range(self.width)),))

    @staticmethod
    def from_array(name: str, array: ArrayLike) -> "Weight":
        """A weight over an array, or over a torch tensor of any dtype and device."""
        if hasattr(array, "detach"):
            tensor = array.detach()
            parts = tensor if tensor.ndim else tensor[None]
            return Weight(
                name, tuple(tensor.shape), lambda a, b: parts[a:b].float().cpu().numpy().copy(), id(array)
            )
        array = np.asarray(array)
        rows = np.atleast_1d(array)
        return Weight(name, array.shape, lambda start, stop: rows[start:stop].astype(np.float32), id(array))

    @staticmethod
    def stack(name: str, parts: Sequence["Weight"]) -> "Weight":
        """The parts one below another, along axis 0."""

        def read(start: int, stop: int) -> Floats:
            pieces, offset = [], 0
            for part in parts:
                first, last = max(start - offset, 0), min(stop - offset, part.height)
                if first < last:
                    pieces.append(part.read(first, last))
                offset += part.height
            return np.concatenate(pieces)

        shape = (sum(part.height for part in parts), *parts[0].shape[1:])
        return Weight(name, shape, read, segments=tuple(s for part in parts for s in part.segments))

    @property
    def height(self) -> int:
        return self.shape[0] if self.shape else 1

    @property
    def width(self) -> int:
        return math.prod(self.shape[1:])

    def numpy(self) -> Floats:
        return self.read(0, self.height).reshape(self.shape)

    def chunks(self) -> Iterator[Floats]:
        """All rows, a few megabytes at a time."""
        return (self.read(rows.start, rows.stop) for rows in self.chunk_ranges())

    def chunk_ranges(self) -> list[range]:
        count = max(1, _CHUNK_ELEMENTS // max(self.width, 1))
        return [range(start, min(start + count, self.height)) for start in range(0, self.height, count)]

    def rows(self, share: range) -> "Weight":
        if len(share) == self.height:
            return self
        segments, offset = [], 0
        for segment in self.segments:
            if kept := segment.rows[max(share.start - offset, 0) : max(share.stop - offset, 0)]:
                segments.append(replace(segment, rows=kept))
            offset += len(segment.rows)
        return Weight(
            f"{self.name}[{share.start}:{share.stop}]",
            (len(share), *self.shape[1:]),
            lambda start, stop: self.read(share.start + start, share.start + stop),
            self.identity,
            tuple(segments),
        )

    def rows_of_each(self, count: int, share: range) -> "Weight":
        """The same rows of each of its `count` equal parts."""
        size = self.height // count
        if len(share) == size:
            return self
        parts = [self.rows(range(i * size + share.start, i * size + share.stop)) for i in range(count)]
        return Weight.stack(f"{self.name}[{share.start}:{share.stop} of each {size}]", parts)

    def columns(self, share: range) -> "Weight":
        if len(share) == self.shape[1]:
            return self
        return Weight(
            f"{self.name}[:,{share.start}:{share.stop}]",
            (self.shape[0], len(share)),
            lambda start, stop: self.read(start, stop)[:, share.start : share.stop],
            self.identity,
            tuple(replace(s, columns=s.columns[share.start : share.stop]) for s in self.segments),
        )

    def runs(self, default: Storage) -> list[tuple[range, Storage]]:
        """The longest runs of rows that are each stored in one way."""
        runs, start = [], 0
        for storage, segments in groupby(self.segments, lambda segment: segment.storage or default):
            stop = start + sum(len(segment.rows) for segment in segments)
            runs.append((range(start, stop), storage))
            start = stop
        return runs


@dataclass(frozen=True)
class Weights:
    """A model's weights by name, seen from `path`.

    `taken` has the names of those that layers have taken, each with what it was taken for.
    """

    entries: Mapping[str, Weight]
    path: str = ""
    taken: dict[str, set[Purpose]] = field(default_factory=dict)

    @staticmethod
    def of(given: Mapping[str, "ArrayLike | Weight"]) -> "Weights":
        return Weights(
            {name: w if isinstance(w, Weight) else Weight.from_array(name, w) for name, w in given.items()}
        )

    def scope(self, name: str) -> "Weights":
        """The weights under `name.`."""
        return replace(self, path=self.qualified(name))

    def including(self, more: Mapping[str, ArrayLike]) -> "Weights":
        """These weights, and `more` in the same scope, as for an `attention=` of your own.

        Those stay in floats.
        """
        added = {
            key: Weight.from_array(key, array)
            for name, array in more.items()
            for key in [self.qualified(name)]
        }
        if clashes := added.keys() & self.entries.keys():
            raise SourceError(f"the model has a weight '{min(clashes)}' already")
        for key, weight in added.items():
            added[key] = replace(
                weight, identity=None, segments=(replace(weight.segments[0], storage="float"),)
            )
        return replace(self, entries={**self.entries, **added})

    def qualified(self, name: str) -> str:
        """A name in this scope, as the whole model has it."""
        return f"{self.path}.{name}" if self.path else name

    def take(self, name: str, shape: Sequence[int], purpose: Purpose = "projection") -> Weight:
        """The weight `name`, which must exist and have this shape."""
        if purpose not in get_args(Purpose):
            raise GraphError(
                f"a weight's purpose is one of {', '.join(get_args(Purpose))}, not {purpose!r:.40}"
            )
        key = self.qualified(name)
        if key not in self.entries:
            raise SourceError(f"the weight '{key}' is missing")
        weight = self.entries[key]
        if weight.shape != tuple(shape):
            raise SourceError(
                f"the weight '{weight.name}' has shape {list(weight.shape)}, "
                f"but the model needs {list(shape)}"
            )
        self.taken.setdefault(key, set()).add(purpose)
        return replace(weight, name=key)

    def check_all_taken(self) -> None:
        """A weight that nothing uses means that the model was misread."""
        left = {key: weight for key, weight in self.entries.items() if key not in self.taken}
        # AutoGPTQ gives a bias of zeros to every matrix that had none.
        if unused := sorted(
            w.name for key, w in left.items() if not key.endswith(".bias") or w.numpy().any()
        ):
            more = f" and {len(unused) - 3} more" if len(unused) > 3 else ""
            raise SourceError(f"the model does not use these weights: {', '.join(unused[:3])}{more}")
