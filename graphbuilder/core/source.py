"""Where a build came from."""

from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Annotated, Literal

from pydantic import Field

from graphbuilder.specs.layers import NOT_BOOLEAN, Positive
from graphbuilder.util.errors import SourceError
from graphbuilder.util.records import Record

# The SentencePiece models of T5 and of XLM-RoBERTa.
T5_PIECES, XLM_ROBERTA_PIECES = "spiece.model", "sentencepiece.bpe.model"
VOCABULARY_FILES = (
    "tokenizer.json",
    "tokenizer.model",
    "vocab.json",
    "vocab.txt",
    T5_PIECES,
    XLM_ROBERTA_PIECES,
)
TOOL_TEMPLATE = "additional_chat_templates/tool_use.jinja"
# An embedder's Dense modules, which follow the pooling and so are not in the graph.
DENSE_WEIGHTS = "dense.safetensors"
# The files of a tokenizer and its chat template, which a build keeps.
TEXT_FILES = (
    TOOL_TEMPLATE,
    "added_tokens.json",
    "chat_template.jinja",
    "chat_template.json",
    "merges.txt",
    "special_tokens_map.json",
    "tokenizer_config.json",
    *VOCABULARY_FILES,
)


class Origin(Record):
    """Where a source came from, in enough detail to open it again.

    `location` is a Hugging Face id, an absolute path, a preset's name or a function's name. An attention
    layer has either `weights` (with `prefix`) or the `seed` of its random ones. `revision` is the commit
    of whichever of `location` and `weights` is on the hub.
    """

    kind: Literal["hub", "folder", "spec", "preset", "python", "onnx"]
    location: str
    revision: str | None = None
    weights: str | None = None
    prefix: str | None = None
    seed: int | None = None
    subfolder: str | None = None
    adapter: str | None = None
    adapter_revision: str | None = None
    # A model of one's own came with a reference, without which its build cannot be verified.
    has_reference: bool = False


class Penalties(Record):
    """Sampling penalties and bans, by transformers' names."""

    # As in transformers, over the prompt and the answer.
    repetition_penalty: Positive = 1.0
    # As in OpenAI's protocol, over the answer alone.
    presence_penalty: Annotated[float, NOT_BOOLEAN] = 0.0
    frequency_penalty: Annotated[float, NOT_BOOLEAN] = 0.0
    # The answer repeats no n-gram of this size from all tokens so far, or from the prompt.
    no_repeat_ngram_size: Annotated[int, Field(ge=0), NOT_BOOLEAN] = 0
    encoder_no_repeat_ngram_size: Annotated[int, Field(ge=0), NOT_BOOLEAN] = 0
    # Tokens that are never picked, tokens that never start an answer, and runs that are never completed.
    suppress_tokens: tuple[int, ...] = ()
    begin_suppress_tokens: tuple[int, ...] = ()
    bad_words_ids: tuple[Annotated[tuple[int, ...], Field(min_length=1)], ...] = ()
    # No stop token comes before there are so many tokens: in all, and in the answer.
    min_length: Annotated[int, Field(ge=0), NOT_BOOLEAN] = 0
    min_new_tokens: Annotated[int, Field(ge=0), NOT_BOOLEAN] = 0


def read_text_files(folder: Path, names: Iterable[str] = TEXT_FILES) -> dict[str, bytes]:
    """The content of those of the files that the folder has."""
    try:
        return {name: (folder / name).read_bytes() for name in names if (folder / name).is_file()}
    except OSError as error:
        raise SourceError(f"cannot read {error.filename}: {error.strerror}") from None


def overlaid_text_files(folders: Sequence[Path]) -> dict[str, bytes]:
    """A later folder, such as an adapter's, may bring a tokenizer of its own, or only some settings."""
    files: dict[str, bytes] = {}
    for own in map(read_text_files, folders):
        if not own.keys().isdisjoint(VOCABULARY_FILES):
            files = {}
        if b'"chat_template"' in own.get("tokenizer_config.json", b""):
            files = {name: content for name, content in files.items() if "chat_template" not in name}
        files |= own
    return files
