"""Turns a finished graph into an ONNX file."""

import tempfile
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import onnx
import onnx_ir as ir

from graphbuilder.core.annotations import METADATA_KEY, Annotations, NodeProbe, Probe, Tap
from graphbuilder.core.graphs import operands, with_bodies
from graphbuilder.core.regions import Region
from graphbuilder.core.target import (
    FORMAT_VERSION,
    IR_VERSIONS,
    PRODUCER,
    Feature,
    Target,
    file_format,
    lowest_onnxruntime,
)
from graphbuilder.tracing.data_file import DataFile, Stored
from graphbuilder.tracing.fixed_shapes import fix_shapes
from graphbuilder.tracing.legalize import legalize
from graphbuilder.tracing.model_scope import ModelFacts
from graphbuilder.util.errors import GraphError, OptionError, writing


@dataclass(frozen=True)
class Traced:
    """All that a file needs of a graph, without what no output uses."""

    inputs: list[ir.Value]
    outputs: list[ir.Value]
    nodes: list[ir.Node]
    stored: dict[ir.Value, Stored]
    probes: list[Probe]
    taps: list[Tap]
    node_probes: list[NodeProbe]
    features: frozenset[Feature]
    target: Target
    opsets: Mapping[str, int]
    regions: Sequence[Region]
    facts: ModelFacts

    @property
    def weight_bytes(self) -> int:
        return sum(stored.size for stored in self.stored.values())

    def save(self, path: Path) -> None:
        """Both files are written aside first, so that a failure leaves older ones whole."""
        with writing(path):
            scratch = tempfile.TemporaryDirectory(dir=path.parent)
        with scratch as aside:
            with DataFile(Path(aside, f"{path.name}.data")) as data:
                self.write(Path(aside, path.name), data)
            with writing(path):
                for written in sorted(Path(aside).iterdir(), reverse=True):
                    written.replace(path.with_name(written.name))

    def write(self, path: Path, data: DataFile, axis_names: Mapping[str, str | int] | None = None) -> None:
        """`axis_names` renames the dimensions that are known only when the graph runs."""
        if not self.nodes:
            raise GraphError("the graph has no output: call graph.output(name, tensor) first")
        for value, stored in self.stored.items():
            value.const_value = data.place(stored)
        model = self.to_proto(axis_names or {})
        placements = [stored.placement for stored in self.stored.values() if stored.placement]
        notes = Annotations(
            probes=self.probes, taps=self.taps, node_probes=self.node_probes, placements=placements
        )
        model.metadata_props.add(key=METADATA_KEY, value=notes.model_dump_json(exclude_defaults=True))
        with writing(path):
            path.write_bytes(model.SerializeToString())

    def to_proto(self, axis_names: Mapping[str, str | int]) -> onnx.ModelProto:
        """The graph as a model. `axis_names` renames its free dimensions."""
        ir_version, opset = file_format(lowest_onnxruntime(self.features))
        if self.target.opset:
            ir_version, opset = IR_VERSIONS[self.target.opset], self.target.opset
            _check_opset(self.nodes, opset)
        domains = sorted({node.domain for node in with_bodies(self.nodes)} - {""})
        opsets = {"": min(opset, self.target.newest_opset), **dict.fromkeys(domains, 1)}
        whole = ir.Graph(
            self.inputs,
            self.outputs,
            nodes=self.nodes,
            initializers=[
                value for value in dict.fromkeys(operands(*self.nodes)) if value.const_value is not None
            ],
            opset_imports={domain: self.opsets.get(domain, version) for domain, version in opsets.items()},
            name="graphbuilder",
        )
        try:
            for region in self.regions:
                region.record()
            producer: dict[str, Any] = {"producer_name": PRODUCER, "producer_version": str(FORMAT_VERSION)}
            model = ir.to_proto(ir.Model(whole, ir_version=ir_version, **producer))
        finally:
            # A node or a value belongs to one IR graph at a time, and ours may be saved again.
            whole.remove(self.nodes)
            for values in (whole.inputs, whole.outputs, whole.initializers):
                values.clear()
        if self.target.shapes:
            fix_shapes(model, self.target.shapes)
        if self.target.integer_kernels:
            legalize(model.graph, self.target)
        if axis_names:
            _rename_axes(model.graph, axis_names)
        return model


def _check_opset(nodes: Sequence[ir.Node], opset: int) -> None:
    for node in (node for node in with_bodies(nodes) if not node.domain):
        schema = onnx.defs.get_schema(node.op_type, opset) if onnx.defs.has(node.op_type, opset) else None
        is_known = schema and not schema.deprecated and node.attributes.keys() <= schema.attributes.keys()
        if not (schema and is_known and len(node.inputs) <= schema.max_input):
            raise OptionError(f"opset {opset} has no {node.op_type} like that of {node.name}; raise --opset")


def _rename_axes(graph: onnx.GraphProto, names: Mapping[str, str | int]) -> None:
    for value in (*graph.input, *graph.output, *graph.value_info):
        for dim in value.type.tensor_type.shape.dim:
            if (name := names.get(dim.dim_param)) is not None:
                setattr(dim, "dim_value" if isinstance(name, int) else "dim_param", name)
    for attribute in (attribute for node in graph.node for attribute in node.attribute):
        if attribute.HasField("g"):
            _rename_axes(attribute.g, names)
