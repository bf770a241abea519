"""Finds a source: a path, a preset's name or a Hugging Face id, in that order."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from os import PathLike
from pathlib import Path
from typing import Any

from graphbuilder.checkpoint import hub
from graphbuilder.checkpoint.config import Config
from graphbuilder.checkpoint.documents import read_document
from graphbuilder.checkpoint.layouts import Renamer
from graphbuilder.checkpoint.tensors import read_weights
from graphbuilder.core.errors import OptionError, SourceError
from graphbuilder.core.source import TEXT_FILES, Origin, Source
from graphbuilder.core.specs import AttentionSpec, DecoderSpec
from graphbuilder.core.weights import Weights
from graphbuilder.models import chatglm, glm, gpt2, gpt_bigcode, llama, mistral, phi3, qwen2, qwen3
from graphbuilder.models.layer_weights import lift, seeded
from graphbuilder.models.presets import PRESETS

# By `model_type`. Each has the PREFIX that its base model's weights may carry, and `describe`.
FAMILIES = {
    family.__name__.rpartition(".")[2]: family
    for family in (chatglm, glm, gpt2, gpt_bigcode, llama, mistral, phi3, qwen2, qwen3)
}
_SEED = 0


def open_source(
    source: str | PathLike[str] | AttentionSpec,
    *,
    weights: str | PathLike[str] | None = None,
    prefix: str | None = None,
    max_length: int | None = None,
) -> Source:
    if isinstance(source, AttentionSpec):
        spec, origin = source, Origin(kind="python", location="AttentionSpec")
    elif os.path.isfile(source):  # noqa: PTH113 - unlike Path's, it takes a name that is too long
        with _within(Path(source)):
            spec = _spec(read_document(Path(source)))
        origin = Origin(kind="spec", location=str(Path(source).absolute()))
    elif str(source) in PRESETS and not _is_checkpoint(Path(source)):
        spec, origin = _spec({"preset": str(source)}), Origin(kind="preset", location=str(source))
    else:
        if weights is not None or prefix is not None:
            raise OptionError("--weights and --prefix go with an attention spec or a preset as the source")
        folder, location, revision = _locate(os.fspath(source))
        origin = Origin(kind="hub" if revision else "folder", location=location, revision=revision)
        return _with_length(_open_decoder(folder, origin), max_length)

    spec = spec.replace(max_length=max_length) if max_length else spec
    if weights is None:
        if prefix is not None:
            raise OptionError("--prefix says where in --weights the layer is, so it needs --weights")
        return _open_layer(spec, origin.replace(seed=_SEED))
    path, location, revision = _locate(os.fspath(weights))
    return _open_layer(spec, origin.replace(weights=location, revision=revision, prefix=prefix), path)


def reopen(origin: Origin, spec: DecoderSpec | AttentionSpec) -> Source:
    """The source that a build recorded. A layer's spec is in the manifest, so its file is not needed."""
    if isinstance(spec, AttentionSpec):
        return _open_layer(
            spec, origin, _locate(origin.weights, origin.revision)[0] if origin.weights else None
        )
    return _with_length(_open_decoder(_locate(origin.location, origin.revision)[0], origin), spec.max_length)


def checkpoint_folder(origin: Origin) -> Path:
    return _locate(origin.location, origin.revision)[0]


def _is_checkpoint(path: Path) -> bool:
    """So that `build chatglm2 -o chatglm2` means the preset, and not its own output."""
    return (path / "config.json").exists()


def _locate(name: str, revision: str | None = None) -> tuple[Path, str, str | None]:
    """Where it is on this machine, the name to record, and the hub's commit."""
    if revision is None and os.path.exists(name):  # noqa: PTH110
        return Path(name), str(Path(name).absolute()), None
    if not hub.is_hub_id(name):
        raise SourceError(f"'{name:.200}' does not exist, and is not a preset ({', '.join(PRESETS)})")
    folder = hub.download(name, revision)
    return folder, name, folder.name


def _spec(fields: dict[str, Any]) -> AttentionSpec:
    if "model_type" in fields:
        raise SourceError("this is a checkpoint's config; pass its folder")
    preset = fields.pop("preset", None)
    if preset is not None and str(preset) not in PRESETS:
        raise SourceError(f"the preset {preset!r} is not one of {', '.join(PRESETS)}")
    return AttentionSpec(**{**PRESETS.get(str(preset), {}), **fields})


def _open_layer(spec: AttentionSpec, origin: Origin, path: Path | None = None) -> Source:
    if path is None:
        return Source(spec, Weights(seeded(spec, origin.seed or 0)), origin)
    if path.is_dir() and _is_checkpoint(path):
        _refuse_quantized(Config(read_document(path / "config.json")))
    return Source(spec, Weights(lift(read_weights(path), origin.prefix, spec)), origin)


def _open_decoder(folder: Path, origin: Origin) -> Source:
    config = Config(read_document(folder / "config.json"))
    with _within(folder / "config.json"):
        _refuse_quantized(config)
        if (kind := config.typed("model_type", str)) not in FAMILIES:
            raise SourceError(f"the architecture '{kind}' is not one of {', '.join(FAMILIES)}")
        config.refuse(
            "add_cross_attention", "attn_logit_softcapping", "final_logit_softcapping", "per_layer_config"
        )
        if not config.flag("is_causal", True):
            raise SourceError("is_causal = false is not supported")
    weights = Renamer(read_weights(folder), strip=FAMILIES[kind].PREFIX)
    with _within(folder / "config.json"):
        spec = FAMILIES[kind].describe(config, weights)
    text_files = {name: folder / name for name in TEXT_FILES if (folder / name).is_file()}
    return Source(spec, Weights(weights.weights), origin, text_files, _stop_tokens(folder, config))


def _refuse_quantized(config: Config) -> None:
    for key in ("quantization_config", "compression_config", "quantization", "quantization_bit"):
        if settings := config.values.get(key):
            method = settings.get("quant_method", key) if isinstance(settings, dict) else key
            raise SourceError(
                f"the checkpoint is pre-quantized ({method}); build from the unquantized one, with --quantize"
            )


def _stop_tokens(folder: Path, config: Config) -> tuple[int, ...]:
    """Those of both files: chat models often name their end of turn in only one."""
    generation = folder / "generation_config.json"
    tokens: list[Any] = []
    for values in (config.values, read_document(generation) if generation.is_file() else {}):
        named = values.get("eos_token_id")
        tokens += [] if named is None else named if isinstance(named, list) else [named]
    return tuple(dict.fromkeys(Config({"eos_token_id": t}).integer("eos_token_id", least=-1) for t in tokens))


def _with_length(source: Source, max_length: int | None) -> Source:
    if max_length is None:
        return source
    assert isinstance(source.spec, DecoderSpec)
    layers = [layer.replace(max_length=max_length) for layer in source.spec.layers]
    return replace(source, spec=source.spec.replace(max_length=max_length, layers=layers))


@contextmanager
def _within(path: Path) -> Iterator[None]:
    try:
        yield
    except SourceError as error:
        raise SourceError(str(error) if str(path) in str(error) else f"{path}: {error}") from None
