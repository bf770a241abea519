"""Mistral: Llama with a sliding window."""

from graphbuilder.checkpoint.config import Config
from graphbuilder.checkpoint.layouts import Renamer
from graphbuilder.models.families.llama import llama_like, sliding_windows
from graphbuilder.specs.models import DecoderSpec

PREFIX = "model."


def describe(config: Config, weights: Renamer) -> DecoderSpec:
    config = config.with_defaults(sliding_window=4096, num_key_value_heads=8, max_position_embeddings=131072)
    return llama_like(config, weights, windows=sliding_windows(config))
