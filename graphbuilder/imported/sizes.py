"""Sizes as formulas of the inputs' free axes, such as `frames * floor(height / 2)`."""

import math
from collections.abc import Iterable, Set
from functools import cache
from typing import TypeAlias

import sympy

Size: TypeAlias = sympy.Expr
Sizes: TypeAlias = tuple[Size, ...]
ONE: Size = sympy.Integer(1)
_OPERATIONS = (sympy.Add, sympy.Mul, sympy.Min, sympy.Max, sympy.Mod)


def symbol(name: str) -> Size:
    return sympy.Symbol(name, integer=True, positive=True)


@cache
def canonical(size: Size | int) -> Size:
    """The form in which equal sizes compare equal."""
    return sympy.expand(size)


def product(sizes: Iterable[Size]) -> Size:
    return canonical(math.prod(sizes, start=ONE))


def total(sizes: Iterable[Size]) -> Size:
    return canonical(sum(sizes))


@cache
def quotient(whole: Size, part: Size) -> Size | None:
    """`whole / part`, or None unless that is a whole number at every size."""
    if part == 0:
        return None
    numerator, denominator = sympy.cancel(whole / part).as_numer_denom()
    return canonical(numerator) if denominator == 1 else None


def maximum(*sizes: Size | int) -> Size:
    """The largest of the sizes, without one maximum inside another, which would grow with each crop."""
    options: set[Size] = set()
    for size in map(canonical, sizes):
        inner = next((term for term in sympy.Add.make_args(size) if isinstance(term, sympy.Max)), None)
        options.update([size] if inner is None else (canonical(size - inner + each) for each in inner.args))
    return sympy.Max(*options)


def truncated(whole: Size, part: Size) -> Size:
    """`whole / part`, rounded towards zero as in ONNX, for a positive `part`."""
    if (exact := quotient(whole, part)) is not None:
        return exact
    return canonical(sympy.floor(maximum(whole, 0) / part) - sympy.floor(maximum(-whole, 0) / part))


def divide_up(size: Size, parts: int) -> Size:
    return canonical(sympy.floor((size + parts - 1) / parts))


def is_computable(size: Size, symbols: Set[Size]) -> bool:
    """Whether integer arithmetic on these symbols gives the size."""
    if size.is_Atom:
        return bool(size.is_Integer) or size in symbols
    if isinstance(size, sympy.floor | sympy.ceiling):
        return all(is_computable(part, symbols) for part in size.args[0].as_numer_denom())
    is_power = size.is_Pow and size.exp.is_Integer and size.exp > 0
    return (is_power or isinstance(size, _OPERATIONS)) and all(is_computable(x, symbols) for x in size.args)


def broadcast(*shapes: Sizes) -> Sizes:
    """NumPy's rule. Of two different formulas, either may be 1 when the graph runs."""
    rank, result = max(map(len, shapes)), []
    for column in zip(*((ONE,) * (rank - len(shape)) + shape for shape in shapes), strict=True):
        fixed = [size for size in column if size.is_Integer and size != 1]
        result.append(fixed[0] if fixed else maximum(*({*column} - {ONE} or {ONE})))
    return tuple(result)


def with_size(shape: Sizes, axis: int, size: Size | int) -> Sizes:
    return (*shape[:axis], canonical(size), *shape[axis + 1 :])
