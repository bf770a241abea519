"""Decides how each weight is stored. The builder applies this once, before any layer runs."""

import re
from collections.abc import Callable
from dataclasses import replace
from functools import cache, partial

import numpy as np

from graphbuilder.core.options import Options
from graphbuilder.core.weights import Floats, Rounded, Rounding, Segment, Storage, Weight, Weights

# With this many layers, one of them is a small part of the whole.
_DEEP = 12
# These stay in floats: they are small and sensitive, or no quantized kernel multiplies by them.
_IN_FLOATS = re.compile(
    r"^(embed_positions|embed_types|pooler|classifier)\.|(\.router|(^|\.)kv_b_proj)\.weight$"
)
_MLP_LAYER = re.compile(r"(?:^|\.)(\d+)\.mlp\.")
# The norm whose result a matrix multiplies, by their names.
_NORMS = {
    r"self_attn\.[qkv]_proj\.weight$": "input_layernorm.weight",
    r"mlp\.(gate|up)_proj\.weight$": "post_attention_layernorm.weight",
    r"(embed_tokens|lm_head)\.weight$": "norm.weight",
}


def with_storage(weights: Weights, options: Options, vocab_size: int | None) -> Weights:
    layers = 1 + max(
        (int(match[1]) for name in weights.entries if (match := _MLP_LAYER.search(name))), default=0
    )

    def decided(name: str, weight: Weight) -> Weight:
        runs = storage_of(name, weight, options, vocab_size, layers)
        rounding = _rounding(name, weight, weights) if runs else Rounding()
        if stored_as := _own_storage(name, weight, options, vocab_size):
            runs = [(range(weight.height), stored_as)]
            rounding = Rounding(prepared=partial(_own_codes, weight), prepared_as=stored_as)
        runs = runs or [(range(weight.height), "float")]
        return replace(
            weight,
            segments=tuple(
                Segment(name, rows, range(weight.width), how, rounding) for rows, how in runs if rows
            ),
        )

    return Weights({name: decided(name, weight) for name, weight in weights.entries.items()})


def storage_of(
    name: str, weight: Weight, options: Options, vocab_size: int | None, layers: int
) -> list[tuple[range, Storage]]:
    """How each run of a weight's rows is quantized. Empty for a weight that stays in floats.

    Under int4, three parts keep 8 bits, because they matter most for their size.
    """
    quantize, rows = options.quantize, weight.height
    if quantize is None or len(weight.shape) != 2 or _IN_FLOATS.search(name):
        return []
    if ".experts." in name:
        return [(range(rows), quantize)]
    if rows == vocab_size:
        # Tokenizers number the common tokens first.
        return [(range(rows // 8), "int8"), (range(rows // 8, rows), quantize)]
    if quantize == "int8":
        return [(range(rows), "int8-rotated" if options.target == "cpu" else "int8")]
    # The errors of a deep model's last MLP reach the logits undiluted.
    in_last_mlp = layers >= _DEEP and (match := _MLP_LAYER.search(name)) and int(match[1]) == layers - 1
    return [(range(rows), "int8" if in_last_mlp or name.endswith("v_proj.weight") else quantize)]


def _own_storage(name: str, weight: Weight, options: Options, vocab_size: int | None) -> Storage | None:
    """How a pre-quantized matrix is stored, if it keeps its checkpoint's codes."""
    kinds = {segment.rounding.prepared_as for segment in weight.segments}
    is_cut = any(segment.columns.start for segment in weight.segments)
    if len(kinds) > 1 or is_cut or weight.height == vocab_size or _IN_FLOATS.search(name):
        return None
    (kind,) = kinds
    return None if kind and options.quantize == "int4" and kind.startswith("int8") else kind


def _own_codes(weight: Weight, rows: range) -> Rounded:
    segments = weight.rows(rows).segments
    return Rounded.stack([part.rounding.prepared(part.rows) for part in segments if part.rounding.prepared])


def _rounding(name: str, weight: Weight, weights: Weights) -> Rounding:
    """The gain of the norm before a matrix is the best guess at its inputs' sizes, short of running it."""
    norms = [re.sub(pattern, norm, name) for pattern, norm in _NORMS.items() if re.search(pattern, name)]
    # In a checkpoint's own names, the head is outside the "model." that holds its norm.
    gain = (weights.entries.get(norms[0]) or weights.entries.get(f"model.{norms[0]}")) if norms else None
    is_only_a_table = name.endswith("embed_tokens.weight") and any(
        key.endswith("lm_head.weight") for key in weights.entries
    )
    if gain is None or gain.shape != (weight.width,) or is_only_a_table:
        return Rounding()

    @cache
    def sizes() -> Floats:
        magnitudes = np.abs(gain.numpy()) + np.float32(1e-6)
        return np.asarray(np.maximum(magnitudes / np.median(magnitudes), 0.1), np.float32)

    @cache
    def mean_row() -> Floats:
        return np.asarray(sum(chunk.sum(axis=0) for chunk in weight.chunks()) / weight.height, np.float32)

    def vector(part: str, values: Callable[[], Floats]) -> Weight:
        return Weight(f"{name}.{part}", gain.shape, lambda start, stop: values()[start:stop])

    if not name.endswith(("embed_tokens.weight", "lm_head.weight")):
        return Rounding(vector("importance", lambda: sizes() ** 2))
    # A few huge channels can feed a head, and its rows have much in common. It runs once a step, so the nodes
    # that undo this cost little.
    return Rounding(
        None, vector("column_scales", lambda: np.reciprocal(sizes())), vector("mean_row", mean_row)
    )
