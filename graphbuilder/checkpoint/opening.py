"""Finds a checkpoint on disk or on the hub, and reads what every architecture has."""

import os
from dataclasses import dataclass
from os import PathLike
from pathlib import Path
from typing import Any

from graphbuilder.checkpoint import hub
from graphbuilder.checkpoint.config import Config
from graphbuilder.checkpoint.documents import read_document
from graphbuilder.checkpoint.tensors import read_weights
from graphbuilder.core.errors import SourceError
from graphbuilder.core.weights import Weight


@dataclass(frozen=True)
class Location:
    """Where something is on this machine, the name to record, and its commit if it is from the hub."""

    path: Path
    name: str
    revision: str | None


@dataclass(frozen=True)
class Checkpoint:
    """`config` is its config.json.

    `weights` have the checkpoint's own names, and are read only when needed.
    """

    folder: Path
    config: dict[str, Any]
    weights: dict[str, Weight]


def read_checkpoint(source: str | PathLike[str]) -> Checkpoint:
    """Opens a folder or a Hugging Face id, of any architecture, for a model of your own."""
    folder = locate(source).path
    config = read_document(folder / "config.json")
    refuse_quantized(Config(config))
    return Checkpoint(folder, config, read_weights(folder))


def locate(source: str | PathLike[str], revision: str | None = None, *, weights: bool = True) -> Location:
    name = os.fspath(source)
    if revision is None and os.path.exists(name):  # noqa: PTH110 - it takes any length of name
        return Location(Path(name).absolute(), str(Path(name).absolute()), None)
    if not hub.is_hub_id(name):
        raise SourceError(f"'{name:.200}' does not exist, and is neither a preset nor a Hugging Face id")
    folder = hub.download(name, revision) if weights else hub.download_settings(name, revision)
    return Location(folder, name, folder.name)


def refuse_quantized(config: Config, *, but: str | None = None) -> None:
    for key in ("quantization_config", "compression_config", "quantization", "quantization_bit"):
        if settings := config.values.get(key):
            method = settings.get("quant_method", key) if isinstance(settings, dict) else key
            if method == but:
                continue
            raise SourceError(
                f"the checkpoint is pre-quantized ({method}); build from the unquantized one, with --quantize"
            )


def read_stop_tokens(folder: Path) -> tuple[int, ...]:
    """Those of both files: chat models often name their end of turn in only one."""
    tokens: list[Any] = []
    for path in (folder / "config.json", folder / "generation_config.json"):
        named = read_document(path).get("eos_token_id") if path.is_file() else None
        tokens += [] if named is None else named if isinstance(named, list) else [named]
    return tuple(dict.fromkeys(Config({"eos_token_id": t}).integer("eos_token_id", least=-1) for t in tokens))
