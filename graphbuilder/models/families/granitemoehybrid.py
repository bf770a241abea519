"""Granite 4: Granite with Mamba-2 in any of its layers, and a shared MLP beside any experts."""

import math

from graphbuilder.checkpoint.config import Config
from graphbuilder.checkpoint.experts import with_experts
from graphbuilder.checkpoint.layouts import Renamer
from graphbuilder.core.sharding import consecutive
from graphbuilder.core.weights import Weight
from graphbuilder.models.families import granite
from graphbuilder.models.families.llama import by_layer_type
from graphbuilder.specs.models import DecoderSpec, ExpertsSpec
from graphbuilder.specs.recurrent import LinearAttentionSpec

PREFIX = "model."


def describe(config: Config, weights: Renamer) -> DecoderSpec:
    config.refuse("mlp_bias")
    config.require(hidden_act="silu")
    # transformers writes an infinity in its own way.
    config.require_one_of("time_step_limit", [[0, math.inf], [0, {"__float__": "Infinity"}]])
    spec = granite.describe(config, weights)
    if config.typed("position_embedding_type", str, "nope") != "rope":
        spec = spec.with_attention(rotary=None)
    mamba, attention = _mamba(config, spec.hidden_size), spec.layers[0]
    kinds = {"mamba": mamba, "linear_attention": mamba, "attention": attention, "full_attention": attention}
    spec = spec.replace(layers=by_layer_type(config, kinds, ["mamba"] * len(spec.layers)))

    count, shared = (
        config.integer("num_local_experts", 8, least=0),
        config.integer("shared_intermediate_size", 1024),
    )
    weights.replace_in_names(".mamba.", ".mixer.")
    for index in range(len(spec.layers)):
        old, new = f"layers.{index}.shared_mlp.", f"layers.{index}.mlp." + "shared_experts." * bool(count)
        weights.unstack(f"{old}input_linear", [f"{new}gate_proj", f"{new}up_proj"], [shared] * 2)
        weights.move(f"{old}output_linear", f"{new}down_proj")
        _rename_mixer(weights, f"layers.{index}.mixer.", mamba)
    if not count:
        return spec.replace(mlp=spec.mlp.replace(inner_size=shared))
    experts = ExpertsSpec(
        mlp=spec.mlp, count=count, chosen=config.integer("num_experts_per_tok", 2), shared_size=shared
    )
    return with_experts(spec, weights, experts)


def _mamba(config: Config, hidden: int) -> LinearAttentionSpec:
    heads = config.integer("mamba_n_heads", 128)
    return LinearAttentionSpec(
        rule="mamba2",
        hidden_size=hidden,
        heads=heads,
        key_heads=config.integer("mamba_n_groups", 1),
        key_dim=config.integer("mamba_d_state", 256),
        value_dim=max(int(config.number("mamba_expand", 2) * hidden) // heads, 1),
        kernel=config.integer("mamba_d_conv", 4),
        conv_bias=config.flag("mamba_conv_bias", True),
        bias=config.flag("mamba_proj_bias", False),
        eps=config.number("rms_norm_eps", 1e-6),
    )


def _rename_mixer(weights: Renamer, scope: str, spec: LinearAttentionSpec) -> None:
    """Mamba has its x, B and C in the order of v, k and q."""
    keys, values = spec.key_heads * spec.key_dim, spec.heads * spec.value_dim
    weights.unstack(
        f"{scope}in_proj",
        [f"{scope}{part}_proj" for part in "zvkqa"],
        [values, values, keys, keys, spec.heads],
    )
    weights.move(f"{scope}out_proj", f"{scope}o_proj")
    weights.move(f"{scope}conv1d", f"{scope}conv")
    weights.flatten(f"{scope}conv", spec.kernel)
    for name in (f"{scope}conv.weight", f"{scope}conv.bias"):
        if (weight := weights.weights.get(name)) and weight.height == values + 2 * keys:
            parts = [weight.rows(rows) for rows in consecutive([values, keys, keys])]
            weights.weights[name] = Weight(weight.name, weight.shape, Weight.stack(name, parts[::-1]).read)
