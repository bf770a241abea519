"""What a build learns from running the model: better int4 codes, and the scales of an int8 cache."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from functools import partial
from itertools import count
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from graphbuilder.core.weights import Rounded, Weight, Weights
from graphbuilder.export.calibration.activation_stats import collect_stats
from graphbuilder.models import Definition
from graphbuilder.ops.parameters import prepared_rows
from graphbuilder.quantization.formats import FORMATS
from graphbuilder.quantization.gptq import GPTQ
from graphbuilder.runtime.model import load
from graphbuilder.text.tokenizer import tokenizer_from
from graphbuilder.tracing.model_scope import CacheScales
from graphbuilder.util.errors import InputError, writing
from graphbuilder.util.progress import progress
from graphbuilder.util.sample import sample_text

# The model reads so many rows of so many tokens, and writes this many of them at once.
ROWS, ROW_TOKENS, _ROWS_AT_ONCE = 32, 256, 8
_ROW_CHARACTERS = 16 * ROW_TOKENS
_CACHE_TOKENS = 512
# Room for keys and values that are larger than any that the sample brought.
_HEADROOM = 1.3
_ELEMENTS_AT_ONCE = 1 << 24
Rows = list[NDArray[Any]]


def calibration_rows(model: Definition, text: str | None, build_plain: Callable[[], Path]) -> Rows:
    """Rows of tokens from all over the text. Without one, a plain build of the model writes them."""
    signature, length = model.signature, min(ROW_TOKENS, model.signature.max_length)
    if text is not None:
        ids = np.array(tokenizer_from(model.text_files).encode(_excerpts(text)))
        if len(ids) < length or ids.max() >= signature.input_vocabulary:
            raise InputError(f"the calibration text needs at least {length} tokens of the model's vocabulary")
        starts = np.linspace(0, len(ids) - length, min(ROWS, -(-len(ids) // length))).astype(int)
        return [ids[start : start + length] for start in starts]
    # Tokenizers number the common tokens first, and those start the most ordinary texts.
    firsts = np.random.default_rng(0).integers(0, max(signature.input_vocabulary // 8, 1), (ROWS, 1))
    rows = []
    # On stock kernels, so that a build does not depend on whether there was a compiler.
    with (
        load(build_plain(), kernels="stock") as plain,
        progress("Writing a calibration text", ROWS) as advance,
    ):
        for seed, batch in enumerate(np.split(firsts, ROWS // _ROWS_AT_ONCE)):
            written = plain.generate_tokens(
                batch, max_new_tokens=length - 1, temperature=1.0, top_p=0.95, seed=seed, stop_tokens=()
            )
            rows += list(np.concatenate([batch, np.array(written, np.int64)], axis=1))
            advance(len(batch))
    return rows


def calibrated(model: Definition, stored: Weights, rows: Rows, scratch: Path) -> Weights:
    """The stored weights, with their int4 matrices rounded by GPTQ. Their codes wait in `scratch`."""
    entries, numbers = dict(stored.entries), count()
    for stats in collect_stats(model, rows, scratch, moments=True):
        while stats.moments:
            names, moments = stats.moments.popitem()
            if not (matrices := [name for name in names if name in entries and _has_int4(entries[name])]):
                continue
            if scales := entries[matrices[0]].segments[0].rounding.column_scales:
                moments *= np.outer(scales.numpy(), scales.numpy())
            gptq = GPTQ(moments, FORMATS["int4"])
            for name in matrices:
                entries[name] = _rounded(entries[name], gptq, scratch / str(next(numbers)))
            del gptq, moments
    return Weights(entries)


def cache_scales(model: Definition, scratch: Path) -> CacheScales:
    """By cache, the scales [kv_heads, head_dim] of the keys and of the values, from a sample."""
    signature, random = model.signature, np.random.default_rng(0)
    length = min(_CACHE_TOKENS, signature.max_length)
    rows: Rows
    if not signature.takes_tokens:
        rows = list(random.standard_normal((2, length, signature.width or 0)))
    else:
        rows = list(random.integers(0, signature.input_vocabulary, (2, length)))
        with suppress(InputError):
            english = np.array(
                tokenizer_from(model.text_files).encode_prompt(sample_text(), chat=False)[:length]
            )
            rows = [english, rows[0]] if english.max() < signature.input_vocabulary else rows
    scales = {}
    for stats in collect_stats(model, rows, scratch, moments=False):
        for place, seen in stats.caches.items():
            parts = [np.concatenate(part, axis=1) for part in zip(*seen, strict=True)]
            # At later positions, rotary may turn the whole of a pair of key channels into either one.
            keys, largest = parts[0], [np.abs(part).max(axis=1) for part in parts]
            for pair in (pair for pair in stats.rotary_pairs.get(place[0], ()) if pair[1] < keys.shape[2]):
                length = np.linalg.norm(keys[..., pair], axis=2).max(axis=1, keepdims=True)
                largest[0][:, pair] = np.maximum(largest[0][:, pair], length)
            scales[place] = [each * np.float32(_HEADROOM / 127) + np.float32(1e-8) for each in largest]
    return scales


def _excerpts(text: str) -> str:
    """Enough of a long text for every row, from all over. Tokenizing it whole could take gigabytes."""
    if len(text) <= ROWS * _ROW_CHARACTERS:
        return text
    starts = np.linspace(0, len(text) - _ROW_CHARACTERS, ROWS).astype(int)
    return "\n".join(text[start : start + _ROW_CHARACTERS] for start in starts)


def _has_int4(weight: Weight) -> bool:
    return any(segment.storage == "int4" and not segment.rounding.prepared for segment in weight.segments)


def _rounded(weight: Weight, gptq: GPTQ, stem: Path) -> Weight:
    step = max(1, _ELEMENTS_AT_ONCE // weight.width)
    parts = [
        gptq.round(prepared_rows(weight, range(first, min(first + step, weight.height))))
        for first in range(0, weight.height, step)
    ]
    paths = stem.with_suffix(".codes.npy"), stem.with_suffix(".scales.npy")
    with writing(stem.parent):
        np.save(paths[0], np.concatenate([part.codes for part in parts]))
        np.save(paths[1], np.concatenate([part.scales for part in parts]))
    rounding = replace(
        weight.segments[0].rounding, prepared=partial(_read_rounded, *paths), prepared_as="int4"
    )
    return replace(weight, segments=tuple(replace(segment, rounding=rounding) for segment in weight.segments))


def _read_rounded(codes: Path, scales: Path, rows: range) -> Rounded:
    first, second = (
        np.array(np.load(path, mmap_mode="r")[rows.start : rows.stop]) for path in (codes, scales)
    )
    return Rounded(first, second)
