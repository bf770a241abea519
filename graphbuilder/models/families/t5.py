"""T5 and Flan-T5: RMS norms, unscaled scores, and one relative position bias for each stack."""

from graphbuilder.checkpoint.config import Config
from graphbuilder.checkpoint.layouts import Renamer
from graphbuilder.specs.layers import AttentionSpec, RelativeBiasSpec
from graphbuilder.specs.models import (
    DecoderSpec,
    EncoderDecoderSpec,
    EncoderSpec,
    Encoding,
    MLPSpec,
    NormSpec,
)

PREFIX = ""
MAY_OVERFLOW_FP16 = True
# In this order, since one name is part of another.
_NAMES = {
    "decoder.": "",
    "block.": "layers.",
    "final_layer_norm": "norm",
    "layer.0.layer_norm": "input_layernorm",
    **{f"layer.0.SelfAttention.{part}.": f"self_attn.{part}_proj." for part in "qkvo"},
    **{f"layer.1.EncDecAttention.{part}.": f"cross_attn.{part}_proj." for part in "qkvo"},
    "layer.1.DenseReluDense": "mlp",
    "layer.2.DenseReluDense": "mlp",
    "layer.2.layer_norm": "post_attention_layernorm",
    "mlp.wi_0": "mlp.gate_proj",
    "mlp.wi_1": "mlp.up_proj",
    "mlp.wi": "mlp.up_proj",
    "mlp.wo": "mlp.down_proj",
}


def describe(config: Config, weights: Renamer) -> EncoderDecoderSpec | EncoderSpec:
    config = config.with_defaults(num_decoder_layers=config.integer("num_layers"))
    depths = len(config.layers("num_layers")), len(config.layers("num_decoder_layers"))
    _rename(weights, *depths)
    hidden, length, vocab = (
        config.integer("d_model"),
        config.integer("n_positions", 512),
        config.integer("vocab_size"),
    )
    gate, _, activation = config.typed("feed_forward_proj", str, "relu").rpartition("-")
    named = config.with_defaults(dense_act_fn="gelu_new" if gate and activation == "gelu" else activation)
    mlp = MLPSpec(
        hidden_size=hidden,
        inner_size=config.integer("d_ff"),
        activation=named.activation("dense_act_fn", "relu"),
        gated=bool(gate),
    )
    norm = NormSpec(eps=config.number("layer_norm_epsilon", 1e-6))
    heads = {"heads": config.integer("num_heads"), "head_dim": config.integer("d_kv", 64)}
    plain = AttentionSpec(hidden_size=hidden, causal=False, scale=1.0, max_length=length, **heads)
    bias = RelativeBiasSpec(
        buckets=config.integer("relative_attention_num_buckets", 32),
        max_distance=config.integer("relative_attention_max_distance", 128),
    )
    both = {"family": "t5", "hidden_size": hidden, "max_length": length, "norm": norm, "mlp": mlp}
    encoder = EncoderSpec(
        **both,
        learned_types=False,
        embedding_norm=False,
        pre_norm=True,
        layers=[plain.replace(relative_bias=bias)] * depths[0],
        encoding=Encoding(vocab_size=vocab),
    )
    if "T5EncoderModel" in config.typed("architectures", list, []):
        weights.weights.pop("embed_tokens.weight", None)
        weights.replace_in_names("encoder.", "")
        return encoder
    tied = config.flag("tie_word_embeddings", True)
    decoder = DecoderSpec(
        **both,
        vocab_size=vocab,
        tied=weights.tie(tied),
        logit_scale=hidden**-0.5 if config.flag("scale_decoder_outputs", tied) else 1.0,
        layers=[plain.replace(relative_bias=bias, causal=True)] * depths[1],
        cross_attention=plain.replace(context_size=hidden),
    )
    return EncoderDecoderSpec(encoder=encoder, decoder=decoder)


def _rename(weights: Renamer, encoder_layers: int, decoder_layers: int) -> None:
    # The first checkpoints have a bias for cross attention, which nothing reads.
    weights.drop("decoder.block.0.layer.1.EncDecAttention.relative_attention_bias")
    for old, new in _NAMES.items():
        weights.replace_in_names(old, new)
    for stack, count, second_norm in (
        ("encoder.", encoder_layers, "post_attention_layernorm"),
        ("", decoder_layers, "cross_attention_norm"),
    ):
        scopes = [f"{stack}layers.{index}." for index in range(count)]
        biases = [f"{scope}self_attn.relative_bias" for scope in scopes]
        weights.share(f"{scopes[0]}layer.0.SelfAttention.relative_attention_bias", biases)
        for scope in scopes:
            weights.move(f"{scope}layer.1.layer_norm", scope + second_norm)
    weights.share(
        "shared", [name for name in ("embed_tokens", "encoder.embed_tokens") if not weights.has(name)]
    )
