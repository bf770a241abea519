"""Writes a command's output file."""

import os
from pathlib import Path

from graphbuilder.core.errors import FolderError


def write_whole(path: Path, content: bytes) -> None:
    """A failure leaves an older file as it was."""
    try:
        if path.exists() and not path.is_file():
            path.write_bytes(content)
            return
        aside = path.with_name(f".{path.name}.{os.getpid()}")
        try:
            aside.write_bytes(content)
            aside.replace(path)
        finally:
            aside.unlink(missing_ok=True)
    except OSError as error:
        raise FolderError(f"cannot write {path}: {error.strerror}") from None
