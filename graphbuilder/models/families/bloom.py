"""BLOOM: ALiBi, a norm on the embedding, and a fused QKV by head."""

from collections.abc import Sequence

from graphbuilder.checkpoint.config import Config
from graphbuilder.checkpoint.layouts import Renamer
from graphbuilder.specs.layers import AttentionSpec
from graphbuilder.specs.models import DecoderSpec, MLPSpec, NormSpec

PREFIX = "transformer."
_MODULES = {
    "input_layernorm": "input_layernorm",
    "self_attention.dense": "self_attn.o_proj",
    "post_attention_layernorm": "post_attention_layernorm",
    "mlp.dense_h_to_4h": "mlp.up_proj",
    "mlp.dense_4h_to_h": "mlp.down_proj",
}


def describe(config: Config, weights: Renamer) -> DecoderSpec:
    config = config.with_aliases(
        n_embed="hidden_size", num_attention_heads="n_head", num_hidden_layers="n_layer"
    )
    config.refuse("apply_residual_connection_post_layernorm")
    if config.integer("pretraining_tp", 1) > 1:
        config.refuse("slow_but_exact")
    hidden, heads, length = (
        config.integer("hidden_size"),
        config.integer("n_head"),
        config.integer("seq_length", 2048),
    )
    layer = AttentionSpec(
        hidden_size=hidden, heads=heads, max_length=length, qkv_bias=True, out_bias=True, alibi=True
    )
    mlp = MLPSpec(hidden_size=hidden, inner_size=4 * hidden, activation="gelu_tanh", gated=False, bias=True)
    weights.move("word_embeddings_layernorm", "embedding_norm")
    return bloom_like(config, weights, [layer] * len(config.layers("n_layer")), mlp).replace(
        embedding_norm=True
    )


def bloom_like(
    config: Config, weights: Renamer, layers: Sequence[AttentionSpec], mlp: MLPSpec
) -> DecoderSpec:
    weights.move("word_embeddings", "embed_tokens")
    weights.move("ln_f", "norm")
    weights.move_in_layers(len(layers), _MODULES, within="h")
    for i, layer in enumerate(layers):
        weights.unstack_qkv(
            f"h.{i}.self_attention.query_key_value", f"layers.{i}.self_attn.", layer, per_head=True
        )
    return DecoderSpec(
        family=config.typed("model_type", str),
        vocab_size=config.integer("vocab_size"),
        hidden_size=mlp.hidden_size,
        max_length=layers[0].max_length,
        norm=NormSpec(kind="layer", eps=config.number("layer_norm_epsilon", 1e-5)),
        tied=weights.tie(config.flag("tie_word_embeddings", True)),
        mlp=mlp,
        layers=layers,
    )
