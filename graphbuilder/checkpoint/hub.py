"""Checkpoints from the Hugging Face hub."""

import re
import sys
from contextlib import nullcontext
from pathlib import Path

from graphbuilder.core.errors import SourceError
from graphbuilder.core.source import TEXT_FILES

_SETTINGS = ["config.json", "generation_config.json", *TEXT_FILES]
_SETTINGS += [
    "modules.json",
    "sentence_bert_config.json",
    "config_sentence_transformers.json",
    "*Pooling/config.json",
]
_SAFE_WEIGHTS = ["model.safetensors*", "model-*.safetensors", "diffusion_pytorch_model.safetensors*"]
_PICKLED_WEIGHTS = ["pytorch_model.bin*", "pytorch_model-*.bin"]
_FILE_SUFFIXES = (".toml", ".json", ".safetensors", ".npz", ".bin", ".onnx")


def is_hub_id(name: str) -> bool:
    return bool(re.fullmatch(r"\w[\w.-]*(/\w[\w.-]*)?", name)) and not name.endswith(_FILE_SUFFIXES)


def download(model_id: str, revision: str | None = None) -> Path:
    """The snapshot's folder, whose name is its commit. A commit that is in the cache needs no network."""
    if revision:
        from huggingface_hub.constants import HF_HUB_CACHE

        cached = Path(HF_HUB_CACHE, f"models--{model_id.replace('/', '--')}", "snapshots", revision)
        if _has(cached, _SAFE_WEIGHTS + _PICKLED_WEIGHTS):
            return cached
    folder = _snapshot(model_id, revision, _SETTINGS + _SAFE_WEIGHTS)
    return folder if _has(folder, _SAFE_WEIGHTS) else _snapshot(model_id, folder.name, _PICKLED_WEIGHTS)


def download_settings(model_id: str, revision: str | None = None) -> Path:
    """The configs and the tokenizer, without the weights."""
    return _snapshot(model_id, revision, _SETTINGS)


def _has(folder: Path, patterns: list[str]) -> bool:
    return any(any(folder.glob(pattern)) for pattern in patterns)


def _snapshot(model_id: str, revision: str | None, patterns: list[str]) -> Path:
    from huggingface_hub import snapshot_download
    from huggingface_hub.utils.tqdm import disable_progress_bars

    try:
        with nullcontext() if sys.stderr.isatty() else disable_progress_bars():
            return Path(snapshot_download(model_id, revision=revision, allow_patterns=patterns))
    except Exception as error:
        # The hub client raises its own kinds, and those of its HTTP library. No other is the hub's fault.
        if not type(error).__module__.startswith(("huggingface_hub", "httpx", "httpcore")):
            if isinstance(error, OSError):
                raise SourceError(
                    f"cannot store '{model_id}' in Hugging Face's local cache: {error}"
                ) from None
            raise
        reason = (str(error).strip().splitlines() or [type(error).__name__])[0]
        raise SourceError(
            f"'{model_id}' is not a path or a preset, and Hugging Face did not serve it: {reason:.200}"
        ) from None
