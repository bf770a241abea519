"""Gives a graph's free axes fixed sizes, and computes whatever then follows from the sizes alone.

Weights are left as they are, so that `verify` still finds them.
"""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np
import onnx
from onnx import numpy_helper

from graphbuilder.core.dims import evaluated

# A constant with more entries is left to the node that makes it.
_MOST_ENTRIES = 1 << 12


def fix_shapes(model: onnx.ModelProto, sizes: Mapping[str, int]) -> None:
    """Rewrites the model in place."""
    folder, graph = _Folder(model, sizes), model.graph
    kept = [node for node in graph.node if not folder.folds(node)]
    needed, live = {value.name for value in graph.output}, list[onnx.NodeProto]()
    for node in reversed(kept):
        if node.domain or needed.intersection(node.output):
            live.append(node)
            needed.update(_names_in(node))
    # Appended first, since the nodes are among those that go.
    count = len(graph.node)
    graph.node.extend(reversed(live))
    del graph.node[:count]
    for items in (graph.initializer, graph.value_info):
        for index in reversed([index for index, item in enumerate(items) if item.name not in needed]):
            del items[index]


class _Folder:
    """Walks a graph's nodes in order, and learns the size of each named axis on the way."""

    def __init__(self, model: onnx.ModelProto, sizes: Mapping[str, int]) -> None:
        graph = self._graph = model.graph
        self._sizes, self._opset = (
            dict(sizes),
            next(each.version for each in model.opset_import if not each.domain),
        )
        self._outputs, inputs = ({value.name for value in values} for values in (graph.output, graph.input))
        self._types = {value.name: value.type for value in (*graph.input, *graph.value_info, *graph.output)}
        self._constants = {
            t.name: t for t in graph.initializer if not t.external_data and t.name not in inputs
        }
        for name in inputs:
            self._settle(name)

    def folds(self, node: onnx.NodeProto) -> bool:
        """Settles the shapes of a node's results, and says whether constants now stand for it."""
        inputs, outputs = list(filter(None, node.input)), list(filter(None, node.output))
        is_plain = not node.domain and all(each.type != each.GRAPH for each in node.attribute)
        if (
            None in [self._settle(name) for name in outputs]
            and is_plain
            and self._types.keys() >= set(inputs)
        ):
            self._infer(node, inputs)
        shapes = [self._settle(name) for name in outputs]
        if not is_plain or self._outputs.intersection(outputs) or node.op_type.startswith("Random"):
            return False
        if node.op_type == "Shape" and (shape := self._settle(inputs[0])) is not None:
            limits = {each.name: each.i for each in node.attribute}
            results: Any = [np.array(shape[limits.get("start") : limits.get("end")], np.int64)]
        elif self._constants.keys() >= set(inputs) and all(
            each is not None and math.prod(each) <= _MOST_ENTRIES for each in shapes
        ):
            # Imported here, since it takes long to load.
            from onnx.reference import ReferenceEvaluator

            feeds = {name: numpy_helper.to_array(self._constants[name]) for name in inputs}
            results = ReferenceEvaluator(node, opsets={"": self._opset}).run(outputs, feeds)
        else:
            return False
        for name, array in zip(outputs, results, strict=True):
            self._graph.initializer.append(numpy_helper.from_array(np.asarray(array), name))
            self._constants[name] = self._graph.initializer[-1]
        return True

    def _settle(self, name: str) -> list[int] | None:
        """Writes the known sizes into a value's shape, and gives that if it is now fixed."""
        tensor = self._types.get(name, onnx.TypeProto()).tensor_type
        for dim in tensor.shape.dim:
            if dim.dim_param and isinstance(size := evaluated(dim.dim_param, self._sizes), int):
                dim.dim_value = size
        is_fixed = tensor.HasField("shape") and all(dim.HasField("dim_value") for dim in tensor.shape.dim)
        return [dim.dim_value for dim in tensor.shape.dim] if is_fixed else None

    def _infer(self, node: onnx.NodeProto, inputs: list[str]) -> None:
        if not onnx.defs.has(node.op_type, self._opset):
            return
        found = onnx.shape_inference.infer_node_outputs(
            onnx.defs.get_schema(node.op_type, self._opset),
            node,
            {name: self._types[name] for name in inputs},
            {name: self._constants[name] for name in inputs if name in self._constants},
        )
        for name in found.keys() & self._types.keys():
            dims = (kind.tensor_type.shape.dim for kind in (self._types[name], found[name]))
            for declared, inferred in zip(*dims, strict=False):
                if inferred.HasField("dim_value"):
                    self._sizes[declared.dim_param] = declared.dim_value = inferred.dim_value


def _names_in(node: onnx.NodeProto) -> list[str]:
    """The values that a node reads or makes, inside its branches too."""
    inner = (name for each in node.attribute for child in each.g.node for name in _names_in(child))
    return [*node.input, *node.output, *inner]
