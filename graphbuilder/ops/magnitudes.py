"""Bounds the integers in a mod, for a target that computes them in 32 bits."""

import math
from collections.abc import Sequence
from functools import cache

import numpy as np
import onnx_ir as ir

from graphbuilder.core.sharding import PADDING_SLACK
from graphbuilder.specs.layers import DEFAULT_MAX_LENGTH
from graphbuilder.tracing.graph import current_graph
from graphbuilder.tracing.tensor import Tensor


def may_overflow_int32(result: Tensor, arguments: Sequence[Tensor]) -> bool:
    """True if an int64 inside a mod can reach 2**31. `arguments` end in the head, the query and the key."""
    graph, head = current_graph(), arguments[-3]
    longest = graph.model.signature.max_length if graph.model.signature else DEFAULT_MAX_LENGTH
    bounds = dict.fromkeys((argument.value for argument in arguments), float(longest + PADDING_SLACK))
    bounds[head.value] = float(head.shape[1]) * graph.mesh.size("tp", "ulysses")

    @cache
    def bound(value: ir.Value) -> float:
        """The largest magnitude of an int64, or infinity once one on the way to `value` has overflowed."""
        if value in bounds:
            return bounds[value]
        largest = magnitude(value)
        if value.dtype != ir.DataType.INT64:
            return largest if largest == math.inf else 1
        return largest if largest < 2**31 else math.inf

    def magnitude(value: ir.Value) -> float:
        if (node := value.producer()) is None:
            if value.dtype != ir.DataType.INT64:
                return 1
            if value in graph.stored:
                return max(float(np.abs(chunk).max()) for chunk in graph.stored[value].chunks())
            return float(np.abs(value.const_value.numpy()).max(initial=0)) if value.const_value else longest
        inputs = [bound(each) for each in node.inputs if each is not None]
        if math.inf in inputs:
            return math.inf
        combined = {"Add": sum(inputs), "Sub": sum(inputs), "Mul": math.prod(inputs), "Mod": inputs[-1]}
        return combined.get(node.op_type, inputs[0] if node.op_type in ("Div", "Gather") else max(inputs))

    return bound(result.value) == math.inf
