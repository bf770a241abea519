"""JSON and TOML files, as editors on any system save them."""

import io
import json
import re
import tomllib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from graphbuilder.util.errors import SourceError

MAX_DOCUMENT_BYTES = 1 << 26


def read_document(path: Path) -> dict[str, Any]:
    """A table of keys. Files named .toml are TOML, files named .json are JSON, and others may be either."""
    if not isinstance(document := _parsed(path), dict):
        raise SourceError(f"{path} must hold an object of keys, not a {type(document).__name__}")
    return document


def read_list(path: Path) -> list[dict[str, Any]]:
    if not isinstance(document := _parsed(path), list) or not all(
        isinstance(item, dict) for item in document
    ):
        raise SourceError(f"{path} must hold a list of objects")
    return document


def _parsed(path: Path) -> object:
    # Only comments and names can hold other bytes than ASCII, so a legacy code page does no harm.
    text = read_text(path, errors="replace")
    suffix = path.suffix.lower()
    is_json = suffix == ".json" or (suffix != ".toml" and text.lstrip().startswith("{"))
    try:
        return json.loads(text, object_pairs_hook=_without_conflicts) if is_json else tomllib.loads(text)
    except (ValueError, RecursionError) as error:
        language, there = "JSON" if is_json else "TOML", _text_at(text, error)
        raise SourceError(f"{path} is not valid {language}: {error}{there}") from None


def _text_at(text: str, error: Exception) -> str:
    """Quotes the place that a parser's error names, which shows up characters that an editor hides."""
    if not (place := re.search(r"line (\d+),? column (\d+)", str(error))):
        return ""
    line, column = (int(number) - 1 for number in place.groups())
    there = "".join(text.split("\n")[line : line + 1])[column : column + 20]
    return f", where it has {there!r}" if there else ""


def read_text(path: Path, *, errors: str = "strict") -> str:
    """Reads a file of UTF-8, or of what its byte-order mark says.

    Every kind of line end becomes a newline.
    """
    try:
        if path.stat().st_size > MAX_DOCUMENT_BYTES:
            raise SourceError(f"{path} is past the limit of {MAX_DOCUMENT_BYTES >> 20} MiB for a text file")
        data = path.read_bytes()
    except FileNotFoundError:
        raise SourceError(f"{path} is missing") from None
    except OSError as error:
        raise SourceError(f"cannot read {path}: {error.strerror}") from None
    try:
        return io.TextIOWrapper(io.BytesIO(data), json.detect_encoding(data), errors).read()
    except UnicodeDecodeError as error:
        raise SourceError(f"{path} is not UTF-8 (see byte {error.start}); save it as UTF-8") from None


@contextmanager
def within(path: Path) -> Iterator[None]:
    """Names the file in errors about its content."""
    try:
        yield
    except SourceError as error:
        raise SourceError(str(error) if str(path) in str(error) else f"{path}: {error}") from None


def _without_conflicts(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    table: dict[str, Any] = {}
    for key, value in pairs:
        if key in table and table[key] != value:
            raise ValueError(f"the key '{key}' is given twice, with different values")
        table[key] = value
    return table
