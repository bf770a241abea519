"""Falcon: layer norm, a fused QKV by group, and usually an MLP beside attention instead of after it."""

from graphbuilder.checkpoint.config import Config
from graphbuilder.checkpoint.layouts import Renamer
from graphbuilder.checkpoint.rotary import read_rotary
from graphbuilder.models.families.bloom import bloom_like
from graphbuilder.specs.layers import AttentionSpec
from graphbuilder.specs.models import DecoderSpec, MLPSpec

PREFIX = "transformer."


def describe(config: Config, weights: Renamer) -> DecoderSpec:
    config = config.with_aliases(n_embed="hidden_size")
    # transformers rounds Falcon's ALiBi to bfloat16 by absolute position, which we cannot follow.
    config.refuse("alibi")
    hidden, heads, bias = (
        config.integer("hidden_size"),
        config.integer("num_attention_heads"),
        config.flag("bias", False),
    )
    is_new, length = (
        config.flag("new_decoder_architecture", False),
        config.integer("max_position_embeddings", 2048),
    )
    config.require(**({"parallel_attn": True} if is_new else {"num_ln_in_parallel_attn": 1}))
    layer = AttentionSpec(
        hidden_size=hidden,
        heads=heads,
        kv_heads=1
        if config.flag("multi_query", True) and not is_new
        else config.integer("num_kv_heads", heads),
        max_length=length,
        qkv_bias=bias,
        out_bias=bias,
        rotary=read_rotary(config, length),
    )
    inner, activation = config.integer("ffn_hidden_size", 4 * hidden), config.activation("activation", "gelu")
    mlp = MLPSpec(hidden_size=hidden, inner_size=inner, activation=activation, gated=False, bias=bias)
    spec = bloom_like(config, weights, [layer] * len(config.layers("num_hidden_layers")), mlp)
    if not config.flag("parallel_attn", True):
        return spec
    weights.move_in_layers(
        len(spec.layers), {"ln_attn": "input_layernorm", "ln_mlp": "post_attention_layernorm"}, within="h"
    )
    two_norms = config.integer("num_ln_in_parallel_attn", 2 if is_new else 1) == 2
    return spec.replace(parallel="two norms" if two_norms else "one norm")
