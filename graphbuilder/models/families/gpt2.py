"""GPT-2: learned positions, layer norm, biases everywhere, and matrices stored [in, out]."""

import re

from graphbuilder.checkpoint.config import Config
from graphbuilder.checkpoint.layouts import Renamer
from graphbuilder.specs.layers import AttentionSpec
from graphbuilder.specs.models import DecoderSpec, MLPSpec, NormSpec

PREFIX = "transformer."
_MODULES = {
    "ln_1": "input_layernorm",
    "attn.q_attn": "self_attn.q_proj",
    "attn.c_proj": "self_attn.o_proj",
    "ln_2": "post_attention_layernorm",
    "mlp.c_fc": "mlp.up_proj",
    "mlp.c_proj": "mlp.down_proj",
}
_ALIASES = {
    "hidden_size": "n_embd",
    "max_position_embeddings": "n_positions",
    "num_attention_heads": "n_head",
    "num_hidden_layers": "n_layer",
}


def describe(config: Config, weights: Renamer) -> DecoderSpec:
    for name in [name for name in weights.weights if re.search(r"\.(c_\w+|q_attn|kv_attn)\.weight$", name)]:
        weights.transpose(name.removesuffix(".weight"))
    # SantaCoder's own code is GPT-2 with one KV head, which has a matrix apart from the queries'.
    by_depth = config.flag("scale_attn_by_inverse_layer_idx", False)
    multi_query = weights.has("h.0.attn.kv_attn") or config.get("attention_head_type") == "multiquery"
    return gpt2_like(config, weights, multi_query=multi_query, by_depth=by_depth)


def gpt2_like(
    config: Config,
    weights: Renamer,
    *,
    multi_query: bool = False,
    per_head: bool = False,
    by_depth: bool = False,
) -> DecoderSpec:
    config = config.with_aliases(**_ALIASES)
    hidden, heads, length = (
        config.integer("n_embd"),
        config.integer("n_head"),
        config.integer("n_positions", 1024),
    )
    layer = AttentionSpec(
        hidden_size=hidden,
        heads=heads,
        kv_heads=1 if multi_query else heads,
        max_length=length,
        qkv_bias=True,
        out_bias=True,
    )
    scale = layer.head_dim**-0.5 if config.flag("scale_attn_weights", True) else 1.0

    for old, new in (("wte", "embed_tokens"), ("wpe", "embed_positions"), ("ln_f", "norm")):
        weights.move(old, new)
    layers = config.layers("n_layer")
    for i in layers:
        weights.unstack_qkv(f"h.{i}.attn.c_attn", f"layers.{i}.self_attn.", layer, per_head=per_head)
        weights.unstack_qkv(
            f"h.{i}.attn.kv_attn", f"layers.{i}.self_attn.", layer, per_head=False, parts="kv"
        )
    weights.move_in_layers(len(layers), _MODULES, within="h")

    return DecoderSpec(
        family=config.typed("model_type", str),
        vocab_size=config.integer("vocab_size"),
        hidden_size=hidden,
        max_length=length,
        learned_positions=length,
        norm=NormSpec(kind="layer", eps=config.number("layer_norm_epsilon", 1e-5)),
        tied=weights.tie(config.flag("tie_word_embeddings", True)),
        mlp=MLPSpec(
            hidden_size=hidden,
            inner_size=config.integer("n_inner", 4 * hidden),
            activation=config.activation("activation_function", "gelu_new"),
            gated=False,
            bias=True,
        ),
        layers=[layer.replace(scale=scale / (i + 1 if by_depth else 1)) for i in layers],
    )
