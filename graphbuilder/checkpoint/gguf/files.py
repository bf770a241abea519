"""Opens a GGUF file, or all parts of a split one. Only headers are read.

The header is walked here, with the gguf package's tables. That package's own reader takes 25 seconds and
1.4 GB for Gemma's vocabulary, needs the whole file on disk, and never ends on a count that is false.
"""

import math
import os
import re
import struct
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import IO, Any

import numpy as np
from gguf.constants import GGML_QUANT_SIZES, GGUF_DEFAULT_ALIGNMENT, GGMLQuantizationType, GGUFValueType
from gguf.gguf_reader import READER_SUPPORTED_VERSIONS, GGUFReader

from graphbuilder.checkpoint.config import Config
from graphbuilder.checkpoint.gguf.tensors import READABLE, Bytes, Tensor
from graphbuilder.util.errors import SourceError

# Opens a file by its name.
Open = Callable[[str], IO[bytes]]
MAX_HEADER_BYTES, MAX_ENTRIES, MAX_LIST_ITEMS = 1 << 28, 1 << 16, 1 << 22
_PART = re.compile(r"-(\d{5})-of-(\d{5})(?=\.gguf$)", re.IGNORECASE)


@dataclass(frozen=True)
class GGUF:
    metadata: Config
    tensors: dict[str, Tensor]


def read_gguf(name: str, open_file: Open) -> GGUF:
    """`name` may be that of any part of a split file."""
    count = int(match[2]) if (match := _PART.search(name)) else 0
    names = [_PART.sub(f"-{part + 1:05}-of-{count:05}", name) for part in range(count)] or [name]
    parts = [_read_part(each, open_file) for each in names]
    metadata, tensors = parts[0].metadata, {key: each for part in parts for key, each in part.tensors.items()}
    if (stated := metadata.integer("split.count", 1, least=0) or 1) != len(parts):
        raise SourceError(
            f"{name} is one of {stated} parts, whose names must end as in -00001-of-{stated:05}.gguf"
        )
    if len(tensors) != metadata.integer("split.tensors.count", len(tensors), least=0):
        raise SourceError(f"the parts of {name} are not all of one model")
    return GGUF(metadata, tensors)


def is_later_part(name: str) -> bool:
    return bool((match := _PART.search(name)) and int(match[1]) > 1)


def _read_part(name: str, open_file: Open) -> GGUF:
    try:
        with open_file(name) as file:
            header = _Header(name, file)
            metadata, listed = header.contents()
            alignment = metadata.integer("general.alignment", GGUF_DEFAULT_ALIGNMENT)
            first = -(-file.tell() // alignment) * alignment
    except OSError as error:
        raise SourceError(f"cannot read {name}: {error.strerror}") from None
    tensors = {}
    for key, (shape, kind, offset) in listed.items():
        (block, block_bytes), columns = GGML_QUANT_SIZES[kind], shape[-1] if shape[1:] else 1
        if columns % block or 0 in shape:
            raise header.damaged(f"'{key:.80}' of shape {list(shape)} has no whole blocks of {kind.name}")
        if (end := first + offset + math.prod(shape) // block * block_bytes) > header.size:
            raise header.damaged(f"'{key:.80}' ends at byte {end:,}, and the file has {header.size:,}")
        read = partial(_rows, partial(open_file, name), first + offset, columns // block * block_bytes)
        tensors[key] = Tensor(key, kind, shape, read)
    return GGUF(metadata, tensors)


def _rows(open_file: Callable[[], IO[bytes]], offset: int, row_bytes: int, start: int, stop: int) -> Bytes:
    with open_file() as file:
        file.seek(offset + start * row_bytes)
        content = file.read((stop - start) * row_bytes)
    if len(content) < (stop - start) * row_bytes:
        raise SourceError("the GGUF file changed while it was read")
    return np.frombuffer(content, np.uint8).reshape(-1, row_bytes)


_Listed = tuple[tuple[int, ...], GGMLQuantizationType, int]


class _Header:
    """Reads a header from its start. Every count is held to the file's size before it is used."""

    def __init__(self, name: str, file: IO[bytes]) -> None:
        self._name, self._file, self.size = name, file, file.seek(0, os.SEEK_END)
        self._left = min(self.size, MAX_HEADER_BYTES)
        file.seek(0)

    def contents(self) -> tuple[Config, dict[str, _Listed]]:
        """The metadata, and each tensor's shape, type and offset."""
        if self.size < 4 or self._bytes(4) != b"GGUF":
            raise SourceError(f"{self._name} is not a GGUF file; if it is a pointer of Git LFS, pull it")
        if (version := self._integer("I")) not in READER_SUPPORTED_VERSIONS:
            raise SourceError(f"{self._name} is big-endian, or of GGUF version {version}; we read 2 and 3")
        tensor_count, key_count = self._count(MAX_ENTRIES), self._count(MAX_ENTRIES)
        metadata = {self._text(): self._value(self._integer("I")) for _ in range(key_count)}
        tensors = dict(self._tensor() for _ in range(tensor_count))
        if len(tensors) < tensor_count or len(metadata) < key_count:
            raise self.damaged("its header has a name twice")
        return Config(metadata), tensors

    def damaged(self, problem: str) -> SourceError:
        return SourceError(f"{self._name} is cut short or damaged: {problem}")

    def _tensor(self) -> tuple[str, _Listed]:
        name = self._text()
        if not 1 <= (rank := self._integer("I")) <= 4:
            raise self.damaged(f"{name!r:.80} has {rank} axes")
        shape, kind = [self._integer("Q") for _ in range(rank)], self._integer("I")
        if kind not in READABLE:
            named = next((each.name for each in GGMLQuantizationType if each == kind), kind)
            raise SourceError(f"{self._name} has {name!r:.80} in the type {named}, which we cannot read")
        return name, (tuple(reversed(shape)), GGMLQuantizationType(kind), self._integer("Q"))

    def _value(self, kind: int) -> Any:
        if kind == GGUFValueType.ARRAY:
            return self._values(self._integer("I"), self._count(MAX_LIST_ITEMS))
        return self._values(kind, 1)[0]

    def _values(self, kind: int, count: int) -> list[Any]:
        if kind == GGUFValueType.STRING:
            return [self._text() for _ in range(count)]
        if kind not in GGUFReader.gguf_scalar_to_np:
            raise self.damaged(f"its header has a value of type {kind}")
        dtype = np.dtype(GGUFReader.gguf_scalar_to_np[GGUFValueType(kind)])
        return list(np.frombuffer(self._bytes(count * dtype.itemsize), dtype).tolist())

    def _count(self, most: int) -> int:
        if (count := self._integer("Q")) > min(most, self._left):
            raise self.damaged(f"its header claims {count:,} items, of at most {min(most, self._left):,}")
        return count

    def _text(self) -> str:
        return self._bytes(self._integer("Q")).decode(errors="replace")

    def _integer(self, code: str) -> int:
        return int.from_bytes(self._bytes(struct.calcsize(code)), "little")

    def _bytes(self, count: int) -> bytes:
        if count > self._left:
            raise self.damaged(f"its header runs past {min(self.size, MAX_HEADER_BYTES):,} bytes")
        self._left -= count
        return self._file.read(count)
