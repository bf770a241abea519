"""Writes a command's output file."""

import os
import shutil
from pathlib import Path

from graphbuilder.core.source import TEXT_FILES
from graphbuilder.folder.reading import build_holding
from graphbuilder.util.errors import FolderError

_MODEL_SUFFIXES = (
    ".onnx",
    ".data",
    ".onnx_data",
    ".safetensors",
    ".bin",
    "config.json",
    ".index.json",
    *TEXT_FILES,
)


def check_output(path: Path) -> None:
    """Refuses to write a result over part of a build, a graph or a checkpoint, even through a link."""
    for name in (path, path.resolve()):
        if name.is_file() and (name.name.endswith(_MODEL_SUFFIXES) or build_holding(name)):
            raise FolderError(f"{path} is part of a model, so it is not overwritten; choose another name")


def write_whole(path: Path, content: bytes) -> None:
    """Writes a file atomically, so that a failure leaves an older one as it was."""
    try:
        if path.exists() and not path.is_file():
            path.write_bytes(content)
            return
        # A link stays, and its target gets the content.
        target = path.resolve()
        aside = target.with_name(f".{target.name}.{os.getpid()}")
        try:
            aside.write_bytes(content)
            if target.exists():
                shutil.copymode(target, aside)
            aside.replace(target)
        finally:
            aside.unlink(missing_ok=True)
    except OSError as error:
        raise FolderError(f"cannot write {path}: {error.strerror}") from None
