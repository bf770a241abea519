"""Finds the language model inside whatever wrapped it: a trainer, a compiler, or a multimodal model."""

import re
from collections.abc import Iterable, Mapping
from typing import Any

from graphbuilder.checkpoint.config import Config
from graphbuilder.core.weights import Weight
from graphbuilder.util.errors import SourceError

# What torch.compile, DDP, FSDP, PEFT and TRL put into names.
_WRAPPERS = re.compile(
    r"^((module|_orig_mod|base_model\.model|pretrained_model)\.)+"
    r"|\b(_orig_mod|_(fsdp|checkpoint)_wrapped_module)\."
)
_TEXT_MODEL = re.compile(r"^(model\.)?(language_model|text_model)\.(model\.)?")
_TRAINING_HEADS = re.compile(r"^(model\.)?(v_head|value_head|medusa_head|mtp|mtp_layers)\.")
_SENSES = (
    r"(vision_tower|vision_model|visual|multi_modal_projector|connector|image_newline|patch_merge_mlp"
    r"|audio_tower|embed_vision|embed_audio)\b"
)
# Releases of transformers differ in these prefixes.
_BEFORE_A_SENSE = re.compile(rf"^model\.(?={_SENSES})|(?<=vision_tower\.)vision_model\.")
# The multimodal models that compute on text exactly what their text model does, and that model's usual type.
_MULTIMODAL = {
    "gemma3": "gemma3_text",
    "gemma4": "gemma4_text",
    "idefics3": "llama",
    "internvl": "qwen2",
    "llava": "llama",
    "llava_next": "llama",
    "llava_onevision": "qwen2",
    "minimax_m3_vl": "minimax_m3_vl_text",
    "mistral3": "mistral",
    "qwen2_5_vl": "qwen2",
    "qwen2_vl": "qwen2",
    "qwen3_5": "qwen3_5_text",
    "qwen3_5_moe": "qwen3_5_moe_text",
    "qwen3_vl": "qwen3",
    "qwen4": "qwen4_text",
    "qwen4_moe": "qwen4_moe_text",
    "smolvlm": "llama",
}
# A nested config leaves out the sizes that are its type's defaults.
_SIZES = ("vocab_size", "hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads")
_USUAL_SIZES = {
    "gemma3_text": (262208, 2304, 9216, 26, 8),
    "llama": (32000, 4096, 11008, 32, 32),
    "mistral": (32000, 4096, 14336, 32, 32),
}


def text_config(config: Mapping[str, Any]) -> dict[str, Any]:
    outer = Config(config)
    if (wrapper := outer.typed("model_type", str, "")) not in _MULTIMODAL:
        return dict(config)
    inner = Config(outer.typed("text_config", dict, dict(config)))
    kind = inner.typed("model_type", str, wrapper)
    kind = _MULTIMODAL[wrapper] if kind in (wrapper, f"{wrapper}_text") else kind
    inherited = {
        key: config[key]
        for key in ("bos_token_id", "eos_token_id", "pad_token_id", "quantization_config")
        if outer.has(key)
    }
    values = dict(zip(_SIZES, _USUAL_SIZES.get(kind, ()), strict=False)) | dict(inner.values) | inherited
    if outer.flag("tie_word_embeddings", False):
        values["tie_word_embeddings"] = True
    # On text, all three axes of Qwen's multimodal rotary have the same position.
    for key in filter(inner.has, ("rope_scaling", "rope_parameters")):
        values[key] = {
            name: "default" if value == "mrope" else value for name, value in inner.typed(key, dict).items()
        }
    return values | {"model_type": kind}


def plain_name(name: str) -> str:
    """As the language model alone would have saved it."""
    name = _BEFORE_A_SENSE.sub("", _WRAPPERS.sub("", name))
    return _TEXT_MODEL.sub("model.", name).replace("model.lm_head.", "lm_head.")


def unwrapped(weights: Mapping[str, Weight], notes: list[str]) -> dict[str, Weight]:
    renamed = {plain_name(name): weight for name, weight in weights.items()}
    if len(renamed) < len(weights):
        raise SourceError("some weights are there twice, with and without a wrapper's prefix")
    note_left_out(filter(_TRAINING_HEADS.match, renamed), "serve only training", notes)
    return {name: weight for name, weight in renamed.items() if not _TRAINING_HEADS.match(name)}


def parted(weights: Mapping[str, Weight]) -> tuple[dict[str, Weight], dict[str, Weight]]:
    """A model's own weights, and those with which it reads images or sound."""
    senses = {name: weight for name, weight in weights.items() if re.match(_SENSES, name)}
    return {name: weight for name, weight in weights.items() if name not in senses}, senses


def note_left_out(names: Iterable[str], what: str, notes: list[str]) -> None:
    if listed := list(names):
        notes.append(f"{len(listed)} weights that {what} were left out, such as {listed[0]!r:.100}")
