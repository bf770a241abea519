"""Upgrades the ops that onnx's version converter refuses or gets wrong."""

from collections.abc import Callable
from typing import Any

import numpy as np
import onnx

from graphbuilder.folder.protos import attributes

# Emits a node before the one that is being upgraded, and returns its result's name.
Add = Callable[..., str]


def upgrade_by_hand(graph: onnx.GraphProto, version: int) -> None:
    """Gives these ops their newest form. The nodes that this adds are of the graph's `version`."""
    for index, node in reversed(list(enumerate(graph.node))):
        if not node.domain and node.op_type in UPGRADED_BY_HAND:
            for added in reversed(_upgrade(node, version)):
                graph.node.insert(index, added)


def _upgrade(node: onnx.NodeProto, version: int) -> list[onnx.NodeProto]:
    added: list[onnx.NodeProto] = []

    def add(op: str, *inputs: str, **options: Any) -> str:
        added.append(onnx.helper.make_node(op, inputs, [f"{node.output[0]}/upgraded{len(added)}"], **options))
        return str(added[-1].output[0])

    since, upgrade = UPGRADED_BY_HAND[node.op_type]
    if version < since:
        upgrade(node, add)
    return added


def _group_norm(node: onnx.NodeProto, add: Add) -> None:
    """The gain and the bias were one number for each group, and are now one for each channel."""
    groups = add("Constant", value_ints=[attributes(node)["num_groups"]])
    each = add("Div", add("Shape", node.input[0], start=1, end=2), groups)
    for index in (1, 2):
        column = add("Reshape", node.input[index], add("Constant", value_ints=[-1, 1]))
        node.input[index] = add("Reshape", add("Expand", column, each), add("Constant", value_ints=[-1]))


def _resize(node: onnx.NodeProto, add: Add) -> None:
    """It had one way to place its samples. `nearest` rounded down on an axis that grew, and up on others."""
    (x, scales), placing = node.input, {"coordinate_transformation_mode": "asymmetric"}
    if attributes(node).get("mode", b"nearest") == b"nearest":
        one = add("Constant", value=onnx.numpy_helper.from_array(np.ones(1, np.float32)))
        x = add("Resize", x, "", add("Min", scales, one), nearest_mode="ceil", **placing)
        scales, placing = add("Max", scales, one), {**placing, "nearest_mode": "floor"}
    node.input[:] = x, "", scales
    node.attribute.extend(onnx.helper.make_attribute(*each) for each in placing.items())


# By op: the opset in which it last changed its meaning, and how to bring an older node there.
UPGRADED_BY_HAND: dict[str, tuple[int, Callable[[onnx.NodeProto, Add], None]]] = {
    "GroupNormalization": (21, _group_norm),
    "Resize": (11, _resize),
}
