"""LFM2: a gated short convolution in most layers, and attention with a norm on Q and K in the others."""

from graphbuilder.checkpoint.config import Config
from graphbuilder.checkpoint.layouts import Renamer
from graphbuilder.models.families.llama import by_layer_type, llama_like
from graphbuilder.specs.models import DecoderSpec, MixerSpec
from graphbuilder.specs.recurrent import ShortConvSpec

PREFIX = "model."
_MODULES = {
    "operator_norm": "input_layernorm",
    "ffn_norm": "post_attention_layernorm",
    "feed_forward.w1": "mlp.gate_proj",
    "feed_forward.w3": "mlp.up_proj",
    "feed_forward.w2": "mlp.down_proj",
    "self_attn.out_proj": "self_attn.o_proj",
    "self_attn.q_layernorm": "self_attn.q_norm",
    "self_attn.k_layernorm": "self_attn.k_norm",
    "conv.conv": "mixer.conv",
    "conv.out_proj": "mixer.o_proj",
}


def describe(config: Config, weights: Renamer) -> DecoderSpec:
    config = config.with_aliases(
        tie_embedding="tie_word_embeddings", block_ff_dim="intermediate_size"
    ).with_defaults(
        tie_word_embeddings=True,
        default_rope_theta=1e6,
        max_position_embeddings=128000,
        num_key_value_heads=8,
    )
    eps, indices = config.number("norm_eps", 1e-5), config.layers("num_hidden_layers")
    settings = config.with_values(rms_norm_eps=eps, intermediate_size=_inner_size(config))
    spec = llama_like(settings, weights, qk_norm=True, qk_norm_eps=eps)
    conv = ShortConvSpec(
        hidden_size=spec.hidden_size,
        kernel=config.integer("conv_L_cache", 3),
        bias=config.flag("conv_bias", False),
    )
    attending = config.typed("full_attn_idxs", list, [*indices])
    usual = ["full_attention" if index in attending else "conv" for index in indices]
    layers: list[MixerSpec] = by_layer_type(config, {"conv": conv, "full_attention": spec.layers[0]}, usual)

    weights.move("embedding_norm", "norm")
    weights.move_in_layers(len(layers), _MODULES)
    for scope in (f"layers.{index}." for index in indices):
        weights.flatten(f"{scope}mixer.conv", conv.kernel)
        weights.unstack(
            f"{scope}conv.in_proj", [f"{scope}mixer.{part}_proj" for part in "bcx"], [spec.hidden_size] * 3
        )
    return spec.replace(layers=layers)


def _inner_size(config: Config) -> int:
    size = config.integer("intermediate_size", 12288)
    if not config.flag("block_auto_adjust_ff_dim", True):
        return size
    size, multiple = int(2 * size / 3), config.integer("block_multiple_of", 256)
    factor = config.with_defaults(block_ffn_dim_multiplier=1.0).optional_number("block_ffn_dim_multiplier")
    return size if factor is None else -(-int(factor * size) // multiple) * multiple
