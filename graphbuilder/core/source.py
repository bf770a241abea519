"""Where a build came from."""

from pathlib import Path
from typing import Literal

from graphbuilder.core.errors import SourceError
from graphbuilder.core.records import Record

# The files of a tokenizer and its chat template, which a build keeps.
TEXT_FILES = (
    "added_tokens.json",
    "chat_template.jinja",
    "chat_template.json",
    "merges.txt",
    "special_tokens_map.json",
    "tokenizer.json",
    "tokenizer.model",
    "tokenizer_config.json",
    "vocab.json",
    "vocab.txt",
)


class Origin(Record):
    """Where a source came from, in enough detail to open it again.

    `location` is a Hugging Face id, an absolute path, a preset's name or a function's name. An attention
    layer has either `weights` (with `prefix`) or the `seed` of its random ones. `revision` is the commit
    of whichever of `location` and `weights` is on the hub.
    """

    kind: Literal["hub", "folder", "spec", "preset", "python"]
    location: str
    revision: str | None = None
    weights: str | None = None
    prefix: str | None = None
    seed: int | None = None


def read_text_files(folder: Path) -> dict[str, bytes]:
    try:
        return {name: (folder / name).read_bytes() for name in TEXT_FILES if (folder / name).is_file()}
    except OSError as error:
        raise SourceError(f"cannot read {error.filename}: {error.strerror}") from None
