"""Rotary settings from a config of transformers 4 (`rope_scaling`) or 5 (`rope_parameters`)."""

import math
from collections.abc import Mapping
from typing import Any

from graphbuilder.checkpoint.config import Config
from graphbuilder.checkpoint.keys import Keys
from graphbuilder.specs.layers import (
    LinearScaling,
    Llama3Scaling,
    LongRopeScaling,
    ProportionalScaling,
    RotarySpec,
    Scaling,
    YarnScaling,
)
from graphbuilder.util.errors import SourceError

_ORIGINAL = "original_max_position_embeddings"
QUERY_GROWTH = "llama_4_scaling_beta"
# On text, the sections of a multimodal rotary all have one position.
_KEYS = Keys(
    honoured=f"""
        rope_type rope_theta partial_rotary_factor factor {_ORIGINAL} low_freq_factor high_freq_factor
        attention_factor attn_factor apply_yarn_scaling beta_fast beta_slow mscale mscale_all_dim truncate
        short_factor short_mscale long_factor long_mscale extrapolation_factor {QUERY_GROWTH}
    """,
    harmless="""
        mrope_section mrope_interleaved interleaved max_position_embeddings finetuned
    """,
)


def read_rotary(
    config: Config,
    length: int,
    *,
    interleaved: bool = False,
    renamed: dict[str, str] | None = None,
    scales_queries: bool = False,
) -> RotarySpec:
    """`length` is the model's context. `renamed` maps a family's own names for kinds of scaling."""
    rope = rope_settings(config, renamed or {})
    if not scales_queries:
        rope.refuse(QUERY_GROWTH)
    original = config.integer(_ORIGINAL, rope.integer(_ORIGINAL, length))
    scaling = _scaling(rope.typed("rope_type", str, "default"), rope, original, length)
    fraction = rope.number("partial_rotary_factor", config.number("default_partial_rotary_factor", 1.0))
    return RotarySpec(
        fraction=1 if isinstance(scaling, ProportionalScaling) else fraction,
        interleaved=interleaved,
        theta=rope.number("rope_theta", config.number("default_rope_theta", 10000.0)),
        scaling=scaling,
    )


def read_rotary_of_type(config: Config, layer_type: str, length: int, usual: Mapping[str, Any]) -> RotarySpec:
    """The rotary of one type of layer, where each has its own.

    `usual` are its settings if none are stated.
    """
    by_type = config.typed("rope_parameters", dict, {})
    if by_type.keys() - {"full_attention", "sliding_attention"}:
        raise SourceError("rope_parameters must be given for full_attention and for sliding_attention")
    stated = {
        "rope_parameters": by_type.get(layer_type) or dict(usual),
        "default_rope_theta": usual["rope_theta"],
    }
    return read_rotary(Config(stated), length)


def rope_settings(config: Config, renamed: Mapping[str, str]) -> Config:
    """The old keys and the new ones as one table. What is stated twice must agree.

    A type of "default" yields to any other: that is a scaling added to a config which had none.
    """
    places = {key: config.typed(key, dict, {}) for key in ("rope_parameters", "rope_scaling")}
    places["the top level"] = {
        key: config.values[key] for key in filter(config.has, ("rope_theta", "partial_rotary_factor"))
    }
    settings: dict[str, Any] = {}
    for place, stated in places.items():
        for key, value in stated.items():
            if isinstance(value, dict):
                raise SourceError("rope_parameters that differ by layer type are not supported")
            if key in ("type", "rope_type"):
                key, value = "rope_type", None if value == "default" else renamed.get(str(value), value)
            if value is not None and settings.setdefault(key, value) != value:
                raise SourceError(
                    f"{key} is both {settings[key]!r:.40} and, in {place}, {value!r:.40}; remove one"
                )
    if unknown := settings.keys() - _KEYS.listed:
        raise SourceError(f"the rotary setting {min(unknown)!r:.60} is not supported")
    if "factor" in settings and "rope_type" not in settings:
        raise SourceError("the rotary scaling has a factor but no type")
    return Config(settings)


def _scaling(kind: str, rope: Config, original: int, length: int) -> Scaling | None:
    match kind:
        case "default":
            return None
        case "linear":
            return LinearScaling(factor=rope.number("factor"))
        case "proportional":
            return ProportionalScaling(
                share=rope.number("partial_rotary_factor", 1), factor=rope.number("factor", 1)
            )
        case "llama3":
            factors = {key: rope.number(key) for key in ("factor", "low_freq_factor", "high_freq_factor")}
            return Llama3Scaling(**factors, original_length=original)
        case "yarn":
            return _yarn(rope, original, rope.number("factor", length / original))
        case "longrope":
            stretch = max(rope.number("factor", length / original), 1)
            usual = math.sqrt(1 + math.log(stretch) / math.log(max(original, 2)))
            return LongRopeScaling(
                short_factor=rope.typed("short_factor", list),
                original_length=original,
                attention_factor=rope.number("attention_factor", rope.number("short_mscale", usual)),
                long_factor=rope.typed("long_factor", list, []) or None,
                long_attention_factor=rope.number("attention_factor", rope.number("long_mscale", usual)),
            )
        case "dynamic":
            raise SourceError(
                "the rotary scaling 'dynamic' changes its frequencies as the sequence grows, "
                "which a KV cache cannot follow"
            )
    raise SourceError(
        f"the rotary scaling '{kind}' is not one of linear, proportional, llama3, yarn, longrope"
    )


def _yarn(rope: Config, original: int, factor: float) -> YarnScaling:
    def magnitude(weight: float) -> float:
        return 1 + 0.1 * weight * math.log(max(factor, 1))

    above, below = rope.number("mscale", 0), rope.number("mscale_all_dim", 0)
    usual = magnitude(above) / magnitude(below) if above and below else magnitude(1)
    # These three keys are vLLM's. transformers ignores them, and so misreads the checkpoints that have them.
    rope.require(extrapolation_factor=1)
    usual = (usual if rope.flag("apply_yarn_scaling", True) else 1) * rope.number("attn_factor", 1)
    return YarnScaling(
        factor=factor,
        original_length=original,
        attention_factor=rope.number("attention_factor", usual),
        beta_fast=rope.number("beta_fast", 0) or 32,
        beta_slow=rope.number("beta_slow", 0) or 1,
        truncate=rope.flag("truncate", True),
    )
