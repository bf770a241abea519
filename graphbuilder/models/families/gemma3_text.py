"""Gemma 3: Gemma 2 with a norm on each head of Q and K, and another rotary on the layers with a window."""

from graphbuilder.checkpoint.config import Config
from graphbuilder.checkpoint.layouts import Renamer
from graphbuilder.checkpoint.rotary import read_rotary
from graphbuilder.models.families.gemma2 import gemma_like
from graphbuilder.specs.layers import RotarySpec
from graphbuilder.specs.models import DecoderSpec
from graphbuilder.util.errors import SourceError

PREFIX = "model."
MAY_OVERFLOW_FP16 = True


def describe(config: Config, weights: Renamer) -> DecoderSpec:
    config = config.with_defaults(max_position_embeddings=131072)
    by_type = Config(config.typed("rope_parameters", dict, {}))
    if by_type.values.keys() - {"full_attention", "sliding_attention"}:
        raise SourceError("rope_parameters must be given for full_attention and for sliding_attention")

    def rotary(kind: str, theta_key: str, usual_theta: float, scaling: object = None) -> RotarySpec:
        old = {"rope_theta": config.get(theta_key), "rope_scaling": scaling}
        settings = Config(
            {"rope_parameters": by_type.values.get(kind), "default_rope_theta": usual_theta, **old}
        )
        return read_rotary(settings, config.integer("max_position_embeddings"))

    full = rotary("full_attention", "rope_theta", 1e6, config.get("rope_scaling"))
    local = rotary("sliding_attention", "rope_local_base_freq", 1e4)
    period, eps = config.integer("sliding_window_pattern", 6), config.number("rms_norm_eps", 1e-6)
    spec = gemma_like(config, weights, period=period, rotary=full, qk_norm=True, qk_norm_eps=eps)
    return spec.replace(
        layers=[layer.replace(rotary=local) if layer.window else layer for layer in spec.attention]
    )
