"""Reads how a checkpoint's image processor prepares a picture."""

import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from graphbuilder.checkpoint.config import Config
from graphbuilder.checkpoint.documents import read_document, within
from graphbuilder.specs.images import Preprocessing
from graphbuilder.util.errors import SourceError

# The first holds the second as its `image_processor`, from transformers 5 on.
PROCESSOR_FILES = ("processor_config.json", "preprocessor_config.json")
_LANCZOS, _BILINEAR, _BICUBIC = 1, 2, 3
_PLAIN = {"image_mean": 0.5, "image_std": 0.5, "size": 224, "resample": _BILINEAR}
_CLIP_COLOURS = {
    "image_mean": [0.48145466, 0.4578275, 0.40821073],
    "image_std": [0.26862954, 0.26130258, 0.27577711],
}
_CLIP = _CLIP_COLOURS | {"size": 224, "resample": _BICUBIC, "do_center_crop": True, "crop_size": 224}
_TILED = _PLAIN | {
    "size": {"longest_edge": 1456},
    "max_image_size": {"longest_edge": 364},
    "resample": _LANCZOS,
}
_BY_AREA = _CLIP_COLOURS | {"size": {"shortest_edge": 3136, "longest_edge": 1003520}, "resample": _BICUBIC}
# What each of transformers' processors takes for a key that is left out.
_USUAL: dict[str, dict[str, Any]] = {
    "Bit": _CLIP,
    "CLIP": _CLIP,
    "Gemma3": _PLAIN,
    "Idefics3": _TILED,
    "Llava": _CLIP,
    "Qwen2VL": _BY_AREA,
    "Siglip": _PLAIN | {"resample": _BICUBIC},
    "SmolVLM": _TILED,
    "ViT": _PLAIN,
}


def read_preprocessing(folders: Sequence[Path], usual_kind: str) -> Preprocessing | None:
    """The settings in the last of these folders that has any."""
    for path in (folder / name for folder in reversed(folders) for name in PROCESSOR_FILES):
        stated = read_document(path) if path.is_file() else None
        if stated is not None and (
            path.name != PROCESSOR_FILES[0] or (stated := stated.get("image_processor"))
        ):
            with within(path):
                return _preprocessing(
                    Config(Config({"settings": stated}).typed("settings", dict)), usual_kind
                )
    return None


def _preprocessing(stated: Config, usual_kind: str) -> Preprocessing:
    name = stated.typed("image_processor_type", str, stated.typed("feature_extractor_type", str, usual_kind))
    if (kind := re.sub("(ImageProcessor|FeatureExtractor).*", "", name)) not in _USUAL:
        raise SourceError(f"the image processor {name!r:.60} is not one of {', '.join(_USUAL)}")
    usual = _USUAL[kind]
    config = Config(usual | {key: value for key, value in stated.values.items() if value is not None})
    config.require(do_resize=True, do_pan_and_scan=False)
    colours = {"mean": _by_channel(config, "image_mean"), "std": _by_channel(config, "image_std")}
    return Preprocessing(
        resample=config.integer("resample", least=0),
        crop=_size(config, "crop_size") if config.flag("do_center_crop", False) else None,
        pads_to_square=kind == "Llava" and config.flag("do_pad", False),
        scale=config.number("rescale_factor", 1 / 255) if config.flag("do_rescale", True) else 1,
        **(colours if config.flag("do_normalize", True) else {}),
        **_resizing(config, usual),
    )


def _resizing(config: Config, usual: dict[str, Any]) -> dict[str, Any]:
    if usual is _CLIP and isinstance(config.get("size"), int):
        return {"shortest_edge": config.integer("size")}
    size = Config(config.values["size"] if isinstance(config.get("size"), dict) else {})
    if usual is _BY_AREA:
        ends = (("min_pixels", "shortest_edge"), ("max_pixels", "longest_edge"))
        pixels = [
            config.integer(old, size.integer(new, size.integer(old, usual["size"][new]))) for old, new in ends
        ]
        return {
            "multiple": config.integer("patch_size", 14) * config.integer("merge_size", 2),
            "pixels": pixels,
        }
    if usual is _TILED:
        tile = Config(config.typed("max_image_size", dict)).integer("longest_edge")
        splits = config.flag("do_image_splitting", True)
        return {"longest_edge": size.integer("longest_edge"), "tile": tile, "splits": splits}
    size.refuse("longest_edge")
    return (
        {"shortest_edge": size.integer("shortest_edge")}
        if size.has("shortest_edge")
        else {"size": _size(config, "size")}
    )


def _size(config: Config, key: str) -> tuple[int, int]:
    if not isinstance(given := config.get(key), dict):
        return config.integer(key), config.integer(key)
    return Config(given).integer("height"), Config(given).integer("width")


def _by_channel(config: Config, key: str) -> list[float]:
    return config.typed(key, list) if isinstance(config.get(key), list) else [config.number(key)] * 3
