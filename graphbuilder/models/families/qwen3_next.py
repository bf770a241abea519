"""Qwen3-Next, and Qwen3.5 with experts: Qwen3.5's layers, with routed experts and a gated shared one."""

from collections.abc import Iterable

from graphbuilder.checkpoint.config import Config
from graphbuilder.checkpoint.experts import with_experts
from graphbuilder.checkpoint.layouts import Renamer
from graphbuilder.models.families import qwen3_5_text
from graphbuilder.models.families.qwen3_moe import sparse_layers
from graphbuilder.specs.models import DecoderSpec, ExpertsSpec

PREFIX = "model."


def describe(config: Config, weights: Renamer) -> DecoderSpec:
    is_next = config.typed("model_type", str) == "qwen3_next"
    spec = qwen3_5_text.describe(config.with_defaults(intermediate_size=5632, num_key_value_heads=2), weights)
    if is_next:
        return with_shared_expert(
            spec, config, weights, sparse_layers(config), normalize=config.flag("norm_topk_prob", True)
        )
    config.asked.add("norm_topk_prob")
    return with_shared_expert(spec, config.with_defaults(num_experts=256, num_experts_per_tok=8), weights)


def with_shared_expert(
    spec: DecoderSpec,
    config: Config,
    weights: Renamer,
    layers: Iterable[int] | None = None,
    *,
    normalize: bool = True,
) -> DecoderSpec:
    """The decoder with routed experts and a gated shared one, in these layers or in all."""
    experts = ExpertsSpec(
        mlp=spec.mlp.replace(inner_size=config.integer("moe_intermediate_size", 512)),
        count=config.integer("num_experts", 512),
        chosen=config.integer("num_experts_per_tok", 10),
        normalize=normalize,
        shared_size=config.integer("shared_expert_intermediate_size", 512),
        shared_gate=True,
    )
    weights.replace_in_names(".shared_expert.", ".shared_experts.")
    return with_experts(spec, weights, experts, layers)
