"""GPT-NeoX and Pythia: layer norm, partial rotary, a fused QKV by head, and usually a parallel MLP."""

from graphbuilder.checkpoint.config import Config
from graphbuilder.checkpoint.layouts import Renamer
from graphbuilder.checkpoint.rotary import read_rotary
from graphbuilder.specs.layers import AttentionSpec
from graphbuilder.specs.models import DecoderSpec, MLPSpec, NormSpec

PREFIX = "gpt_neox."
_MODULES = {
    "attention.dense": "self_attn.o_proj",
    "mlp.dense_h_to_4h": "mlp.up_proj",
    "mlp.dense_4h_to_h": "mlp.down_proj",
}


def describe(config: Config, weights: Renamer) -> DecoderSpec:
    config = config.with_aliases(
        rotary_emb_base="default_rope_theta", rotary_pct="default_partial_rotary_factor"
    )
    hidden, length = config.integer("hidden_size"), config.integer("max_position_embeddings", 2048)
    bias, indices = config.flag("attention_bias", True), config.layers("num_hidden_layers")
    layer = AttentionSpec(
        hidden_size=hidden,
        heads=config.integer("num_attention_heads"),
        max_length=length,
        qkv_bias=bias,
        out_bias=bias,
        rotary=read_rotary(config.with_defaults(default_partial_rotary_factor=0.25), length),
    )
    for old, new in {"embed_in": "embed_tokens", "embed_out": "lm_head", "final_layer_norm": "norm"}.items():
        weights.move(old, new)
    weights.move_in_layers(len(indices), _MODULES)
    for scope in (f"layers.{index}." for index in indices):
        weights.unstack_qkv(f"{scope}attention.query_key_value", f"{scope}self_attn.", layer, per_head=True)
    inner, activation = config.integer("intermediate_size"), config.activation("hidden_act", "gelu")
    return DecoderSpec(
        family="gpt_neox",
        vocab_size=config.integer("vocab_size"),
        hidden_size=hidden,
        max_length=length,
        norm=NormSpec(kind="layer", eps=config.number("layer_norm_eps", 1e-5)),
        parallel="two norms" if config.flag("use_parallel_residual", True) else None,
        tied=weights.tie(config.flag("tie_word_embeddings", False)),
        mlp=MLPSpec(hidden_size=hidden, inner_size=inner, activation=activation, gated=False, bias=True),
        layers=[layer] * len(indices),
    )
