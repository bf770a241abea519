"""Finds a GGUF file on disk, or in a repository of the hub."""

import re
from dataclasses import replace
from pathlib import Path

from graphbuilder.checkpoint import hub
from graphbuilder.checkpoint.gguf.files import GGUF, is_later_part, read_gguf
from graphbuilder.checkpoint.opening import Location
from graphbuilder.util.errors import SourceError


def open_gguf(location: Location, *, downloads: bool) -> tuple[GGUF, Location]:
    """The file, and its location with the name and commit that were chosen.

    Unless it `downloads`, a file of the hub is read from there, as far as it is needed.
    """
    if not location.revision:
        return read_gguf(str(location.path), lambda name: Path(name).open("rb")), location
    model_id, _, choice = location.name.partition(":")
    repository = hub.Repository(model_id, location.revision)
    name = choice if choice.lower().endswith(".gguf") else _of_quantization(repository, choice)
    pinned = repository.pinned_by(name, downloads=downloads)
    file = read_gguf(name, lambda part: pinned.open(part, downloads=downloads))
    return file, replace(location, name=f"{model_id}:{name}", revision=pinned.revision)


def _of_quantization(repository: hub.Repository, quantization: str) -> str:
    """The one model in a repository whose name ends in this quantization."""
    others = re.compile(r"(^|/)(mmproj|mtp-|imatrix)|mmproj", re.IGNORECASE)
    models = [name for name in repository.gguf_files() if not (others.search(name) or is_later_part(name))]
    ending = re.compile(rf"(^|[-._/]){re.escape(quantization)}(-\d+-of-\d+)?\.gguf$", re.IGNORECASE)
    if len(found := list(filter(ending.search, models))) != 1:
        raise SourceError(
            f"'{repository.model_id}' has {len(found)} files in {quantization!r:.40}; "
            f"after the colon, name one of: {', '.join(found or models):.600}"
        )
    return found[0]
