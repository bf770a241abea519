"""Qwen4 with experts: Qwen4's layers, with those of Qwen3-Next."""

from graphbuilder.checkpoint.config import Config
from graphbuilder.checkpoint.layouts import Renamer
from graphbuilder.models.families import qwen4_text
from graphbuilder.models.families.qwen3_next import with_shared_expert
from graphbuilder.specs.models import DecoderSpec

PREFIX = "model."


def describe(config: Config, weights: Renamer) -> DecoderSpec:
    config.require(ple_layer_ids=[])
    # These describe only those layers.
    config.asked.update(
        key for key in config.values if key.startswith("ple_") or "ngram" in key or key == "seed"
    )
    spec = qwen4_text.describe(config.with_defaults(intermediate_size=5632), weights)
    return with_shared_expert(spec, config, weights, normalize=config.flag("norm_topk_prob", True))
