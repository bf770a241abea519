"""Gemma 4: wider heads where there is no window, caches that later layers share, and embeddings by layer."""

from graphbuilder.checkpoint.config import Config
from graphbuilder.checkpoint.layouts import Renamer
from graphbuilder.checkpoint.rotary import read_rotary_of_type
from graphbuilder.models.families.gemma2 import gemma_like
from graphbuilder.specs.layers import AttentionSpec
from graphbuilder.specs.models import DecoderSpec
from graphbuilder.util.errors import SourceError

PREFIX = "model."
MAY_OVERFLOW_FP16 = True
_FULL_ROTARY = {"rope_type": "proportional", "partial_rotary_factor": 0.25, "rope_theta": 1e6}


def describe(config: Config, weights: Renamer) -> DecoderSpec:
    config = config.with_defaults(
        max_position_embeddings=131072, sliding_window=512, hidden_size_per_layer_input=256
    )
    config.refuse("enable_moe_block")
    # Only an image's tokens see ahead.
    config.require(use_bidirectional_attention="vision")
    length, eps = config.integer("max_position_embeddings"), config.number("rms_norm_eps", 1e-6)
    local = read_rotary_of_type(config, "sliding_attention", length, {"rope_theta": 1e4})
    norms = {"qk_norm": True, "v_norm": True, "qk_norm_eps": eps}
    spec = gemma_like(config, weights, period=6, rotary=local, gains_less_one=False, **norms).with_attention(
        scale=1
    )
    layers = [_layer(config, index, layer) for index, layer in enumerate(spec.attention)]

    first = len(layers) - config.integer("num_kv_shared_layers", 0, least=0)
    owners = {layer.window: index for index, layer in enumerate(layers[: max(first, 0)])}
    if any(layer.window not in owners for layer in layers):
        raise SourceError("num_kv_shared_layers leaves a type of layer without a cache to share")
    shared = {index: owners[layers[index].window] for index in range(first, len(layers))}
    for index, layer in enumerate(layers):
        scope = f"layers.{index}."
        weights.rename(f"{scope}layer_scalar", f"{scope}scalar")
        if index in shared:
            weights.drop(*(f"{scope}self_attn.{name}." for name in ("k_proj", "v_proj", "k_norm")))
        elif config.flag("attention_k_eq_v", False) and not layer.window:
            weights.copy(f"{scope}self_attn.k_proj", f"{scope}self_attn.v_proj")
    is_wide = config.flag("use_double_wide_mlp", False)
    return spec.replace(
        layers=layers,
        shared_kv=shared,
        mlp_sizes=dict.fromkeys(shared if is_wide else (), 2 * spec.mlp.inner_size),
        layer_embedding_size=config.integer("hidden_size_per_layer_input", 0, least=0) or None,
        layer_scalars=True,
    )


def _layer(config: Config, index: int, layer: AttentionSpec) -> AttentionSpec:
    """The last layer never has a window."""
    if not layer.window or index == config.integer("num_hidden_layers") - 1:
        rotary = read_rotary_of_type(config, "full_attention", layer.max_length, _FULL_ROTARY)
        layer = layer.replace(window=None, rotary=rotary)
    if config.has("per_layer_config"):
        by_layer = Config(
            {key.lstrip("0") or "0": own for key, own in config.typed("per_layer_config", dict).items()}
        )
        own = Config(by_layer.typed(str(index), dict, {}))
    elif layer.window:
        return layer
    else:
        heads = config.get("num_global_key_value_heads") if config.flag("attention_k_eq_v", False) else None
        own = Config({"head_dim": config.integer("global_head_dim", 512), "num_key_value_heads": heads})
    own.refuse(*own.values.keys() - {"head_dim", "num_key_value_heads"})
    return layer.replace(
        head_dim=own.integer("head_dim", layer.head_dim),
        kv_heads=own.integer("num_key_value_heads", layer.kv_heads),
    )
