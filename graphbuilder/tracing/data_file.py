"""Streams tensors to a data file, a chunk at a time, so that memory does not grow with the model."""

import hashlib
import math
from collections.abc import Callable, Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO, Self

import numpy as np
import onnx_ir as ir
from numpy.typing import NDArray

from graphbuilder.core.annotations import Placement
from graphbuilder.util.errors import SourceError, writing

# Large tensors start where any system can map them; small ones need only a cache line.
_LARGE, _PAGE, _LINE = 1 << 20, 1 << 16, 64


@dataclass(frozen=True)
class Stored:
    """A tensor whose bytes, in order, come from `chunks` when the graph is saved."""

    name: str
    dtype: ir.DataType
    shape: tuple[int, ...]
    chunks: Callable[[], Iterable[NDArray[Any]]]
    identity: int | None = None
    placement: Placement | None = None
    # Another name for the same bytes, under which they may be written already.
    alias: str | None = None

    @property
    def size(self) -> int:
        return math.ceil(math.prod(self.shape) * self.dtype.itemsize)


class DataFile:
    """Several graphs may share one: a tensor is written once for each name."""

    def __init__(self, path: Path, advance: Callable[[int], None] = lambda _: None) -> None:
        self.path = path
        self._advance = advance
        self._offsets: dict[str, int] = {}
        self.size = 0
        self._digest = hashlib.sha256()
        self._file: BinaryIO | None = None
        # One chunk is hashed and written while the next is read.
        self._workers = ThreadPoolExecutor(2)
        self._pending: list[Future[Any]] = []

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._workers.shutdown()
        if self._file:
            with writing(self.path):
                self._file.close()
        self._settle()

    @property
    def sha256(self) -> str:
        """Valid once the file is closed."""
        return self._digest.hexdigest()

    def place(self, tensor: Stored) -> ir.ExternalTensor:
        if (name := tensor.alias or tensor.name) not in self._offsets:
            if gap := -self.size % (_PAGE if tensor.size >= _LARGE else _LINE):
                self._append(bytes(gap))
            start = self._offsets[name] = self.size
            for chunk in tensor.chunks():
                self._append(np.ascontiguousarray(chunk).reshape(-1).view(np.uint8).data)
                self._advance(chunk.nbytes)
            if self.size - start != tensor.size:
                raise SourceError(f"'{tensor.name}' gave {self.size - start} bytes, not {tensor.size}")
        return ir.ExternalTensor(
            self.path.name,
            self._offsets[name],
            tensor.size,
            tensor.dtype,
            shape=ir.Shape(tensor.shape),
            name=tensor.name,
            base_dir=self.path.parent,
        )

    def _append(self, data: bytes | memoryview) -> None:
        self._settle()
        with writing(self.path):
            self._file = self._file or self.path.open("wb")
        self._pending = [
            self._workers.submit(self._file.write, data),
            self._workers.submit(self._digest.update, data),
        ]
        self.size += len(data)

    def _settle(self) -> None:
        with writing(self.path):
            for task in self._pending:
                task.result()
