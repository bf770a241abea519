"""Edits a build's graphs and weights, and brings its checksums up to date."""

import hashlib
import json
from contextlib import contextmanager

import numpy as np
import onnx

from graphbuilder.folder.protos import all_nodes


def refresh_checksums(folder):
    manifest = json.loads((folder / "manifest.json").read_text())
    for name in manifest["files"]:
        content = (folder / name).read_bytes()
        manifest["files"][name] = {"size": len(content), "sha256": hashlib.sha256(content).hexdigest()}
    (folder / "manifest.json").write_text(json.dumps(manifest))


class Editor:
    def __init__(self, path):
        self.path, self.model = path, onnx.load(path, load_external_data=False)
        self.graph = self.model.graph

    def nodes(self, op, scope=""):
        return [
            node for node in all_nodes(self.graph.node) if node.op_type == op and node.name.startswith(scope)
        ]

    def node(self, op, scope=""):
        return self.nodes(op, scope)[0]

    def tensor(self, name):
        return next(tensor for tensor in self.graph.initializer if name in tensor.name)

    def weight(self, name):
        """The stored numbers themselves: writing to the array writes to the data file."""
        return self._mapped(self.tensor(name))

    def _mapped(self, tensor):
        place = {entry.key: entry.value for entry in tensor.external_data}
        dtype = onnx.helper.tensor_dtype_to_np_dtype(tensor.data_type)
        return np.memmap(
            self.path.with_name(place["location"]), dtype, "r+", int(place["offset"]), tuple(tensor.dims)
        )

    def change(self, name, function):
        """Calls `function` on a tensor's numbers, which it edits in place, wherever they are stored."""
        tensor = next((t for t in self.graph.initializer if t.name == name), None) or self.tensor(name)
        if tensor.external_data:
            function(self._mapped(tensor))
        else:
            function(values := onnx.numpy_helper.to_array(tensor).copy())
            tensor.CopyFrom(onnx.numpy_helper.from_array(values, tensor.name))

    def constant(self, values):
        name = f"planted_{len(self.graph.initializer)}"
        self.graph.initializer.append(onnx.numpy_helper.from_array(np.asarray(values), name))
        return name

    def set(self, node, **attributes):
        kept = [attribute for attribute in node.attribute if attribute.name not in attributes]
        new = [onnx.helper.make_attribute(name, value) for name, value in attributes.items()]
        node.ClearField("attribute")
        node.attribute.extend(kept + new)

    def count_from_zero(self, name):
        """Makes the graph read 0, 1, 2, ... along each row in place of this input."""
        for node in self.graph.node:
            node.input[:] = ["planted_count" if given == name else given for given in node.input]
        counting = [
            onnx.helper.make_node("GreaterOrEqual", [name, self.constant(np.int64(0))], ["planted_true"]),
            onnx.helper.make_node("Cast", ["planted_true"], ["planted_ones"], to=onnx.TensorProto.INT64),
            onnx.helper.make_node(
                "CumSum", ["planted_ones", self.constant(np.int64(1))], ["planted_count"], exclusive=1
            ),
        ]
        for node in reversed(counting):
            self.graph.node.insert(0, node)

    def reroute(self, node, index, op, *operands, **attributes):
        """Passes one input of a top-level node through another op first."""
        old = node.input[index]
        new = node.input[index] = f"{node.name}_planted_{index}"
        for known in [value for value in (*self.graph.input, *self.graph.value_info) if value.name == old]:
            self.graph.value_info.add(name=new, type=known.type)
        inputs = [old, *map(self.constant, operands)]
        self.graph.node.insert(
            list(self.graph.node).index(node), onnx.helper.make_node(op, inputs, [new], **attributes)
        )


@contextmanager
def editing(path):
    editor = Editor(path)
    yield editor
    path.write_bytes(editor.model.SerializeToString())
    folder = path.parent.parent if path.parent.name in ("onnx", "vision") else path.parent
    if (folder / "manifest.json").exists():
        refresh_checksums(folder)
