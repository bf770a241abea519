"""Tiny checkpoints that read pictures, with transformers' own processors, and pictures to show them."""

import base64
import functools
import io
import json
import shutil
from pathlib import Path

import numpy as np
import tokenizers
import torch
import transformers
from PIL import Image, ImageDraw

from tests.support import tiny
from tests.support.files import download

SMOLVLM = "HuggingFaceTB/SmolVLM-256M-Instruct"

_TOWER = {"hidden_size": 48, "num_attention_heads": 6, "num_hidden_layers": 2, "image_size": 24}
_VIT = _TOWER | {"intermediate_size": 88, "patch_size": 4}
_LABELS = {"id2label": {"0": "cat", "1": "dog", "2": "fox"}}
_SQUARE, _CROP = {"height": 24, "width": 24}, {"size": {"shortest_edge": 27}, "crop_size": 24}
# A model's type, its class, its config, its image processor, and that processor's settings.
ENCODERS = {
    "vit": ("vit", "AutoModel", _VIT, "ViT", {"size": _SQUARE}),
    "vit-classifier": ("vit", "AutoModelForImageClassification", _VIT | _LABELS, "ViT", {"size": _SQUARE}),
    "dinov2": ("dinov2", "AutoModel", _TOWER | {"patch_size": 4}, "Bit", _CROP | {"crop_size": 18}),
    "dinov2-classifier": (
        "dinov2",
        "AutoModelForImageClassification",
        _TOWER | _LABELS | {"patch_size": 4, "use_swiglu_ffn": True},
        "Bit",
        _CROP,
    ),
    "clip": ("clip_vision_model", "AutoModel", _VIT, "CLIP", _CROP),
    "siglip": ("siglip_vision_model", "AutoModel", _VIT, "Siglip", {"size": _SQUARE}),
}

IMAGE, START, END = 100, 99, 98
_ROWS = [f"<row_{row}_col_{column}>" for row in range(1, 4) for column in range(1, 4)]
_TILED = ["<end_of_utterance>", *_ROWS, "<global-img>", "<fake_token_around_image>", "<image>"]
_CLIP = {"model_type": "clip_vision_model", "num_hidden_layers": 3}
_QWEN_TOWER = {"depth": 2, "hidden_size": 48, "num_heads": 3, "intermediate_size": 88, "patch_size": 4}
_QWEN_ROTARY = {"rope_type": "default", "partial_rotary_factor": 0.5, "mrope_section": [3, 3, 2]}


def _text(name, **changes):
    kind, config = tiny.CONFIGS[name]
    return {"model_type": kind} | config | changes


# A model's config, its last tokens, what its template writes for a picture, and its image processor.
VISION_LANGUAGE = {
    "idefics3": (
        {"text_config": _text("llama"), "vision_config": _VIT, "scale_factor": 3, "pad_token_id": None},
        _TILED,
        "<image>",
        ("Idefics3", {"size": {"longest_edge": 64}, "max_image_size": {"longest_edge": 24}}),
    ),
    "gemma3": (
        {
            "text_config": _text("gemma3_text", final_logit_softcapping=None),
            "vision_config": _VIT,
            "mm_tokens_per_image": 9,
        }
        | {"boi_token_index": START, "eoi_token_index": END},
        ["<end>", "<start>", "<image>"],
        "<start>",
        ("Gemma3", {"size": _SQUARE}),
    ),
    "llava": (
        {"text_config": _text("mistral"), "vision_config": _VIT | _CLIP},
        ["<image>"],
        "<image>",
        ("Llava", _CROP | {"do_pad": True}),
    ),
    "qwen3_5": (
        {
            "text_config": _text("qwen3_5_text", rope_parameters=_QWEN_ROTARY | {"rope_theta": 50.0}),
            "vision_config": _QWEN_TOWER | {"out_hidden_size": 72, "num_position_embeddings": 36},
            "vision_start_token_id": START,
            "vision_end_token_id": END,
            "video_token_id": END - 1,
        },
        ["<|video_pad|>", "<|vision_end|>", "<|vision_start|>", "<|image_pad|>"],
        "<|vision_start|><|image_pad|><|vision_end|>",
        ("Qwen2VL", {"patch_size": 4, "size": {"shortest_edge": 256, "longest_edge": 2304}}),
    ),
}
NAMES = [*ENCODERS, *VISION_LANGUAGE]


def _image_processor(kind, settings):
    return getattr(transformers, f"{kind}ImageProcessorPil")(**settings)


def _tokenizer(last):
    """Of the words w0, w1, and so on, a line's end, and the `last` tokens."""
    words = [*(f"w{i}" for i in range(tiny.VOCAB - len(last) - 1)), "\n", *last]
    inner = tokenizers.Tokenizer(tokenizers.models.WordLevel(dict(map(reversed, enumerate(words))), "w0"))
    splits = (
        tokenizers.pre_tokenizers.Split(" ", "removed"),
        tokenizers.pre_tokenizers.Split("\n", "isolated"),
    )
    inner.pre_tokenizer = tokenizers.pre_tokenizers.Sequence(list(splits))
    inner.add_special_tokens(last)
    named = {"image_token": last[-1]}
    named |= {"boi_token": "<start>", "eoi_token": "<end>"} if "<start>" in last else {}
    return transformers.PreTrainedTokenizerFast(tokenizer_object=inner, extra_special_tokens=named)


class _QwenProcessor(transformers.Qwen3VLProcessor):
    """Its video processor would need torchvision."""

    def __init__(self, image_processor=None, tokenizer=None, chat_template=None):
        super().__init__(image_processor, tokenizer, None, chat_template=chat_template)

    def check_argument_for_proper_class(self, *_):
        pass


@functools.cache
def processor(name):
    if name in ENCODERS:
        return _image_processor(*ENCODERS[name][3:])
    _, last, placeholder, settings = VISION_LANGUAGE[name]
    template = (
        "{% for m in messages %}{{ 'w2' if m.role == 'user' else 'w3' }} {% for part in m.content %}"
        "{{ part.text if part.type == 'text' else '" + placeholder + "' }} {% endfor %}{% endfor %}w3"
    )
    kind, options = {
        "idefics3": (transformers.Idefics3Processor, {"image_seq_len": 4}),
        "gemma3": (transformers.Gemma3Processor, {"image_seq_length": 9}),
        "llava": (transformers.LlavaProcessor, {"patch_size": 4}),
        "qwen3_5": (_QwenProcessor, {}),
    }[name]
    return kind(_image_processor(*settings), _tokenizer(last), chat_template=template, **options)


def oracle(name):
    if name in ENCODERS:
        kind, auto_class, config = ENCODERS[name][:3]
    else:
        kind, auto_class = name, "AutoModelForImageTextToText"
        config = VISION_LANGUAGE[name][0] | {"image_token_id": IMAGE}
    model = tiny.make_model(kind, auto_class, **json.loads(json.dumps(config)))
    with torch.no_grad():
        for key, parameter in model.named_parameters():
            if parameter.ndim > 3:
                parameter.normal_(0, parameter[0].numel() ** -0.5)
            elif parameter.ndim == 1 and ("vision_tower" in key or "visual" in key) and "bias" not in key:
                parameter.normal_(1, 0.2)
    return model


def picture(width, height, seed=0):
    """Patches of colour, which every way to resize changes in another way."""
    colours = np.random.default_rng([width, height, seed]).integers(0, 256, (5, 7, 3), np.uint8)
    return Image.fromarray(colours).resize((width, height), Image.Resampling.NEAREST)


def sign(text, width, height):
    image = Image.new("RGB", (width, height), "red")
    ImageDraw.Draw(image).text((width / 2, height / 2), text, anchor="mm", font_size=min(width / 4, height))
    return image


def smolvlm_with_few_tiles(folder):
    """SmolVLM, with a processor that makes up to 5 tiles of a picture, not 17."""
    shutil.copytree(download(SMOLVLM), folder, copy_function=lambda old, new: Path(new).symlink_to(old))
    settings = json.loads((path := folder / "preprocessor_config.json").read_text())
    path.unlink()
    path.write_text(json.dumps(settings | {"size": {"longest_edge": 1024}}))
    return folder


def saved(image, kind="PNG", **options):
    image.save(file := io.BytesIO(), kind, **options)
    return file.getvalue()


def data_url(image):
    return f"data:image/png;base64,{base64.b64encode(saved(image)).decode()}"


def turn(*parts, role="user"):
    """A message of texts and pictures."""
    content = [
        {"type": "text", "text": x} if isinstance(x, str) else {"type": "image", "image": x} for x in parts
    ]
    return {"role": role, "content": content}


def inputs_for(processor, messages):
    return processor.apply_chat_template(
        messages, add_generation_prompt=True, tokenize=True, return_dict=True, return_tensors="pt"
    )


def answer(oracle, processor, messages, count):
    """transformers' prompt, its `count` greedy tokens, and the log probabilities at each of those."""
    inputs = inputs_for(processor, messages)
    options = {"do_sample": False, "output_logits": True, "return_dict_in_generate": True}
    result, prompt = (
        oracle.generate(**inputs, max_new_tokens=count, **options),
        inputs["input_ids"][0].tolist(),
    )
    logprobs = torch.cat(result.logits).log_softmax(-1).numpy()
    return prompt, result.sequences[0, len(prompt) :].tolist(), logprobs
