"""Qwen3 with experts in some of its layers, or in all."""

from graphbuilder.checkpoint.config import Config
from graphbuilder.checkpoint.experts import with_experts
from graphbuilder.checkpoint.layouts import Renamer
from graphbuilder.models.families import qwen3
from graphbuilder.specs.models import DecoderSpec, ExpertsSpec

PREFIX = "model."


def describe(config: Config, weights: Renamer) -> DecoderSpec:
    config = config.with_aliases(num_local_experts="num_experts").with_defaults(
        head_dim=None, num_key_value_heads=4
    )
    # Unlike in Qwen3, a window is on every layer.
    spec = qwen3.describe(config.with_values(max_window_layers=0), weights)
    experts = ExpertsSpec(
        mlp=spec.mlp.replace(inner_size=config.integer("moe_intermediate_size", 768)),
        count=config.integer("num_experts", 128),
        chosen=config.integer("num_experts_per_tok", 8),
        normalize=config.flag("norm_topk_prob", False),
    )
    return with_experts(spec, weights, experts, sparse_layers(config))


def sparse_layers(config: Config) -> list[int]:
    """The layers that have experts."""
    step, dense = config.integer("decoder_sparse_step", 1), config.typed("mlp_only_layers", list, [])
    return [index for index in config.layers("num_hidden_layers")[step - 1 :: step] if index not in dense]
