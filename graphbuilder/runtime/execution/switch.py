"""Puts segments into one model that runs any one of them, since each session starts a pool of threads."""

from collections.abc import Sequence
from typing import Any

import onnx
from onnx import helper

from graphbuilder.folder.protos import all_nodes, model_like

SWITCH = "graphbuilder.switch"

# The input that says which segment runs, by its number.
SELECTOR = f"{SWITCH}/segment"


def switch(segments: Sequence[onnx.ModelProto]) -> onnx.ModelProto:
    """A tree of Ifs over segments of one graph, whose inputs and outputs have the same types, in order.

    It uses the segments up. Its last input is `SELECTOR`.
    """
    first = segments[0]
    inputs = [_renamed(value, f"{SWITCH}/input{place}") for place, value in enumerate(first.graph.input)]
    constants = {
        tensor.name: tensor
        for graph in (segment.graph for segment in segments)
        for tensor in graph.initializer
        if all(tensor.name != value.name for value in graph.input)
    }

    def leaf(graph: onnx.GraphProto) -> onnx.GraphProto:
        shared = {own.name: value.name for own, value in zip(graph.input, inputs, strict=True)}
        for node in all_nodes(graph.node):
            node.input[:] = [shared.get(name, name) for name in node.input]
        return helper.make_graph(graph.node, graph.name, [], graph.output, value_info=graph.value_info)

    def tree(numbers: range) -> onnx.GraphProto:
        if len(numbers) == 1:
            return leaf(segments[numbers[0]].graph)
        name, half = f"{SWITCH}/{numbers.start}_to_{numbers.stop}", len(numbers) // 2
        outputs = [_renamed(value, f"{name}/output{place}") for place, value in enumerate(first.graph.output)]
        branches: dict[str, Any] = {"then_branch": tree(numbers[:half]), "else_branch": tree(numbers[half:])}
        nodes = [
            helper.make_node("Constant", [], [f"{name}/middle"], value_int=numbers[half]),
            helper.make_node("Less", [SELECTOR, f"{name}/middle"], [f"{name}/is_low"]),
            helper.make_node("If", [f"{name}/is_low"], [value.name for value in outputs], name, **branches),
        ]
        return helper.make_graph(nodes, name, [], outputs)

    graph = tree(range(len(segments)))
    graph.input.extend([*inputs, helper.make_tensor_value_info(SELECTOR, onnx.TensorProto.INT64, [])])
    graph.initializer.extend(constants.values())
    return model_like(first, graph)


def _renamed(value: onnx.ValueInfoProto, name: str) -> onnx.ValueInfoProto:
    return helper.make_value_info(name, value.type)
