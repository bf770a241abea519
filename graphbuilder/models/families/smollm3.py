"""SmolLM3: Llama with no rotary in some layers, which may have a window instead."""

from graphbuilder.checkpoint.config import Config
from graphbuilder.checkpoint.layouts import Renamer
from graphbuilder.models.families import llama
from graphbuilder.specs.models import DecoderSpec
from graphbuilder.util.errors import SourceError

PREFIX = "model."


def describe(config: Config, weights: Renamer) -> DecoderSpec:
    config = config.with_defaults(
        max_position_embeddings=32768, num_key_value_heads=4, default_rope_theta=2e6, tie_word_embeddings=True
    )
    spec, interval = llama.describe(config, weights), config.integer("no_rope_layer_interval", 4)
    # In spite of its name, this has a 1 for each layer that has rotary.
    turns = config.typed("no_rope_layers", list, [(i + 1) % interval for i in range(len(spec.layers))])
    if len(turns) < len(spec.layers):
        raise SourceError("no_rope_layers must have an entry for each layer")
    switched_on = config.flag("use_sliding_window", False)
    windows = llama.sliding_windows(config, slides=lambda i: switched_on and not turns[i])
    layers = zip(spec.attention, turns, windows, strict=False)
    return spec.replace(
        layers=[
            layer.replace(rotary=layer.rotary if turn else None, window=window)
            for layer, turn, window in layers
        ]
    )
