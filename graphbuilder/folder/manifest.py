"""`manifest.json`: what a build folder holds, and where it came from."""

import hashlib
import json
from pathlib import Path
from typing import Annotated, Literal, Self

from pydantic import AfterValidator, Field, model_validator

from graphbuilder.core.annotations import Lowering, Partition, RecordedMods
from graphbuilder.core.errors import DamageError
from graphbuilder.core.model_specs import DecoderSpec, EncoderSpec
from graphbuilder.core.options import Options
from graphbuilder.core.records import Record
from graphbuilder.core.signature import CacheEntry, Port, Role, Signature, Task
from graphbuilder.core.source import Origin, Penalties
from graphbuilder.core.specs import AttentionSpec
from graphbuilder.core.weights import Storage

FORMAT_VERSION = 3
# The graph that gives a model's results.
MAIN_GRAPH = "main"
MANIFEST = "manifest.json"


def _inside_the_folder(name: str) -> str:
    if any(part in ("", ".", "..") for part in name.split("/")) or any(mark in name for mark in "\\:\0"):
        raise ValueError(f"the path {name!r} leaves the folder")
    return name


FileName = Annotated[str, AfterValidator(_inside_the_folder)]
# A range's start and stop.
Span = tuple[int, int]


def span(numbers: range | None) -> Span | None:
    return None if numbers is None else (numbers.start, numbers.stop)


class FileEntry(Record):
    size: int
    sha256: str

    @classmethod
    def of(cls, path: Path) -> Self:
        with path.open("rb") as file:
            return cls(sha256=hashlib.file_digest(file, "sha256").hexdigest(), size=path.stat().st_size)


class GraphEntry(Record):
    """A graph's inputs and outputs besides its caches, which are the same on every rank.

    Their keys are their roles, except for token inputs and a function's, which go by their names.
    """

    inputs: dict[str, Port]
    outputs: dict[str, Port]
    # True if a batch of several rows can add several tokens at once to a cache that is not empty.
    batched_chunks: bool = True


class RankEntry(Record):
    """One rank's share of the main graph."""

    graph: FileName
    data: FileName | None
    weight_bytes: int
    layers: Span | None = None
    query_heads: Span | None = None
    kv_heads: Span | None = None
    caches: tuple[CacheEntry, ...]
    lowerings: tuple[Lowering, ...]


class Packing(Record):
    """What a packed folder runs on, and the name of its library's file."""

    platform: str
    library: FileName


class Listing(Record):
    """What every manifest has. That of a packed ONNX file, which is no build, has nothing else."""

    error_type = DamageError

    format_version: int = FORMAT_VERSION
    generator: Literal["graphbuilder"] = "graphbuilder"
    source: Origin
    packed: Packing | None = None
    files: dict[FileName, FileEntry]

    def to_json(self) -> str:
        # Not pydantic's own writer, which refuses a path that is not UTF-8.
        return json.dumps(self.model_dump(), indent=1) + "\n"


class Manifest(Listing):
    """A build. `decoder`, `encoder` or `attention` has a built-in model's spec, which no runtime reads."""

    model: str
    options: Options
    lowest_onnxruntime: Annotated[str, Field(pattern=r"^\d{1,4}\.\d{1,4}$")]
    signature: Signature
    graphs: dict[str, GraphEntry]
    decoder: DecoderSpec | None = None
    encoder: EncoderSpec | None = None
    attention: AttentionSpec | None = None
    mods: RecordedMods | None = None
    partition: Partition | None = None
    # For each quantized weight, how many of its rows are stored in each way, from the first.
    storage: dict[str, dict[Storage, int]] = Field(default_factory=dict)
    stop_tokens: tuple[int, ...] = ()
    penalties: Penalties = Field(default_factory=Penalties)
    notes: tuple[str, ...] = ()
    ranks: tuple[RankEntry, ...]

    @model_validator(mode="after")
    def _check(self) -> Self:
        if MAIN_GRAPH not in self.graphs:
            raise ValueError(f"it has no graph called '{MAIN_GRAPH}'")
        unknown = {*self.graph.inputs, *self.graph.outputs} - {*Role, *self.signature.token_inputs}
        if unknown and self.signature.task != Task.FUNCTION:
            raise ValueError(f"its graph has the unknown role '{min(unknown)}'")
        if len(self.ranks) != self.options.ranks:
            raise ValueError(f"its options make {self.options.ranks} ranks, but it lists {len(self.ranks)}")
        if unlisted := {name for r in self.ranks for name in (r.graph, r.data) if name} - set(self.files):
            raise ValueError(f"it has no checksum for {min(unlisted)}")
        return self

    @property
    def graph(self) -> GraphEntry:
        return self.graphs[MAIN_GRAPH]

    @property
    def caches(self) -> list[CacheEntry]:
        """The caches of all ranks."""
        return [cache for rank in self.ranks for cache in rank.caches]
