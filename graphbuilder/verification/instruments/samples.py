"""The inputs that the checks feed: a sample of English or random numbers, and a layer's masks and context."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from graphbuilder.core.annotations import RecordedMods
from graphbuilder.core.signature import PIXELS, SPECTROGRAM, Port, Signature
from graphbuilder.folder.manifest import GraphEntry
from graphbuilder.reference.interface import Array, Past, ReferenceInput
from graphbuilder.reference.token_inputs import sample_token_input
from graphbuilder.runtime.inputs.arrays import is_float
from graphbuilder.runtime.tasks.function import Arrays
from graphbuilder.text.tokenizer import tokenizer_from
from graphbuilder.util.errors import InputError
from graphbuilder.util.sample import sample_text

# Most checks take the first number of tokens. A steady KL divergence needs the second.
SHORT_TOKENS, LONG_TOKENS = 40, 256
CONTEXT_LENGTH, CONTEXT_PADDING = 11, 3
# Padding is not zero, so that it shows if it leaks.
PADDING_VALUE = 3
# More rows than a kernel takes in one tile.
BATCH_ROWS = 9
ODD_TEXT = " Café  naïve\n\n\t12345 IT'S 重力 🌍 <b> "
_MASK_PERIOD = 61
# For a function: the batch, the first other free axis, and the step to each next one. There are several,
# since a UNet takes only multiples of a power of two.
_SIZES = ((2, 13, 2), (1, 20, 8), (1, 16, 8), (2, 32, 32), (1, 64, 0))


def natural_text(text_files: Mapping[str, bytes], vocab_size: int) -> list[int] | None:
    """The sample as token ids, if there is a tokenizer that suits the model."""
    try:
        ids = tokenizer_from(text_files).encode_prompt(sample_text(), chat=False)
    except InputError:
        return None
    # A tokenizer that knows no English would give one token over and over, which hides most faults.
    return (
        ids
        if len(ids) >= LONG_TOKENS and max(ids) < vocab_size and len(set(ids[:SHORT_TOKENS])) > 8
        else None
    )


@dataclass(frozen=True)
class Sample:
    """The rows that the checks feed. `long` starts with `short`, and `other` differs from it."""

    long: Array
    short: Array
    other: Array
    is_english: bool

    @staticmethod
    def for_model(signature: Signature, text_files: Mapping[str, bytes]) -> "Sample":
        random, text = np.random.default_rng(0), None
        if not (vocabulary := signature.input_vocabulary):
            stream: Array = random.standard_normal((2 * LONG_TOKENS, signature.width or 0), np.float32)
        else:
            text = natural_text(text_files, vocabulary)
            stream = np.array(text) if text else random.integers(0, vocabulary, 2 * LONG_TOKENS)
        short = min(SHORT_TOKENS, signature.max_length)
        return Sample(
            stream[: min(LONG_TOKENS, signature.max_length)],
            stream[:short],
            stream[-short:],
            text is not None,
        )


def encoder_sources(signature: Signature, sample: Sample) -> tuple[str, list[tuple[Array, int]]]:
    """The name of an encoder-decoder's input, and several of those, each with the length of its states."""
    if speech := signature.speech:
        features = np.random.default_rng(0).standard_normal((2, speech.mel_bins, speech.frames), np.float32)
        return SPECTROGRAM, [(each, speech.frames // 2) for each in features]
    return "input_ids", [(sample.other[-n:], len(sample.other[-n:])) for n in range(1, BATCH_ROWS + 1)]


def pixel_samples(graph: GraphEntry) -> list[Arrays]:
    """An image encoder's inputs. Where it takes any size, each side is both within its table and past it."""
    assert graph.signature.images is not None
    stride, (batch, _, *sides) = graph.signature.images.stride, graph.inputs[PIXELS].shape
    long = (graph.vision.image_size // stride if graph.vision else 0) + 3
    grids = ((2, long), (long, 1)) if str in map(type, sides) else ((0, 0),)
    shapes = [
        [side if isinstance(side, int) else count * stride for side, count in zip(sides, grid, strict=True)]
        for grid in grids
    ]
    random, count = np.random.default_rng(0), batch if isinstance(batch, int) else 2
    return [{PIXELS: random.standard_normal((count, 3, *shape), np.float32)} for shape in shapes]


def inputs_of_many_sizes(ports: Mapping[str, Port]) -> Iterator[Arrays]:
    """A function's random inputs, the smallest first."""
    return (random_inputs(ports, *sizes) for sizes in _SIZES)


def random_inputs(ports: Mapping[str, Port], batch: int, first: int, step: int) -> Arrays:
    """Normal floats. Integers are 0 or 1, which suits ids and masks alike, and a row starts with a 1."""
    inner = dict.fromkeys(dim for port in ports.values() for dim in port.shape[1:] if isinstance(dim, str))
    sizes: dict[int | str, int] = {name: first + step * index for index, name in enumerate(inner)}
    random, inputs = np.random.default_rng(first), {}
    for name, port in ports.items():
        shape = [dim if isinstance(dim, int) else sizes.get(dim, batch) for dim in port.shape]
        values = random.standard_normal(shape)
        if not is_float(np.dtype(port.dtype)):
            np.atleast_1d(values)[..., :1] = 1
            values = np.where(values > -1, 1.0, 0.0)
        inputs[name] = np.asarray(values, port.dtype)
    return inputs


class LayerInputs:
    """A layer's other inputs. They depend only on position, so they hold however rows are cut or batched."""

    def __init__(self, signature: Signature, mods: RecordedMods | None = None) -> None:
        self._mods, self._token_types = mods, signature.encoding.token_types if signature.encoding else 1
        self._token_inputs = signature.token_inputs
        random, heads, size = np.random.default_rng(1), signature.heads or 1, signature.context_size
        self.context = random.standard_normal((CONTEXT_LENGTH, size), np.float32) if size else None
        scores = random.standard_normal((heads, _MASK_PERIOD, _MASK_PERIOD), np.float32)
        # Query 2 sees no key at all.
        scores[:, 2] = -np.inf
        patterns: dict[str | None, Array] = {
            "boolean": scores > -0.7,
            "additive": np.where(scores > -0.7, scores, -np.inf),
        }
        self._pattern = patterns.get(signature.mask)
        self.head_mask = random.uniform(0.2, 1.2, heads).astype(np.float32) if signature.head_mask else None

    def mask(self, start: int, queries: int, keys: int) -> Array | None:
        if self._pattern is None:
            return None
        return self._pattern[
            :, np.arange(start, start + queries)[:, None] % _MASK_PERIOD, np.arange(keys) % _MASK_PERIOD
        ]

    def context_for(self, rows: int) -> dict[str, Any]:
        """The keywords of `Model.start`, which give each of so many rows the context."""
        if self.context is None:
            return {}
        padded = np.pad(self.context, ((0, CONTEXT_PADDING), (0, 0)), constant_values=PADDING_VALUE)
        return {"context": [padded] * rows, "context_lengths": [CONTEXT_LENGTH] * rows}

    def token_types(self, count: int) -> Array:
        return np.arange(count) // 7 % self._token_types

    def token_inputs(self, spans: Sequence[tuple[int, int]]) -> dict[str, Any]:
        """The token inputs of rows that each run from a start to a stop."""
        return {
            name: [sample_token_input(dtype, stop)[start:] for start, stop in spans]
            for name, dtype in self._token_inputs.items()
        }

    def for_reference(self, row: Array, start: int = 0, past: Past | None = None) -> ReferenceInput:
        keys = start + len(row) if self.context is None else CONTEXT_LENGTH
        return ReferenceInput(
            row,
            start,
            past,
            self.context,
            self.mask(start, len(row), keys),
            self.head_mask,
            self.token_types(len(row)),
            self._mods,
        )
