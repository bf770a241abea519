"""Gemma 3: SigLIP's tower, averaged down to tokens that see each other both ways."""

import math

import numpy as np

from graphbuilder.checkpoint.config import Config
from graphbuilder.checkpoint.layouts import Renamer
from graphbuilder.models.towers import siglip
from graphbuilder.specs.images import ImageInput, Projector, VisionSpec
from graphbuilder.specs.layers import NormSpec
from graphbuilder.specs.models import DecoderSpec

PROCESSOR = "Gemma3"


def describe(config: Config, weights: Renamer, decoder: DecoderSpec) -> tuple[VisionSpec, ImageInput]:
    spec = siglip.tower(Config(config.typed("vision_config", dict, {})), weights)
    weights.drop("head.")
    weights.rename("multi_modal_projector.mm_soft_emb_norm.weight", "projector.norm.weight")
    weights.rename("multi_modal_projector.mm_input_projection_weight", "projector.0.weight")
    shape = (spec.hidden_size,)
    weights.reshape("projector.norm.weight", shape, shape, lambda gains: gains + np.float32(1))
    weights.transpose("projector.0")
    merge = spec.table_side // math.isqrt(config.integer("mm_tokens_per_image", 256))
    projector = Projector(
        sizes=[decoder.hidden_size], merge=merge, averages=True, norm=NormSpec(eps=spec.norm.eps)
    )

    def token(name: str, usual: int) -> int:
        return config.integer(
            f"{name}_token_id", config.integer(f"{name}_token_index", usual, least=0), least=0
        )

    images = ImageInput(
        stride=spec.patch_size * merge,
        token=token("image", 262144),
        placeholder=token("boi", 255999),
        end=token("eoi", 256000),
        style="framed",
        is_two_way=True,
    )
    return spec.replace(head=projector), images
