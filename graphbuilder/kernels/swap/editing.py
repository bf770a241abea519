"""A graph while its nodes are being swapped, and the questions that the rules ask of it."""

import hashlib
from collections import Counter
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir

from graphbuilder.core.graphs import bodies_of, live_nodes, made_by, operands, stored_numbers
from graphbuilder.core.target import KERNELS, MICROSOFT
from graphbuilder.kernels.packing import Array, Matrix
from graphbuilder.kernels.sources import ModSource, identifier
from graphbuilder.util.errors import FolderError

DOMAIN = KERNELS
FLOAT = ir.DataType.FLOAT
_WITHOUT_SIDE_EFFECTS = ("", MICROSOFT, DOMAIN)


class Swap:
    """A copy of `model`, whose weights lie in `folder`, and the matrices that its new nodes need.

    `library` is the id of the library that will run it, and `adopt_mod` says whether that can run a mod. A
    preview judges each float matrix by its first numbers.
    """

    def __init__(
        self,
        model: onnx.ModelProto,
        folder: Path,
        library: int,
        adopt_mod: Callable[[ModSource], bool],
        *,
        is_preview: bool = False,
    ) -> None:
        self.source, self.adopt_mod, self.is_preview = model, adopt_mod, is_preview
        self.model = ir.from_proto(model)
        ir.external_data.set_base_dir(self.model.graph, folder)
        self._library = library
        self._packed: dict[str, tuple[ir.Value, Matrix]] = {}
        self._original_ops = _count_ops(self.model.graph)

    @property
    def native_ops(self) -> Counter[str]:
        """How many nodes of each of our ops the graph now has."""
        return Counter(node.op_type for node in self.model.graph.all_nodes() if node.domain == DOMAIN)

    @property
    def replaced(self) -> Counter[str]:
        """How many nodes of each of the file's ops are gone."""
        return self._original_ops - _count_ops(self.model.graph)

    def read(self, value: ir.Value) -> Array:
        """A constant's numbers. A file stays mapped only as long as the array lives."""
        assert value.const_value is not None
        return stored_numbers(value.const_value)

    def equals(self, value: ir.Value | None, expected: Any) -> bool:
        """Whether the value is a constant with these numbers, in any shape."""
        return bool(
            value
            and is_constant(value, size=np.size(expected))
            and np.array_equal(self.read(value).ravel(), np.ravel(expected))
        )

    def packed(self, key: Sequence[object], matrix: Matrix) -> ir.Value:
        """The initializer that will hold a matrix.

        Its name is the same wherever the `key` has equal content.
        """
        name = f"{DOMAIN}/packed/{identifier(*map(_content, key)):x}"
        return self._packed.setdefault(name, (ir.Value(name=name), matrix))[0]

    def node(self, op: str, inputs: Sequence[ir.Value | None], outputs: int, **attributes: Any) -> ir.Node:
        """One of our nodes, in no graph yet."""
        attributes = _as_integers(attributes) | {"library": self._library}
        return ir.node(op, inputs, attributes, domain=DOMAIN, num_outputs=outputs)

    def replace(self, old: ir.Node, op: str, inputs: Sequence[ir.Value | None], **attributes: Any) -> ir.Node:
        """Puts one of our nodes in the place of `old`, with the same outputs."""
        outputs = [value for value in old.outputs if value.name]
        new = self.node(op, inputs, len(outputs), **attributes)
        # A profile shows a node's name, but not its domain.
        new.name = f"{DOMAIN}/{outputs[0].name}"
        assert old.graph is not None
        ir.convenience.replace_nodes_and_values(old.graph, old, [old], [new], outputs, new.outputs)
        return new

    def replace_like(
        self, old: ir.Node, ours: ir.Node, inputs: Sequence[ir.Value | None], **changes: Any
    ) -> ir.Node:
        """Puts a changed copy of one of our nodes in the place of `old`."""
        kept = {name: attribute.value for name, attribute in ours.attributes.items()}
        return self.replace(old, ours.op_type, inputs, **kept | changes)

    def remove_unused(self) -> None:
        graphs = [self.model.graph, *self.model.graph.subgraphs()]
        for graph in reversed(graphs):
            live = set(
                live_nodes(
                    graph, graph.outputs, operands, lambda node: node.domain not in _WITHOUT_SIDE_EFFECTS
                )
            )
            for node in [node for node in reversed(graph) if node not in live]:
                remove(node)
        for graph in graphs:
            for name, value in list(graph.initializers.items()):
                if not (value.uses() or value.is_graph_input() or value.is_graph_output()):
                    del graph.initializers[name]
        self._packed = {key: entry for key, entry in self._packed.items() if entry[0].uses()}

    @property
    def matrices(self) -> dict[str, Matrix]:
        """The matrices to pack, by the names of the initializers that stand for them."""
        return {str(value.name): matrix for value, matrix in self._packed.values()}

    def to_proto(self) -> onnx.ModelProto:
        """The edited model. Its packed matrices are empty initializers, for `add_initializer` to override.

        Declared at their real size, they would need their bytes in the model, or in a file.
        """
        self.model.opset_imports[DOMAIN] = 1
        model = ir.to_proto(self.model)
        for name, matrix in self.matrices.items():
            tensor = model.graph.initializer.add(name=name, data_type=onnx.TensorProto.UINT8, dims=[0])
            notes = {"transposed" if matrix.is_transposed else "weights": matrix.weights, "bias": matrix.bias}
            onnx.helper.set_metadata_props(tensor, notes)
        return model


def is_packed(model: onnx.ModelProto) -> bool:
    return any(opset.domain == DOMAIN for opset in model.opset_import)


def refuse_packed(model: onnx.ModelProto, folder: Path) -> None:
    if is_packed(model):
        raise FolderError(
            f"a graph in {folder} is packed already, and runs in a host that registers its folder's library"
        )


def _content(part: object) -> object:
    """What a constant holds, or where that lies. Anything else stands for itself."""
    if not isinstance(part, ir.Value) or (tensor := part.const_value) is None:
        return part
    stored = (tensor.location, tensor.offset) if isinstance(tensor, ir.ExternalTensor) else tensor.tobytes()
    return (
        tensor.dtype,
        tensor.shape,
        hashlib.sha256(stored).digest() if isinstance(stored, bytes) else stored,
    )


def remove(node: ir.Node) -> None:
    """Takes a node out of its graph, so that neither it nor its branches use any value."""
    for body in bodies_of(node):
        body.outputs.clear()
        for inner in reversed(body):
            remove(inner)
    assert node.graph is not None
    node.graph.remove(node, safe=True)


def made_by_ours(value: ir.Value | None, op: str) -> ir.Node | None:
    """The node of ours that makes the value, if it is this op."""
    node = made_by(value, op)
    return node if node and node.domain == DOMAIN else None


def set_attributes(node: ir.Node, **attributes: Any) -> None:
    for attribute in ir.convenience.convert_attributes(_as_integers(attributes)):
        node.attributes[attribute.name] = attribute


def _as_integers(attributes: dict[str, Any]) -> dict[str, Any]:
    return {name: int(x) if isinstance(x, bool) else x for name, x in attributes.items()}


def is_constant(value: ir.Value | None, dtype: ir.DataType | None = None, size: int | None = None) -> bool:
    """Whether the value is an initializer that no caller can override, of this type and size."""
    if value is None or (tensor := value.const_value) is None or value.is_graph_input():
        return False
    return dtype in (None, tensor.dtype) and size in (None, tensor.size) and tensor.size > 0


def shape_of_constant(value: ir.Value) -> tuple[int, ...]:
    assert value.const_value is not None
    return tuple(value.const_value.shape.numpy())


def inputs_of(node: ir.Node, count: int) -> list[ir.Value | None]:
    """The node's first inputs, with None for those that it leaves out."""
    return [*node.inputs, *[None] * count][:count]


def has_only(node: ir.Node, *, inputs: Sequence[int], outputs: Sequence[int] = (0,)) -> bool:
    """Whether the node has no inputs but at these places, and exactly these outputs."""
    named = [index for index, value in enumerate(node.outputs) if value.name]
    return named == [*outputs] and all(i in inputs for i, value in enumerate(node.inputs) if value)


def attributes_of(node: ir.Node, defaults: dict[str, Any], **required: Any) -> dict[str, Any] | None:
    """The node's attributes over their defaults, or None if it has one that is in neither list.

    A `required` attribute may be left out, or have the value given here.
    """
    given = {name: attribute.value for name, attribute in node.attributes.items()}
    is_known = all(name in defaults or (name, value) in required.items() for name, value in given.items())
    return defaults | given if is_known else None


def _count_ops(graph: ir.Graph) -> Counter[str]:
    return Counter(f"{node.domain}.{node.op_type}".lstrip(".") for node in graph.all_nodes())
