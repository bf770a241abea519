"""SigLIP's tower: ViT without a class token, pooled by attention."""

from graphbuilder.checkpoint.config import Config
from graphbuilder.checkpoint.layouts import Renamer
from graphbuilder.models.towers.clip import NAMES, without_text
from graphbuilder.models.towers.vit import vit_like
from graphbuilder.specs.images import ImagePooling, VisionSpec

PROCESSOR = "Siglip"


def describe(config: Config, weights: Renamer) -> VisionSpec:
    spec = tower(config := without_text(config, weights), weights)
    if not config.flag("vision_use_head", True):
        return spec
    weights.rename_all({r"^head\.attention\.in_proj_": "head.qkv.", r"^head\.attention\.": "head."})
    weights.unstack("head.qkv", [f"head.{name}_proj" for name in "qkv"], [spec.hidden_size] * 3)
    weights.reshape("head.probe", (1, 1, spec.hidden_size), (spec.hidden_size,))
    return spec.replace(head=ImagePooling(attention=True))


def tower(config: Config, weights: Renamer) -> VisionSpec:
    weights.rename_all(NAMES)
    return vit_like(config.with_defaults(hidden_act="gelu_pytorch_tanh"), weights)
