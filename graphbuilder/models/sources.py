"""Turns whatever a user names into a Definition: an object, a path, a preset's name or a Hugging Face id."""

import os
from dataclasses import replace
from os import PathLike
from pathlib import Path
from typing import Any, TypeGuard

from graphbuilder.checkpoint.adapters import ADAPTER_CONFIG
from graphbuilder.checkpoint.documents import read_document, within
from graphbuilder.checkpoint.opening import Location, float_weights, is_gguf_file, locate, locate_adapter
from graphbuilder.core.source import Origin
from graphbuilder.folder.manifest import Manifest
from graphbuilder.layers.decoder import MakeAttention
from graphbuilder.models.built_in import define_attention, define_checkpoint
from graphbuilder.models.custom import Function
from graphbuilder.models.definition import Definition, TaskSettings
from graphbuilder.models.layer_weights import lift, seeded
from graphbuilder.models.presets import PRESETS
from graphbuilder.specs.layers import AttentionSpec
from graphbuilder.specs.models import DecoderSpec, EncoderSpec
from graphbuilder.util.errors import OptionError, SourceError

Source = str | PathLike[str] | AttentionSpec | Function
_SEED = 0


def open_source(
    source: Source,
    *,
    weights: str | PathLike[str] | None = None,
    prefix: str | None = None,
    max_length: int | None = None,
    attention: MakeAttention | None = None,
    revision: str | None = None,
    subfolder: str | None = None,
    adapter: str | PathLike[str] | None = None,
    ends: TaskSettings | None = None,
    has_weights: bool = True,
) -> Definition:
    """Opens a source, with the keywords of `build`. A checkpoint can come without its weights."""
    if ends and ends.replace(text_only=False) != TaskSettings() and not _is_checkpoint(source):
        raise OptionError("--task, --inputs-embeds and --hidden-states need a checkpoint as the source")
    if is_onnx_file(source):
        if any(
            given is not None
            for given in (weights, prefix, max_length, attention, revision, subfolder, adapter)
        ):
            raise OptionError("an ONNX file is a whole source, so it takes no flag about weights or lengths")
        # Imported here, since sympy takes long to load.
        from graphbuilder.models.onnx_file import define_onnx_file

        return define_onnx_file(Path(source))
    layer = None if isinstance(source, Function) else _attention_spec(source)
    if layer is None and (weights is not None or prefix is not None):
        raise OptionError("--weights and --prefix go with an attention spec or a preset as the source")
    if layer is None and isinstance(source, str | PathLike):
        found = locate(source, revision, subfolder)
        return define_checkpoint(
            found, locate_adapter(adapter), max_length, attention, ends, has_weights=has_weights
        )
    if adapter is not None or (weights is None and (revision, subfolder) != (None, None)):
        raise OptionError(
            "--adapter needs a checkpoint as the source; --revision and --subfolder, that or --weights"
        )
    if attention is not None:
        raise OptionError("`attention` replaces the attention of a checkpoint, so it needs one as the source")
    if isinstance(source, Function):
        return source.define(max_length)
    assert layer is not None
    spec, origin = layer[0].replace(max_length=max_length or layer[0].max_length), layer[1]
    if weights is None:
        if prefix is not None:
            raise OptionError("--prefix says where in --weights the layer is, so it needs --weights")
        return _open_layer(spec, origin.replace(seed=_SEED))
    found = locate(weights, revision, subfolder)
    origin = origin.replace(weights=found.name, revision=found.revision, subfolder=subfolder, prefix=prefix)
    return _open_layer(spec, origin, found.with_weights())


def is_onnx_file(source: Source) -> TypeGuard[str | PathLike[str]]:
    is_path = isinstance(source, str | PathLike)
    return is_path and str(source).lower().endswith(".onnx") and not os.path.isdir(str(source))  # noqa: PTH112


def _is_checkpoint(source: Source) -> bool:
    return not (isinstance(source, Function) or is_onnx_file(source) or _attention_spec(source))


def source_of_build(
    manifest: Manifest, given: Source | None, attention: MakeAttention | None = None
) -> Definition | None:
    """What a build is compared with: the source that it recorded, or the `given` one in its place.

    None for a model of the user's own, which a folder cannot hold.
    """
    origin = manifest.source
    if attention is not None:
        if origin.kind not in ("hub", "folder") or not isinstance(given, str | PathLike | None):
            raise OptionError("`attention` is for the build of a checkpoint")
        found = locate(given) if given else locate(origin.location, origin.revision, origin.subfolder)
        adapter = locate(origin.adapter, origin.adapter_revision) if origin.adapter else None
        return _checkpoint_of(manifest, found, adapter, attention)
    if origin.kind == "onnx":
        if given is None and not Path(origin.location).is_file():
            raise SourceError(f"the build's source {origin.location} is gone; say where it is with --source")
        if given is not None and not is_onnx_file(given):
            raise SourceError("this build's source is an .onnx file")
        opened = open_source(given or origin.location)
        sizes = manifest.options.fixed_sizes
        if {name: port.with_sizes(sizes) for name, port in opened.inputs.items()} != manifest.main.inputs:
            raise SourceError(f"{opened.origin.location} is not this build's source: their inputs differ")
        return opened
    if given is None:
        try:
            return _reopen(manifest)
        except SourceError as error:
            raise SourceError(
                f"cannot open the build's source, so say where it is with --source: {error}"
            ) from None
    length = _traced_length(manifest)
    if origin.adapter and isinstance(given, str | PathLike) and _is_moved_base(origin, locate(given)):
        opened = _checkpoint_of(manifest, locate(given), locate(origin.adapter, origin.adapter_revision))
    elif manifest.main.attention is None and isinstance(given, str | PathLike) and _is_checkpoint(given):
        opened = _checkpoint_of(manifest, locate(given), None)
    elif manifest.main.attention is None or not isinstance(given, str | PathLike):
        opened = open_source(given, max_length=length)
    elif origin.weights and Path(given).suffix not in (".toml", ".json"):
        opened = open_source(manifest.main.attention, weights=given, prefix=origin.prefix)
    else:
        opened = open_source(
            given, weights=origin.weights, prefix=origin.prefix, subfolder=origin.subfolder, max_length=length
        )
    ours, theirs = manifest.signature, opened.signature
    built_in = [
        (spec, manifest.main.specs[key]) for key, spec in opened.specs.items() if key in manifest.main.specs
    ]
    if (ours.vocab_size, ours.width) != (theirs.vocab_size, theirs.width) or any(
        _sizes(a) != _sizes(b) for a, b in built_in
    ):
        raise SourceError(f"{opened.origin.location} is not this build's source: the models differ in size")
    return opened


def checkpoint_folder(origin: Origin) -> Path | None:
    """Where another library can load the same model from: a folder, or a GGUF file."""
    if origin.kind not in ("hub", "folder") or origin.adapter:
        return None
    location = locate(origin.location, origin.revision, origin.subfolder)
    if location.is_gguf:
        return None if location.revision else location.path
    return location.with_weights()


def _is_moved_base(origin: Origin, given: Location) -> bool:
    """True if `given` stands for the base that the build's adapter was merged into, and not for the whole."""
    if (given.path / ADAPTER_CONFIG).exists():
        return False
    try:
        return locate(origin.location, origin.revision, origin.subfolder).path.samefile(given.path)
    except SourceError:
        return True


def _reopen(manifest: Manifest) -> Definition | None:
    origin = manifest.source
    if manifest.main.attention:
        # The spec is in the manifest, so its own file is not needed.
        return _open_layer(
            manifest.main.attention,
            origin,
            locate(origin.weights, origin.revision, origin.subfolder).with_weights()
            if origin.weights
            else None,
        )
    if manifest.main.specs:
        adapter = locate(origin.adapter, origin.adapter_revision) if origin.adapter else None
        source = locate(origin.location, origin.revision, origin.subfolder)
        return _checkpoint_of(manifest, source, adapter)
    return None


def _checkpoint_of(
    manifest: Manifest, source: Location, adapter: Location | None, attention: MakeAttention | None = None
) -> Definition:
    """A checkpoint's model, as a build was made of it."""
    signature = manifest.signature
    ends = (
        TaskSettings.of(signature)
        if manifest.main.decoder or (attention and signature.takes_tokens)
        else None
    )
    model = define_checkpoint(
        source, adapter, _traced_length(manifest) if signature.takes_tokens else None, attention, ends
    )
    if missing := manifest.graphs.keys() - model.graphs.keys():
        raise SourceError(f"{source.name} is not this build's source: it has no {min(missing)}")
    return model


def _traced_length(manifest: Manifest) -> int | None:
    """The length that a build's model was traced for, of which fixed shapes may hold less."""
    return manifest.options.max_length if manifest.options.shapes else manifest.signature.max_length


def _sizes(spec: object) -> object:
    if isinstance(spec, DecoderSpec | EncoderSpec):
        return spec.mlp.inner_size, [_sizes(layer) for layer in spec.layers]
    if not isinstance(spec, AttentionSpec):
        return spec
    return spec.hidden_size, spec.heads, spec.kv_heads, spec.head_dim, spec.context_size


def _attention_spec(source: str | PathLike[str] | AttentionSpec) -> tuple[AttentionSpec, Origin] | None:
    """None for a checkpoint."""
    if isinstance(source, AttentionSpec):
        return source, Origin(kind="python", location="AttentionSpec")
    if not isinstance(source, str | PathLike):
        raise SourceError(
            f"a {type(source).__name__} is not a path, a name, a spec, a Function, a Block or a LanguageModel"
        )
    # Unlike Path's, this takes a name that is too long.
    if os.path.isfile(source) and not is_gguf_file(Path(source)):  # noqa: PTH113
        with within(Path(source)):
            return _parse_spec(read_document(Path(source))), Origin(
                kind="spec", location=str(Path(source).absolute())
            )
    # So that `build chatglm2 -o chatglm2` means the preset, and not its own output.
    if str(source) in PRESETS and not Path(source, "config.json").exists():
        return _parse_spec({"preset": str(source)}), Origin(kind="preset", location=str(source))
    return None


def _parse_spec(fields: dict[str, Any]) -> AttentionSpec:
    if "model_type" in fields:
        raise SourceError("this is a checkpoint's config; pass its folder")
    preset = fields.pop("preset", None)
    if preset is not None and str(preset) not in PRESETS:
        raise SourceError(f"the preset {preset!r} is not one of {', '.join(PRESETS)}")
    return AttentionSpec(**{**PRESETS.get(str(preset), {}), **fields})


def _open_layer(spec: AttentionSpec, origin: Origin, path: Path | None = None) -> Definition:
    if path is None:
        return define_attention(spec, seeded(spec, origin.seed or 0), origin)
    if (path / ADAPTER_CONFIG).exists():
        raise SourceError(f"{path} has an adapter, which is merged only into a whole model")
    notes: list[str] = []
    layer = define_attention(spec, lift(float_weights(path, notes), origin.prefix, spec), origin)
    return replace(layer, notes=tuple(notes))
