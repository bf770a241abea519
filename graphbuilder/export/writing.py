"""Writes traced graphs, their weights, their side files and the manifest."""

from collections import ChainMap, Counter, defaultdict
from collections.abc import Mapping, Sequence
from pathlib import Path

import safetensors.numpy

from graphbuilder.core.dims import evaluated
from graphbuilder.core.graphs import with_bodies
from graphbuilder.core.options import Options
from graphbuilder.core.signature import MAIN_GRAPH, Port, Role, Signature, Task
from graphbuilder.core.source import DENSE_WEIGHTS
from graphbuilder.core.target import AFTER_OPSET_21, Feature, features_after, lowest_onnxruntime
from graphbuilder.export.graphs import reads_context_every_step
from graphbuilder.export.recorded_mods import record_mods
from graphbuilder.export.requirements import with_fixed_sizes
from graphbuilder.export.runtimes import genai, transformers_js
from graphbuilder.folder.manifest import MANIFEST, FileEntry, GraphEntry, Manifest, RankEntry, span
from graphbuilder.models import Definition
from graphbuilder.tracing.data_file import DataFile
from graphbuilder.tracing.graph import Graph
from graphbuilder.tracing.saving import Traced
from graphbuilder.tracing.tensor import Tensor
from graphbuilder.util.errors import writing
from graphbuilder.util.progress import progress

# The names of a graph's file, and of its weights' file.
FileNames = tuple[str, str]
_SIDE_FILES = {"genai": genai.side_files, "transformers.js": transformers_js.side_files}


def write_build(
    folder: Path,
    model: Definition,
    options: Options,
    graphs: Mapping[str, Sequence[Graph]],
    runtime_graphs: Mapping[FileNames, Graph],
) -> None:
    """Writes a build.

    `graphs` has each named graph's ranks, and `runtime_graphs` those for another runtime.
    """
    entries, traced = {}, {names: graph.traced() for names, graph in runtime_graphs.items()}
    for name, ranks in graphs.items():
        own = dict(zip(_file_names(name, model, options), (graph.traced() for graph in ranks), strict=True))
        entries[name], traced = _graph_entry(model.graphs[name], options, ranks, own), traced | own
    side_files = dict(model.text_files)
    if options.runtime in _SIDE_FILES:
        side_files |= _SIDE_FILES[options.runtime](model, options, entries[MAIN_GRAPH])
    if model.dense_weights:
        dense = {name: weight.numpy() for name, weight in model.dense_weights.items()}
        side_files[DENSE_WEIGHTS] = safetensors.numpy.save(dense)
    small_files = sorted([*side_files, *(name for name, _ in traced)])
    with writing(folder):
        for name in small_files:
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
        for name, content in side_files.items():
            (folder / name).write_bytes(content)
    files = _write_graphs(folder, options, traced)
    of_the_opset = AFTER_OPSET_21 - features_after(options.opset or 0)
    manifest = Manifest(
        model=model.name,
        source=model.origin,
        options=options,
        lowest_onnxruntime=str(
            lowest_onnxruntime(
                {*of_the_opset, *(each for graph in traced.values() for each in graph.features)}
            )
        ),
        graphs=entries,
        wires=model.wires,
        stop_tokens=model.stop_tokens,
        penalties=model.penalties,
        notes=model.notes,
        files=files | {name: FileEntry.of(folder / name) for name in small_files},
    )
    with writing(folder):
        (folder / MANIFEST).write_text(manifest.to_json(), encoding="utf-8")


def _file_names(graph: str, model: Definition, options: Options) -> list[FileNames]:
    """The files of each rank of a graph. Any but the main graph's lie in a folder of its name."""
    if options.runtime == "transformers.js" and not model.wires:
        return [transformers_js.file_names(options)]
    folder, meshes = "" if graph == MAIN_GRAPH else f"{graph}/", map(options.mesh, range(options.ranks))
    names = [
        folder + ("model.onnx" if options.ranks == 1 else f"rank{rank}.onnx") for rank in range(options.ranks)
    ]
    # Ranks that differ only in their tokens hold the same weights, and share the first one's data file.
    first: dict[int, str] = {}
    return [
        (name, first.setdefault(mesh.index("pp", "tp"), f"{name}.data"))
        for name, mesh in zip(names, meshes, strict=True)
    ]


def _graph_entry(
    model: Definition, options: Options, graphs: Sequence[Graph], traced: Mapping[FileNames, Traced]
) -> GraphEntry:
    signature, ranks = (
        with_fixed_sizes(_signature(model.signature, graphs), options, graphs),
        list(traced.values()),
    )
    has_group_query = any(
        node.op_type == "GroupQueryAttention" for rank in ranks for node in with_bodies(rank.nodes)
    )
    return GraphEntry(
        signature=signature,
        inputs=_ports(ChainMap(*(graph.inputs for graph in graphs)), signature, options),
        outputs=_ports(graphs[0].outputs, signature, options),
        batched_chunks=not has_group_query
        or any(Feature.GQA_QUERY_LENGTHS in rank.features for rank in ranks),
        mods=record_mods(model.score_mod, model.mask_mod, signature.token_inputs),
        partition=ranks[0].facts.partition,
        storage=_storage(ranks),
        ranks=[_rank_entry(*names, rank) for names, rank in traced.items()],
        **model.specs,
    )


def _ports(tensors: Mapping[str, Tensor], signature: Signature, options: Options) -> dict[str, Port]:
    axes = options.axis_names
    names = tensors if signature.task == Task.FUNCTION else (*Role, *signature.token_inputs)
    return {
        name: Port(name=str(name), dtype=tensor.dtype.name, shape=[axes.get(str(n), n) for n in shape])
        for name in names
        if (tensor := tensors.get(name)) is not None
        for shape in [[evaluated(dim, options.fixed_sizes) for dim in tensor.shape]]
    }


def _signature(declared: Signature, graphs: Sequence[Graph]) -> Signature:
    """The declared signature, with the limits that only tracing shows."""
    signature = declared
    if limits := [graph.facts.position_limit for graph in graphs if graph.facts.position_limit]:
        longest = min(limits) if declared.any_length else min(*limits, declared.max_length)
        signature = signature.replace(max_length=longest, any_length=False)
    if declared.context_size:
        signature = signature.replace(context_is_cached=not any(map(reads_context_every_step, graphs)))
    return signature


def _rank_entry(name: str, data: str, rank: Traced) -> RankEntry:
    facts = rank.facts
    return RankEntry(
        graph=name,
        data=data if rank.stored else None,
        weight_bytes=rank.weight_bytes,
        layers=span(facts.layers),
        query_heads=span(facts.heads.query) if facts.heads else None,
        kv_heads=span(facts.heads.kv) if facts.heads else None,
        caches=facts.caches,
        lowerings=facts.lowerings,
    )


def _write_graphs(folder: Path, options: Options, traced: Mapping[FileNames, Traced]) -> dict[str, FileEntry]:
    """Writes every graph and its weights, and returns the manifest's entries for the data files."""
    sharers: dict[str, dict[str, Traced]] = defaultdict(dict)
    for (name, data_name), graph in traced.items():
        sharers[data_name][name] = graph
    files, axes = {}, options.axis_names
    total = sum(next(iter(graphs.values())).weight_bytes for graphs in sharers.values())
    with progress("Writing weights", total) as advance:
        for data_name, graphs in sharers.items():
            with DataFile(folder / data_name, advance) as data:
                for name, graph in graphs.items():
                    graph.write(folder / name, data, axes)
            # A graph without weights never opens its data file.
            if any(graph.stored for graph in graphs.values()):
                files[data_name] = FileEntry(size=data.size, sha256=data.sha256)
    return files


def _storage(ranks: Sequence[Traced]) -> dict[str, Counter[str]]:
    placements = (stored.placement for rank in ranks for stored in rank.stored.values() if stored.placement)
    runs = {
        (part.weight, part.rows, each.storage) for each in placements if each.storage for part in each.slices
    }
    storage: dict[str, Counter[str]] = defaultdict(Counter)
    ends: Counter[str] = Counter()
    for weight, (start, stop), how in sorted(runs):
        # Ranks that share a KV head hold the same rows.
        storage[weight][how] += max(stop - max(start, ends[weight]), 0)
        ends[weight] = max(ends[weight], stop)
    return storage
