"""Runs each kind of quantized product in a graph alone, as our kernel rounds it, and unrounded."""

from collections.abc import Iterator, Mapping, Sequence
from copy import deepcopy
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from numpy.typing import NDArray
from onnx import TensorProto, helper, numpy_helper

from graphbuilder.folder.protos import all_nodes, model_like, read_model
from graphbuilder.kernels.library import Library, choose_library
from graphbuilder.kernels.packing import Matrix
from graphbuilder.kernels.swap import preview_swap
from graphbuilder.runtime.backends.cpu import HOST
from graphbuilder.runtime.execution.lone_graph import LoneGraph
from graphbuilder.runtime.execution.sessions import Settings
from graphbuilder.verification.instruments.rewrites import keep_activations_exact
from graphbuilder.verification.weights.panels import Panels, packed_tensors
from graphbuilder.verification.weights.stored import Initializers

# Normal numbers in 8 bits lose a tenth of this, and three roundings in a row, as in an expert, about half.
TOLERANCE = 0.05
# Few rows and many take different paths through a kernel.
_ROWS = (1, 41)
Shape = list[Any]


def worst_product(path: Path, packed_with: Library | None = None) -> tuple[float, str]:
    """The largest error of any row, over its length, and the name of the result that has it."""
    model, native = (
        read_model(path),
        Settings(passes=HOST.load_passes(choose_library(packed_with or "native"))),
    )
    random, errors = np.random.default_rng(0), [(0.0, "")]
    for shapes, result in _products(model, path.parent):
        alone = _extracted(model, shapes, result)
        ours = LoneGraph(alone, path, native)
        keep_activations_exact(alone := _extracted(model, shapes, result))
        exact = LoneGraph(alone, path, native if packed_with else Settings())
        for rows in _ROWS:
            inputs = {
                name: random.standard_normal((*outer, rows, width), np.float32)
                for name, (*outer, _, width) in shapes.items()
            }
            got, wanted = ours.run(inputs)[result], exact.run(inputs)[result]
            error = np.linalg.norm(got - wanted, axis=-1) / np.maximum(np.linalg.norm(wanted, axis=-1), 1e-30)
            errors.append((float(np.nan_to_num(error, nan=np.inf).max()), result))
    return max(errors)


def _products(model: onnx.ModelProto, folder: Path) -> Iterator[tuple[dict[str, Shape], str]]:
    """For one product of each format and shape: its inputs' shapes by name, and its result's name."""
    swap, seen = preview_swap(model, folder), set()
    tensors = Initializers(model.graph, folder)
    known: dict[str, Matrix | Panels] = {
        **swap.matrices,
        **{name: Panels(name, tensors.array(name)) for name in packed_tensors(model.graph)},
    }
    for node in swap.model.graph.all_nodes():
        matrices = [known[value.name] for value in node.inputs if value and value.name in known]
        kind = tuple((each.bits, each.outputs, each.inputs, each.is_rotated) for each in matrices)
        if any(each.bits < 16 for each in matrices) and kind not in seen:
            seen.add(kind)
            outer = [1] * (len(x.shape) - 2 if (x := node.inputs[0]) and x.shape else 0)
            # By place: x, a mixture's router logits, and a product's row biases and residual.
            widths = {0: matrices[0].inputs, 1: matrices[0].stack, 5: 1, 6: sum(m.outputs for m in matrices)}
            shapes = {
                str(value.name): [*outer, "rows", widths[place]]
                for place, value in enumerate(node.inputs)
                if value and value.name not in known
            }
            yield shapes, str(node.outputs[0].name)


def _for_any_rows(dims: Sequence[onnx.TensorShapeProto.Dimension]) -> NDArray[np.int64]:
    """A Reshape's sizes for a batch of one. A rank's share of the tokens is not the size of any input."""
    sizes = np.array([dim.dim_value for dim in dims], np.int64)
    sizes[np.flatnonzero(sizes == 0)[-1:]] = -1
    return np.where(sizes == 0, 1, sizes)


def _extracted(model: onnx.ModelProto, shapes: Mapping[str, Shape], result: str) -> onnx.ModelProto:
    """The nodes that lead from these inputs to the result."""
    constants = {tensor.name: tensor for tensor in model.graph.initializer}
    declared = {value.name: value.type.tensor_type.shape.dim for value in model.graph.value_info}
    needed, nodes = {result}, list[onnx.NodeProto]()
    for original in reversed(list(all_nodes(model.graph.node))):
        if needed.intersection(original.output) - shapes.keys():
            nodes.insert(0, node := deepcopy(original))
            if node.op_type == "Shape":
                node.input[0] = next(iter(shapes))
            if node.op_type == "Reshape" and node.input[1] not in constants and node.output[0] in declared:
                node.input[1] = name = f"{node.output[0]}/shape"
                constants[name] = numpy_helper.from_array(_for_any_rows(declared[node.output[0]]), name)
            needed.update(name for each in all_nodes([node]) for name in each.input if name)
    inputs = [helper.make_tensor_value_info(name, TensorProto.FLOAT, shape) for name, shape in shapes.items()]
    graph = helper.make_graph(
        nodes,
        "product",
        inputs,
        [helper.make_tensor_value_info(result, TensorProto.FLOAT, [None] * len(next(iter(shapes.values()))))],
        [constants[name] for name in sorted(needed & constants.keys())],
    )
    return model_like(model, graph)
