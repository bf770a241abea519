"""Decides how each weight is stored. The builder applies this once, before any layer runs."""

import re
from dataclasses import replace

from graphbuilder.core.options import Quantization
from graphbuilder.core.weights import Segment, Storage, Weight, Weights

# With this many layers, one of them is a small part of the whole.
_DEEP = 12
_MLP_LAYER = re.compile(r"(?:^|\.)(\d+)\.mlp\.")


def with_storage(weights: Weights, quantize: Quantization | None, vocab_size: int | None) -> Weights:
    layers = 1 + max(
        (int(match[1]) for name in weights.entries if (match := _MLP_LAYER.search(name))), default=0
    )

    def decided(name: str, weight: Weight) -> Weight:
        runs = storage_of(name, weight.shape, quantize, vocab_size, layers) or [
            (range(weight.height), "float")
        ]
        return replace(
            weight,
            segments=tuple(Segment(name, rows, range(weight.width), how) for rows, how in runs if rows),
        )

    return Weights({name: decided(name, weight) for name, weight in weights.entries.items()})


def storage_of(
    name: str, shape: tuple[int, ...], quantize: Quantization | None, vocab_size: int | None, layers: int
) -> list[tuple[range, Storage]]:
    """How each run of a weight's rows is quantized. Empty for a weight that stays in floats.

    Under int4, three parts keep 8 bits, because they matter most for their size.
    """
    if quantize is None or len(shape) != 2 or name == "embed_positions.weight":
        return []
    rows = shape[0]
    if rows == vocab_size:
        # Tokenizers number the common tokens first.
        return [(range(rows // 8), "int8"), (range(rows // 8, rows), quantize)]
    # The errors of a deep model's last MLP reach the logits undiluted.
    in_last_mlp = layers >= _DEEP and (match := _MLP_LAYER.search(name)) and int(match[1]) == layers - 1
    return [(range(rows), "int8" if in_last_mlp or name.endswith("v_proj.weight") else quantize)]
