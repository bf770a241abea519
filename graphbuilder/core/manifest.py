"""`manifest.json`: what a build folder holds, and where it came from."""

import json
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, Field, model_validator

from graphbuilder.core.errors import DamageError, FolderError
from graphbuilder.core.options import Options
from graphbuilder.core.records import Record
from graphbuilder.core.source import Origin
from graphbuilder.core.specs import AttentionSpec, BlockSpec, DecoderSpec, Precision

FORMAT_VERSION = 2
MANIFEST = "manifest.json"
MAX_MANIFEST_BYTES = 1 << 28

ModelSpec = DecoderSpec | AttentionSpec | BlockSpec


def _inside_the_folder(name: str) -> str:
    if any(part in ("", ".", "..") for part in name.split("/")) or any(mark in name for mark in "\\:\0"):
        raise ValueError(f"the path {name!r} leaves the folder")
    return name


FileName = Annotated[str, AfterValidator(_inside_the_folder)]


class FileEntry(Record):
    size: int
    sha256: str


class Lowering(Record):
    """How one attention layer was emitted, and why each faster way declined it."""

    layer: str
    chosen: str
    why: str
    declined: dict[str, str] = Field(default_factory=dict)


class CacheEntry(Record):
    """A pair of inputs `past_key_values.{index}.key|value`, each [batch, heads, capacity, head_dim]."""

    index: int
    kind: Literal["self", "cross"]
    first_head: int
    heads: int
    head_dim: int
    dtype: Precision

    def names(self) -> list[tuple[str, str]]:
        """The input and the output, of the keys and then of the values."""
        return [(f"past_key_values.{self.index}.{p}", f"present.{self.index}.{p}") for p in ("key", "value")]


class RankEntry(Record):
    graph: FileName
    data: FileName | None
    weight_bytes: int
    caches: tuple[CacheEntry, ...]
    lowerings: tuple[Lowering, ...]


class Manifest(Record):
    """Exactly one of `decoder`, `attention` and `block` describes the model."""

    error_type = DamageError

    format_version: int = FORMAT_VERSION
    generator: Literal["graphbuilder"] = "graphbuilder"
    source: Origin
    options: Options
    lowest_onnxruntime: Annotated[str, Field(pattern=r"^\d{1,4}\.\d{1,4}$")]
    # Whether a batch of several rows can add several tokens at once to a cache that is not empty.
    batched_chunks: bool = True
    decoder: DecoderSpec | None = None
    attention: AttentionSpec | None = None
    block: BlockSpec | None = None
    stop_tokens: tuple[int, ...] = ()
    ranks: tuple[RankEntry, ...]
    files: dict[FileName, FileEntry]

    @model_validator(mode="after")
    def _check(self) -> Self:
        if [self.decoder, self.attention, self.block].count(None) != 2:
            raise ValueError("it must describe exactly one model")
        if len(self.ranks) != self.options.ranks:
            raise ValueError(f"its options make {self.options.ranks} ranks, but it lists {len(self.ranks)}")
        if unlisted := {name for r in self.ranks for name in (r.graph, r.data) if name} - set(self.files):
            raise ValueError(f"it has no checksum for {min(unlisted)}")
        return self

    @property
    def spec(self) -> ModelSpec:
        spec = self.decoder or self.attention or self.block
        assert spec is not None
        return spec

    def to_json(self) -> str:
        return self.model_dump_json(indent=1) + "\n"


def read_manifest(folder: Path) -> Manifest:
    path = folder / MANIFEST
    if not folder.is_dir():
        raise FolderError(f"{folder} is not a folder" if folder.exists() else f"{folder} does not exist")
    if not path.is_file():
        raise FolderError(f"{folder} is not a graphbuilder build: it has no {MANIFEST}")
    if path.stat().st_size > MAX_MANIFEST_BYTES:
        raise FolderError(f"{path} is past the limit of {MAX_MANIFEST_BYTES} bytes")
    try:
        fields = json.loads(path.read_bytes())
    except (ValueError, RecursionError) as error:
        raise DamageError(f"{path} is truncated or is not JSON: {error}") from None
    version = fields.get("format_version") if isinstance(fields, dict) else None
    if not isinstance(version, int) or version < 1:
        raise FolderError(f"{path} is not a graphbuilder manifest: it has no format version")
    if version > FORMAT_VERSION:
        raise FolderError(
            f"{path} has format version {version}, and this release reads up to {FORMAT_VERSION}; "
            "upgrade graphbuilder"
        )
    try:
        return Manifest(**(_from_format_1(fields) if version == 1 else fields))
    except DamageError as error:
        raise DamageError(f"{path} is damaged: {error}") from None


def _from_format_1(fields: dict[str, Any]) -> dict[str, Any]:
    options = fields.get("options")
    portable = isinstance(options, dict) and options.get("target") == "portable"
    return {**fields, "lowest_onnxruntime": "1.28" if portable else "1.32"}


def check_size(folder: Path, name: str, entry: FileEntry) -> None:
    path = folder / name
    if not path.is_file():
        raise DamageError(f"{path} is missing")
    if (size := path.stat().st_size) != entry.size:
        fault = "truncated" if size < entry.size else "altered"
        raise DamageError(f"{path} is {fault}: it has {size} bytes, and the manifest says {entry.size}")
