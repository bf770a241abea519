"""LLaVA: the states of one of the last layers of CLIP's or SigLIP's tower, through an MLP."""

from graphbuilder.checkpoint.config import Config
from graphbuilder.checkpoint.layouts import Renamer
from graphbuilder.models.towers import clip, siglip
from graphbuilder.specs.images import ImageInput, Projector, VisionSpec
from graphbuilder.specs.models import DecoderSpec
from graphbuilder.util.errors import SourceError

PROCESSOR = "CLIP"


def describe(config: Config, weights: Renamer, decoder: DecoderSpec) -> tuple[VisionSpec, ImageInput]:
    own = Config(config.typed("vision_config", dict))
    family = own.choice(
        "model_type", {"clip_vision_model": clip, "siglip_vision_model": siglip}, "clip_vision_model"
    )
    spec: VisionSpec = family.tower(own, weights)
    # The embeddings count as layer 0.
    kept = config.integer("vision_feature_layer", -2, least=-len(spec.layers)) % (len(spec.layers) + 1)
    keeps_first = config.choice("vision_feature_select_strategy", {"default": False, "full": True}, "default")
    if not (keeps_first or spec.class_token):
        raise SourceError("a tower without a class token needs the vision_feature_select_strategy 'full'")
    unread = ("norm.", "head.", *(f"layers.{index}." for index in range(kept, len(spec.layers))))
    weights.weights = {
        name: weight for name, weight in weights.weights.items() if not name.startswith(unread)
    }
    for index in range(2):
        weights.move(f"multi_modal_projector.linear_{index + 1}", f"projector.{index}")
    projector = Projector(
        sizes=[decoder.hidden_size] * 2,
        activation=config.activation("projector_hidden_act", "gelu"),
        bias=config.flag("multimodal_projector_bias", True),
        keeps_class_token=keeps_first and spec.class_token,
    )
    token = config.integer("image_token_id", config.integer("image_token_index", 32000, least=0), least=0)
    images = ImageInput(
        stride=spec.patch_size, token=token, placeholder=token, has_class_token=projector.keeps_class_token
    )
    return spec.replace(layers=spec.layers[:kept], final_norm=False, head=projector), images
