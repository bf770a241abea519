"""Finds an integer division in a mod that can meet a negative number, where `//` and NumPy's differ."""

from collections.abc import Sequence
from functools import cache

import onnx_ir as ir

from graphbuilder.tracing.graph import current_graph
from graphbuilder.tracing.tensor import Tensor

# For each op, the inputs that keep its result from being negative, if none of them is.
_KEEPS_SIGN = {
    **dict.fromkeys(("Add", "Mul", "Div", "Min", "Concat"), slice(None)),
    **dict.fromkeys(("Cast", "Identity", "Gather", "Reshape", "Unsqueeze", "Expand"), slice(1)),
    **dict.fromkeys(("Mod", "Where"), slice(1, None)),
    **dict.fromkeys(("Abs", "Relu"), slice(0)),
}


def divides_a_negative(result: Tensor, arguments: Sequence[Tensor]) -> bool:
    """True if a `//` between a mod's arguments, which end in the query and the key, and its result might."""
    graph, given = current_graph(), [argument.value for argument in arguments]
    is_causal = graph.model.signature is not None and graph.model.signature.causal

    @cache
    def may_be_negative(value: ir.Value) -> bool:
        if value in given or value.dtype == ir.DataType.BOOL:
            return value.dtype == ir.DataType.FLOAT
        if value in graph.stored and graph.stored[value].placement is None:
            return any((chunk < 0).any() for chunk in graph.stored[value].chunks())
        if (node := value.producer()) is None:
            return value.const_value is None or bool((value.const_value.numpy() < 0).any())
        inputs = [each for each in node.inputs if each is not None]
        if node.op_type == "Sub":
            # A causal layer hides the keys after the query, whatever the mod makes of them.
            return not (is_causal and inputs == given[-2:])
        if node.op_type == "Max":
            return all(map(may_be_negative, inputs))
        return node.op_type not in _KEEPS_SIGN or any(map(may_be_negative, inputs[_KEEPS_SIGN[node.op_type]]))

    @cache
    def depends_on_one(value: ir.Value) -> bool:
        if value in given or (node := value.producer()) is None:
            return False
        inputs = [each for each in node.inputs if each is not None]
        rounds = (
            node.op_type == "Div"
            and value.dtype in (ir.DataType.INT32, ir.DataType.INT64)
            and not _is_exact(node)
        )
        return (rounds and any(map(may_be_negative, inputs))) or any(map(depends_on_one, inputs))

    return depends_on_one(result.value)


def _is_exact(division: ir.Node) -> bool:
    """True for (a - a % b) // b, which is how `floor_divide` is emitted."""
    dividend, divisor = division.inputs
    difference = dividend.producer() if dividend else None
    if difference is None or difference.op_type != "Sub":
        return False
    whole, part = difference.inputs
    remainder = part.producer() if part else None
    return remainder is not None and remainder.op_type == "Mod" and list(remainder.inputs) == [whole, divisor]
