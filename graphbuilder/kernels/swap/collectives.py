"""The rule for the all-reduces that the runtime has left in a rank's graph."""

import onnx_ir as ir

from graphbuilder.kernels.swap.editing import Swap


def swap_all_reduce(swap: Swap, node: ir.Node) -> None:
    # A preview sees the whole file, and cannot know where its ranks will run.
    if not swap.is_preview and node.graph:
        earlier = [
            each.outputs[0]
            for each in node.graph
            if each.op_type == "AllReduce" and each.domain != node.domain
        ]
        swap.replace(node, "AllReduce", [node.inputs[0], *earlier[-1:]])
