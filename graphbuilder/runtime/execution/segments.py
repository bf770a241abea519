"""Cuts a rank's graph at its collectives, since stock onnxruntime has none."""

from collections.abc import Sequence
from itertools import groupby

import onnx

from graphbuilder.core.errors import DamageError
from graphbuilder.core.target import COLLECTIVES
from graphbuilder.runtime.execution.protos import all_nodes, value_types

_INDEX_TYPES = (onnx.TensorProto.INT64, onnx.TensorProto.INT32, onnx.TensorProto.BOOL)


def cut(model: onnx.ModelProto, outputs: Sequence[str]) -> list[onnx.ModelProto | onnx.NodeProto]:
    """Plain models and the collectives between them, in order, which together give `outputs`."""
    graph, types = model.graph, value_types(model.graph)
    nodes = list(graph.node)
    pinned = {*outputs, *(name for node in nodes if node.domain == COLLECTIVES for name in node.input)}
    cloned = _index_arithmetic(graph, types, pinned)
    maker = {name: i for i in cloned for name in nodes[i].output}
    constants = {tensor.name: tensor for tensor in graph.initializer}
    given = {*(value.name for value in graph.input), *(name for node in nodes for name in node.output)}

    # Backwards, so that each part knows which of its results later ones need.
    parts: list[onnx.ModelProto | onnx.NodeProto] = []
    needed = set(outputs)
    order = [i for i in reversed(range(len(nodes))) if i not in cloned]
    for is_collective, run in groupby(order, lambda i: nodes[i].domain == COLLECTIVES):
        members = set(run)
        if is_collective:
            parts += [nodes[i] for i in sorted(members, reverse=True)]
            needed.update(name for i in members for name in nodes[i].input)
            continue
        results = [name for i in sorted(members) for name in nodes[i].output if name in needed]
        waiting = list(members)
        while waiting:
            makers = {maker[name] for name in _operands(nodes[waiting.pop()]) if name in maker} - members
            members |= makers
            waiting += makers
        body = [nodes[i] for i in sorted(members)]
        made = {name for node in body for name in node.output}
        used = dict.fromkeys(name for node in body for name in _operands(node) if name not in made)
        # An input that has an initializer too is optional, and stays an input.
        inputs = [name for name in used if name in given]
        if untyped := [name for name in (*inputs, *results) if name not in types]:
            raise DamageError(f"the value '{untyped[0]}' crosses a collective but has no type")
        if results:
            needed.update(inputs)
            part = onnx.helper.make_graph(
                body,
                f"segment{min(members)}_{max(members)}",
                [types[name] for name in inputs],
                [types[name] for name in results],
                [constants[name] for name in used if name in constants],
                value_info=[types[name] for name in sorted(made.difference(results)) if name in types],
            )
            opsets = [opset for opset in model.opset_import if opset.domain != COLLECTIVES]
            parts.append(onnx.helper.make_model(part, opset_imports=opsets, ir_version=model.ir_version))
    return parts[::-1]


def _index_arithmetic(
    graph: onnx.GraphProto, types: dict[str, onnx.ValueInfoProto], pinned: set[str]
) -> set[int]:
    """The nodes that only work out sizes and positions from the inputs.

    Each segment that needs one repeats it. Passed along instead, a size would be moved to the GPU and back.
    """
    known = {"", *(value.name for value in (*graph.input, *graph.initializer))}
    found = set()
    for i, node in enumerate(graph.node):
        integral = all(
            name in types and types[name].type.tensor_type.elem_type in _INDEX_TYPES for name in node.output
        )
        from_inputs = node.op_type == "Shape" or known.issuperset(_operands(node))
        if integral and from_inputs and node.domain != COLLECTIVES and pinned.isdisjoint(node.output):
            found.add(i)
            known.update(node.output)
    return found


def _operands(node: onnx.NodeProto) -> list[str]:
    return [name for inner in all_nodes([node]) for name in inner.input if name]
