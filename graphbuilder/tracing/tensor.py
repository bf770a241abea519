"""A value in a graph, with its type, and the arithmetic that Python's operators give it."""

from collections.abc import Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace
from numbers import Integral, Real
from typing import Any, NoReturn, Protocol, cast

import numpy as np
import onnx_ir as ir
from numpy.typing import ArrayLike, DTypeLike

from graphbuilder.core.dims import Shape, as_dim, broadcast
from graphbuilder.core.dtypes import BOOL, FLOATS, INTEGERS, NUMBERS, DType
from graphbuilder.core.sharding import Mesh
from graphbuilder.core.target import Target
from graphbuilder.tracing.methods import ArrayMethods
from graphbuilder.util.errors import GraphError


class Emitter(Protocol):
    """What a tensor knows of the Graph that it belongs to."""

    target: Target
    mesh: Mesh

    def emit(
        self, op: str, inputs: Sequence["Tensor | None"], dtype: DType, shape: Shape, **options: Any
    ) -> "Tensor": ...

    def constant(self, values: ArrayLike, dtype: DTypeLike = ...) -> "Tensor": ...

    def scope(self, path: str) -> AbstractContextManager[None]: ...

    def refuse(self, op: str, problem: str, *operands: object) -> NoReturn: ...


@dataclass(frozen=True)
class Sum:
    """The origin of `a + b`."""

    a: "Tensor"
    b: "Tensor"


@dataclass(frozen=True, eq=False)
class Tensor(ArrayMethods):
    """A value in a graph, with a `dtype` and a `shape`, whose entries are numbers or names.

    Its operators, its indexing and its methods follow NumPy and torch.
    """

    graph: Emitter
    value: ir.Value
    dtype: DType
    shape: Shape
    # How it was made, where a later op can use that to save work. Only origins.py reads it.
    origin: object = None

    # Makes NumPy leave `array + tensor` to us.
    __array_ufunc__ = None

    def __post_init__(self) -> None:
        object.__setattr__(self, "shape", tuple(map(as_dim, self.shape)))

    @property
    def rank(self) -> int:
        """The number of axes."""
        return len(self.shape)

    def __repr__(self) -> str:
        return f"{self.dtype}[{', '.join(map(str, self.shape))}]"

    def __bool__(self) -> NoReturn:
        self.graph.refuse("bool", "a tensor has no value until the graph runs; use ops.where", self)

    def __add__(self, other: "Operand") -> "Tensor":
        if _is(other, 0):
            return self
        total = elementwise("Add", NUMBERS, self, other)
        return replace(total, origin=Sum(self, other)) if isinstance(other, Tensor) else total

    def __sub__(self, other: "Operand") -> "Tensor":
        return self if _is(other, 0) else elementwise("Sub", NUMBERS, self, other)

    def __rsub__(self, other: "Operand") -> "Tensor":
        return elementwise("Sub", NUMBERS, other, self)

    def __mul__(self, other: "Operand") -> "Tensor":
        return self if _is(other, 1) else elementwise("Mul", NUMBERS, self, other)

    def __truediv__(self, other: "Operand") -> "Tensor":
        return elementwise("Div", FLOATS, self, other)

    def __rtruediv__(self, other: "Operand") -> "Tensor":
        return elementwise("Div", FLOATS, other, self)

    def __floordiv__(self, other: "Operand") -> "Tensor":
        return (self - self % other).divide_towards_zero(other)

    def __rfloordiv__(self, other: "Operand") -> "Tensor":
        return alike("floor_divide", self, other) // self

    def __mod__(self, other: "Operand") -> "Tensor":
        """The remainder, which has the sign of `other`, as in Python."""
        if _is(other, 0):
            self.graph.refuse("mod", "it divides by zero", self)
        return elementwise("Mod", INTEGERS, self, other)

    def __rmod__(self, other: "Operand") -> "Tensor":
        return elementwise("Mod", INTEGERS, other, self)

    def divide_towards_zero(self, other: "Operand") -> "Tensor":
        """ONNX's integer division. It is one node, and equals `//` where neither side is negative."""
        return self if _is(other, 1) else elementwise("Div", INTEGERS, self, other)

    def __pow__(self, other: "Operand") -> "Tensor":
        return elementwise("Pow", FLOATS, self, other)

    def __rpow__(self, other: "Operand") -> "Tensor":
        return elementwise("Pow", FLOATS, other, self)

    def __abs__(self) -> "Tensor":
        return elementwise("Abs", NUMBERS, self)

    def __eq__(self, other: object) -> "Tensor":  # type: ignore[override]
        if not isinstance(other, Tensor | Real | np.ndarray | np.generic):
            return NotImplemented
        return elementwise("Equal", (*NUMBERS, BOOL), self, cast(Operand, other), result=BOOL)

    def __ne__(self, other: object) -> "Tensor":  # type: ignore[override]
        equal = self.__eq__(other)
        return equal if equal is NotImplemented else ~equal

    __hash__ = object.__hash__

    def __pos__(self) -> "Tensor":
        return self if self.dtype in NUMBERS else self.graph.refuse("positive", "it takes numbers", self)

    def __neg__(self) -> "Tensor":
        return elementwise("Neg", NUMBERS, self)

    def __lt__(self, other: "Tensor | float") -> "Tensor":
        return elementwise("Less", NUMBERS, self, other, result=BOOL)

    def __le__(self, other: "Tensor | float") -> "Tensor":
        return elementwise("LessOrEqual", NUMBERS, self, other, result=BOOL)

    def __gt__(self, other: "Tensor | float") -> "Tensor":
        return elementwise("Greater", NUMBERS, self, other, result=BOOL)

    def __ge__(self, other: "Tensor | float") -> "Tensor":
        return elementwise("GreaterOrEqual", NUMBERS, self, other, result=BOOL)

    def __and__(self, other: "Operand") -> "Tensor":
        return elementwise("And", (BOOL,), self, other)

    def __or__(self, other: "Operand") -> "Tensor":
        return elementwise("Or", (BOOL,), self, other)

    def __xor__(self, other: "Operand") -> "Tensor":
        return (self | other) & ~(self & other)

    def __invert__(self) -> "Tensor":
        return elementwise("Not", (BOOL,), self)

    __radd__ = __add__
    __rmul__ = __mul__
    __rand__ = __and__
    __ror__ = __or__
    __rxor__ = __xor__


Operand = Tensor | float | np.ndarray[Any, Any]


def _is(operand: Operand, number: int) -> bool:
    return isinstance(operand, Real) and operand == number


def alike(op: str, like: Tensor, operand: Operand) -> Tensor:
    """A number or an array becomes a constant of `like`'s dtype."""
    if isinstance(operand, Tensor):
        return operand
    if isinstance(operand, str):
        like.graph.refuse(op, f"'{operand}' is the name of a size; ops.size gives its value", like)
    if not isinstance(operand, Real | np.ndarray | np.generic):
        like.graph.refuse(op, f"a {type(operand).__name__} is not a tensor, an array or a number", like)
    array = np.asarray(operand)
    if like.dtype in FLOATS:
        return like.graph.constant(operand, like.dtype)
    if not (isinstance(operand, Integral) or array.dtype.kind in "iub"):
        like.graph.refuse(op, "an integer tensor cannot take a fraction; cast it first", like)
    low, high = (0, 1) if like.dtype == BOOL else (np.iinfo(like.dtype).min, np.iinfo(like.dtype).max)
    if ((array < low) | (array > high)).any():
        like.graph.refuse(op, f"{like.dtype} cannot hold {operand!r:.40}; cast the tensor first", like)
    return like.graph.constant(operand, like.dtype)


def elementwise(
    op: str, dtypes: tuple[DType, ...], *operands: Operand, result: DType | None = None
) -> Tensor:
    if (like := next((operand for operand in operands if isinstance(operand, Tensor)), None)) is None:
        raise GraphError(f"{op.lower()}: one of its operands must be a Tensor; see ops.constant")
    graph, tensors = like.graph, [alike(op.lower(), like, operand) for operand in operands]
    if any(tensor.dtype != like.dtype for tensor in tensors):
        graph.refuse(op.lower(), "the dtypes differ; use ops.cast", *tensors)
    if like.dtype not in dtypes:
        graph.refuse(op.lower(), f"it takes {' or '.join(map(str, dtypes))}", *tensors)
    shape = broadcast(*(tensor.shape for tensor in tensors))
    if shape is None:
        graph.refuse(op.lower(), "the shapes do not broadcast", *tensors)
    return graph.emit(op, tensors, like.dtype if result is None else result, shape)
