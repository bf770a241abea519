"""Reads an ONNX file into an `ImportedGraph`. Weights that lie in a data file stay there."""

import re
from collections.abc import Mapping
from functools import partial
from pathlib import Path

import onnx
import onnx.version_converter
import onnx_ir as ir
from onnx_ir.passes.common import (
    InlinePass,
    LiftConstantsToInitializersPass,
    LiftSubgraphInitializersToMainGraphPass,
)

from graphbuilder.core.graphs import bodies_of, operands, stored_bytes, stored_numbers
from graphbuilder.core.target import NEWEST_OPSET
from graphbuilder.folder.protos import all_graphs, all_nodes, tensor_bytes
from graphbuilder.imported.graph import Constant, ImportedGraph, Node, Value
from graphbuilder.imported.old_ops import UPGRADED_BY_HAND, upgrade_by_hand
from graphbuilder.imported.shape_inference import Inferred, infer_shapes
from graphbuilder.util.errors import SourceError, summary

# Shapes, axes and scales are smaller than this, and weights larger.
_SMALL_BYTES = 1024
_UNOFFICIAL = "unofficial"
# onnxruntime has no kernels for these ops from opset 22 on.
_ONLY_UP_TO_OPSET_21 = re.compile(r"GlobalLpPool|MaxRoiPool|Multinomial|Random\w+|RoiAlign")
# torch's list of the modules that a node lies in, which ends with the node itself.
_SCOPES, _INNERMOST_MODULE = "pkg.torch.onnx.name_scopes", re.compile(r"'([\w.]+)', '\w+'\]$")


def read_graph(model: onnx.ModelProto, folder: Path) -> ImportedGraph:
    """The graph of a model whose data files lie in `folder`. This uses the model up."""
    modules = {node.name: module for node in model.graph.node if (module := _module_of(node))}
    weights = _take_out_weights(model, folder)
    try:
        imported = ir.from_proto(_upgraded(_inlined(model)))
        imported.graph.sort()
    except (RuntimeError, ValueError, onnx.version_converter.ConvertError, ir.serde.SerdeError) as error:
        raise SourceError(f"its graph cannot be brought to opset {NEWEST_OPSET}: {summary(error)}") from None
    LiftConstantsToInitializersPass(lift_all_constants=True, size_limit=0)(imported)
    LiftSubgraphInitializersToMainGraphPass()(imported)
    ir.external_data.set_base_dir(imported.graph, folder)
    graph = imported.graph
    inputs = [value for value in graph.inputs if value.name not in weights and value.const_value is None]
    inferred, values = infer_shapes(imported, inputs), dict[ir.Value, Value]()
    for value in (*graph.inputs, *graph.initializers.values(), *(x for node in graph for x in node.outputs)):
        tensor = weights.get(str(value.name), value.const_value)
        values[value] = _value(value, inferred[value], tensor)
    nodes = [_node(node, values, modules) for node in graph]
    if missing := [value.name for value in graph.outputs if value not in values]:
        raise SourceError(f"no node gives its output '{missing[0]}'")
    outputs = {str(value.name): values[value] for value in graph.outputs}
    opsets = {domain: version for domain, version in imported.opset_imports.items() if domain != _UNOFFICIAL}
    return ImportedGraph([values[value] for value in inputs], outputs, (), opsets).with_nodes(nodes)


def _module_of(node: onnx.NodeProto) -> str | None:
    scopes = next((entry.value for entry in node.metadata_props if entry.key == _SCOPES), "")
    return match[1] if (match := _INNERMOST_MODULE.search(scopes)) else None


def _take_out_weights(model: onnx.ModelProto, folder: Path) -> dict[str, ir.TensorProtocol]:
    """Leaves each weight as an input, so that onnx's tools, which copy a model, never see its bytes."""
    graph, weights = model.graph, {}
    if graph.sparse_initializer:
        raise SourceError("it has sparse initializers")
    constants = {tensor.name for tensor in graph.initializer}
    inputs = [value for value in graph.input if value.name not in constants]
    for index in reversed(range(len(graph.initializer))):
        proto = graph.initializer[index]
        if proto.data_type == onnx.TensorProto.STRING:
            raise SourceError(f"its initializer '{proto.name}' holds strings")
        if tensor_bytes(proto) > _SMALL_BYTES:
            weights[proto.name] = ir.serde.deserialize_tensor(graph.initializer.pop(index), folder)
            inputs.append(onnx.helper.make_tensor_value_info(proto.name, proto.data_type, proto.dims))
        elif proto.external_data:
            numbers = stored_bytes(ir.serde.deserialize_tensor(proto, folder))
            proto.raw_data, proto.data_location = numbers.tobytes(), onnx.TensorProto.DEFAULT
            proto.ClearField("external_data")
    graph.ClearField("input")
    graph.input.extend(inputs)
    return weights


def _inlined(model: onnx.ModelProto) -> onnx.ModelProto:
    """The model without local functions. As in onnxruntime, their nodes take the model's own opsets."""
    if not model.functions:
        return model
    inlined = ir.from_proto(model)
    for function in inlined.functions.values():
        function.opset_imports.update(inlined.opset_imports)
    return ir.to_proto(InlinePass()(inlined).model)


def _upgraded(model: onnx.ModelProto) -> onnx.ModelProto:
    """The model at an opset that has the ops which we add."""
    model.ir_version = max(model.ir_version, onnx.IR_VERSION_2019_1_22)
    # Users name an output's axes as they please.
    for output in model.graph.output:
        output.type.tensor_type.ClearField("shape") if output.type.HasField("tensor_type") else None
    version = max((each.version for each in model.opset_import if each.domain in ("", "ai.onnx")), default=0)
    nodes = list(all_nodes(model.graph.node))
    wanted = 21 if any(_ONLY_UP_TO_OPSET_21.fullmatch(node.op_type) for node in nodes) else NEWEST_OPSET
    if version >= wanted:
        return model
    if not version:
        model.opset_import.append(onnx.helper.make_opsetid("", wanted))
        return model
    for graph in all_graphs(model.graph):
        upgrade_by_hand(graph, version)
    # onnxruntime keeps a few ops of its own in ONNX's domain, where the converter does not know them.
    model.opset_import.append(onnx.helper.make_opsetid(_UNOFFICIAL, 1))
    for node in all_nodes(model.graph.node):
        is_known = onnx.defs.has(node.op_type, version) and node.op_type not in UPGRADED_BY_HAND
        node.domain = node.domain or ("" if is_known else _UNOFFICIAL)
    model = onnx.version_converter.convert_version(model, wanted)
    for node in all_nodes(model.graph.node):
        node.domain = "" if node.domain == _UNOFFICIAL else node.domain
    return model


def _value(value: ir.Value, inferred: Inferred, tensor: ir.TensorProtocol | None) -> Value:
    name = str(value.name)
    constant = None if tensor is None else Constant(name, partial(stored_numbers, tensor))
    return Value(name, value.type, inferred.shape, constant, inferred.contents)


def _node(node: ir.Node, values: Mapping[ir.Value, Value], modules: Mapping[str, str]) -> Node:
    name = node.name or str(node.outputs[0].name)
    if missing := [value.name for value in node.inputs if value is not None and value not in values]:
        raise SourceError(f"its node '{name}' reads '{missing[0]}', which nothing gives")
    read = (value for body in bodies_of(node) for value in operands(*body))
    return Node(
        f"{modules[name]}/{name}" if name in modules else name,
        f"{node.domain}.{node.op_type}".lstrip("."),
        [values[value] if value else None for value in node.inputs],
        [values[value] if value.name else None for value in node.outputs],
        # An empty list does not say what it is a list of.
        {key: each if each.value in ((), []) else each.value for key, each in node.attributes.items()},
        {value: values[value] for value in read if value in values},
    )
