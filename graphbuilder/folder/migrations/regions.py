"""Finds the regions of a graph from before format 4 by the patterns of its nodes, and records them."""

import numpy as np
import onnx_ir as ir

from graphbuilder.core.graphs import bodies_of, made_by, only_user, stored_numbers
from graphbuilder.core.regions import Kind, Region
from graphbuilder.core.target import MICROSOFT, PRODUCER

_HIDDEN = np.float32(-1e30)
# The runtime's own Ifs, over whole segments, have branches that compute different things.
_SWITCH = "graphbuilder.switch"


def record_regions(model: ir.Model) -> None:
    """Does nothing to a later graph, or to another tool's."""
    if (model.producer_name, model.producer_version or None) != (PRODUCER, None):
        return
    matchers = {"MatMulIntegerToFloat": _rotated_matmul, "Softmax": _tile, "If": _branches, "Where": _padding}
    for node in model.graph.all_nodes():
        if node.op_type in matchers and (region := matchers[node.op_type](node)):
            region.record()


def _rotated_matmul(node: ir.Node) -> Region | None:
    if node.domain != MICROSOFT or len(node.inputs) != 6:
        return None
    rounded, codes, step, scales, *zero_points = node.inputs
    scaling, division = only_user(node.outputs[0], "Mul"), made_by(_before(rounded, "QuantizeLinear"), "Div")
    rotation = made_by(_before(division.inputs[0], "Reshape"), "MatMul") if division else None
    if not (scaling and division and rotation and scaling.inputs[1] is division.inputs[1]):
        return None
    # A Reshape is there only if the rotation's shape differs from x's.
    x = (
        _before(rotation.inputs[0], "Reshape")
        if made_by(division.inputs[0], "Reshape")
        else rotation.inputs[0]
    )
    has_constants = _equals(step, np.float32(1 / 127)) and all(_equals(zero, 128) for zero in zero_points)
    if not (x and codes and scales and (turn := rotation.inputs[1]) and has_constants):
        return None
    return Region(Kind.ROTATED_MATMUL, scaling, {"x": x, "rotation": turn, "codes": codes, "scales": scales})


def _tile(softmax: ir.Node) -> Region | None:
    """scores = mod(q @ k.T * scale);  p = softmax(scores);  concat(p @ v, max(scores) - log(max(p)))"""
    body, masked = softmax.graph, softmax.inputs[0]
    result = made_by(body.outputs[-1], "Concat") if body else None
    product = next((node for node in body or () if node.op_type in ("MatMul", "FusedMatMul")), None)
    if not (result and product and len(result.inputs) == 2 and _is_log_sum_exp(result.inputs[1], softmax)):
        return None
    weighing, factors = made_by(_before(result.inputs[0], "Reshape"), "MatMul"), _factors(product)
    if not (weighing and factors and _before(weighing.inputs[0], "Reshape") is softmax.outputs[0]):
        return None
    (q, k, scale), v = factors, weighing.inputs[1]
    if not (v and masked and (mask := _mask_in(masked))):
        return None
    scores = (only_user(product.outputs[0], "Reshape") or product).outputs[0]
    inputs, inner = {"q": q, "k": _uncut(k, body), "v": _uncut(v, body)}, {"scores": scores, "masked": masked}
    return Region(Kind.ATTENTION_TILE, result, inputs, inner | {"mask": mask}, {"scale": scale})


def _is_log_sum_exp(value: ir.Value | None, softmax: ir.Node) -> bool:
    if not (difference := made_by(value, "Sub")):
        return False
    peak, likeliest = made_by(difference.inputs[0], "ReduceMax"), made_by(difference.inputs[1], "Log")
    return bool(
        peak
        and likeliest
        and peak.inputs[0] is softmax.inputs[0]
        and _before(likeliest.inputs[0], "ReduceMax") is softmax.outputs[0]
    )


def _factors(product: ir.Node) -> tuple[ir.Value, ir.Value, float] | None:
    """The queries, the keys and the scale, from FusedMatMul or from the standard ops that stand for it."""
    (q, k), scale = product.inputs, product.attributes.get_float("alpha", 1.0)
    if product.attributes.keys() - {"alpha", "transB"}:
        return None
    if not product.attributes.get_int("transB"):
        k = transpose.inputs[0] if (transpose := made_by(k, "Transpose")) else None
        if (scaling := made_by(q, "Mul")) and (factor := _number(scaling.inputs[1])) is not None:
            q, scale = scaling.inputs[0], scale * factor
    q = _before(q, "Reshape")
    return (q, k, scale) if q and k else None


def _mask_in(masked: ir.Value) -> ir.Value | None:
    """What hides keys, in the last step before the softmax: a condition, or a bias."""
    if (choice := made_by(masked, "Where")) and _equals(choice.inputs[2], _HIDDEN):
        return choice.inputs[0]
    return addition.inputs[1] if (addition := made_by(masked, "Add")) else None


def _uncut(value: ir.Value, body: ir.Graph | None) -> ir.Value:
    cut = made_by(value, "Slice")
    is_of_keys = cut and len(cut.inputs) == 4 and _equals(cut.inputs[1], 0) and _equals(cut.inputs[3], 2)
    return (cut.inputs[0] if cut and is_of_keys and cut.graph is body else None) or value


def _branches(node: ir.Node) -> Region | None:
    """Every If of a lowering had branches that compute the same."""
    if str(node.name).startswith(_SWITCH) or not (condition := node.inputs[0]) or not bodies_of(node):
        return None
    return Region(Kind.EQUAL_BRANCHES, node, {"condition": condition})


def _padding(node: ir.Node) -> Region | None:
    real, x, zero = node.inputs
    test = made_by(_before(real, "Unsqueeze"), "Less")
    lengths = made_by(test.inputs[1], "Unsqueeze") if test and made_by(test.inputs[0], "Range") else None
    if not (real and x and lengths and lengths.inputs[0] and _equals(zero, 0)):
        return None
    return Region(Kind.ZEROED_PADDING, node, {"x": x, "lengths": lengths.inputs[0]}, {"real": real})


def _before(value: ir.Value | None, op: str) -> ir.Value | None:
    """The first input of the node that makes the value, if it is this op, and else the value itself."""
    return node.inputs[0] if (node := made_by(value, op)) else value


def _number(value: ir.Value | None) -> float | None:
    tensor = value.const_value if value and not value.is_graph_input() else None
    return stored_numbers(tensor).item() if tensor is not None and tensor.size == 1 else None


def _equals(value: ir.Value | None, expected: np.float32 | int) -> bool:
    return _number(value) == float(expected)
