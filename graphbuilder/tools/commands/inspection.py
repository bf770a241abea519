"""Facts about a build or a graph, found without running it."""

import math
import re
from collections import Counter
from collections.abc import Callable
from pathlib import Path
from typing import Any

import onnx

from graphbuilder.core.dims import factors
from graphbuilder.core.options import Options
from graphbuilder.core.sharding import AXES, Mesh, tokens_per_rank
from graphbuilder.core.signature import LOCAL_TOKENS, MAIN_GRAPH, Role, Task
from graphbuilder.folder.access import open_build, settled
from graphbuilder.folder.manifest import GraphEntry, Manifest
from graphbuilder.folder.protos import all_nodes, dtype_of, read_model, shape_of, tensor_bytes
from graphbuilder.folder.reading import read_listing
from graphbuilder.kernels.swap import preview_swap
from graphbuilder.runtime.execution.collectives import Collective, collectives_in
from graphbuilder.tools.output.next_steps import opens_in
from graphbuilder.verification.opening import locate_graph
from graphbuilder.verification.packed import PACKED_GRAPH

Facts = dict[str, Any]
# Prefill traffic is worked out for a first step of this many tokens.
PREFILL_TOKENS = 512
# Rotary tables, ours and onnxruntime-genai's, and a graph's other constants.
_NOT_WEIGHTS = re.compile(rf"^(rotary\.|cache_scales\.|(cos|sin)_cache|{Role.EVICTED}$)|/constant_\d+$")


def inspect(path: Path) -> Facts:
    found = locate_graph(path)
    if found.is_dir() and not isinstance(read_listing(settled(found)), Manifest):
        found /= PACKED_GRAPH
    if found.is_file():
        return {"path": str(path), "ranks": [{"rank": 0, **_graph_facts(read_model(found), found)}]}
    manifest = open_build(found)
    graphs = {name: _entry_facts(found, graph, manifest.options) for name, graph in manifest.graphs.items()}
    return {
        "path": str(path),
        "format_version": manifest.format_version,
        "model": manifest.model,
        "lowest_onnxruntime": manifest.lowest_onnxruntime,
        "opens_in": opens_in(manifest),
        "source": manifest.source.model_dump(exclude_none=True),
        "options": manifest.options.model_dump(exclude_none=True),
        **graphs.pop(MAIN_GRAPH),
        "upstream": graphs,
        "wires": [wire.model_dump() for wire in manifest.wires],
    }


def is_weight(name: str) -> bool:
    return not _NOT_WEIGHTS.search(name)


def _graph_facts(model: onnx.ModelProto, path: Path) -> Facts:
    graph, swap = model.graph, preview_swap(model, path.parent)
    constants = {tensor.name for tensor in graph.initializer}

    def signature(value: onnx.ValueInfoProto) -> Facts:
        return {"name": value.name, "dtype": str(dtype_of(value)), "shape": list(shape_of(value))}

    ops = Counter(f"{node.domain}.{node.op_type}".lstrip(".") for node in all_nodes(graph.node))
    return {
        "file": path.name,
        "inputs": [signature(value) for value in graph.input if value.name not in constants],
        "outputs": [signature(value) for value in graph.output],
        "ops": dict(ops.most_common()),
        "replaced_ops": dict(swap.replaced.most_common()),
        "native_ops": dict(swap.native_ops.most_common()),
        "weight_bytes": sum(tensor_bytes(tensor) for tensor in graph.initializer if is_weight(tensor.name)),
    }


def _entry_facts(folder: Path, graph: GraphEntry, options: Options) -> Facts:
    return {
        "task": graph.signature.task,
        "max_length": graph.signature.max_length,
        **({"partition": graph.partition.model_dump()} if graph.partition else {}),
        "ranks": [_rank_facts(folder, graph, options.mesh(rank)) for rank in range(options.ranks)],
    }


def _rank_facts(folder: Path, graph: GraphEntry, mesh: Mesh) -> Facts:
    entry = graph.ranks[mesh.rank]
    model = read_model(folder / entry.graph)
    facts = {
        "rank": mesh.rank,
        "mesh": {axis: mesh.index(axis) for axis in AXES if mesh.size(axis) > 1},
        **_graph_facts(model, folder / entry.graph),
        "file": entry.graph,
        "lowerings": [lowering.model_dump() for lowering in entry.lowerings],
    }
    if graph.signature.task != Task.FUNCTION:
        facts["cache_bytes_per_token"] = (
            sum(cache.bytes_in_ring(mesh.ring) for cache in entry.caches) // mesh.ring
        )
        facts |= traffic(model.graph, mesh, graph.signature.causal)
    spans = {"layers": entry.layers, "query_heads": entry.query_heads, "kv_heads": entry.kv_heads}
    return facts | {name: list(range(*span)) for name, span in spans.items() if span}


def traffic(
    graph: onnx.GraphProto, mesh: Mesh, causal: bool, times: Callable[[str], int] = lambda _: 1
) -> Facts:
    """The bytes that a rank sends in a step. `times` says how many nodes one of that name stands for."""
    calls = [(call, times(node.name)) for node, call in collectives_in(graph, mesh.rank)]
    return {
        "prefill_bytes_sent_per_token": _bytes_sent(calls, mesh, PREFILL_TOKENS) // PREFILL_TOKENS,
        "decode_bytes_sent_per_token": _bytes_sent(calls, mesh, 1) if causal else None,
    }


def _bytes_sent(calls: list[tuple[Collective, int]], mesh: Mesh, seq: int) -> int:
    """Bytes sent in a step of one row: a first step, or a decode step if `seq` is 1."""
    local = tokens_per_rank(seq, mesh)
    per_member = local * mesh.ulysses
    # Format 1's ring is unrolled, and all of a rank's queries ask the caches in decode.
    is_unrolled = all(call.op != "RingStart" for call, _ in calls)
    asking = per_member if is_unrolled and seq == 1 else 1
    sizes = {"seq": seq, LOCAL_TOKENS: local, "asking": asking, "travelling": per_member * (seq > 1)}

    def elements(dim: int | str) -> int:
        number, names = factors(dim)
        return number * math.prod(sizes.get(name, 1) for name in names)

    return sum(
        count * call.bytes_sent(math.prod(map(elements, call.shape)) * call.dtype.itemsize)
        for call, count in calls
    )
