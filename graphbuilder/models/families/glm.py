"""GLM as transformers has it: Llama with interleaved rotary on half of each head, and a fused MLP."""

from graphbuilder.checkpoint.config import Config
from graphbuilder.checkpoint.layouts import Renamer
from graphbuilder.checkpoint.rotary import read_rotary
from graphbuilder.models.families.llama import llama_like
from graphbuilder.specs.models import DecoderSpec

PREFIX = "model."


def describe(config: Config, weights: Renamer) -> DecoderSpec:
    config = config.with_defaults(
        head_dim=128,
        max_position_embeddings=131072,
        num_key_value_heads=2,
        default_partial_rotary_factor=0.5,
        rms_norm_eps=1.5625e-7,
    )
    rotary = read_rotary(config, config.integer("max_position_embeddings"), interleaved=True)
    spec = llama_like(config, weights, rotary=rotary, qkv_bias=config.flag("attention_bias", True))
    for mlp in (f"layers.{i}.mlp." for i in range(len(spec.layers))):
        weights.unstack(f"{mlp}gate_up_proj", [f"{mlp}gate_proj", f"{mlp}up_proj"], [spec.mlp.inner_size] * 2)
    return spec
