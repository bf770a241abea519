"""One short file for each model that reads images, with the name of its PROCESSOR, and `describe`.

An image encoder's takes a config and its weights. A vision-language model's takes its decoder too.
"""

from graphbuilder.models.towers import clip, dinov2, gemma3, idefics3, llava, qwen3_5, siglip, vit

IMAGE_ENCODERS = {
    "clip": clip,
    "clip_vision_model": clip,
    "dinov2": dinov2,
    "siglip": siglip,
    "siglip_vision_model": siglip,
    "vit": vit,
}
VISION_LANGUAGE = {
    "gemma3": gemma3,
    "idefics3": idefics3,
    "llava": llava,
    "qwen3_5": qwen3_5,
    "qwen3_5_moe": qwen3_5,
    "smolvlm": idefics3,
}
