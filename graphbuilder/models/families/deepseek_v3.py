"""DeepSeek-V3: latent attention, and after a few dense layers, experts that are chosen by group."""

import math

from graphbuilder.checkpoint.config import Config
from graphbuilder.checkpoint.experts import with_experts
from graphbuilder.checkpoint.layouts import Renamer
from graphbuilder.checkpoint.rotary import read_rotary, rope_settings
from graphbuilder.models.families.llama import by_layer_type, llama_like
from graphbuilder.specs.layers import LatentSpec
from graphbuilder.specs.models import DecoderSpec, ExpertsSpec

PREFIX = "model."


def describe(config: Config, weights: Renamer) -> DecoderSpec:
    config = config.with_aliases(num_local_experts="n_routed_experts")
    config = config.with_defaults(q_lora_rank=1536, max_position_embeddings=4096)
    config.require(scoring_func="sigmoid", topk_method="noaux_tc", moe_layer_freq=1)
    turned, bias = config.integer("qk_rope_head_dim", 64), config.flag("attention_bias", False)
    head_dim = config.integer("qk_nope_head_dim", 128) + turned
    q_rank = config.integer("q_lora_rank") if config.has("q_lora_rank") else None
    spec = llama_like(
        config.with_values(head_dim=head_dim),
        weights,
        rotary=read_rotary(
            config,
            config.integer("max_position_embeddings"),
            interleaved=config.flag("rope_interleave", True),
        ),
        latent=LatentSpec(kv_rank=config.integer("kv_lora_rank", 512), rotary_dim=turned, q_rank=q_rank),
        v_head_dim=config.integer("v_head_dim", 128),
        scale=head_dim**-0.5 * _yarn_gain(config) ** 2,
        qkv_bias=bias and (("q", "k") if q_rank else ("k",)),
        out_bias=bias,
    )
    count, inner = len(spec.layers), config.integer("moe_intermediate_size", 2048)
    # The layers after the last predict further tokens in training.
    weights.drop(
        *(f"layers.{count + i}." for i in range(config.integer("num_nextn_predict_layers", 1, least=0)))
    )
    experts = ExpertsSpec(
        mlp=spec.mlp.replace(inner_size=inner),
        count=config.integer("n_routed_experts", 256),
        chosen=config.integer("num_experts_per_tok", 8),
        scoring="sigmoid",
        normalize=config.flag("norm_topk_prob", True),
        scale=config.number("routed_scaling_factor", 2.5),
        groups=config.integer("n_group", 8),
        chosen_groups=config.integer("topk_group", 4),
        shared_size=inner * config.integer("n_shared_experts", 1),
    )
    dense = config.integer("first_k_dense_replace", 3, least=0)
    return with_experts(spec, weights, experts, expert_layers(config, [i >= dense for i in range(count)]))


def expert_layers(config: Config, usual: list[bool]) -> list[int]:
    """The layers that `mlp_layer_types` calls sparse, or else those that are true in `usual`."""
    names = ["sparse" if is_sparse else "dense" for is_sparse in usual]
    kinds = by_layer_type(config, {"sparse": True, "dense": False}, names, "mlp_layer_types")
    return [index for index, is_sparse in enumerate(kinds) if is_sparse]


def _yarn_gain(config: Config) -> float:
    """It applies to every channel of a head, and not only to those that rotary turns."""
    rope = rope_settings(config, {})
    return 1 + 0.1 * rope.number("mscale_all_dim", 0) * math.log(max(rope.number("factor", 1), 1))
