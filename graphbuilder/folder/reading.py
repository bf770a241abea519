"""Reads a build's manifest, in any released format."""

import json
from contextlib import suppress
from pathlib import Path

from graphbuilder.core.errors import DamageError, Error, FolderError
from graphbuilder.core.source import DENSE_WEIGHTS, TEXT_FILES, read_text_files
from graphbuilder.folder import format_1, format_2
from graphbuilder.folder.manifest import FORMAT_VERSION, MANIFEST, FileEntry, Listing, Manifest

MAX_MANIFEST_BYTES = 1 << 28
# Each takes a manifest to the next format, from format 1 on.
_UPGRADES = (format_1.upgraded_manifest, format_2.upgraded_manifest)


def read_manifest(folder: Path) -> Manifest:
    if not isinstance(manifest := read_listing(folder), Manifest):
        raise FolderError(
            f"{folder} is a packed ONNX file, and not a build; a host that registers its library runs it"
        )
    return manifest


def read_listing(folder: Path) -> Listing:
    """The manifest of any folder of ours."""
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
        for upgrade in _UPGRADES[version - 1 :]:
            fields = upgrade(fields)
        return Listing(**fields) if fields.get("packed") and "ranks" not in fields else Manifest(**fields)
    except (Error, KeyError, TypeError, ValueError) as error:
        raise DamageError(f"{path} is damaged: {error}") from None


def build_holding(file: Path) -> Path | None:
    """The build folder whose manifest lists this file, if there is one."""
    file = file.absolute()
    # A build for transformers.js keeps its graph in a subfolder.
    for folder in file.parents[:2]:
        with suppress(FolderError):
            if file.relative_to(folder).as_posix() in (MANIFEST, *read_listing(folder).files):
                return folder
    return file.parent if file.name == MANIFEST and file.exists() else None


def read_side_files(folder: Path, manifest: Manifest) -> dict[str, bytes]:
    """The files that turn text into a graph's inputs, and its outputs into embeddings."""
    return read_text_files(folder, manifest.files.keys() & {*TEXT_FILES, DENSE_WEIGHTS})


def check_file(folder: Path, name: str, entry: FileEntry) -> None:
    check_size(folder, name, entry)
    if FileEntry.of(folder / name) != entry:
        raise DamageError(f"{folder / name} does not match its checksum")


def check_size(folder: Path, name: str, entry: FileEntry) -> None:
    path = folder / name
    if not path.is_file():
        raise DamageError(f"{path} is missing")
    if (size := path.stat().st_size) != entry.size:
        fault = "truncated" if size < entry.size else "altered"
        raise DamageError(f"{path} is {fault}: it has {size} bytes, and the manifest says {entry.size}")
