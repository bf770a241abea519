"""Opens the sessions of a process's ranks together, so that none holds what another has already."""

import hashlib
import re
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from itertools import count
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir
from numpy.typing import NDArray
from onnx.helper import tensor_dtype_to_np_dtype

from graphbuilder.core.graphs import stored_bytes
from graphbuilder.folder.protos import all_graphs, all_nodes, dtype_of, external_place, shape_of
from graphbuilder.runtime.backends.base import Backend, Buffer
from graphbuilder.runtime.backends.cuda import CUDA
from graphbuilder.runtime.execution.sessions import Settings, open_session
from graphbuilder.runtime.execution.switch import switch
from graphbuilder.util.cores import usable_cores

# A segment without these only moves data or works out positions, and needs no pool of threads.
_HEAVY_OP = re.compile("MatMul|Gemm|Conv|Attention|MoE|Einsum")


@dataclass
class SharedSession:
    """A session of several segments. Its `inputs` and `outputs` stand for each one's by their order."""

    inputs: list[str]
    outputs: list[str]
    session: Any = None
    ranks: set[int] = field(default_factory=set)
    # A session does not keep the tensors that it was given alive.
    given: dict[str, Any] = field(default_factory=dict)
    # Which of the session's segments these are, if it is a switch over several.
    number: int | None = None


class Sessions:
    """A process's sessions. Ask for all of them, and then `open` them.

    Each session keeps its own repacked weights on the CPU, and its own cuBLAS handles on a GPU, so equal
    segments get one session. Each would upload its own tensors too, so any that several use is uploaded here.
    """

    def __init__(self) -> None:
        self._wanted: dict[object, tuple[SharedSession, onnx.ModelProto, Path, Settings]] = {}
        self._uploaded: dict[object, Buffer] = {}

    def upload(self, tensor: onnx.TensorProto, path: Path, device: Backend) -> Buffer:
        """A tensor on a device, uploaded once however many of its ranks ask for it."""
        if (key := (device, external_place(tensor))) not in self._uploaded:
            dtype, shape = tensor_dtype_to_np_dtype(tensor.data_type), tuple(tensor.dims)
            (buffer,) = device.lasting([(dtype, shape)])
            buffer.write(_stored_bytes(tensor, path).view(dtype).reshape(shape))
            self._uploaded[key] = buffer
        return self._uploaded[key]

    def ask_for(self, model: onnx.ModelProto, path: Path, settings: Settings, rank: int) -> SharedSession:
        key: object = object()
        if settings.is_segment and not settings.profile:
            # A GPU's session has one stream, so it serves one rank.
            key = (settings, None if settings.device.is_host else rank, _structure(model))
        if key not in self._wanted:
            given, made = (
                [value.name for value in values] for values in (model.graph.input, model.graph.output)
            )
            self._wanted[key] = (SharedSession(given, made), model, path, settings)
        shared = self._wanted[key][0]
        shared.ranks.add(rank)
        return shared

    def open(self) -> None:
        self._upload_common_tensors()
        alike = defaultdict(list)
        for shared, model, path, settings in self._wanted.values():
            # Each rank that calls it brings one thread itself. Sharing adds no threads past the cores.
            for_all = settings.threads and (settings.threads - 1) * len(shared.ranks) + 1
            threads = min(for_all, max(settings.threads, usable_cores()))
            if settings.is_segment and not any(
                _HEAVY_OP.search(node.op_type) for node in all_nodes(model.graph.node)
            ):
                threads = 1
            shares_pool = (
                threads > 1 and settings.is_segment and settings.device.is_host and not settings.profile
            )
            key = (frozenset(shared.ranks), _ports(model)) if shares_pool else object()
            alike[key, path, replace(settings, threads=threads)].append((shared, model))
        self._wanted.clear()
        while alike:
            (_, path, settings), members = alike.popitem()
            _open_as_one(members, path, settings)

    def _upload_common_tensors(self) -> None:
        uses = [
            (shared, tensor, path, (settings.device, place, tensor.data_type))
            for shared, model, path, settings in self._wanted.values()
            for tensor in model.graph.initializer
            if isinstance(settings.device, CUDA) and (place := external_place(tensor))
        ]
        counts, views = Counter(key for *_, key in uses), {}
        for shared, tensor, path, key in uses:
            if counts[key] > 1:
                if key not in views:
                    data = _stored_bytes(tensor, path)
                    views[key] = key[0].initializer(data, tensor.data_type, tuple(tensor.dims))
                shared.given[tensor.name] = views[key]


def _open_as_one(
    members: Sequence[tuple[SharedSession, onnx.ModelProto]], path: Path, settings: Settings
) -> None:
    """Gives segments with the same ports one session, and so one pool of threads."""
    (first, model), *others = members
    if not others:
        first.session = open_session(model, path, settings, first.given)
        return
    model = switch([segment for _, segment in members])
    inputs, outputs = (
        [value.name for value in values] for values in (model.graph.input[:-1], model.graph.output)
    )
    session = open_session(model, path, settings)
    for number, (shared, _) in enumerate(members):
        shared.session, shared.number, shared.inputs, shared.outputs = session, number, inputs, outputs


def _ports(model: onnx.ModelProto) -> tuple[object, ...]:
    """The types of a model's inputs and of its outputs."""
    graph = model.graph
    return tuple(
        tuple(value.type.SerializeToString() for value in values) for values in (graph.input, graph.output)
    )


def _stored_bytes(tensor: onnx.TensorProto, path: Path) -> NDArray[np.uint8]:
    return stored_bytes(ir.serde.deserialize_tensor(tensor, path.parent))


def _structure(model: onnx.ModelProto) -> bytes:
    """A digest that is the same for graphs that differ only in their names."""
    numbers = defaultdict[str, object](count().__next__, {"": None})
    graphs = all_graphs(model.graph)
    for tensor in (tensor for graph in graphs for tensor in graph.initializer):
        content = (tensor.data_type, tuple(tensor.dims), external_place(tensor), tensor.raw_data)
        # Only numbers that are stored raw or outside can be compared so.
        numbers[tensor.name] = content if content[2] or content[3] else tensor.SerializeToString()
    facts: list[object] = [(opset.domain, opset.version) for opset in model.opset_import]
    for graph in graphs:
        for values in (graph.input, graph.output):
            facts.append([(numbers[value.name], dtype_of(value), shape_of(value)) for value in values])
        for node in graph.node:
            attributes = [a.name if a.HasField("g") else a.SerializeToString() for a in node.attribute]
            operands = [[numbers[name] for name in names] for names in (node.input, node.output)]
            facts.append((node.domain, node.op_type, attributes, operands))
    return hashlib.sha256(repr(facts).encode()).digest()
