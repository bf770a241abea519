"""Turns a finished graph into an ONNX file."""

import tempfile
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

import onnx
import onnx_ir as ir

from graphbuilder.core.errors import GraphError
from graphbuilder.core.storage import DataFile
from graphbuilder.core.target import COLLECTIVES, file_format, lowest_onnxruntime

if TYPE_CHECKING:
    from graphbuilder.core.graph import Graph


def live_nodes(nodes: Sequence[ir.Node], outputs: Iterable[ir.Value]) -> list[ir.Node]:
    """A collective always lives: another rank waits for it."""
    needed, live = set(outputs), []
    for node in reversed(nodes):
        if node.domain == COLLECTIVES or needed.intersection(node.outputs):
            live.append(node)
            needed.update(_operands([node]))
    return live[::-1]


def save_graph(graph: "Graph", path: Path) -> None:
    """Both files are written aside first, so that a failure leaves older ones whole."""
    try:
        with tempfile.TemporaryDirectory(dir=path.parent) as aside:
            with DataFile(Path(aside, f"{path.name}.data")) as data:
                write_model(graph, Path(aside, path.name), data)
            for written in sorted(Path(aside).iterdir(), reverse=True):
                written.replace(path.with_name(written.name))
    except OSError as error:
        raise GraphError(f"cannot save {path}: {error.strerror}") from None


def write_model(
    graph: "Graph", path: Path, data: DataFile, axis_names: Mapping[str, str] | None = None
) -> None:
    """`axis_names` renames the dimensions that are known only when the graph runs."""
    nodes = graph.nodes
    ir_version, opset = file_format(lowest_onnxruntime(graph.features))
    if not nodes:
        raise GraphError("the graph has no output: call graph.output(name, tensor) first")
    operands = dict.fromkeys(_operands(nodes))
    for value, stored in graph.stored.items():
        if value in operands:
            value.const_value = data.place(stored)
    domains = sorted({node.domain for node in with_bodies(nodes)} - {""})
    whole = ir.Graph(
        [tensor.value for tensor in graph.inputs.values()],
        [tensor.value for tensor in graph.outputs.values()],
        nodes=nodes,
        initializers=[value for value in operands if value.const_value is not None],
        opset_imports={"": opset, **dict.fromkeys(domains, 1)},
        name="graphbuilder",
    )
    try:
        model = ir.to_proto(ir.Model(whole, ir_version=ir_version, producer_name="graphbuilder"))
        if axis_names:
            _rename_axes(model.graph, axis_names)
        path.write_bytes(model.SerializeToString())
    finally:
        # A node or a value belongs to one IR graph at a time, and ours may be saved again.
        whole.remove(nodes)
        for values in (whole.inputs, whole.outputs, whole.initializers):
            values.clear()


def _rename_axes(graph: onnx.GraphProto, names: Mapping[str, str]) -> None:
    for value in (*graph.input, *graph.output, *graph.value_info):
        for dim in value.type.tensor_type.shape.dim:
            if dim.dim_param in names:
                dim.dim_param = names[dim.dim_param]
    for attribute in (attribute for node in graph.node for attribute in node.attribute):
        if attribute.HasField("g"):
            _rename_axes(attribute.g, names)


def with_bodies(nodes: Iterable[ir.Node]) -> Iterator[ir.Node]:
    for node in nodes:
        yield node
        for attribute in node.attributes.values():
            if attribute.type == ir.AttributeType.GRAPH:
                yield from with_bodies(attribute.as_graph())


def _operands(nodes: Iterable[ir.Node]) -> Iterator[ir.Value]:
    return (value for node in with_bodies(nodes) for value in node.inputs if value is not None)
