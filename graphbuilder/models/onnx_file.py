"""The definition of anyone's ONNX file."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path

import onnx_ir as ir

from graphbuilder.checkpoint.documents import within
from graphbuilder.core.annotations import Partition
from graphbuilder.core.sharding import AXES, Mesh
from graphbuilder.core.signature import Port, Signature
from graphbuilder.core.source import Origin
from graphbuilder.core.target import AFTER_OPSET_21, COLLECTIVES, Feature
from graphbuilder.core.weights import Weights
from graphbuilder.folder.protos import all_nodes, read_model
from graphbuilder.imported.arithmetic import share_of, uncounted
from graphbuilder.imported.emitter import Emitter
from graphbuilder.imported.graph import ALL_REDUCE, ATTEND, ImportedGraph, Node, Value
from graphbuilder.imported.normalizing import normalize
from graphbuilder.imported.placements import Placements
from graphbuilder.imported.quantized import with_projections
from graphbuilder.imported.reading import read_graph
from graphbuilder.imported.sequence_parallel import emit_graph
from graphbuilder.imported.tensor_parallel import split_by_tensor
from graphbuilder.imported.weights import projection_weights
from graphbuilder.models.definition import Definition
from graphbuilder.specs.layers import Precision
from graphbuilder.tracing.graph import Graph, current_graph
from graphbuilder.tracing.tensor import Tensor
from graphbuilder.util.errors import DamageError, OptionError, SourceError

_CACHE_INPUT = re.compile(r"past[._](key|value|conv|recurrent|\d)")
_RANDOM_OP = re.compile(r"Random\w+|Bernoulli|Multinomial")


def define_onnx_file(path: Path) -> Definition:
    try:
        model = read_model(path)
    except DamageError as error:
        raise SourceError(str(error)) from None
    with within(path):
        if any(node.domain.startswith(COLLECTIVES) for node in all_nodes(model.graph.node)):
            raise SourceError("this is one rank of a sharded build; build from that build's own source")
        is_random = any(_RANDOM_OP.fullmatch(node.op_type) for node in all_nodes(model.graph.node))
        graph = normalize(read_graph(model, path.parent))
        inputs = {value.name: _port(value) for value in graph.inputs}
        for name, value in graph.outputs.items():
            if value.dtype in (None, ir.DataType.STRING) or name in inputs:
                raise SourceError(f"its output '{name}' is not a tensor of numbers, or is one of its inputs")
    splittable, quantized = with_projections(graph)
    has_cache = any(map(_CACHE_INPUT.match, inputs))
    obstacle = "it has a KV cache; build from its checkpoint instead" if has_cache else None
    obstacle = "each rank would draw other random numbers" if is_random else obstacle
    notes = {
        "its KV cache stays plain inputs and outputs; to generate, build its checkpoint": has_cache,
        "no attention was found in it": not has_cache and all(node.op != ATTEND for node in graph.nodes),
    }
    return Definition(
        "ONNX graph",
        _Forward(graph, splittable, obstacle),
        Weights(projection_weights(graph) | quantized),
        Signature.of_function(),
        Origin(kind="onnx", location=str(path.absolute())),
        inputs=inputs,
        dtype=_precision(graph),
        notes=tuple(note for note, applies in notes.items() if applies),
    )


def _precision(graph: ImportedGraph) -> Precision:
    """The coarsest floats that the graph computes in."""
    used = {value.dtype for node in graph.nodes for value in node.outputs if value}
    return "bf16" if ir.DataType.BFLOAT16 in used else "fp16" if ir.DataType.FLOAT16 in used else "fp32"


def _port(value: Value) -> Port:
    if value.dtype in (None, ir.DataType.STRING):
        raise SourceError(f"its input '{value.name}' is not a tensor of numbers")
    assert value.dtype is not None
    shape = [int(size) if size.is_Integer else str(size) for size in value.sizes]
    return Port(name=value.name, dtype=value.dtype.numpy().name, shape=shape)


@dataclass
class _Forward:
    """Traces a rank's part of a graph. An `obstacle` says why there can be only one rank."""

    whole: ImportedGraph
    # The same, with its quantized products as projections.
    splittable: ImportedGraph
    obstacle: str | None
    # How the first rank's sums over tp are split by token, which must be the same on every rank.
    _sums: dict[Mesh, list[object]] = field(default_factory=dict)

    def __call__(self, weights: Weights, inputs: Mapping[str, Tensor]) -> Mapping[str, Tensor]:
        graph = current_graph()
        mesh = graph.mesh
        if self.obstacle and mesh.size(*AXES) > 1:
            raise OptionError(f"this graph cannot be split, since {self.obstacle}")
        for name, weight in weights.entries.items():
            weights.take(name, weight.shape)
        self._mark_as_imported(graph)
        whole = self.whole if mesh.size(*AXES) == 1 else self.splittable
        source, by_tensor = split_by_tensor(whole, mesh) if mesh.tp > 1 else (whole, set[Node]())
        placements = Placements(source, Emitter(source, weights), {x: inputs[x.name] for x in source.inputs})
        with graph.mixing_tokens():
            outputs = emit_graph(placements)
        self._check_sums(placements)
        by_token = {node for node in source.nodes if node.y in placements.computed}
        graph.facts.partition = Partition(
            sample_sizes={str(name): size for name, size in source.sample_sizes.items()},
            split_by_token=share_of(source, by_token) if placements.ranks > 1 else None,
            split_by_tensor=share_of(whole, by_tensor) if mesh.tp > 1 else None,
            gathers=placements.gathers,
            uncounted=uncounted(whole),
        )
        if mesh.tp > 1 and not by_tensor:
            graph.facts.notes.append(
                "nothing in it can be split by --tp, so those ranks each hold and compute all of it"
            )
        if placements.ranks > 1 and not by_token:
            graph.facts.notes.append(
                "nothing in it can be split by token, so those ranks each compute all of it"
            )
        return outputs

    def _mark_as_imported(self, graph: Graph) -> None:
        graph.features.add(Feature.IMPORTED)
        graph.opsets = dict(self.whole.opsets)
        if not self.whole.has_newer_ops:
            graph.target = replace(graph.target, features=graph.target.features - AFTER_OPSET_21)

    def _check_sums(self, placements: Placements) -> None:
        held = (placements.computed.get(node.y) for node in placements.source.nodes if node.op == ALL_REDUCE)
        layouts: list[object] = [share and share.layout for share in held]
        if self._sums.setdefault(replace(placements.mesh, rank=0), layouts) != layouts:
            raise OptionError(
                "this graph's tokens cannot be split alike on every rank of --tp; use one scheme"
            )
