"""Qwen2: Llama with biases on Q, K and V, and a window on the later layers if it is switched on."""

from typing import Any

from graphbuilder.checkpoint.config import Config
from graphbuilder.checkpoint.layouts import Renamer
from graphbuilder.models.families.llama import llama_like, sliding_windows
from graphbuilder.specs.models import DecoderSpec

PREFIX = "model."


def describe(config: Config, weights: Renamer) -> DecoderSpec:
    return qwen_like(config, weights, qkv_bias=True)


def qwen_like(config: Config, weights: Renamer, **attention: Any) -> DecoderSpec:
    config = config.with_defaults(sliding_window=4096, num_key_value_heads=32, max_position_embeddings=32768)
    windows = None
    if config.flag("use_sliding_window", False):
        first = config.integer("max_window_layers", 28, least=0)
        windows = sliding_windows(config, slides=lambda index: index >= first)
    return llama_like(config, weights, windows=windows, **attention)
