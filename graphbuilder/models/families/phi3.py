"""Phi-3: Llama with fused projections, and often LongRoPE."""

from graphbuilder.checkpoint.config import Config
from graphbuilder.checkpoint.layouts import Renamer
from graphbuilder.checkpoint.rotary import read_rotary
from graphbuilder.models.families.llama import llama_like, sliding_windows
from graphbuilder.specs.models import DecoderSpec

PREFIX = "model."


def describe(config: Config, weights: Renamer) -> DecoderSpec:
    config = config.with_defaults(
        rms_norm_eps=1e-5, max_position_embeddings=4096, original_max_position_embeddings=4096
    )
    length = config.integer("max_position_embeddings")
    rotary = read_rotary(config, length, renamed={"su": "longrope", "yarn": "longrope"})
    spec = llama_like(config, weights, rotary=rotary, windows=sliding_windows(config))
    for i, layer in enumerate(spec.attention):
        attention, mlp = f"layers.{i}.self_attn.", f"layers.{i}.mlp."
        weights.unstack_qkv(f"{attention}qkv_proj", attention, layer, per_head=False)
        weights.unstack(f"{mlp}gate_up_proj", [f"{mlp}gate_proj", f"{mlp}up_proj"], [spec.mlp.inner_size] * 2)
    return spec
