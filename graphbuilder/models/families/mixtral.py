"""Mixtral: Mistral with experts."""

from graphbuilder.checkpoint.config import Config
from graphbuilder.checkpoint.experts import with_experts
from graphbuilder.checkpoint.layouts import Renamer
from graphbuilder.models.families import mistral
from graphbuilder.specs.models import DecoderSpec, ExpertsSpec

PREFIX = "model."


def describe(config: Config, weights: Renamer) -> DecoderSpec:
    config = config.with_defaults(sliding_window=None, default_rope_theta=1e6, rms_norm_eps=1e-5)
    return mixtral_like(config, weights, mistral.describe(config, weights))


def mixtral_like(config: Config, weights: Renamer, dense: DecoderSpec) -> DecoderSpec:
    config = config.with_aliases(num_experts="num_local_experts")
    count, chosen = config.integer("num_local_experts", 8), config.integer("num_experts_per_tok", 2)
    return with_experts(dense, weights, ExpertsSpec(mlp=dense.mlp, count=count, chosen=chosen))
