"""`manifest.json`: what a build folder holds, and where it came from."""

import hashlib
import json
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, Field, model_validator

from graphbuilder.core.annotations import Lowering, Partition, RecordedMods
from graphbuilder.core.options import Options
from graphbuilder.core.signature import MAIN_GRAPH, CacheEntry, Port, Role, Signature, Task, Wire
from graphbuilder.core.source import Origin, Penalties
from graphbuilder.core.target import FORMAT_VERSION
from graphbuilder.core.weights import Storage
from graphbuilder.specs.images import VisionSpec
from graphbuilder.specs.layers import AttentionSpec
from graphbuilder.specs.models import DecoderSpec, EncoderSpec
from graphbuilder.util.errors import DamageError
from graphbuilder.util.records import Record

MANIFEST = "manifest.json"
# The keys of the main graph that describe the model as a whole. The file has them at its top.
_AT_THE_TOP = ("signature", "decoder", "encoder", "attention", "mods", "partition", "storage", "ranks")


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


class RankEntry(Record):
    """One rank's share of a graph."""

    graph: FileName
    data: FileName | None
    weight_bytes: int
    layers: Span | None = None
    query_heads: Span | None = None
    kv_heads: Span | None = None
    caches: tuple[CacheEntry, ...]
    lowerings: tuple[Lowering, ...]


class GraphEntry(Record):
    """One of a build's graphs. `decoder`, `encoder`, `vision` or `attention` has a built-in one's spec.

    `inputs` and `outputs` are those besides its caches, which are the same on every rank. Their keys are
    their roles, except for token inputs and a function's, which go by their names.
    """

    signature: Signature
    inputs: dict[str, Port]
    outputs: dict[str, Port]
    # True if a batch of several rows can add several tokens at once to a cache that is not empty.
    batched_chunks: bool = True
    decoder: DecoderSpec | None = None
    encoder: EncoderSpec | None = None
    vision: VisionSpec | None = None
    attention: AttentionSpec | None = None
    mods: RecordedMods | None = None
    partition: Partition | None = None
    # For each quantized weight, how many of its rows are stored in each way, from the first.
    storage: dict[str, dict[Storage, int]] = Field(default_factory=dict)
    ranks: tuple[RankEntry, ...]

    @model_validator(mode="after")
    def _check(self) -> Self:
        unknown = {*self.inputs, *self.outputs} - {*Role, *self.signature.token_inputs}
        if unknown and self.signature.task != Task.FUNCTION:
            raise ValueError(f"its graph has the unknown role '{min(unknown)}'")
        return self

    @property
    def specs(self) -> dict[str, Record]:
        return {
            key: spec for key in ("decoder", "encoder", "vision", "attention") if (spec := getattr(self, key))
        }

    @property
    def caches(self) -> list[CacheEntry]:
        """The caches of all ranks."""
        return [cache for rank in self.ranks for cache in rank.caches]

    @property
    def files(self) -> set[str]:
        return {name for rank in self.ranks for name in (rank.graph, rank.data) if name}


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
        fields = self.model_dump()
        if "graphs" in fields:
            fields |= {key: fields["graphs"][MAIN_GRAPH].pop(key) for key in _AT_THE_TOP}
        # Not pydantic's own writer, which refuses a path that is not UTF-8.
        return json.dumps(fields, indent=1) + "\n"


class Manifest(Listing):
    """A build: its graphs, in the order in which they run, and the wires between them."""

    model: str
    options: Options
    lowest_onnxruntime: Annotated[str, Field(pattern=r"^\d{1,4}\.\d{1,4}$")]
    graphs: dict[str, GraphEntry]
    wires: tuple[Wire, ...] = ()
    stop_tokens: tuple[int, ...] = ()
    penalties: Penalties = Field(default_factory=Penalties)
    notes: tuple[str, ...] = ()

    @model_validator(mode="after")
    def _check(self) -> Self:
        order = list(self.graphs)
        for wire in self.wires:
            is_forward = wire.to_graph in order and wire.graph in order[: order.index(wire.to_graph)]
            if not (is_forward and wire.output in self.graphs[wire.graph].outputs):
                raise ValueError(f"its wire from '{wire.graph}' to '{wire.to_graph}' does not fit its graphs")
        for graph in self.graphs.values():
            if len(graph.ranks) != self.options.ranks:
                raise ValueError(
                    f"its options make {self.options.ranks} ranks, but it lists {len(graph.ranks)}"
                )
            if unlisted := graph.files - set(self.files):
                raise ValueError(f"it has no checksum for {min(unlisted)}")
        return self

    @property
    def main(self) -> GraphEntry:
        return self.graphs[MAIN_GRAPH]

    @property
    def signature(self) -> Signature:
        """The model's signature, which is that of its main graph."""
        return self.main.signature


def nested(fields: dict[str, Any]) -> dict[str, Any]:
    """A manifest file's fields, with all that belongs to the main graph in its entry."""
    if MAIN_GRAPH not in fields["graphs"]:
        raise ValueError(f"it has no graph called '{MAIN_GRAPH}'")
    main = dict(fields["graphs"][MAIN_GRAPH]) | {key: fields[key] for key in _AT_THE_TOP if key in fields}
    others = {key: value for key, value in fields.items() if key not in _AT_THE_TOP}
    return others | {"graphs": {**fields["graphs"], MAIN_GRAPH: main}}
