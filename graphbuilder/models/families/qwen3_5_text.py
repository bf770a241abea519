"""Qwen3.5: Gated DeltaNet in most layers, and in the others Qwen3's attention with a gate."""

from graphbuilder.checkpoint.config import Config
from graphbuilder.checkpoint.layouts import Renamer
from graphbuilder.checkpoint.rotary import read_rotary
from graphbuilder.models.families.llama import by_layer_type, llama_like
from graphbuilder.specs.layers import AttentionSpec
from graphbuilder.specs.models import DecoderSpec, MixerSpec
from graphbuilder.specs.recurrent import LinearAttentionSpec

PREFIX = "model."
_MODULES = {
    "in_proj_z": "z_proj",
    "in_proj_a": "a_proj",
    "in_proj_b": "b_proj",
    "out_proj": "o_proj",
    "conv1d": "conv",
}


def describe(config: Config, weights: Renamer) -> DecoderSpec:
    config = config.with_defaults(
        head_dim=256, max_position_embeddings=32768, default_partial_rotary_factor=0.25, num_key_value_heads=4
    )
    config.require(hidden_act="silu", attn_output_gate=True)
    bias, eps = config.flag("attention_bias", False), config.number("rms_norm_eps", 1e-6)
    rotary = read_rotary(config, config.integer("max_position_embeddings"))
    spec = llama_like(
        config, weights, rotary=rotary, qkv_bias=bias, out_bias=bias, qk_norm=True, qk_norm_eps=eps, gate=True
    )
    linear = LinearAttentionSpec(
        hidden_size=spec.hidden_size,
        heads=config.integer("linear_num_value_heads", 32),
        key_heads=config.integer("linear_num_key_heads", 16),
        key_dim=config.integer("linear_key_head_dim", 128),
        value_dim=config.integer("linear_value_head_dim", 128),
        kernel=config.integer("linear_conv_kernel_dim", 4),
        eps=eps,
    )
    period = config.integer("full_attention_interval", 4)
    usual = [
        "linear_attention" if (index + 1) % period else "full_attention" for index in range(len(spec.layers))
    ]
    layers: list[MixerSpec] = by_layer_type(
        config, {"linear_attention": linear, "full_attention": spec.layers[0]}, usual
    )

    weights.replace_in_names(".linear_attn.", ".mixer.")
    weights.add_one_to_norms(but=".mixer.")
    for index, layer in enumerate(layers):
        if isinstance(layer, AttentionSpec):
            scope, width = f"layers.{index}.self_attn.", layer.heads * layer.head_dim
            weights.unstack(
                f"{scope}q_proj", [f"{scope}q_proj", f"{scope}gate_proj"], [width] * 2, repeats=layer.heads
            )
        else:
            _rename_mixer(weights, f"layers.{index}.mixer.", linear)
    return spec.replace(layers=layers)


def _rename_mixer(weights: Renamer, scope: str, spec: LinearAttentionSpec) -> None:
    for old, new in _MODULES.items():
        weights.move(scope + old, scope + new)
    weights.flatten(f"{scope}conv", spec.kernel)
    keys, values = spec.key_heads * spec.key_dim, spec.heads * spec.value_dim
    sizes = {"q": keys, "k": keys, "v": values, "z": values, "b": spec.heads, "a": spec.heads}
    # Qwen3-Next has the last two, each by key head.
    for parts, repeats in (("qkv", 1), ("qkvz", spec.key_heads), ("ba", spec.key_heads)):
        names = [f"{scope}{part}_proj" for part in parts]
        weights.unstack(f"{scope}in_proj_{parts}", names, [sizes[part] for part in parts], repeats=repeats)
