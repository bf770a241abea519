"""ViT, whose config every other tower extends."""

from typing import Any

from graphbuilder.checkpoint.config import Config
from graphbuilder.checkpoint.layouts import Renamer
from graphbuilder.specs.images import ImagePooling, VisionSpec
from graphbuilder.specs.layers import AttentionSpec, NormSpec
from graphbuilder.specs.models import MLPSpec

PROCESSOR = "ViT"
NAMES = {
    r"^(vit|dinov2)\.": "",
    r"^encoder\.layer\.": "layers.",
    r"^embeddings\.patch_embeddings\.projection": "patch_embedding",
    r"^embeddings\.position_embeddings": "embed_positions.weight",
    r"^embeddings\.cls_token": "class_token",
    r"\.attention\.attention\.(q|k|v)\w+": r".self_attn.\1_proj",
    r"\.attention\.output\.dense": ".self_attn.o_proj",
    r"\.attention\.": ".self_attn.",
    r"\.(intermediate\.dense|mlp\.fc1)": ".mlp.up_proj",
    r"\.(output\.dense|mlp\.fc2)": ".mlp.down_proj",
    r"\.(layernorm_before|norm1)\.": ".input_layernorm.",
    r"\.(layernorm_after|norm2)\.": ".post_attention_layernorm.",
    r"^layernorm\.": "norm.",
    r"^pooler\.dense": "pooler",
}


def describe(config: Config, weights: Renamer) -> VisionSpec:
    weights.rename_all(NAMES)
    weights.drop("embeddings.mask_token", "decoder.")
    config.require(pooler_act="tanh", pooler_output_size=config.integer("hidden_size", 768))
    head = ImagePooling(dense=weights.has("pooler"), labels=len(labels_of(config)) or None)
    config.asked.add("encoder_stride")
    return with_class_token(vit_like(config.with_defaults(layer_norm_eps=1e-12), weights, head=head), weights)


def vit_like(config: Config, weights: Renamer, **fields: Any) -> VisionSpec:
    hidden, patch = config.integer("hidden_size", 768), config.integer("patch_size", 16)
    config.require(num_channels=3)
    layer = AttentionSpec(
        hidden_size=hidden,
        heads=config.integer("num_attention_heads", 12),
        causal=False,
        qkv_bias=config.flag("qkv_bias", True),
        out_bias=True,
    )
    mlp = MLPSpec(
        hidden_size=hidden,
        inner_size=config.integer("intermediate_size", 3072),
        activation=config.activation("hidden_act", "gelu"),
        gated=False,
        bias=True,
    )
    weights.reshape("patch_embedding.weight", (hidden, 3, patch, patch), (hidden, 3 * patch * patch))
    return VisionSpec(
        family=config.typed("model_type", str, "vit"),
        hidden_size=hidden,
        image_size=config.integer("image_size", 224),
        patch_size=patch,
        norm=NormSpec(kind="layer", eps=config.number("layer_norm_eps", 1e-6)),
        mlp=mlp,
        layers=[layer for _ in config.with_defaults(num_hidden_layers=12).layers("num_hidden_layers")],
        **fields,
    )


def with_class_token(spec: VisionSpec, weights: Renamer) -> VisionSpec:
    """For a class token and a table that are stored with a batch axis."""
    table = spec.table_side**2 + 1, spec.hidden_size
    weights.reshape("class_token", (1, 1, spec.hidden_size), (spec.hidden_size,))
    weights.reshape("embed_positions.weight", (1, *table), table)
    return spec.replace(class_token=True)


def labels_of(config: Config) -> list[str]:
    """The names of a classifier's labels, or none if the model is no classifier."""
    if not any(
        str(name).endswith("ForImageClassification") for name in config.typed("architectures", list, [])
    ):
        return []
    names = config.typed("id2label", dict, {})
    return [
        str(names.get(str(i), f"LABEL_{i}")) for i in range(config.integer("num_labels", len(names) or 2))
    ]
