"""Reads a build's manifest, in any released format."""

import json
from contextlib import suppress
from pathlib import Path

from graphbuilder.core.source import DENSE_WEIGHTS, TEXT_FILES, read_text_files
from graphbuilder.core.target import FORMAT_VERSION
from graphbuilder.folder.manifest import MANIFEST, FileEntry, Listing, Manifest, nested
from graphbuilder.folder.migrations import upgraded_manifest
from graphbuilder.util.errors import DamageError, Error, FolderError

MAX_MANIFEST_BYTES = 1 << 28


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
        if fields.get("packed") and "graphs" not in fields:
            return Listing(**fields)
        # A packed folder's manifest is always written in the current form. Its version is that of its build.
        return Manifest(**nested(fields if fields.get("packed") else upgraded_manifest(fields, folder)))
    except KeyError as error:
        raise DamageError(f"{path} is damaged: it lacks the key {error}") from None
    except (AttributeError, Error, OSError, TypeError, ValueError) as error:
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
