"""ChatGLM2, ChatGLM3 and GLM-4 in their own releases' layout."""

from graphbuilder.checkpoint.config import Config
from graphbuilder.checkpoint.layouts import Renamer
from graphbuilder.specs.layers import AttentionSpec, RotarySpec
from graphbuilder.specs.models import DecoderSpec, MLPSpec, NormSpec
from graphbuilder.util.errors import SourceError

PREFIX = "transformer."


def describe(config: Config, weights: Renamer) -> DecoderSpec:
    config.refuse("apply_residual_connection_post_layernorm", "position_encoding_2d", "pre_seq_len")
    ratio = config.number("rope_ratio", 1)
    if ratio != 1 and "chatglm2" in config.typed("_name_or_path", str, "").lower():
        raise SourceError("rope_ratio is not supported in ChatGLM2, where it does not multiply theta")
    hidden, heads = config.integer("hidden_size"), config.integer("num_attention_heads")
    inner, length = config.integer("ffn_hidden_size"), config.integer("seq_length", 2048)
    grouped, bias = config.flag("multi_query_attention", False), config.flag("add_bias_linear", False)
    layer = AttentionSpec(
        hidden_size=hidden,
        heads=heads,
        kv_heads=config.integer("multi_query_group_num", 1) if grouped else heads,
        head_dim=config.integer("kv_channels", 128),
        max_length=length,
        qkv_bias=bias or config.flag("add_qkv_bias", False),
        out_bias=bias,
        rotary=RotarySpec(fraction=0.5, interleaved=True, theta=10000 * ratio),
    )

    weights.move("embedding.word_embeddings", "embed_tokens")
    weights.move("encoder.final_layernorm", "norm")
    weights.move("output_layer", "lm_head")
    layers = config.layers("num_layers")
    for old, new in ((f"encoder.layers.{i}.", f"layers.{i}.") for i in layers):
        for norm in ("input_layernorm", "post_attention_layernorm"):
            weights.move(old + norm, new + norm)
        weights.unstack_qkv(
            f"{old}self_attention.query_key_value", f"{new}self_attn.", layer, per_head=not grouped
        )
        weights.move(f"{old}self_attention.dense", f"{new}self_attn.o_proj")
        weights.unstack(f"{old}mlp.dense_h_to_4h", [f"{new}mlp.gate_proj", f"{new}mlp.up_proj"], [inner] * 2)
        weights.move(f"{old}mlp.dense_4h_to_h", f"{new}mlp.down_proj")

    return DecoderSpec(
        family="chatglm",
        vocab_size=config.integer("padded_vocab_size"),
        hidden_size=hidden,
        max_length=length,
        norm=NormSpec(
            kind="rms" if config.flag("rmsnorm", True) else "layer",
            eps=config.number("layernorm_epsilon", 1e-5),
        ),
        final_norm=config.flag("post_layer_norm", True),
        tied=weights.tie(config.flag("tie_word_embeddings", False)),
        mlp=MLPSpec(hidden_size=hidden, inner_size=inner, bias=bias),
        layers=[layer] * len(layers),
    )
