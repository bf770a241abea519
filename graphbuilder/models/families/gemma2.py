"""Gemma 2: Llama with norms after attention and the MLP too, soft caps, and a window on every other layer."""

from typing import Any

from graphbuilder.checkpoint.config import Config
from graphbuilder.checkpoint.layouts import Renamer
from graphbuilder.models.families.llama import llama_like, sliding_windows
from graphbuilder.specs.models import DecoderSpec

PREFIX = "model."
MAY_OVERFLOW_FP16 = True
_NORMS = {
    "post_attention_layernorm": "attention_output_norm",
    "pre_feedforward_layernorm": "post_attention_layernorm",
    "post_feedforward_layernorm": "mlp_output_norm",
}


def describe(config: Config, weights: Renamer) -> DecoderSpec:
    config = config.with_defaults(
        attn_logit_softcapping=50.0, final_logit_softcapping=30.0, max_position_embeddings=8192
    )
    return gemma_like(config, weights, period=2, softcap=config.optional_number("attn_logit_softcapping"))


def gemma_like(
    config: Config, weights: Renamer, *, period: int, gains_less_one: bool = True, **attention: Any
) -> DecoderSpec:
    """The last layer of every `period` has no window."""
    config = config.with_defaults(
        head_dim=256, num_key_value_heads=4, sliding_window=4096, tie_word_embeddings=True
    )
    bias = config.flag("attention_bias", False)
    spec = llama_like(
        config,
        weights,
        windows=sliding_windows(config, slides=lambda index: (index + 1) % period != 0),
        qkv_bias=bias,
        out_bias=bias,
        scale=config.integer("query_pre_attn_scalar", 256) ** -0.5,
        **attention,
    )
    weights.move_in_layers(len(spec.layers), _NORMS)
    if gains_less_one:
        weights.add_one_to_norms()
    return spec.replace(
        embedding_scale=spec.hidden_size**0.5,
        output_norms=True,
        logit_softcap=config.optional_number("final_logit_softcapping"),
        mlp=spec.mlp.replace(activation=config.activation("hidden_activation", "gelu_pytorch_tanh")),
    )
