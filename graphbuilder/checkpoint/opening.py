"""Finds a checkpoint on disk or on the hub, and reads it as one model with float weights."""

import os
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from os import PathLike
from pathlib import Path
from typing import Any

from graphbuilder.checkpoint import hub
from graphbuilder.checkpoint.adapters import ADAPTER_CONFIG, Adapter, embedding_height
from graphbuilder.checkpoint.config import Config
from graphbuilder.checkpoint.documents import read_document, within
from graphbuilder.checkpoint.image_processors import PROCESSOR_FILES
from graphbuilder.checkpoint.quantization_config import check_method, read_quantization_config
from graphbuilder.checkpoint.quantized import dequantized, quantized_names
from graphbuilder.checkpoint.tensors import has_weights, read_weights
from graphbuilder.checkpoint.wrappers import parted, text_config, unwrapped
from graphbuilder.core.source import VOCABULARY_FILES, Origin
from graphbuilder.core.weights import Weight
from graphbuilder.util.errors import OptionError, SourceError


@dataclass(frozen=True)
class Location:
    """Where something is on this machine, the name to record, and its commit if it is from the hub."""

    path: Path
    name: str
    revision: str | None
    subfolder: str | None = None

    @property
    def is_gguf(self) -> bool:
        """A GGUF file of the hub is named OWNER/MODEL:FILE, and has no `path` until it is opened."""
        return ":" in self.name if self.revision else is_gguf_file(self.path)

    def origin(self, adapter: "Location | None" = None) -> Origin:
        return Origin(
            kind="hub" if self.revision else "folder",
            location=self.name,
            revision=self.revision,
            subfolder=self.subfolder,
            adapter=adapter.name if adapter else None,
            adapter_revision=adapter.revision if adapter else None,
        )

    def with_weights(self) -> Path:
        if self.is_gguf:
            raise SourceError(f"{self.name} is a GGUF file, which only `build` takes, as a whole model")
        if self.revision:
            self._repository.require_weights(self.path)
        return self.path

    def with_text(self, *, generates: bool) -> Path:
        """The folder, once it is sure to have whichever files turn text into this model's results."""
        if self.revision:
            self._repository.require(
                ["tokenizer_config.json", *(["generation_config.json"] if generates else [])]
            )
            if not any((self.path / name).exists() for name in VOCABULARY_FILES):
                self._repository.require(VOCABULARY_FILES)
            config = self.path / "tokenizer_config.json"
            if generates and config.exists() and "chat_template" not in read_document(config):
                self._repository.require(["chat_template.jinja"])
        return self.path

    def with_processor(self) -> Path:
        """The folder, once it is sure to have whichever files say how images are prepared."""
        if self.revision:
            self._repository.require(PROCESSOR_FILES)
        return self.path

    def with_modules(self) -> Path:
        """The folder, once it is sure to have sentence-transformers' files, if there are any."""
        if self.revision:
            self._repository.require_modules(self.path)
        return self.path

    @property
    def _repository(self) -> hub.Repository:
        return hub.Repository(self.name, self.revision, self.subfolder or "")


@dataclass(frozen=True)
class Checkpoint:
    """`config` is its config.json, or the part of that for its text model.

    `weights` have the checkpoint's own names, less any wrapper's, and are read only when needed. Adapters are
    merged into them, and quantized ones read as floats. `notes` say what was merged or left out.
    """

    folder: Path
    config: dict[str, Any]
    weights: dict[str, Weight]
    notes: list[str] = field(default_factory=list)
    adapter_folders: tuple[Path, ...] = ()
    # Where its base and its adapters came from.
    locations: tuple[Location, ...] = ()
    # Of a multimodal model: the weights that read images or sound, and its whole config.json.
    senses: dict[str, Weight] = field(default_factory=dict)
    outer_config: dict[str, Any] = field(default_factory=dict)

    @property
    def folders(self) -> list[Path]:
        """Where its side files are. A later folder's overrule an earlier one's."""
        return [self.folder, *self.adapter_folders]


def read_checkpoint(
    source: str | PathLike[str],
    *,
    revision: str | None = None,
    subfolder: str | None = None,
    adapter: str | PathLike[str] | None = None,
) -> Checkpoint:
    """Opens a folder or a Hugging Face id, of any architecture, for a model of your own."""
    if (location := locate(source, revision, subfolder)).is_gguf:
        raise SourceError(f"{location.name} is a GGUF file, whose weights have no checkpoint's names")
    return open_checkpoint(location, locate_adapter(adapter))


def open_checkpoint(
    source: Location, adapter: Location | None, check: Callable[[Config], object] = lambda _: None
) -> Checkpoint:
    """`check` may refuse the config before any weights are downloaded."""
    adapted = [source] if (source.path / ADAPTER_CONFIG).exists() else []
    adapted += [adapter] if adapter and all(adapter.path != other.path for other in adapted) else []
    notes: list[str] = []
    adapters = [Adapter(location.path, notes) for location in adapted]
    base = source
    if source in adapted and not (
        (source.path / "config.json").exists() and has_weights(source.with_weights())
    ):
        base = _base_of(adapters[0])
    config = text_config(outer := read_document(base.path / "config.json"))
    with within(base.path / "config.json"):
        check(Config(config))
    weights = float_weights(base.with_weights(), notes, unwrap=True)
    height = embedding_height(parted(weights)[0])
    for location, lora in zip(adapted, adapters, strict=True):
        location.with_weights()
        weights = lora.merged(weights, config.get("model_type"))
        config |= lora.head_settings(weights)
    weights, senses = parted(weights)
    if embedding_height(weights) != height:
        config["vocab_size"] = embedding_height(weights)
    return Checkpoint(
        base.path,
        config,
        weights,
        notes,
        tuple(lora.folder for lora in adapters),
        (base, *adapted),
        senses,
        outer,
    )


def outline_checkpoint(source: Location, adapter: Location | None) -> Checkpoint:
    """What `open_checkpoint` would give, without the weights. It refuses whatever the settings alone show."""
    notes: list[str] = []
    adapted = [source] if (source.path / ADAPTER_CONFIG).exists() else []
    adapters = [Adapter(location.path, notes) for location in (*adapted, *filter(None, [adapter]))]
    base = _base_of(adapters[0]) if adapted and not (source.path / "config.json").exists() else source
    folder = base.path
    settings = read_quantization_config(folder, notes)
    if settings.values:
        # A config may be left over from before the weights were merged to floats, and only they can tell.
        if source.revision or not has_weights(folder) or quantized_names(read_weights(folder)):
            check_method(settings)
        notes.append("it is pre-quantized, and a matrix that keeps its own codes may take less than this")
    outer, folders = read_document(folder / "config.json"), tuple(lora.folder for lora in adapters)
    return Checkpoint(folder, text_config(outer), {}, notes, folders, (base,), outer_config=outer)


def float_weights(path: Path, notes: list[str], *, unwrap: bool = False) -> dict[str, Weight]:
    """The weights of a file or a folder, with pre-quantized ones read as floats.

    With `unwrap`, they have the names that the model alone would have saved.
    """
    stored = unwrapped(read_weights(path), notes) if unwrap else read_weights(path)
    return dequantized(stored, read_quantization_config(path, notes), notes)


def locate_adapter(adapter: object) -> Location | None:
    if not isinstance(adapter, str | PathLike | None):
        raise OptionError(f"adapter is one folder or Hugging Face id, not a {type(adapter).__name__}")
    return None if adapter is None else locate(adapter)


def locate(
    source: str | PathLike[str], revision: str | None = None, subfolder: str | None = None
) -> Location:
    """Finds a folder or a Hugging Face id. From the hub, it downloads only the settings."""
    name, inside = os.fspath(source), Path(subfolder or "")
    if inside.is_absolute() or ".." in inside.parts:
        raise OptionError(f"--subfolder must lie inside the checkpoint, and {subfolder!r:.100} does not")
    # Unlike Path's, this takes a name of any length.
    is_local = os.path.exists(name)  # noqa: PTH110
    if is_local and revision is None:
        location = Location(Path(name).absolute() / inside, str(Path(name).absolute()), None, subfolder)
    elif not is_local and (gguf := hub.gguf_name(name, subfolder)):
        return Location(Path(gguf), gguf, revision or "main")
    elif hub.is_hub_id(name):
        repository, folder = hub.Repository(name, revision, subfolder or "").opened()
        location = Location(folder, name, repository.revision, subfolder)
    elif is_local:
        raise OptionError("--revision is for a Hugging Face id, and not for a folder")
    else:
        raise SourceError(f"'{name:.200}' does not exist, and is neither a preset nor a Hugging Face id")
    if subfolder and not location.path.is_dir():
        raise SourceError(f"'{name}' has no checkpoint in a subfolder {subfolder!r:.100}")
    files = sorted(path.name for path in location.path.glob("*.gguf"))
    if files and not (location.revision or has_weights(location.path)):
        raise SourceError(f"'{name}' is a folder of GGUF files; name one of them: {', '.join(files):.600}")
    return location


def is_gguf_file(path: Path) -> bool:
    """Ollama's files have no suffix."""
    if not path.is_file() or path.suffix.lower() == ".gguf":
        return path.is_file()
    with suppress(OSError), path.open("rb") as file:
        return file.read(4) == b"GGUF"
    return False


def _base_of(adapter: Adapter) -> Location:
    with within(adapter.folder / ADAPTER_CONFIG):
        name, revision = (
            adapter.config.typed("base_model_name_or_path", str),
            adapter.config.typed("revision", str, ""),
        )
        try:
            nearby = adapter.folder / name
            base = locate(nearby if (nearby / "config.json").exists() else name, revision or None)
        except (SourceError, OSError) as error:
            raise SourceError(
                f"cannot open its base, so build from the base, with --adapter: {error}"
            ) from None
        if (base.path / ADAPTER_CONFIG).exists():
            raise SourceError("its base has an adapter of its own; build from that base, with --adapter")
    return base
