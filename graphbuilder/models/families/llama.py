"""Llama, whose names are our neutral ones, and whose config its relatives extend."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeVar

from graphbuilder.checkpoint.config import Config
from graphbuilder.checkpoint.layouts import Renamer
from graphbuilder.checkpoint.rotary import read_rotary
from graphbuilder.specs.layers import MAX_LENGTH, AttentionSpec, LongRopeScaling, RotarySpec, YarnScaling
from graphbuilder.specs.models import DecoderSpec, MLPSpec, NormSpec
from graphbuilder.util.errors import SourceError

T = TypeVar("T")
PREFIX = "model."


def describe(config: Config, weights: Renamer) -> DecoderSpec:
    bias = config.flag("attention_bias", False)
    return llama_like(config, weights, mlp_bias=config.flag("mlp_bias", False), qkv_bias=bias, out_bias=bias)


def llama_like(
    config: Config,
    weights: Renamer,
    *,
    rotary: RotarySpec | None = None,
    windows: Sequence[int | None] | None = None,
    mlp_bias: bool = False,
    **attention: Any,
) -> DecoderSpec:
    hidden, heads = config.integer("hidden_size"), config.integer("num_attention_heads")
    length = config.integer("max_position_embeddings", 2048)
    if rotary is None:
        rotary = read_rotary(config, length)
        if rotary.fraction != 1:
            raise SourceError("partial_rotary_factor is not supported in this family")
    if isinstance(rotary.scaling, LongRopeScaling):
        length = min(length, rotary.scaling.original_length)
    if isinstance(rotary.scaling, YarnScaling):
        length = max(length, min(int(rotary.scaling.factor * rotary.scaling.original_length), MAX_LENGTH))
    layer = AttentionSpec(
        hidden_size=hidden,
        heads=heads,
        kv_heads=config.integer("num_key_value_heads", heads),
        max_length=length,
        rotary=rotary,
        **({"head_dim": config.integer("head_dim")} if config.has("head_dim") else {}),
        **attention,
    )
    return DecoderSpec(
        family=config.typed("model_type", str),
        vocab_size=config.integer("vocab_size"),
        hidden_size=hidden,
        max_length=length,
        norm=NormSpec(eps=config.number("rms_norm_eps", 1e-6)),
        tied=weights.tie(config.flag("tie_word_embeddings", False)),
        mlp=MLPSpec(
            hidden_size=hidden,
            inner_size=config.integer("intermediate_size"),
            activation=config.activation("hidden_act", "silu"),
            bias=mlp_bias,
        ),
        layers=[layer.replace(window=windows and windows[i]) for i in config.layers("num_hidden_layers")],
    )


def sliding_windows(config: Config, *, slides: Callable[[int], bool] = lambda _: True) -> list[int | None]:
    """Each layer's window: as `layer_types` says, or else on every layer that `slides`."""
    layers = config.layers("num_hidden_layers")
    window = config.integer("sliding_window") if config.has("sliding_window") else None
    usual = ["sliding_attention" if window and slides(i) else "full_attention" for i in layers]
    return by_layer_type(config, {"sliding_attention": window, "full_attention": None}, usual)


def by_layer_type(
    config: Config, choices: Mapping[str, T], usual: list[str], key: str = "layer_types"
) -> list[T]:
    """Each layer's choice, by its entry in the config's list `key`, or else in `usual`."""
    kinds = config.typed(key, list, usual)
    if len(kinds) != len(config.layers("num_hidden_layers")) or any(
        str(kind) not in choices for kind in kinds
    ):
        raise SourceError(f"{key} must give each layer as {' or '.join(choices)}")
    return [choices[kind] for kind in kinds]
