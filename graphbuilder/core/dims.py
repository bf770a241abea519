"""Dimensions: a number, a name such as "seq", or a product such as "4*seq"."""

import math
from collections import Counter
from collections.abc import Iterable, Mapping
from typing import Any, NoReturn

from graphbuilder.util.errors import GraphError

Dim = int | str
Shape = tuple[Dim, ...]


class FreeDim(str):
    """A dimension in a tensor's shape whose size is known only when the graph runs.

    It multiplies and divides as that size does, so that `x.reshape(batch * seq, -1)` reads as in torch.
    """

    __slots__ = ()

    def __mul__(self, other: Any) -> Any:
        return as_dim(product([self, other])) if isinstance(other, int | str) else self._refuse()

    def __floordiv__(self, other: Any) -> Any:
        part = quotient(self, other) if isinstance(other, int | str) else None
        return self._refuse() if part is None else as_dim(part)

    def __add__(self, other: Any) -> Any:
        return as_dim(total([self, other])) if isinstance(other, int | str) else self._refuse()

    def _refuse(self, *_: object) -> NoReturn:
        raise GraphError(
            f"the size '{self}' is known only when the graph runs; compute with ops.size('{self}')"
        )

    __rmul__ = __mul__
    __radd__ = __sub__ = __rsub__ = __truediv__ = __rtruediv__ = __pow__ = __neg__ = __index__ = _refuse
    __lt__ = __le__ = __gt__ = __ge__ = _refuse


def as_dim(dim: Dim) -> Dim:
    """A dimension as a tensor's shape holds it."""
    return FreeDim(dim) if isinstance(dim, str) else dim


def factors(dim: Dim) -> tuple[int, list[str]]:
    """The constant factor, and the names that it multiplies."""
    parts = str(dim).split("*")
    return math.prod(int(p) for p in parts if p.isdigit()), [p for p in parts if not p.isdigit()]


def evaluated(dim: Dim, sizes: Mapping[str, int]) -> Dim:
    """The dimension, with the names that `sizes` has replaced by their numbers."""
    number, names = factors(dim)
    return product([number, *(sizes.get(name, name) for name in names)])


def product(dims: Iterable[Dim]) -> Dim:
    """The product of dimensions, with its names in one order."""
    return _join(*factors("*".join(map(str, (1, *dims)))))


def quotient(whole: Dim, part: Dim) -> Dim | None:
    """None unless `part` divides `whole` whatever the names stand for."""
    (number, names), (divisor, taken) = factors(whole), factors(part)
    if divisor == 0 or number % divisor or Counter(taken) - Counter(names):
        return None
    return _join(number // divisor, list((Counter(names) - Counter(taken)).elements()))


def total(dims: Iterable[Dim]) -> Dim:
    """A sum of unlike terms becomes a name of its own."""
    terms = [factors(dim) for dim in dims if dim != 0] or [(0, [])]
    if all(sorted(names) == sorted(terms[0][1]) for _, names in terms):
        return _join(sum(number for number, _ in terms), terms[0][1])
    return "(" + "+".join(str(_join(*term)).replace("*", ".") for term in terms) + ")"


def broadcast(*shapes: Shape) -> Shape | None:
    """NumPy's rule. Two different names never match, nor does a name match a number other than 1."""
    rank = max(map(len, shapes))
    result: list[Dim] = []
    for column in zip(*((1,) * (rank - len(shape)) + shape for shape in shapes), strict=True):
        sizes = set(column) - {1}
        if len(sizes) > 1:
            return None
        result.append(sizes.pop() if sizes else 1)
    return tuple(result)


def replaced(shape: Shape, axis: int, dim: Dim) -> Shape:
    """The shape with another dimension on one axis."""
    return (*shape[:axis], dim, *shape[axis:][1:])


def _join(number: int, names: list[str]) -> Dim:
    if not names or number == 0:
        return number
    return "*".join(([] if number == 1 else [str(number)]) + sorted(names))
