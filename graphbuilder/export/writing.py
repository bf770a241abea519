"""Writes traced graphs, their weights, their side files and the manifest."""

from collections import ChainMap, Counter, defaultdict
from collections.abc import Mapping, Sequence
from pathlib import Path

import safetensors.numpy

from graphbuilder.core.errors import writing
from graphbuilder.core.options import Options
from graphbuilder.core.progress import progress
from graphbuilder.core.runtimes import axis_names
from graphbuilder.core.signature import Port, Role, Signature, Task
from graphbuilder.core.source import DENSE_WEIGHTS, ENCODER_FOLDER
from graphbuilder.core.target import Feature, lowest_onnxruntime
from graphbuilder.export import genai, transformers_js
from graphbuilder.export.graphs import reads_context_every_step
from graphbuilder.export.recorded_mods import record_mods
from graphbuilder.folder.manifest import (
    MAIN_GRAPH,
    MANIFEST,
    FileEntry,
    GraphEntry,
    Manifest,
    RankEntry,
    span,
)
from graphbuilder.folder.reading import read_manifest
from graphbuilder.models import Definition
from graphbuilder.tracing.data_file import DataFile
from graphbuilder.tracing.graph import Graph
from graphbuilder.tracing.saving import Traced, with_bodies
from graphbuilder.tracing.tensor import Tensor


def write_build(
    folder: Path,
    model: Definition,
    options: Options,
    graphs: Sequence[Graph],
    runtime_graphs: Mapping[tuple[str, str], Graph] | None = None,
) -> None:
    """`runtime_graphs` are those that only another runtime opens, by the names of their two files."""
    mods = record_mods(model.score_mod, model.mask_mod, model.signature.token_inputs)
    traced = [graph.traced() for graph in graphs]
    ranks = _rank_entries(model, options, graphs, traced)
    signature = _signature(model.signature, graphs)
    side_files = {**model.text_files, **_runtime_files(model, signature, options, ranks)}
    if model.dense_weights:
        dense = {name: weight.numpy() for name, weight in model.dense_weights.items()}
        side_files[DENSE_WEIGHTS] = safetensors.numpy.save(dense)
    with writing(folder):
        for name in (ranks[0].graph, *side_files):
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
        for name, content in side_files.items():
            (folder / name).write_bytes(content)
    files = _write_graphs(folder, options, ranks, traced)
    files |= {
        name: FileEntry.of(folder / name) for name in sorted([*side_files, *(rank.graph for rank in ranks)])
    }
    if model.encoder:
        files |= _files_of_encoder(folder)
    for (name, data_name), graph in (runtime_graphs or {}).items():
        with writing(folder):
            (folder / name).parent.mkdir(exist_ok=True)
        with DataFile(folder / data_name) as data:
            graph.traced().write(folder / name, data, axis_names(options.runtime, options.cache))
        files |= {name: FileEntry.of(folder / name), data_name: FileEntry(size=data.size, sha256=data.sha256)}

    features = {feature for graph in traced for feature in graph.features}
    has_group_query = any(
        node.op_type == "GroupQueryAttention" for graph in traced for node in with_bodies(graph.nodes)
    )
    manifest = Manifest(
        model=model.name,
        source=model.origin,
        options=options,
        lowest_onnxruntime=str(lowest_onnxruntime(features)),
        signature=signature,
        graphs={
            MAIN_GRAPH: GraphEntry(
                inputs=_ports(ChainMap(*(graph.inputs for graph in graphs)), signature, options),
                outputs=_ports(graphs[0].outputs, signature, options),
                batched_chunks=not has_group_query or Feature.GQA_QUERY_LENGTHS in features,
            )
        },
        mods=mods,
        partition=graphs[0].model.partition,
        storage=_storage(traced),
        stop_tokens=model.stop_tokens,
        penalties=model.penalties,
        notes=model.notes,
        ranks=ranks,
        files=files,
        **model.specs,
    )
    with writing(folder):
        (folder / MANIFEST).write_text(manifest.to_json(), encoding="utf-8")


def _files_of_encoder(folder: Path) -> dict[str, FileEntry]:
    """The entries of the encoder's build, which has been written."""
    own = folder / ENCODER_FOLDER
    files = {**read_manifest(own).files, MANIFEST: FileEntry.of(own / MANIFEST)}
    return {f"{ENCODER_FOLDER}/{name}": entry for name, entry in files.items()}


def _ports(tensors: Mapping[str, Tensor], signature: Signature, options: Options) -> dict[str, Port]:
    axes = axis_names(options.runtime, options.cache)
    names = tensors if signature.task == Task.FUNCTION else (*Role, *signature.token_inputs)
    return {
        name: Port(name=str(name), dtype=tensor.dtype.name, shape=[axes.get(str(n), n) for n in tensor.shape])
        for name in names
        if (tensor := tensors.get(name)) is not None
    }


def _signature(declared: Signature, graphs: Sequence[Graph]) -> Signature:
    """The declared signature, with the limits that only tracing shows."""
    signature = declared
    if limits := [graph.model.position_limit for graph in graphs if graph.model.position_limit]:
        longest = min(limits) if declared.any_length else min(*limits, declared.max_length)
        signature = signature.replace(max_length=longest, any_length=False)
    if declared.context_size:
        signature = signature.replace(context_is_cached=not any(map(reads_context_every_step, graphs)))
    return signature


def _rank_entries(
    model: Definition, options: Options, graphs: Sequence[Graph], traced: Sequence[Traced]
) -> list[RankEntry]:
    entries = []
    # Ranks that differ only in their tokens hold the same weights, and share the first one's data file.
    data_names: dict[int, str] = {}
    for rank, (graph, contents) in enumerate(zip(graphs, traced, strict=True)):
        name, data = _file_names(model, options, rank)
        data, heads = data_names.setdefault(graph.mesh.index("pp", "tp"), data), graph.model.heads
        entry = RankEntry(
            graph=name,
            data=data if contents.stored else None,
            weight_bytes=sum(stored.size for stored in contents.stored.values()),
            layers=span(graph.model.layers),
            query_heads=span(heads.query) if heads else None,
            kv_heads=span(heads.kv) if heads else None,
            caches=graph.model.caches,
            lowerings=graph.model.lowerings,
        )
        entries.append(entry)
    return entries


def _file_names(model: Definition, options: Options, rank: int) -> tuple[str, str]:
    """The names of a rank's graph file and of its weights' file."""
    if options.runtime == "transformers.js" and not (model.encoder or model.origin.part):
        return transformers_js.file_names(options)
    graph = "model.onnx" if options.ranks == 1 else f"rank{rank}.onnx"
    return graph, f"{graph}.data"


def _runtime_files(
    model: Definition, signature: Signature, options: Options, ranks: Sequence[RankEntry]
) -> Mapping[str, bytes]:
    rank = ranks[0]
    if model.origin.part:
        return {}
    if options.runtime == "genai" and len(ranks) > 1:
        return genai.rank_folders(model, signature, options, ranks)
    if model.encoder and options.runtime == "genai":
        return genai.whisper_files(model, options, rank)
    if options.runtime == "transformers.js":
        return transformers_js.side_files(model, signature, options, rank)
    is_plain = not (
        signature.has_encoder or signature.embedding_size or any(each.slots for each in rank.caches)
    )
    suits_genai = (options.cache, options.target, options.ranks, options.runtime) == (
        "growing",
        "cpu",
        1,
        None,
    )
    if options.runtime == "genai" or (
        suits_genai and signature.task == Task.GENERATE and is_plain and genai.has_usual_caches(rank.caches)
    ):
        return {genai.GENAI_CONFIG: genai.genai_config(model, signature, options, rank)}
    return {}


def _write_graphs(
    folder: Path, options: Options, ranks: Sequence[RankEntry], traced: Sequence[Traced]
) -> dict[str, FileEntry]:
    """Writes every rank's graph and weights, and returns the manifest's entries for the data files."""
    sharers: dict[str | None, list[int]] = defaultdict(list)
    for index, rank in enumerate(ranks):
        sharers[rank.data].append(index)
    files, axes = {}, axis_names(options.runtime, options.cache)
    with progress(
        "Writing weights", sum(ranks[group[0]].weight_bytes for group in sharers.values())
    ) as advance:
        for name, group in sharers.items():
            # A graph without weights never opens its data file.
            with DataFile(folder / (name or "unused"), advance) as data:
                for index in group:
                    traced[index].write(folder / ranks[index].graph, data, axes)
            if name:
                files[name] = FileEntry(size=data.size, sha256=data.sha256)
    return files


def _storage(traced: Sequence[Traced]) -> dict[str, Counter[str]]:
    runs = {
        (
            part.weight,
            part.rows,
            f"int{placement.bits}"
            + "-rotated" * bool(placement.rotation)
            + "-asymmetric" * bool(placement.zeros),
        )
        for graph in traced
        for stored in graph.stored.values()
        if (placement := stored.placement) and placement.bits
        for part in placement.slices
    }
    storage: dict[str, Counter[str]] = defaultdict(Counter)
    ends: Counter[str] = Counter()
    for weight, (start, stop), how in sorted(runs):
        # Ranks that share a KV head hold the same rows.
        storage[weight][how] += max(stop - max(start, ends[weight]), 0)
        ends[weight] = max(ends[weight], stop)
    return storage
