"""Whisper: an encoder of spectrograms, and a decoder with learned positions. K has no bias."""

from graphbuilder.checkpoint.config import Config
from graphbuilder.checkpoint.layouts import Renamer
from graphbuilder.specs.layers import AttentionSpec
from graphbuilder.specs.models import DecoderSpec, EncoderDecoderSpec, EncoderSpec, MLPSpec, NormSpec

PREFIX = "model."
# In this order, since one name is part of another.
_NAMES = {
    "decoder.": "",
    "proj_out": "lm_head",
    "self_attn_layer_norm": "input_layernorm",
    "encoder_attn_layer_norm": "cross_attention_norm",
    "final_layer_norm": "post_attention_layernorm",
    "layer_norm": "norm",
    "encoder_attn": "cross_attn",
    "out_proj": "o_proj",
    "fc1": "mlp.up_proj",
    "fc2": "mlp.down_proj",
}


def describe(config: Config, weights: Renamer) -> EncoderDecoderSpec:
    for old, new in _NAMES.items():
        weights.replace_in_names(old, new)
    weights.flatten("encoder.conv1", 3)
    weights.flatten("encoder.conv2", 3)
    hidden, norm = config.integer("d_model"), NormSpec(kind="layer")
    heard, written = config.integer("max_source_positions", 1500), config.integer("max_target_positions", 448)

    def attention(side: str, **fields: object) -> AttentionSpec:
        heads = config.integer(f"{side}_attention_heads")
        return AttentionSpec(hidden_size=hidden, heads=heads, qkv_bias=("q", "v"), out_bias=True, **fields)

    def mlp(side: str) -> MLPSpec:
        inner, activation = (
            config.integer(f"{side}_ffn_dim"),
            config.activation("activation_function", "gelu"),
        )
        return MLPSpec(hidden_size=hidden, inner_size=inner, activation=activation, gated=False, bias=True)

    encoder = EncoderSpec(
        family="whisper",
        hidden_size=hidden,
        max_length=heard,
        learned_positions=heard,
        norm=norm,
        embedding_norm=False,
        pre_norm=True,
        mlp=mlp("encoder"),
        layers=[attention("encoder", causal=False)] * len(config.layers("encoder_layers")),
        mel_bins=config.integer("num_mel_bins", 80),
    )
    decoder = DecoderSpec(
        family="whisper",
        vocab_size=config.integer("vocab_size"),
        hidden_size=hidden,
        max_length=written,
        learned_positions=written,
        norm=norm,
        tied=weights.tie(config.flag("tie_word_embeddings", True)),
        mlp=mlp("decoder"),
        layers=[attention("decoder", max_length=written)] * len(config.layers("decoder_layers")),
        cross_attention=attention("decoder", context_size=hidden),
    )
    return EncoderDecoderSpec(encoder=encoder, decoder=decoder)
