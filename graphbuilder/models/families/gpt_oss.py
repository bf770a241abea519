"""gpt-oss: sinks, a window on every other layer, and experts with biases and a clamped gate."""

from graphbuilder.checkpoint.config import Config
from graphbuilder.checkpoint.experts import with_experts
from graphbuilder.checkpoint.layouts import Renamer
from graphbuilder.models.families.llama import llama_like, sliding_windows
from graphbuilder.specs.models import ClampedGate, DecoderSpec, ExpertsSpec

PREFIX = "model."
_YARN = {"rope_type": "yarn", "factor": 32.0, "truncate": False, "original_max_position_embeddings": 4096}


def describe(config: Config, weights: Renamer) -> DecoderSpec:
    config = config.with_aliases(num_experts="num_local_experts").with_defaults(
        head_dim=64,
        max_position_embeddings=131072,
        num_key_value_heads=8,
        rms_norm_eps=1e-5,
        rope_parameters=None if config.has("rope_scaling") else _YARN,
        default_rope_theta=150000.0,
        sliding_window=128,
    )
    config.require(hidden_act="silu")
    bias, windows = config.flag("attention_bias", True), sliding_windows(config, slides=lambda i: i % 2 == 0)
    spec = llama_like(
        config, weights, windows=windows, mlp_bias=True, qkv_bias=bias, out_bias=bias, sinks=True
    )
    experts = ExpertsSpec(
        mlp=spec.mlp,
        count=config.integer("num_local_experts", 128),
        chosen=config.integer("num_experts_per_tok", 4),
        router_bias=True,
        clamped=ClampedGate(
            alpha=config.number("swiglu_alpha", 1.702), limit=config.number("swiglu_limit", 7.0)
        ),
    )
    return with_experts(spec, weights, experts)
