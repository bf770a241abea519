"""Changes that `verify` makes to its own copy of a graph, in memory."""

from typing import Any

import onnx
from onnx import TensorProto, helper

from graphbuilder.core.regions import REGION_KEY, Kind
from graphbuilder.core.target import KERNELS
from graphbuilder.folder.protos import all_graphs, all_nodes, attributes, value_types
from graphbuilder.kernels.swap.narrowing import ATTENTION_OPS, mark_as_narrow

_FLOAT_ARITHMETIC = 1
# For each op that multiplies by 8-bit weights: which inputs are the activations' scale and zero, and the
# weights'.
_INTEGER_MATMULS = {
    "MatMulInteger": (None, 2, None, 3),
    "MatMulIntegerToFloat": (2, 4, 3, 5),
    "DynamicQuantizeMatMul": (None, None, 2, 3),
}
_QUANTIZED_EXPERT_OPTIONS = ("accuracy_level", "block_size", "expert_weight_bits", "weights_prepacked")
_BIAS_INPUTS = {"MatMulIntegerToFloat": 6, "DynamicQuantizeMatMul": 4}


def expose(model: onnx.ModelProto, names: list[str]) -> None:
    """Makes these values outputs too."""
    types, outputs = value_types(model.graph), {value.name for value in model.graph.output}
    model.graph.output.extend(
        [types[name] for name in dict.fromkeys(names) if name in types and name not in outputs]
    )


def keep_activations_exact(model: onnx.ModelProto) -> None:
    """Makes quantized matmuls compute in floats, on the same weights."""
    for graph in all_graphs(model.graph):
        nodes, unrounded = [], set()
        # Activations that QuantizeLinear rounds for an integer matmul, by the name of their codes.
        originals = {node.output[0]: node.input[0] for node in graph.node if node.op_type == "QuantizeLinear"}
        constants = {tensor.name for tensor in graph.initializer}
        convolved = {node.input[0] for node in graph.node if node.op_type == "ConvInteger"}
        for node in graph.node:
            if node.op_type in ("MatMulNBits", "QMoE"):
                _set(node, "accuracy_level", _FLOAT_ARITHMETIC)
            if any(each.key == REGION_KEY and Kind.EXPERT_LOOP in each.value for each in node.metadata_props):
                node.ClearField("metadata_props")
            if node.domain == KERNELS and node.op_type in ("MatMul", "MoE"):
                _set(node, "is_unrounded", 1)
            if node.domain == KERNELS and node.op_type in ATTENTION_OPS:
                _set(node, "is_narrow", 0)
            if node.op_type == "DynamicQuantizeLinear" and node.output[0] not in convolved:
                unrounded.update(node.output)
                nodes += [helper.make_node("Identity", node.input, node.output[:1])]
                nodes += [
                    helper.make_node("Constant", [], [name], value_float=value)
                    for name, value in zip(node.output[1:], (1.0, 0.0), strict=True)
                ]
            elif node.op_type == "DynamicQuantizeMatMul" or (
                node.op_type in _INTEGER_MATMULS and node.input[0] in unrounded
            ):
                unrounded.update(node.output)
                nodes += _in_floats(node)
            elif node.op_type == "DequantizeLinear" and node.input[0] in constants:
                # onnxruntime would fuse it and a MatMul into a product that rounds. It leaves a Sum alone.
                unrounded.add("")
                nodes += [node, helper.make_node("Sum", [f"{node.output[0]}/exact"], node.output)]
                node.output[0] += "/exact"
            elif node.op_type == "QMoE" and attributes(node).get("expert_weight_bits") == 8:
                unrounded.add("")
                nodes += _experts_in_floats(node)
            elif node.op_type == "MatMulIntegerToFloat" and node.input[0] in originals:
                node.input[0] = originals[node.input[0]]
                unrounded.add("")
                nodes += _in_floats(node)
            else:
                nodes.append(node)
        if unrounded:
            replace_items(graph, "node", nodes)
        for value in (value for value in graph.value_info if value.name in unrounded):
            value.type.tensor_type.elem_type = TensorProto.FLOAT


def narrow_attention(model: onnx.ModelProto) -> None:
    """Makes our kernels multiply attention in 16 bits, in a graph whose other products are exact."""
    mark_as_narrow(model)
    for node in all_nodes(model.graph.node):
        if node.domain == KERNELS and node.op_type in ATTENTION_OPS:
            _set(node, "is_narrow", 1)


def _set(node: onnx.NodeProto, name: str, value: int) -> None:
    given = next((attribute for attribute in node.attribute if attribute.name == name), None)
    (given or node.attribute.add()).CopyFrom(helper.make_attribute(name, value))


def _in_floats(node: onnx.NodeProto) -> list[onnx.NodeProto]:
    inputs, nodes = [*node.input, *[""] * 7], list[onnx.NodeProto]()

    def add(op: str, *operands: str, **attributes: int) -> str:
        name = f"{node.output[0]}/exact{len(nodes)}"
        nodes.append(helper.make_node(op, operands, [name], **attributes))  # type: ignore[arg-type]
        return name

    *_, scale, zero = ("" if index is None else inputs[index] for index in _INTEGER_MATMULS[node.op_type])
    weight = add("Cast", inputs[1], to=TensorProto.FLOAT)
    weight = add("Sub", weight, add("Cast", zero, to=TensorProto.FLOAT)) if zero else weight
    product = add("MatMul", inputs[0], add("Mul", weight, scale) if scale else weight)
    if bias := inputs[_BIAS_INPUTS.get(node.op_type, -1)]:
        add("Add", product, bias)
    nodes[-1].output[0] = node.output[0]
    return nodes


def _experts_in_floats(node: onnx.NodeProto) -> list[onnx.NodeProto]:
    """A float MoE in place of an 8-bit QMoE, which rounds its activations at every accuracy level."""
    inputs, options, nodes = [*node.input, *[""] * 8], attributes(node), list[onnx.NodeProto]()

    def add(op: str, *operands: str, **attributes: Any) -> str:
        nodes.append(helper.make_node(op, operands, [f"{node.output[0]}/exact{len(nodes)}"], **attributes))
        return str(nodes[-1].output[0])

    def dequantized(codes: str, scales: str) -> str:
        steps = add(
            "Sub", add("CastLike", codes, scales), add("CastLike", add("Constant", value_int=128), scales)
        )
        blocks = add("Reshape", steps, add("Constant", value_ints=[0, 0, -1, options["block_size"]]))
        values = add("Mul", blocks, add("Unsqueeze", scales, add("Constant", value_ints=[-1])))
        return add("Reshape", values, add("Constant", value_ints=[0, 0, -1]))

    operands = [*inputs[:2], dequantized(*inputs[2:4]), inputs[4], dequantized(*inputs[5:7]), inputs[7]]
    kept = {name: value for name, value in options.items() if name not in _QUANTIZED_EXPERT_OPTIONS}
    return [*nodes, helper.make_node("MoE", operands, node.output, domain=node.domain, **kept)]


def widen(model: onnx.ModelProto) -> None:
    """Makes a bfloat16 graph compute in float32 on the same weights, since a CPU has no kernels for it."""
    for node in all_nodes(model.graph.node):
        for attribute in node.attribute:
            if (node.op_type, attribute.name, attribute.i) == ("Cast", "to", TensorProto.BFLOAT16):
                attribute.i = TensorProto.FLOAT
            elif attribute.t.data_type == TensorProto.BFLOAT16:
                attribute.t.CopyFrom(
                    onnx.numpy_helper.from_array(onnx.numpy_helper.to_array(attribute.t).astype("f4"))
                )
    for graph in all_graphs(model.graph):
        for value in (*graph.input, *graph.output, *graph.value_info):
            if value.type.tensor_type.elem_type == TensorProto.BFLOAT16:
                value.type.tensor_type.elem_type = TensorProto.FLOAT
        casts = {
            t.name: helper.make_node("Cast", [f"{t.name}/bf16"], [t.name], to=TensorProto.FLOAT)
            for t in graph.initializer
            if t.data_type == TensorProto.BFLOAT16
        }
        for tensor in graph.initializer:
            if tensor.name in casts:
                graph.value_info.append(
                    helper.make_tensor_value_info(tensor.name, TensorProto.FLOAT, tensor.dims)
                )
                tensor.name += "/bf16"
        replace_items(graph, "node", [*casts.values(), *graph.node])
        replace_items(graph, "value_info", list({value.name: value for value in graph.value_info}.values()))


def replace_items(
    graph: onnx.GraphProto, field: str, items: list[onnx.NodeProto] | list[onnx.ValueInfoProto]
) -> None:
    # Appended first, since the items may be the very ones that are about to go.
    held = getattr(graph, field)
    old = len(held)
    held.extend(items)
    del held[:old]
