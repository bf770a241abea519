"""Gives a language model the tokenizer, stop tokens and penalties of a checkpoint."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from graphbuilder.checkpoint.generation import read_penalties, read_stop_tokens
from graphbuilder.core.errors import InputError
from graphbuilder.core.source import overlaid_text_files
from graphbuilder.models.definition import Definition
from graphbuilder.runtime.text.tokenizer import tokenizer_from


def with_text(model: Definition, folders: Sequence[Path]) -> Definition:
    """The folders are the checkpoint's, and then its adapters'."""
    files, stops, notes = overlaid_text_files(folders), read_stop_tokens(folders), list(model.notes)
    # A build whose tokenizer cannot be read still runs on token ids.
    with suppress(InputError):
        stops += tuple(
            token for token in tokenizer_from(files).ends_of_turn if token < (model.signature.vocab_size or 0)
        )
    penalties = read_penalties(folders, notes)
    return replace(
        model,
        text_files=files,
        stop_tokens=tuple(dict.fromkeys(stops)),
        penalties=penalties,
        notes=tuple(notes),
    )
