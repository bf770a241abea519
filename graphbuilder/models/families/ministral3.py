"""Ministral 3: Mistral whose queries grow with their position, past the length that YaRN stretches."""

from graphbuilder.checkpoint.config import Config
from graphbuilder.checkpoint.layouts import Renamer
from graphbuilder.checkpoint.rotary import QUERY_GROWTH, read_rotary, rope_settings
from graphbuilder.models.families.llama import llama_like, sliding_windows
from graphbuilder.specs.layers import QueryGrowth
from graphbuilder.specs.models import DecoderSpec

PREFIX = "model."
_USUAL_ROTARY = {
    "rope_type": "yarn",
    "rope_theta": 1e6,
    "factor": 16.0,
    "original_max_position_embeddings": 16384,
    "mscale": 1.0,
    "mscale_all_dim": 1.0,
    QUERY_GROWTH: 0.1,
}


def describe(config: Config, weights: Renamer) -> DecoderSpec:
    config = config.with_defaults(
        num_key_value_heads=8, head_dim=128, max_position_embeddings=262144, rms_norm_eps=1e-5
    )
    if not (config.has("rope_parameters") or config.has("rope_scaling")):
        config = config.with_values(rope_parameters=_USUAL_ROTARY)
    rope, growth = rope_settings(config, {}), None
    if beta := rope.number(QUERY_GROWTH, 0):
        growth = QueryGrowth(beta=beta, period=rope.integer("original_max_position_embeddings"))
    rotary = read_rotary(config, config.integer("max_position_embeddings"), scales_queries=True)
    return llama_like(config, weights, rotary=rotary, windows=sliding_windows(config), query_growth=growth)
