"""Rewrites a graph's integer and boolean nodes into those that its target has kernels for.

WebGPU has no int64, and moves some data only as floats. Such a node works on int32 or float32 stand-ins, and
a value is cast only where its next node needs another dtype. Sizes stay int64, on the host.
"""

from collections.abc import Callable
from itertools import count
from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper

from graphbuilder.core.dtypes import BOOL, FLOAT32, INT32, INT64, DType
from graphbuilder.core.target import Target
from graphbuilder.util.errors import GraphError

# ONNX's schemas call an op's data by the first names, and indices of either width by the last.
_DATA, _INDICES = ("T", "V"), "Tind"
# These make a tensor on the device out of sizes.
_LEAVING_THE_HOST = ("Expand", "Range")
# Adds a node to the graph, and returns its result.
Add = Callable[..., str]


def legalize(graph: onnx.GraphProto, target: Target) -> None:
    """Rewrites the graph in place. Its inputs and outputs keep their names and dtypes."""
    rewriter = _Rewriter(graph, target)
    for node in graph.node:
        rewriter.rewrite(node)
    rewriter.finish()


class _Rewriter:
    def __init__(self, graph: onnx.GraphProto, target: Target) -> None:
        self._graph, self._target = graph, target
        self._nodes: list[onnx.NodeProto] = []
        self._numbers = count()
        self._constants = {tensor.name: tensor for tensor in graph.initializer}
        self._types = {value.name: value for value in (*graph.input, *graph.value_info, *graph.output)}
        self._outputs = [value.name for value in graph.output]
        # Each value's dtype as it was traced, and the names under which it exists in each dtype so far.
        self._dtypes: dict[str, DType] = {
            name: helper.tensor_dtype_to_np_dtype(value.type.tensor_type.elem_type)
            for name, value in self._types.items()
        }
        self._forms = {name: {dtype: name} for name, dtype in self._dtypes.items()}
        self._on_host = {"", *self._constants}

    def rewrite(self, node: onnx.NodeProto) -> None:
        """Adds the node, or others that do its work."""
        op = node.op_type
        if op not in _LEAVING_THE_HOST and self._on_host.issuperset(node.input):
            self._on_host.update(node.output)
            self._nodes.append(node)
        elif op == "Shape":
            self._on_host.update(node.output)
            (name,) = node.input
            node.input[0] = self._as(name, self._narrowed(name))
            self._nodes.append(node)
        elif op == "Cast":
            self._cast(node)
        elif not node.domain and op in self._target.integer_kernels:
            self._with_stand_ins(node)
        else:
            node.input[:] = [name and self._as(name, self._dtypes[name]) for name in node.input]
            self._nodes.append(node)

    def finish(self) -> None:
        """Gives the outputs their own dtypes again, and drops what the new nodes no longer use."""
        graph = self._graph
        for name in self._outputs:
            if self._forms[name].get(self._dtypes[name]) != name:
                self._nodes.append(_cast_node(self._latest(name), name, self._dtypes[name]))
        # Appended first, since most of the new nodes are the old ones.
        old = len(graph.node)
        graph.node.extend(self._nodes)
        del graph.node[:old]
        used = {name for node in graph.node for name in (*node.input, *node.output)}
        for items in (graph.initializer, graph.value_info):
            for index in reversed([i for i, item in enumerate(items) if item.name not in used]):
                del items[index]

    def _cast(self, node: onnx.NodeProto) -> None:
        (source,), (result,) = node.input, node.output
        dtype = INT32 if self._dtypes[result] == INT64 else self._dtypes[result]
        if self._dtypes[source] in (INT32, INT64) and dtype == INT32:
            self._forms[result] = {INT32: self._as(source, INT32)}
        else:
            self._nodes.append(_cast_node(self._latest(source), self._made_as(result, dtype), dtype))

    def _with_stand_ins(self, node: onnx.NodeProto) -> None:
        schema = onnx.defs.get_schema(node.op_type, self._target.newest_opset)
        kernels = self._target.integer_kernels[node.op_type]
        roles = [schema.inputs[min(i, len(schema.inputs) - 1)].type_str for i in range(len(node.input))]
        dtype = next(
            self._dtypes[name] for name, role in zip(node.input, roles, strict=True) if role in _DATA
        )
        formula = _FORMULAS.get(node.op_type) if dtype in (INT32, INT64, BOOL) else None
        if dtype in (INT32, INT64, BOOL) and dtype not in kernels:
            dtype = INT32 if formula or INT32 in kernels else FLOAT32

        def operand(name: str, role: str) -> str:
            if role == _INDICES and node.op_type not in ("Slice", "Pad"):
                return self._as(name, INT32)
            return self._as(name, dtype if role in _DATA else self._dtypes[name])

        node.input[:] = list(map(operand, node.input, roles))
        if schema.outputs[0].type_str in _DATA or formula:
            node.output[:] = [self._made_as(name, dtype) for name in node.output]
        if formula is None:
            self._nodes.append(node)
            return
        formula(self._add, *node.input)
        self._nodes[-1].output[0] = node.output[0]

    def _add(self, op: str, *operands: str | int) -> str:
        """Adds a node of a formula. A number stands for an int32 constant."""
        inputs = [
            each if isinstance(each, str) else self._constant(np.array(each, INT32)) for each in operands
        ]
        name = f"/legalized/{op}_{next(self._numbers)}"
        self._nodes.append(helper.make_node(op, inputs, [name], name))
        return name

    def _constant(self, array: np.ndarray[Any, Any]) -> str:
        name = f"/legalized/constant_{next(self._numbers)}"
        self._graph.initializer.append(numpy_helper.from_array(array, name))
        return name

    def _narrowed(self, name: str) -> DType:
        return INT32 if self._dtypes[name] in (INT64, BOOL) else self._dtypes[name]

    def _latest(self, name: str) -> str:
        return next(reversed(self._forms[name].values()))

    def _as(self, name: str, dtype: DType) -> str:
        """The name of a value in some dtype, to which it is cast if this is the first need of that."""
        forms = self._forms[name]
        if dtype in forms:
            return forms[dtype]
        if (constant := self._constants.get(name)) and not constant.external_data:
            array = numpy_helper.to_array(constant)
            if not np.array_equal(array, array.astype(dtype)):
                raise GraphError(f"{self._target.name} cannot hold the integers {array}; use --target cpu")
            forms[dtype] = self._constant(array.astype(dtype))
        else:
            self._nodes.append(_cast_node(self._latest(name), self._declare(name, dtype), dtype))
            forms[dtype] = self._nodes[-1].output[0]
        return forms[dtype]

    def _made_as(self, name: str, dtype: DType) -> str:
        """The name for a node's result, which is now of this dtype. A probe finds it by its old name."""
        made = name
        if name in self._outputs and dtype != self._dtypes[name]:
            made = self._declare(name, dtype)
        else:
            self._types[name].type.tensor_type.elem_type = helper.np_dtype_to_tensor_dtype(dtype)
        self._forms[name] = {dtype: made}
        return made

    def _declare(self, name: str, dtype: DType) -> str:
        twin = self._graph.value_info.add()
        twin.CopyFrom(self._types[name])
        twin.name, twin.type.tensor_type.elem_type = f"{name}/{dtype}", helper.np_dtype_to_tensor_dtype(dtype)
        return str(twin.name)


def _cast_node(source: str, result: str, dtype: DType) -> onnx.NodeProto:
    to = helper.np_dtype_to_tensor_dtype(dtype)
    return helper.make_node("Cast", [source], [result], f"{result}/Cast", to=to)


def _modulo(add: Add, a: str, b: str) -> str:
    """The remainder with the sign of `b`, from a division that rounds towards zero."""
    rest = add("Sub", a, add("Mul", add("Div", a, b), b))
    signed = add("Mul", rest, add("Max", add("Min", b, 1), -1))
    return add("Where", add("Less", signed, 0), add("Add", rest, b), rest)


# The ops that have no kernel for int32 either, in terms of those that have.
_FORMULAS: dict[str, Callable[..., str]] = {
    "Neg": lambda add, x: add("Sub", 0, x),
    "Abs": lambda add, x: add("Max", x, add("Sub", 0, x)),
    "Or": lambda add, a, b: add("Max", a, b),
    "Mod": _modulo,
}
