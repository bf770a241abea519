"""Qwen3.5: a tower for pictures of any size, whose tokens have rotary positions by row and column."""

import math

from graphbuilder.checkpoint.config import Config
from graphbuilder.checkpoint.layouts import Renamer
from graphbuilder.checkpoint.rotary import rope_settings
from graphbuilder.models.towers.vit import vit_like
from graphbuilder.specs.images import ImageInput, Projector, VisionSpec
from graphbuilder.specs.models import DecoderSpec

PROCESSOR = "Qwen2VL"
_NAMES = {
    r"^visual\.": "",
    r"^blocks\.": "layers.",
    r"^patch_embed\.proj": "frames",
    r"^pos_embed": "embed_positions",
    r"^merger\.linear_fc1": "projector.0",
    r"^merger\.linear_fc2": "projector.1",
    r"^merger\.": "projector.",
    r"\.attn\.proj": ".self_attn.o_proj",
    r"\.linear_fc1": ".up_proj",
    r"\.linear_fc2": ".down_proj",
    r"\.norm1": ".input_layernorm",
    r"\.norm2": ".post_attention_layernorm",
}


def describe(config: Config, weights: Renamer, decoder: DecoderSpec) -> tuple[VisionSpec, ImageInput]:
    own = Config(config.typed("vision_config", dict, {}))
    own.require(in_channels=3, deepstack_visual_indexes=[])
    hidden, patch = own.integer("hidden_size", 1152), own.integer("patch_size", 16)
    sizes = {
        "hidden_size": hidden,
        "image_size": patch * math.isqrt(own.integer("num_position_embeddings", 2304)),
    }
    sizes |= {
        "num_hidden_layers": own.integer("depth", 27),
        "num_attention_heads": own.integer("num_heads", 16),
    }
    theta = Config(own.typed("rope_parameters", dict, {})).number("rope_theta", 10000)
    weights.rename_all(_NAMES)
    # A picture is given as several equal frames, so their kernels add up.
    stored = hidden, 3, own.integer("temporal_patch_size", 2), patch, patch
    weights.reshape("frames.weight", stored, (hidden, 3, patch, patch), lambda kernels: kernels.sum(axis=2))
    weights.move("frames", "patch_embedding")
    own = own.with_defaults(intermediate_size=4304, hidden_act="gelu_pytorch_tanh").with_values(**sizes)
    spec = vit_like(own, weights, resizes_table="linear", final_norm=False, rotary_theta=theta)
    for index, layer in enumerate(spec.layers):
        weights.unstack_qkv(f"layers.{index}.attn.qkv", f"layers.{index}.self_attn.", layer, per_head=False)
    merge, token = own.integer("spatial_merge_size", 2), config.integer("image_token_id", 248056, least=0)
    projector = Projector(
        sizes=[hidden * merge**2, decoder.hidden_size], merge=merge, norm=spec.norm, bias=True
    )
    images = ImageInput(
        stride=patch * merge, token=token, placeholder=token, rotary_axes=_axes(config, decoder)
    )
    return spec.replace(head=projector), images


def _axes(config: Config, decoder: DecoderSpec) -> list[int]:
    """Time, row and column take the pairs in turn, and time takes those that the others have no need of."""
    layer, rope = decoder.attention[0], rope_settings(Config(config.typed("text_config", dict, {})), {})
    assert layer.rotary is not None
    rope.require(mrope_interleaved=True)
    sections = Config(dict(zip("012", rope.typed("mrope_section", list, [11, 11, 10]), strict=False)))
    pairs = range(layer.rotary.size(layer.head_dim) // 2)
    return [pair % 3 if pair // 3 < sections.integer(str(pair % 3), least=0) else 0 for pair in pairs]
