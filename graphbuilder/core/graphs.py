"""What every pass asks of an onnx-ir graph."""

from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from typing import Any, Protocol, TypeVar

import numpy as np
import onnx_ir as ir
from numpy.typing import NDArray

from graphbuilder.util.errors import DamageError

ELEMENTWISE = """
    Abs Acos Acosh Add And Asin Asinh Atan Atanh BitShift BitwiseAnd BitwiseNot BitwiseOr BitwiseXor Cast Ceil
    Celu Clip Cos Cosh Div Elu Equal Erf Exp Floor Gelu Greater GreaterOrEqual HardSigmoid HardSwish Identity
    IsInf IsNaN LeakyRelu Less LessOrEqual Log Max Mean Min Mish Mod Mul Neg Not Or Pow PRelu Reciprocal Relu
    Round Selu Shrink Sigmoid Sign Sin Sinh Softplus Softsign Sqrt Sub Sum Swish Tan Tanh ThresholdedRelu
    Where Xor
""".split()  # noqa: SIM905


class _HasOutputs(Protocol):
    @property
    def outputs(self) -> Sequence[Hashable]: ...


N = TypeVar("N", bound=_HasOutputs)


def bodies_of(node: ir.Node) -> list[ir.Graph]:
    """The graphs of a node's branches or loop."""
    return [each.as_graph() for each in node.attributes.values() if each.type == ir.AttributeType.GRAPH]


def with_bodies(nodes: Iterable[ir.Node]) -> Iterator[ir.Node]:
    """The nodes, and those inside their branches and loops."""
    for node in nodes:
        yield node
        for body in bodies_of(node):
            yield from with_bodies(body)


def operands(*nodes: ir.Node) -> Iterator[ir.Value]:
    """The values that the nodes read, inside their branches and loops too."""
    return (value for node in with_bodies(nodes) for value in node.inputs if value is not None)


def live_nodes(
    nodes: Sequence[N],
    outputs: Iterable[Hashable],
    reads: Callable[[N], Iterable[Hashable]],
    has_effects: Callable[[N], bool] = lambda _: False,
) -> list[N]:
    """The nodes that the outputs need or that have effects, in order. `reads` gives a node's operands."""
    needed, live = set(outputs), []
    for node in reversed(nodes):
        if has_effects(node) or not needed.isdisjoint(node.outputs):
            live.append(node)
            needed.update(reads(node))
    return live[::-1]


def made_by(value: ir.Value | None, *ops: str) -> ir.Node | None:
    """The node that makes the value, if it is one of these ops."""
    node = value.producer() if value else None
    return node if node and node.op_type in ops else None


def only_user(value: ir.Value, op: str) -> ir.Node | None:
    """The one node that uses the value, if it is this op and lies in the same graph."""
    users = [usage.node for usage in value.uses()]
    is_alone = len(users) == 1 and not value.is_graph_output() and users[0].graph is value.graph
    return users[0] if is_alone and (users[0].domain, users[0].op_type) == ("", op) else None


def stored_bytes(tensor: ir.TensorProtocol) -> NDArray[np.uint8]:
    """A tensor's bytes. Unlike onnx-ir's own reader, it keeps a file mapped only while the array lives."""
    if not isinstance(tensor, ir.ExternalTensor):
        return np.frombuffer(tensor.tobytes(), np.uint8)
    try:
        if tensor.length not in (None, tensor.nbytes):
            raise ValueError(f"its {tensor.length} bytes do not fit its shape")
        return np.asarray(np.memmap(tensor.path, np.uint8, "r", tensor.offset or 0, tensor.nbytes))
    except (OSError, ValueError) as error:
        raise DamageError(f"cannot read '{tensor.name}' from {tensor.path}: {error}") from None


def stored_numbers(tensor: ir.TensorProtocol) -> NDArray[Any]:
    """A tensor's numbers, or its bytes if several numbers share one."""
    if tensor.dtype.itemsize < 1:
        return stored_bytes(tensor)
    if not isinstance(tensor, ir.ExternalTensor):
        return tensor.numpy()
    return stored_bytes(tensor).view(tensor.dtype.numpy()).reshape(tensor.shape.numpy())
