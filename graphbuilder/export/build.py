"""`gb.build`: opens a source, traces every rank's graph, and writes them to a folder."""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import replace
from os import PathLike
from pathlib import Path
from tempfile import TemporaryDirectory

from numpy.typing import DTypeLike

from graphbuilder.checkpoint.documents import read_text
from graphbuilder.core.options import Options
from graphbuilder.core.signature import MAIN_GRAPH
from graphbuilder.core.weights import Weights
from graphbuilder.export.graphs import trace_rank
from graphbuilder.export.own_attention import OwnAttention
from graphbuilder.export.requirements import options_for, options_of, takes_only_text, with_token_inputs
from graphbuilder.export.runtimes import encoder_decoders, vision_language
from graphbuilder.export.writing import FileNames, write_build
from graphbuilder.folder.access import replacing
from graphbuilder.layers.decoder import MakeAttention
from graphbuilder.models import Definition, Source, open_source
from graphbuilder.models.definition import TaskSettings
from graphbuilder.models.python_file import named_model
from graphbuilder.quantization.policy import needs_purposes, with_halves, with_storage
from graphbuilder.tracing.graph import Graph
from graphbuilder.tracing.model_scope import CacheScales, MaskMod, ModelFacts, ScoreMod
from graphbuilder.util.errors import OptionError


def build(
    source: Source,
    output: str | PathLike[str],
    *,
    runtime: str | None = None,
    target: str | None = None,
    opset: int | None = None,
    shapes: str | Mapping[str, int] | None = None,
    dtype: str | None = None,
    quantize: str | None = None,
    cache: str | None = None,
    cache_dtype: str | None = None,
    prune_lm_head: bool = False,
    calibrate: bool = False,
    calibration_text: str | PathLike[str] | None = None,
    max_length: int | None = None,
    task: str | None = None,
    inputs_embeds: bool = False,
    hidden_states: bool = False,
    text_only: bool = False,
    tp: int = 1,
    pp: int | str | Sequence[int] = 1,
    ulysses: int = 1,
    ring: int = 1,
    patch: int = 1,
    weights: str | PathLike[str] | None = None,
    prefix: str | None = None,
    revision: str | None = None,
    subfolder: str | None = None,
    adapter: str | PathLike[str] | None = None,
    attention: MakeAttention | None = None,
    score_mod: ScoreMod | None = None,
    mask_mod: MaskMod | None = None,
    token_inputs: Mapping[str, DTypeLike] | None = None,
    force: bool = False,
) -> Path:
    """Writes a build folder and returns its path. The keywords are the flags of `graphbuilder build`.

    `attention(spec, weights)` makes the layer that replaces each `layers.Attention` of a checkpoint.
    `score_mod` and `mask_mod` are those of `ops.attention`, for every self-attention layer.
    `token_inputs` names the values that come with each token, which those can look up, and gives their
    dtypes.
    """
    options = Options.of_flags(
        runtime=runtime,
        target=target,
        opset=opset,
        shapes=shapes,
        dtype=dtype,
        cache=cache,
        quantize=quantize,
        cache_dtype=cache_dtype,
        prune_lm_head=prune_lm_head,
        calibrate=calibrate or calibration_text is not None,
        max_length=max_length,
        tp=tp,
        ulysses=ulysses,
        ring=ring,
        patch=patch,
        pp=pp,
    )
    text = None if calibration_text is None else read_text(Path(calibration_text))
    own_attention = attention and OwnAttention(attention)
    with replacing(Path(output).absolute(), force=force) as staging:
        model = open_source(
            named_model(source),
            weights=weights,
            prefix=prefix,
            max_length=options.max_length,
            attention=own_attention,
            revision=revision,
            subfolder=subfolder,
            adapter=adapter,
            ends=TaskSettings(
                task=task,
                inputs_embeds=inputs_embeds,
                hidden_states=hidden_states,
                text_only=text_only or takes_only_text(options),
            ),
        )
        model = with_token_inputs(model, token_inputs or {})
        options = options_for(model, options, dtype_was_given=dtype is not None)
        _warn(model.notes)
        model = replace(model, score_mod=score_mod, mask_mod=mask_mod)
        compile_model(model, options, staging, text)
        if own_attention:
            own_attention.check_sharding(model, options, compile_model)
    return Path(output)


def compile_model(model: Definition, options: Options, folder: Path, text: str | None = None) -> Path:
    """Writes the model's build into an empty folder. `text` is the calibration text."""
    stored = {name: _stored_weights(each, options_of(name, options)) for name, each in model.graphs.items()}

    def trace(name: str, cache_scales: CacheScales | None = None) -> list[Graph]:
        own = model.graphs[name], stored[name], options_of(name, options)
        return [trace_rank(*own, rank, cache_scales) for rank in range(options.ranks)]

    # Traced first, so that a model which cannot be built is refused before it is calibrated.
    graphs = {name: trace(name) for name in model.graphs}
    for weights in stored.values():
        weights.check_all_taken()
    model = _with_findings(model, options, [graph.facts for graph in graphs[MAIN_GRAPH]])
    if not (options.calibrate or options.cache_dtype):
        write_build(folder, model, options, graphs, _runtime_graphs(model, stored, options))
        return folder
    # Imported here, since a plain build needs no onnxruntime.
    from graphbuilder.export.calibration import fitting as calibration

    with TemporaryDirectory(dir=folder) as name:
        scratch = Path(name)
        if options.calibrate:
            (scratch / "plain").mkdir()
            rows = calibration.calibration_rows(
                model, text, lambda: compile_model(model, Options(quantize="int4"), scratch / "plain")
            )
            stored[MAIN_GRAPH] = calibration.calibrated(model, stored[MAIN_GRAPH], rows, scratch)
        scales = calibration.cache_scales(model, scratch) if options.cache_dtype else None
        write_build(folder, model, options, graphs | {MAIN_GRAPH: trace(MAIN_GRAPH, scales)}, {})
    return folder


def _runtime_graphs(
    model: Definition, stored: Mapping[str, Weights], options: Options
) -> Mapping[FileNames, Graph]:
    """The graphs that another runtime needs beside those of a build that has several."""
    if not (model.wires and options.runtime_generates):
        return {}
    if model.signature.images:
        return vision_language.runtime_graphs(model, stored, options)
    return encoder_decoders.runtime_graphs(model, stored, options)


def _with_findings(model: Definition, options: Options, ranks: Sequence[ModelFacts]) -> Definition:
    """The model with the notes that tracing has found. It is refused if no layer took its mods."""
    if (model.score_mod or model.mask_mod) and not any(facts.mods_taken for facts in ranks):
        raise OptionError(
            "score_mod and mask_mod apply to self attention by layers.Attention, and this model has none"
        )
    found = list(dict.fromkeys(note for facts in ranks for note in facts.notes))
    if options.runtime == "genai" and any(cache.slots for cache in ranks[0].caches):
        found.append("leave genai's num_beams at 1: its beam search does not reorder a recurrent state")
    _warn(found)
    return replace(model, notes=(*model.notes, *found))


def _stored_weights(model: Definition, options: Options) -> Weights:
    """The model's weights, each marked with how it is to be stored."""
    declared = Weights(model.weights.entries)
    if needs_purposes(declared, options):
        # A trace in floats shows what the layers take each weight for.
        for rank in options.mesh().group("pp"):
            trace_rank(
                model, declared, options.replace(quantize=None, calibrate=False, cache_dtype=None), rank
            )
    return with_halves(with_storage(declared, options, declared.taken), options, model.saved_as)


def _warn(notes: Sequence[str]) -> None:
    for note in notes:
        logging.getLogger("graphbuilder").warning("note: %s", note)
