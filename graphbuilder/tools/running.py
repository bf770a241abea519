"""The inputs and outputs of `graphbuilder run`: text, and .npz files."""

import io
import json
import zipfile
import zlib
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from graphbuilder.checkpoint.documents import read_text
from graphbuilder.core.errors import InputError
from graphbuilder.core.printable import printable
from graphbuilder.runtime.engine.sampling_params import GenerationOptions
from graphbuilder.runtime.model import Model
from graphbuilder.runtime.tasks.inputs import array_of
from graphbuilder.tools.files import check_output, write_whole
from graphbuilder.tools.terminal import print_generated

Arrays = dict[str, NDArray[Any]]
_DECODER_KEYS = ("input_ids", "lengths")
_ENCODER_KEYS = (*_DECODER_KEYS, "token_type_ids")
_LAYER_KEYS = ("x", "lengths", "mask", "head_mask", "context", "context_lengths")


def read_prompt(path: Path) -> str:
    """A prompt file's text, without the line end that editors add."""
    return read_text(path).rstrip("\n")


def print_text(
    model: Model, prompts: list[str], chat: bool, options: GenerationOptions, *, speaks: bool
) -> None:
    """Prints the answers. One is streamed, and several are parted by a line of dashes."""
    if len(prompts) == 1:
        pieces = model.stream(prompts[0], chat=chat, **options)
    else:
        pieces = iter(["\n---\n".join(model.generate(prompts, chat=chat, **options))])
    for piece in pieces:
        if speaks:
            print_generated(piece)
    if speaks:
        print()


def print_scores(model: Model, texts: list[str], query: str | None, *, speaks: bool) -> None:
    """A line of JSON for each text: its embedding, or its score against the query."""
    for result in model.embed(texts) if query is None else model.rerank(query, texts):
        if speaks:
            print(json.dumps(result.tolist()))


def read_arrays(path: Path, output: Path) -> Arrays:
    check_output(output)
    try:
        if output.exists() and output.samefile(path):
            raise InputError(f"--output would overwrite the input {path}")
        with np.load(path, allow_pickle=False) as archive:
            return dict(archive)
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror or error}") from None
    except (ValueError, TypeError, EOFError, zipfile.BadZipFile, zlib.error):
        raise InputError(f"{path} is truncated, or is not an .npz file of plain arrays") from None


def feed_arrays(model: Model, arrays: Arrays, all_positions: bool, options: GenerationOptions) -> Arrays:
    keys = _DECODER_KEYS if model.is_decoder else _ENCODER_KEYS if model.is_encoder else _LAYER_KEYS
    if keys[0] not in arrays or arrays.keys() - set(keys):
        raise InputError(
            f"the input must have '{keys[0]}', and may have {', '.join(keys[1:])}; "
            f"it has {', '.join(arrays) or 'nothing'}"
        )
    if keys == _LAYER_KEYS:
        state = model.start(
            context=arrays.pop("context", None), context_lengths=arrays.pop("context_lengths", None)
        )
        result = state.feed(**arrays)
        return dict(
            zip(("y", "probabilities"), result if isinstance(result, tuple) else [result], strict=False)
        )

    ids = np.atleast_2d(arrays["input_ids"])
    lengths = array_of("lengths", arrays.get("lengths", [ids.shape[1]] * len(ids)), "iu", "whole numbers")
    if lengths.shape != ids.shape[:1] or lengths.min() < 0 or lengths.max() > ids.shape[1]:
        raise InputError(f"lengths must be {len(ids)} numbers from 0 to {ids.shape[1]}")
    rows = [row[:length] for row, length in zip(ids, lengths, strict=True)]
    if model.is_encoder:
        given = np.atleast_2d(arrays.get("token_type_ids", np.zeros_like(ids)))
        types = [row[:length] for row, length in zip(given, lengths, strict=False)]
        return {"last_hidden_state": model.start().feed(rows, token_type_ids=types)}
    results = {"logits": model.start().feed(rows, all_positions=all_positions)}
    if options.get("max_new_tokens") is not None:
        tokens = model.generate_tokens(rows, **options)
        longest = max(map(len, tokens))
        results["tokens"] = np.array([row + [-1] * (longest - len(row)) for row in tokens], np.int64)
    return results


def write_arrays(path: Path, arrays: Arrays) -> None:
    content = io.BytesIO()
    np.savez(content, allow_pickle=False, **arrays)
    write_whole(path, content.getvalue())
    print(printable(f"{path}: ") + ", ".join(f"{name} {list(array.shape)}" for name, array in arrays.items()))
