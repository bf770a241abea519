"""Idefics3 and SmolVLM: SigLIP's tower on each tile of a picture, with neighbouring patches joined."""

from graphbuilder.checkpoint.config import Config
from graphbuilder.checkpoint.layouts import Renamer
from graphbuilder.models.towers import siglip
from graphbuilder.specs.images import ImageInput, Projector, VisionSpec
from graphbuilder.specs.models import DecoderSpec

PROCESSOR = "Idefics3"


def describe(config: Config, weights: Renamer, decoder: DecoderSpec) -> tuple[VisionSpec, ImageInput]:
    own = Config(config.typed("vision_config", dict, {}))
    spec = siglip.tower(own.with_defaults(hidden_size=1152, num_attention_heads=16, patch_size=32), weights)
    weights.move("connector.modality_projection.proj", "projector.0")
    projector = Projector(sizes=[decoder.hidden_size], merge=config.integer("scale_factor", 2))
    token = config.integer("image_token_id", 128257, least=0)
    images = ImageInput(
        stride=spec.patch_size * projector.merge, token=token, placeholder=token, style="tiles"
    )
    return spec.replace(head=projector), images
