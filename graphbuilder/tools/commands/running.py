"""The inputs and outputs of `graphbuilder run`: text, and .npz files."""

import io
import json
import zipfile
import zlib
from collections.abc import Iterable, Sequence
from dataclasses import asdict
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from graphbuilder.checkpoint.documents import read_text
from graphbuilder.runtime.engine.sampling_params import GenerationOptions
from graphbuilder.runtime.inputs.arrays import unpadded_rows
from graphbuilder.runtime.inputs.token_inputs import TokenInputs
from graphbuilder.runtime.model import Model
from graphbuilder.text.chat import Messages
from graphbuilder.tools.output.files import check_output, write_whole
from graphbuilder.tools.output.terminal import print_generated
from graphbuilder.util.errors import InputError, OptionError
from graphbuilder.util.printable import printable

Arrays = dict[str, NDArray[Any]]
_LABELS = 5


def read_prompt(path: Path) -> str:
    """A prompt file's text, without the line end that editors add."""
    return read_text(path).rstrip("\n")


def print_text(
    model: Model, prompts: Sequence[str | Messages], chat: bool, options: GenerationOptions, *, speaks: bool
) -> None:
    """Prints the answers. One is streamed, and several are parted by a line of dashes."""
    if len(prompts) == 1:
        pieces = model.stream(prompts[0], chat=chat, **options)
    else:
        pieces = iter(["\n---\n".join(model.generate(prompts, chat=chat, **options))])
    print_pieces(pieces, speaks=speaks)


def questions_on(pictures: Sequence[Path], prompts: list[str]) -> list[Messages]:
    """A conversation for each prompt, which shows all of the pictures first."""
    if not prompts:
        raise OptionError("--image needs a --prompt, unless the model is an image encoder")
    shown = [{"type": "image", "image": picture} for picture in pictures]
    return [[{"role": "user", "content": [*shown, {"type": "text", "text": text}]}] for text in prompts]


def print_pictures(model: Model, pictures: list[Path], prompts: list[str], *, speaks: bool) -> None:
    """A line of JSON for each picture: its likeliest labels, or without a classifier, its embedding."""
    if prompts:
        raise OptionError("an image encoder takes --image, and no --prompt")
    if model.labels:
        lines: list[object] = [dict(islice(each.items(), _LABELS)) for each in model.classify(pictures)]
    else:
        lines = model.embed(pictures).tolist()
    for line in lines if speaks else ():
        print(json.dumps(line))


def print_pieces(pieces: Iterable[str], *, speaks: bool) -> None:
    for piece in pieces:
        if speaks:
            print_generated(piece)
    if speaks:
        print()


def print_scores(
    model: Model, texts: list[str], query: str | None, values: TokenInputs, *, speaks: bool
) -> None:
    """A line of JSON for each text: its embedding, its tags, or its score against the query."""
    if query is None and model.is_tagger:
        lines: list[object] = [list(map(asdict, tags)) for tags in model.tag(texts, token_inputs=values)]
    elif query is None:
        lines = model.embed(texts, token_inputs=values).tolist()
    else:
        lines = model.rerank(query, texts, token_inputs=values).tolist()
    for line in lines if speaks else ():
        print(json.dumps(line))


def read_arrays(path: Path, output: Path | None = None) -> Arrays:
    """The arrays of an .npz file, once it is clear that their results can be written to `output`."""
    if output:
        check_output(output)
    try:
        if output and output.exists() and output.samefile(path):
            raise InputError(f"--output would overwrite the input {path}")
        with np.load(path, allow_pickle=False) as archive:
            return dict(archive)
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror or error}") from None
    except (ValueError, TypeError, EOFError, zipfile.BadZipFile, zlib.error):
        raise InputError(f"{path} is truncated, or is not an .npz file of plain arrays") from None


def run_arrays(model: Model, arrays: Arrays, all_positions: bool, options: GenerationOptions) -> Arrays:
    """`model.run`, and the tokens that a language model adds if they are asked for."""
    results = model.run(arrays, all_positions=all_positions)
    if model.is_decoder and "input_ids" in arrays and options.get("max_new_tokens") is not None:
        values = {name: arrays[name] for name in arrays.keys() - {"input_ids", "lengths"}}
        options = options | {"token_inputs": values}
        tokens = model.generate_tokens(unpadded_rows(arrays, "input_ids"), **options)
        longest = max(map(len, tokens))
        results["tokens"] = np.array([row + [-1] * (longest - len(row)) for row in tokens], np.int64)
    return results


def write_arrays(path: Path, arrays: Arrays) -> None:
    content = io.BytesIO()
    # Not np.savez, which takes an array named "file" for its own argument.
    with zipfile.ZipFile(content, "w") as archive:
        for name, array in arrays.items():
            with archive.open(f"{name}.npy", "w", force_zip64=True) as entry:
                np.save(entry, array, allow_pickle=False)
    write_whole(path, content.getvalue())
    print(printable(f"{path}: " + ", ".join(f"{name} {list(array.shape)}" for name, array in arrays.items())))
