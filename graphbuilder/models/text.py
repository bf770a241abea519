"""Gives a language model the tokenizer, stop tokens and penalties of a checkpoint."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from graphbuilder.checkpoint.generation import read_penalties, read_runtime_config, read_stop_tokens
from graphbuilder.core.source import overlaid_text_files
from graphbuilder.models.definition import Definition
from graphbuilder.text.tokenizer import tokenizer_from
from graphbuilder.util.errors import InputError


def with_text(model: Definition, folders: Sequence[Path]) -> Definition:
    """The folders are the checkpoint's, and then its adapters'. They add to what the model has already."""
    files, notes = overlaid_text_files(folders) or model.text_files, list(model.notes)
    stops, kept = (
        model.stop_tokens + read_stop_tokens(folders),
        {**model.runtime_config, **read_runtime_config(folders)},
    )
    vocabulary = range(model.signature.vocab_size or 0)
    # Early Llama configs have -1 for "none".
    kept = {key: value for key, value in kept.items() if not key.endswith("_token_id") or value in vocabulary}
    # A build whose tokenizer cannot be read still runs on token ids.
    with suppress(InputError):
        tokenizer = tokenizer_from(files)
        stops += tuple(token for token in tokenizer.ends_of_turn if token in vocabulary)
        if tokenizer.padding is not None and tokenizer.padding in vocabulary:
            kept.setdefault("pad_token_id", tokenizer.padding)
    penalties = read_penalties(folders, notes, is_speech=bool(model.signature.speech))
    return replace(
        model,
        text_files=files,
        runtime_config=kept,
        stop_tokens=tuple(dict.fromkeys(stops)),
        penalties=penalties,
        notes=tuple(notes),
    )
