"""Decides how each weight is stored, from what the layers take it for."""

import re
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import cache, partial

import numpy as np

from graphbuilder.core.dtypes import DType
from graphbuilder.core.options import Options
from graphbuilder.core.weights import Floats, Purpose, Rounded, Rounding, Segment, Storage, Weight, Weights
from graphbuilder.quantization.formats import FORMATS
from graphbuilder.util.cores import on_all_cores

# With this many layers, one of them is a small part of the whole.
_DEEP = 12
# These are small and sensitive.
_IN_FLOATS: set[Purpose] = {"positions", "router", "gate", "convolution", "classifier"}
_VOCABULARY: set[Purpose] = {"embedding", "head"}
# Stock onnxruntime widens a matrix once, as it loads, only if that makes at most a gigabyte.
_MOST_WIDENED = 1 << 28
_LAYER_NUMBER = re.compile(r"(?:^|\.)(\d+)\.")
# The norm whose result a matrix multiplies, by their names. A miss only makes the rounding a little coarser.
_NORMS = {
    r"self_attn\.[qkv]_proj\.weight$": "input_layernorm.weight",
    r"mlp\.(gate|up)_proj\.weight$": "post_attention_layernorm.weight",
}
_FINAL_NORMS = ("norm.weight", "model.norm.weight")


def needs_purposes(weights: Weights, options: Options) -> bool:
    """True unless every weight stays in floats, whatever it is for."""
    segments = (segment for weight in weights.entries.values() for segment in weight.segments)
    return options.quantize is not None or any(segment.rounding.prepared for segment in segments)


def with_storage(weights: Weights, options: Options, purposes: Mapping[str, set[Purpose]]) -> Weights:
    """The weights, each marked with its storage. `purposes` is what a trace left in `Weights.taken`."""
    last_layer = max(
        (_layer_of(name) for name, uses in purposes.items() if uses & {"mlp", "experts"}), default=0
    )

    def decided(name: str, weight: Weight) -> Weight:
        uses, rounding = purposes.get(name, set()), Rounding()
        runs: list[tuple[range, Storage]] = [(range(weight.height), "float")]
        if stored_as := _own_storage(weight, uses, options):
            runs = [(range(weight.height), stored_as)]
            rounds = weight.segments[0].rounding.rounds_inputs
            rounding = Rounding(
                prepared=partial(_own_codes, weight), prepared_as=stored_as, rounds_inputs=rounds
            )
        elif options.quantize and len(weight.shape) == 2 and not uses & _IN_FLOATS:
            is_last = last_layer + 1 >= _DEEP and _layer_of(name) == last_layer
            runs, rounding = _quantized_runs(weight, uses, options, is_last), _rounding(name, uses, weights)
        segments = (Segment(name, rows, range(weight.width), how, rounding) for rows, how in runs if rows)
        return replace(weight, segments=tuple(segments))

    return Weights({name: decided(name, weight) for name, weight in weights.entries.items()})


def with_halves(weights: Weights, options: Options, half: DType | None, *, reads: bool = True) -> Weights:
    """Marks the matrices that an fp32 build can keep in 16 bits. If it `reads`, those must lose nothing."""
    is_for_our_runtime = (options.target, options.dtype, options.runtime) == ("cpu", "fp32", None)
    if half is None or options.quantize or not is_for_our_runtime:
        return weights

    def fits(weight: Weight) -> bool:
        is_matrix = len(weight.shape) == 2 and weight.segments[0].storage == "float"
        with np.errstate(over="ignore"):
            return (
                is_matrix
                and weight.height * weight.width <= _MOST_WIDENED
                and not (reads and any((x.astype(half).astype(x.dtype) != x).any() for x in weight.chunks()))
            )

    fitting = on_all_cores(partial(fits, weight) for weight in weights.entries.values())
    return Weights(
        {
            name: replace(weight, segments=tuple(replace(each, half=half) for each in weight.segments))
            if is_half
            else weight
            for (name, weight), is_half in zip(weights.entries.items(), fitting, strict=True)
        }
    )


def _layer_of(name: str) -> int:
    return int(match[1]) if (match := _LAYER_NUMBER.search(name)) else 0


def _quantized_runs(
    weight: Weight, uses: set[Purpose], options: Options, ends_a_deep_model: bool
) -> list[tuple[range, Storage]]:
    """How each run of a matrix's rows is quantized. Under int4, the parts that matter most keep 8 bits."""
    quantize, rows = options.quantize or "float", weight.height
    if "experts" in uses:
        return [(range(rows), quantize)]
    if uses & _VOCABULARY:
        # Tokenizers number the common tokens first.
        return [(range(rows // 8), "int8"), (range(rows // 8, rows), quantize)]
    if quantize == "int8":
        return [(range(rows), "int8-rotated" if options.target == "cpu" else "int8")]
    # The errors of a deep model's last MLP reach the logits undiluted.
    keeps_8_bits = "value projection" in uses or ("mlp" in uses and ends_a_deep_model)
    return [(range(rows), "int8" if keeps_8_bits else quantize)]


def _own_storage(weight: Weight, uses: set[Purpose], options: Options) -> Storage | None:
    """How a pre-quantized matrix is stored, if it keeps its checkpoint's codes."""
    kinds = {segment.rounding.prepared_as for segment in weight.segments}
    is_cut = any(segment.columns.start for segment in weight.segments)
    if len(kinds) > 1 or is_cut or uses & _IN_FLOATS or (kind := kinds.pop()) is None:
        return None
    if uses & _VOCABULARY and FORMATS[kind].zero_points == "codes":
        return None
    # A GPU's kernel for experts takes only formats of our own, and one for both of their matrices.
    if "experts" in uses and options.graph_target.is_gpu:
        return None
    return None if options.quantize and FORMATS[kind].bits > FORMATS[options.quantize].bits else kind


def _own_codes(weight: Weight, rows: range) -> Rounded:
    segments = weight.rows(rows).segments
    return Rounded.stack([part.rounding.prepared(part.rows) for part in segments if part.rounding.prepared])


def _rounding(name: str, uses: set[Purpose], weights: Weights) -> Rounding:
    """Hints for the quantizer. The gain of the norm before a matrix stands in for its inputs' sizes."""
    weight = weights.entries[name]
    before = (re.sub(pattern, norm, name) for pattern, norm in _NORMS.items() if re.search(pattern, name))
    gain = next(filter(None, map(weights.entries.get, _FINAL_NORMS if "head" in uses else before)), None)
    if gain is None or gain.shape != (weight.width,):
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

    if "head" not in uses:
        return Rounding(vector("importance", lambda: sizes() ** 2))
    # A few huge channels can feed a head, and its rows have much in common. It runs once a step, so the nodes
    # that undo this cost little.
    return Rounding(
        None, vector("column_scales", lambda: np.reciprocal(sizes())), vector("mean_row", mean_row)
    )
