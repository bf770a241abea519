"""Measures which arms of a graph's branches have run, and which of its loops have taken a second turn."""

from collections.abc import Mapping, Sequence

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

from graphbuilder.folder.protos import all_nodes, bodies
from graphbuilder.reference.interface import Array
from graphbuilder.verification.instruments.rewrites import replace_items

_CONTROL_FLOW = ("If", "Loop", "Scan")
_EINSUM_OPSET = 12
# The name of a vector that is above zero for each path that ran, and those paths' descriptions.
Flags = tuple[str, list[str]]


class PathCoverage:
    """The paths through a model's graphs. `reached` says, by rank and description, whether each has run."""

    def __init__(self) -> None:
        self.reached: dict[tuple[int | None, str], bool] = {}
        self._outputs: dict[int | None, dict[str, list[str]]] = {}

    def instrument(self, model: onnx.ModelProto, rank: int | None) -> None:
        """Gives the model an output of flags for each of its outermost branches and loops."""
        can_count = any(not opset.domain and opset.version >= _EINSUM_OPSET for opset in model.opset_import)
        self._outputs[rank] = dict(_add_flags(model.graph)) if can_count else {}
        for name, paths in self._outputs[rank].items():
            model.graph.output.append(_vector(name, len(paths)))
            for path in paths:
                self.reached.setdefault((rank, path), False)

    def output_names(self, rank: int | None) -> list[str]:
        return list(self._outputs.get(rank, ()))

    def record(self, rank: int | None, outputs: Mapping[str, Array]) -> None:
        """Takes in the flags that one step gave."""
        for name, flags in outputs.items():
            for index in np.flatnonzero(flags):
                self.reached[rank, self._outputs[rank][name][index]] = True


def count_control_flow(model: onnx.ModelProto) -> int:
    return sum(node.op_type in _CONTROL_FLOW for node in all_nodes(model.graph.node))


def _add_flags(graph: onnx.GraphProto) -> list[Flags]:
    """Makes each branch and loop of this graph give flags, for itself and for all inside it."""
    nodes, found = [], []
    for node in graph.node:
        nodes.append(node)
        if node.op_type in _CONTROL_FLOW:
            name = f"{node.output[0]}/paths"
            paths, later = (_flag_branch(node, name), []) if node.op_type == "If" else _flag_loop(node, name)
            found.append((name, paths))
            nodes += later
    if found:
        replace_items(graph, "node", nodes)
    return found


def _flag_branch(node: onnx.NodeProto, name: str) -> list[str]:
    """The branch's paths. Each arm gives zeros for the other's."""
    arms = [attribute for attribute in node.attribute if attribute.HasField("g")]
    inner = [_add_flags(arm.g) for arm in arms]
    paths = [
        [f"the {arm.name.replace('_', ' ')} of {node.name or node.output[0]}", *_paths(flags)]
        for arm, flags in zip(arms, inner, strict=True)
    ]
    _give_flags(arms[0].g, f"{name}/0", inner[0], before=0, after=len(paths[1]))
    _give_flags(arms[1].g, f"{name}/1", inner[1], before=len(paths[0]), after=0)
    node.output.append(name)
    return [*paths[0], *paths[1]]


def _flag_loop(node: onnx.NodeProto, name: str) -> tuple[list[str], list[onnx.NodeProto]]:
    """The loop's paths, and the nodes that add up its turns' flags and take off the first turn."""
    (body,) = bodies(node)
    inner = _add_flags(body)
    paths = [f"a second turn of {node.name or node.output[0]}", *_paths(inner)]
    _give_flags(body, f"{name}/turn", inner, before=0, after=0)
    node.output.append(f"{name}/turns")
    for attribute in node.attribute:
        if attribute.name in ("scan_output_axes", "scan_output_directions"):
            attribute.ints.append(0)
    return paths, [
        helper.make_node("Einsum", [f"{name}/turns"], [f"{name}/sums"], equation="tk->k"),
        _constant(f"{name}/first", [1] + [0] * (len(paths) - 1)),
        helper.make_node("Sub", [f"{name}/sums", f"{name}/first"], [f"{name}/later"]),
        helper.make_node("Relu", [f"{name}/later"], [name]),
    ]


def _give_flags(body: onnx.GraphProto, name: str, inner: Sequence[Flags], *, before: int, after: int) -> None:
    """Adds an output to a body: a one for itself and then its inner flags, between so many zeros."""
    parts = [f"{name}/head", *(flags for flags, _ in inner), f"{name}/tail"]
    body.node.extend([_constant(parts[0], [0] * before + [1]), _constant(parts[-1], [0] * after)])
    body.node.append(helper.make_node("Concat", parts, [name], axis=0))
    body.output.append(_vector(name, before + 1 + len(_paths(inner)) + after))


def _paths(flags: Sequence[Flags]) -> list[str]:
    return [path for _, paths in flags for path in paths]


def _constant(name: str, values: Sequence[int]) -> onnx.NodeProto:
    return helper.make_node("Constant", [], [name], value=numpy_helper.from_array(np.array(values, "f4")))


def _vector(name: str, size: int) -> onnx.ValueInfoProto:
    return helper.make_tensor_value_info(name, TensorProto.FLOAT, [size])
