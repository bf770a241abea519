"""DINOv2: ViT for images of any size, with a learned scale on each part."""

from graphbuilder.checkpoint.config import Config
from graphbuilder.checkpoint.layouts import Renamer
from graphbuilder.models.towers.vit import NAMES, labels_of, vit_like, with_class_token
from graphbuilder.specs.images import ImagePooling, VisionSpec

PROCESSOR = "Bit"


def describe(config: Config, weights: Renamer) -> VisionSpec:
    weights.rename_all(NAMES | {r"\.lambda1$": "", r"\.weights_out\.": ".down_proj."})
    weights.drop("embeddings.mask_token")
    config.asked.update(
        ("layerscale_value", "apply_layernorm", "reshape_hidden_states", "stage_names", "drop_path_rate")
    )
    inner = int(config.integer("hidden_size", 768) * config.number("mlp_ratio", 4))
    head = ImagePooling(labels=len(labels_of(config)) or None, with_mean=True)
    config = config.with_defaults(patch_size=14).with_values(intermediate_size=inner)
    spec = with_class_token(
        vit_like(config, weights, resizes_table="cubic", layer_scale=True, head=head), weights
    )
    if not config.flag("use_swiglu_ffn", False):
        return spec
    inner = -(-(inner * 2 // 3) // 8) * 8
    for scope in (f"layers.{index}.mlp." for index in range(len(spec.layers))):
        weights.unstack(f"{scope}weights_in", [f"{scope}gate_proj", f"{scope}up_proj"], [inner] * 2)
    return spec.replace(mlp=spec.mlp.replace(inner_size=inner, activation="silu", gated=True))
