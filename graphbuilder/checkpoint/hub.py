"""Checkpoints from the Hugging Face hub."""

import glob
import re
import sys
from collections.abc import Sequence
from contextlib import nullcontext
from pathlib import Path, PurePosixPath

from graphbuilder.checkpoint.quantization_config import OWN_FILES
from graphbuilder.checkpoint.tensors import ADAPTER_FILES, WEIGHT_FILES, files_of, has_weights
from graphbuilder.core.errors import SourceError
from graphbuilder.core.source import TEXT_FILES

_SETTINGS = [
    *TEXT_FILES,
    *(f"{name}.index.json" for name in WEIGHT_FILES),
    *(
        "config.json",
        "model_index.json",
        "generation_config.json",
        "adapter_config.json",
        *OWN_FILES,
    ),
    *(
        "modules.json",
        "sentence_*_config.json",
        "config_sentence_transformers.json",
        "[0-9]_*/config.json",
        "[0-9]_Dense/model.safetensors",
    ),
]
_FILE_SUFFIXES = (".toml", ".json", ".safetensors", ".npz", ".bin", ".onnx")
_LOG_IN = "log in with `hf auth login`, or set HF_TOKEN"


def is_hub_id(name: str) -> bool:
    return bool(re.fullmatch(r"\w[\w.-]*(/\w[\w.-]*)?", name)) and not name.endswith(_FILE_SUFFIXES)


def download_settings(model_id: str, revision: str | None = None, subfolder: str = "") -> Path:
    """The snapshot's folder, whose name is its commit, with the configs and the tokenizer but no weights.

    A commit whose weights are in the cache needs no network.
    """
    if revision and re.fullmatch("[0-9a-f]{40}", revision):
        from huggingface_hub.constants import HF_HUB_CACHE

        cached = Path(HF_HUB_CACHE, f"models--{model_id.replace('/', '--')}", "snapshots", revision)
        if any(_has_all(cached / subfolder, name) for name in (*WEIGHT_FILES, *ADAPTER_FILES)):
            return cached
    return _snapshot(model_id, revision, subfolder, _SETTINGS)


def download(model_id: str, revision: str | None = None, subfolder: str = "") -> Path:
    """The same, with the weights in the safest form that it has, and its adapter's."""
    snapshot = download_settings(model_id, revision, subfolder)
    folder = snapshot / subfolder
    for choices in (WEIGHT_FILES, ADAPTER_FILES if (folder / "adapter_config.json").exists() else ()):
        for name in choices:
            if not _has_all(folder, name):
                _snapshot(model_id, snapshot.name, subfolder, list(map(glob.escape, files_of(folder, name))))
            if _has_all(folder, name):
                break
    if not (has_weights(folder) or (folder / "adapter_config.json").exists()):
        # AutoGPTQ, for one, names its file for its settings. Those in subfolders belong to other models.
        _snapshot(model_id, snapshot.name, subfolder, ["*.safetensors"], ignored=["*/*"])
    for module in folder.glob("[0-9]_Dense"):
        if not has_weights(module):
            _snapshot(model_id, snapshot.name, subfolder, [f"{module.name}/pytorch_model.bin"])
    return snapshot


def _has_all(folder: Path, name: str) -> bool:
    return all((folder / file).exists() for file in files_of(folder, name))


def _snapshot(
    model_id: str, revision: str | None, subfolder: str, patterns: Sequence[str], ignored: Sequence[str] = ()
) -> Path:
    from huggingface_hub import snapshot_download
    from huggingface_hub.utils.tqdm import disable_progress_bars

    allowed, denied = (
        [str(PurePosixPath(glob.escape(subfolder), pattern)) for pattern in each]
        for each in (patterns, ignored)
    )
    try:
        with nullcontext() if sys.stderr.isatty() else disable_progress_bars():
            return Path(
                snapshot_download(model_id, revision=revision, allow_patterns=allowed, ignore_patterns=denied)
            )
    except Exception as error:
        # The hub client raises its own kinds, and those of its HTTP library. No other is the hub's fault.
        if type(error).__module__.startswith(("huggingface_hub", "httpx", "httpcore")):
            raise SourceError(_explained(error, model_id, revision)) from None
        if isinstance(error, OSError):
            raise SourceError(f"cannot store '{model_id}' in Hugging Face's local cache: {error}") from None
        raise


def _explained(error: Exception, model_id: str, revision: str | None) -> str:
    from huggingface_hub.errors import GatedRepoError, RevisionNotFoundError

    cause = error if hasattr(error, "response") else error.__cause__
    if isinstance(cause, GatedRepoError):
        return f"'{model_id}' is gated: accept its terms on its Hugging Face page, then {_LOG_IN}"
    if isinstance(cause, RevisionNotFoundError):
        return f"'{model_id}' has no branch, tag or commit {revision!r:.80}"
    refusal = f"'{model_id}' is not a path or a preset, and Hugging Face did not serve it"
    if getattr(getattr(cause, "response", None), "status_code", None) in (401, 403, 404):
        return f"{refusal}. Check its spelling; if it is private or gated, {_LOG_IN}"
    return f"{refusal}: {(str(error).strip().splitlines() or [type(error).__name__])[0]:.200}"
