"""ModernBERT: norms first, a gated MLP, rotary, and a window in two layers of three."""

from graphbuilder.checkpoint.classifiers import with_classifier
from graphbuilder.checkpoint.config import Config
from graphbuilder.checkpoint.layouts import Renamer
from graphbuilder.checkpoint.rotary import read_rotary_of_type
from graphbuilder.specs.layers import AttentionSpec
from graphbuilder.specs.models import ClassifierSpec, EncoderSpec, Encoding, MLPSpec, NormSpec
from graphbuilder.util.errors import SourceError

PREFIX = "model."
_ENDS = {
    "embeddings.tok_embeddings": "embed_tokens",
    "embeddings.norm": "embedding_norm",
    "final_norm": "norm",
}
_MODULES = {
    "attn_norm": "input_layernorm",
    "attn.Wo": "self_attn.o_proj",
    "mlp_norm": "post_attention_layernorm",
    "mlp.Wo": "mlp.down_proj",
}


def describe(config: Config, weights: Renamer) -> EncoderSpec:
    config.refuse("is_causal", "rope_scaling")
    hidden, inner = config.integer("hidden_size"), config.integer("intermediate_size")
    length, layers = config.integer("max_position_embeddings", 8192), _layers(config)
    norm = NormSpec(kind="layer", eps=config.number("norm_eps", 1e-5), bias=config.flag("norm_bias", False))
    head = ClassifierSpec(
        over=config.choice("classifier_pooling", {"cls": "first", "mean": "mean"}, "cls"),
        activation=config.activation("classifier_activation", "gelu"),
        pooler_bias=config.flag("classifier_bias", False),
        norm=norm,
    )
    encoding = with_classifier(Encoding(vocab_size=config.integer("vocab_size")), config, head, head)
    for old, new in (
        _ENDS | ({"head.dense": "pooler", "head.norm": "pooler_norm"} if encoding.labels else {})
    ).items():
        weights.move(old, new)
    weights.drop("head.", "decoder.")
    weights.move_in_layers(len(layers), _MODULES)
    for index, layer in enumerate(layers):
        scope = f"layers.{index}."
        weights.unstack_qkv(f"{scope}attn.Wqkv", f"{scope}self_attn.", layer, per_head=False)
        weights.unstack(f"{scope}mlp.Wi", [f"{scope}mlp.gate_proj", f"{scope}mlp.up_proj"], [inner, inner])
    activation, bias = config.activation("hidden_activation", "gelu"), config.flag("mlp_bias", False)
    return EncoderSpec(
        family="modernbert",
        hidden_size=hidden,
        max_length=length,
        learned_types=False,
        norm=norm,
        pre_norm=True,
        mlp=MLPSpec(hidden_size=hidden, inner_size=inner, activation=activation, bias=bias),
        layers=layers,
        encoding=encoding,
    )


def _layers(config: Config) -> list[AttentionSpec]:
    length, bias = config.integer("max_position_embeddings", 8192), config.flag("attention_bias", False)
    thetas = {
        "full_attention": config.number("global_rope_theta", 160_000.0),
        "sliding_attention": config.number("local_rope_theta", 10_000.0),
    }
    indices, period = config.layers("num_hidden_layers"), config.integer("global_attn_every_n_layers", 3)
    types = config.typed("layer_types", list, [[*thetas][index % period > 0] for index in indices])
    if len(types) != len(indices) or not all(kind in [*thetas] for kind in types):
        raise SourceError(f"layer_types must give each layer one of {', '.join(thetas)}")
    return [
        AttentionSpec(
            hidden_size=config.integer("hidden_size"),
            heads=config.integer("num_attention_heads"),
            causal=False,
            max_length=length,
            qkv_bias=bias,
            out_bias=bias,
            window=config.integer("local_attention", 128) // 2 + 1 if kind == "sliding_attention" else None,
            rotary=read_rotary_of_type(config, kind, length, {"rope_theta": thetas[kind]}),
        )
        for kind in types
    ]
