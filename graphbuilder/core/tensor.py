"""A value in a graph, with its type, and the arithmetic that Python's operators give it."""

from dataclasses import dataclass
from numbers import Integral, Real
from typing import TYPE_CHECKING, Any, NoReturn

import numpy as np
import onnx_ir as ir

from graphbuilder.core.dims import Shape, broadcast
from graphbuilder.core.dtypes import BOOL, FLOATS, INTEGERS, DType

if TYPE_CHECKING:
    from graphbuilder.core.graph import Graph

_NUMBERS = (*FLOATS, *INTEGERS)


@dataclass(frozen=True, eq=False)
class Tensor:
    """Has a `dtype` and a `shape`, whose entries are numbers or names. Operators broadcast as in NumPy."""

    graph: "Graph"
    value: ir.Value
    dtype: DType
    shape: Shape
    # The op that made it and its operands, kept only where a later op can undo it for free.
    origin: tuple[Any, ...] = ()

    # Makes NumPy leave `array + tensor` to us.
    __array_ufunc__ = None

    @property
    def rank(self) -> int:
        return len(self.shape)

    def __repr__(self) -> str:
        return f"{self.dtype}[{', '.join(map(str, self.shape))}]"

    def __bool__(self) -> NoReturn:
        self.graph.refuse("bool", "a tensor has no value until the graph runs; use ops.where", self)

    def __add__(self, other: "Operand") -> "Tensor":
        return self if _is(other, 0) else elementwise("Add", _NUMBERS, self, other)

    def __sub__(self, other: "Operand") -> "Tensor":
        return self if _is(other, 0) else elementwise("Sub", _NUMBERS, self, other)

    def __rsub__(self, other: "Operand") -> "Tensor":
        return elementwise("Sub", _NUMBERS, other, self)

    def __mul__(self, other: "Operand") -> "Tensor":
        return self if _is(other, 1) else elementwise("Mul", _NUMBERS, self, other)

    def __truediv__(self, other: "Operand") -> "Tensor":
        return elementwise("Div", FLOATS, self, other)

    def __rtruediv__(self, other: "Operand") -> "Tensor":
        return elementwise("Div", FLOATS, other, self)

    def __floordiv__(self, other: "Operand") -> "Tensor":
        """Rounds towards zero, as ONNX does."""
        return self if _is(other, 1) else elementwise("Div", INTEGERS, self, other)

    def __neg__(self) -> "Tensor":
        return elementwise("Neg", _NUMBERS, self)

    def __lt__(self, other: "Tensor | float") -> "Tensor":
        return elementwise("Less", _NUMBERS, self, other, result=BOOL)

    def __le__(self, other: "Tensor | float") -> "Tensor":
        return elementwise("LessOrEqual", _NUMBERS, self, other, result=BOOL)

    def __gt__(self, other: "Tensor | float") -> "Tensor":
        return elementwise("Greater", _NUMBERS, self, other, result=BOOL)

    def __ge__(self, other: "Tensor | float") -> "Tensor":
        return elementwise("GreaterOrEqual", _NUMBERS, self, other, result=BOOL)

    def __and__(self, other: "Tensor") -> "Tensor":
        return elementwise("And", (BOOL,), self, other)

    def __or__(self, other: "Tensor") -> "Tensor":
        return elementwise("Or", (BOOL,), self, other)

    def __invert__(self) -> "Tensor":
        return elementwise("Not", (BOOL,), self)

    __radd__ = __add__
    __rmul__ = __mul__


Operand = Tensor | float | np.ndarray[Any, Any]


def _is(operand: Operand, number: int) -> bool:
    return isinstance(operand, Real) and operand == number


def alike(op: str, like: Tensor, operand: Operand) -> Tensor:
    """A number or an array becomes a constant of `like`'s dtype."""
    if isinstance(operand, Tensor):
        return operand
    if not isinstance(operand, Real | np.ndarray):
        like.graph.refuse(op, f"a {type(operand).__name__} is not a tensor, an array or a number", like)
    whole = isinstance(operand, Integral) or np.asarray(operand).dtype.kind in "iub"
    if like.dtype not in FLOATS and not whole:
        like.graph.refuse(op, "an integer tensor cannot take a fraction; cast it first", like)
    return like.graph.constant(operand, like.dtype)


def elementwise(
    op: str, dtypes: tuple[DType, ...], *operands: Operand, result: DType | None = None
) -> Tensor:
    like = next(operand for operand in operands if isinstance(operand, Tensor))
    graph, tensors = like.graph, [alike(op.lower(), like, operand) for operand in operands]
    if any(tensor.dtype != like.dtype for tensor in tensors):
        graph.refuse(op.lower(), "the dtypes differ; use ops.cast", *tensors)
    if like.dtype not in dtypes:
        graph.refuse(op.lower(), f"it takes {' or '.join(map(str, dtypes))}", *tensors)
    shape = broadcast(*(tensor.shape for tensor in tensors))
    if shape is None:
        graph.refuse(op.lower(), "the shapes do not broadcast", *tensors)
    return graph.emit(op, tensors, like.dtype if result is None else result, shape)
