"""CLIP's tower: ViT with a norm on the embeddings, and a last one on the class token alone."""

from graphbuilder.checkpoint.config import Config
from graphbuilder.checkpoint.layouts import Renamer
from graphbuilder.checkpoint.wrappers import note_left_out
from graphbuilder.models.towers.vit import vit_like
from graphbuilder.specs.images import ImagePooling, VisionSpec

PROCESSOR = "CLIP"
NAMES = {
    r"^(vision_tower|vision_model)\.": "",
    r"^(encoder|embeddings)\.": "",
    r"^position_embedding": "embed_positions",
    r"^class_embedding": "class_token",
    r"^pre_layrnorm": "embedding_norm",
    r"^post_layernorm": "norm",
    r"\.out_proj": ".o_proj",
    r"\.fc1": ".up_proj",
    r"\.fc2": ".down_proj",
    r"\.layer_norm1": ".input_layernorm",
    r"\.layer_norm2": ".post_attention_layernorm",
}


def describe(config: Config, weights: Renamer) -> VisionSpec:
    spec, size = tower(without_text(config, weights), weights), config.integer("projection_dim", 512)
    weights.move("visual_projection", "projection")
    projects = weights.has("projection") if weights.weights else config.has("vision_config")
    return spec.replace(head=ImagePooling(norm=True, projection=size if projects else None))


def tower(config: Config, weights: Renamer) -> VisionSpec:
    weights.rename_all(NAMES)
    weights.weights.pop("position_ids", None)
    config = config.with_defaults(patch_size=32, hidden_act="quick_gelu", layer_norm_eps=1e-5)
    return vit_like(
        config, weights, class_token=True, patch_bias=False, embedding_norm=True, final_norm=False
    )


def without_text(config: Config, weights: Renamer) -> Config:
    """The tower's own config, in a model that may also embed text."""
    of_text = [name for name in weights.weights if name.startswith(("model.", "text_projection", "logit_"))]
    note_left_out(of_text, "embed text", weights.notes)
    weights.weights = {name: weight for name, weight in weights.weights.items() if name not in of_text}
    if not config.has("vision_config"):
        return config
    config.asked.update(config.values)
    return Config({**config.typed("vision_config", dict), "model_type": config.typed("model_type", str)})
