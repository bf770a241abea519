"""Dimensions: a number, a name such as "seq", or a product such as "4*seq"."""

import math
from collections import Counter
from collections.abc import Iterable

Dim = int | str
Shape = tuple[Dim, ...]


def factors(dim: Dim) -> tuple[int, list[str]]:
    """The constant factor, and the names that it multiplies."""
    parts = str(dim).split("*")
    return math.prod(int(p) for p in parts if p.isdigit()), [p for p in parts if not p.isdigit()]


def product(dims: Iterable[Dim]) -> Dim:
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
    return (*shape[:axis], dim, *shape[axis:][1:])


def _join(number: int, names: list[str]) -> Dim:
    if not names or number == 0:
        return number
    return "*".join(([] if number == 1 else [str(number)]) + sorted(names))
