"""Cuts a rank's graph at its collectives, since stock onnxruntime has none."""

from collections.abc import Container, Sequence
from itertools import groupby

import onnx

from graphbuilder.core.target import COLLECTIVES
from graphbuilder.folder.protos import all_nodes, model_like, value_types
from graphbuilder.util.errors import DamageError

_INDEX_TYPES = (onnx.TensorProto.INT64, onnx.TensorProto.INT32, onnx.TensorProto.BOOL)
# A buffer has at least a byte for each element.
_PACKED = (onnx.TensorProto.INT4, onnx.TensorProto.UINT4)
# Their CUDA kernels may repack constant weights for speed.
_REPACKING = ("MatMulNBits", "MoE", "QMoE")


def cut(
    model: onnx.ModelProto, outputs: Sequence[str], *, indices_first: bool = False
) -> list[onnx.ModelProto | onnx.NodeProto]:
    """Plain models and the collectives between them, in order, which together give `outputs`.

    With `indices_first`, a first model works out the sizes and positions. Ranks that differ only in their
    tokens then have the later ones in common.
    """
    graph, types = model.graph, value_types(model.graph)
    nodes = list(graph.node)
    cuts = {i for i, node in enumerate(nodes) if node.domain == COLLECTIVES}
    pinned = {*outputs, *(name for node in nodes if node.domain == COLLECTIVES for name in node.input)}
    first = _index_arithmetic(graph, types, set(), any_shape=False) if indices_first else set()
    # Each segment repeats these. Passed along instead, a size would be moved to the GPU and back.
    cloned = _index_arithmetic(graph, types, pinned, any_shape=True) - first
    maker = {name: i for i in cloned for name in nodes[i].output}
    constants = {tensor.name: tensor for tensor in graph.initializer}
    given = {*(value.name for value in graph.input), *(name for node in nodes for name in node.output)}

    # Backwards, so that each part knows which of its results later ones need.
    parts: list[onnx.ModelProto | onnx.NodeProto] = []
    needed = set(outputs)
    order = sorted(set(range(len(nodes))) - cloned, key=lambda i: (i in first, -i))
    for (_, is_collective), run in groupby(order, lambda i: (i in first, i in cuts)):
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
            parts.append(model_like(model, part))
    return parts[::-1]


def drop_unused_inputs(graph: onnx.GraphProto) -> None:
    used = {
        *(value.name for value in graph.output),
        *(name for node in graph.node for name in _operands(node)),
    }
    for index in reversed(range(len(graph.input))):
        if graph.input[index].name not in used:
            del graph.input[index]


def movable_weights(graph: onnx.GraphProto) -> list[onnx.TensorProto]:
    """Those that gain nothing from being constants on a GPU. As inputs, they let layers share a session."""
    constants = {"", *(tensor.name for tensor in graph.initializer)}
    staying = {
        name
        for node in all_nodes(graph.node)
        if node.op_type in _REPACKING or constants.issuperset(node.input)
        for name in node.input
    }
    stored = (
        tensor for tensor in graph.initializer if tensor.external_data and tensor.data_type not in _PACKED
    )
    return [tensor for tensor in stored if tensor.name not in staying]


def make_inputs(segment: onnx.ModelProto, names: Container[str]) -> None:
    """Turns the named initializers into graph inputs."""
    graph = segment.graph
    for index in reversed(range(len(graph.initializer))):
        if graph.initializer[index].name in names:
            tensor = graph.initializer.pop(index)
            graph.input.append(onnx.helper.make_tensor_value_info(tensor.name, tensor.data_type, tensor.dims))


def _index_arithmetic(
    graph: onnx.GraphProto, types: dict[str, onnx.ValueInfoProto], pinned: set[str], *, any_shape: bool
) -> set[int]:
    """The nodes that only work out sizes and positions, from the inputs or from `any_shape` of a tensor."""
    known = {"", *(value.name for value in (*graph.input, *graph.initializer))}
    found = set()
    for i, node in enumerate(graph.node):
        integral = all(
            name in types and types[name].type.tensor_type.elem_type in _INDEX_TYPES for name in node.output
        )
        from_inputs = (any_shape and node.op_type == "Shape") or known.issuperset(_operands(node))
        if integral and from_inputs and node.domain != COLLECTIVES and pinned.isdisjoint(node.output):
            found.add(i)
            known.update(node.output)
    return found


def _operands(node: onnx.NodeProto) -> list[str]:
    return [name for inner in all_nodes([node]) for name in inner.input if name]
