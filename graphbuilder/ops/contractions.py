"""`einsum` and the `@` operator, as transposes and matmuls, which every target has quick kernels for."""

import re
from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

from numpy.typing import ArrayLike

from graphbuilder.core.dims import Dim, broadcast, product
from graphbuilder.ops.arithmetic import matmul, reduce_sum
from graphbuilder.ops.checks import graph_of, mixed_axis, require, require_type
from graphbuilder.ops.shapes import expand, reshape, squeeze, transpose, unsqueeze
from graphbuilder.tracing.graph import current_graph
from graphbuilder.tracing.tensor import Tensor

_TERM = r"[a-zA-Z]*(?:\.\.\.)?[a-zA-Z]*"
_EQUATION = re.compile(rf"({_TERM}(?:,{_TERM})*)(?:->({_TERM}))?")
# The labels of the axes that `...` stands for.
_SPARE = "0123456789"


class _Operand(NamedTuple):
    x: Tensor
    labels: str

    def ordered(self, labels: Sequence[str]) -> Tensor:
        return transpose(self.x, [self.labels.index(label) for label in labels])


def array_matmul(a: Tensor, b: Tensor | ArrayLike) -> Tensor:
    """`a @ b`, in which a vector counts as a row on the left, and as a column on the right."""
    b = b if isinstance(b, Tensor) else a.graph.constant(b, a.dtype)
    if b.rank == 1:
        return squeeze(array_matmul(a, unsqueeze(b, 1)), -1)
    return squeeze(matmul(unsqueeze(a, 0), b), -2) if a.rank == 1 else matmul(a, b)


def einsum(equation: str, *operands: Tensor) -> Tensor:
    """Sums products over the labels that the result lacks, as in NumPy. Operands are taken from the left."""
    if not (operands and isinstance(equation, str)):
        current_graph().refuse("einsum", "it takes an equation, and then tensors")
    require_type("einsum", *operands)
    (first, *others), result = _parsed(equation, operands)
    for place, other in enumerate(others):
        first = _contracted(first, other, result + "".join(each.labels for each in others[place + 1 :]))
    return _summed(first, result).ordered(result)


def _parsed(equation: str, operands: Sequence[Tensor]) -> tuple[list[_Operand], str]:
    match = _EQUATION.fullmatch(equation.replace(" ", ""))
    terms = match[1].split(",") if match else []
    if match is None or len(terms) != len(operands):
        operands[0].graph.refuse(
            "einsum", f"{equation!r:.60} is not an equation for these operands", *operands
        )
    spare = [_SPARE[: max(x.rank - len(term) + 3, 0)][::-1] for x, term in zip(operands, terms, strict=True)]
    labelled = [term.replace("...", own) for term, own in zip(terms, spare, strict=True)]
    counts = Counter("".join(labelled))
    implicit = "..." + "".join(sorted(label for label, n in counts.items() if n == 1 and label.isalpha()))
    dots = "".join(sorted(filter(str.isdigit, counts), reverse=True))
    result = (implicit if match[2] is None else match[2]).replace("...", dots)
    for labels, x in zip(labelled, operands, strict=True):
        require(
            "einsum", len(set(labels)) == len(labels) == x.rank, f"'{labels}' must name each axis once", x
        )
    is_valid = len(set(result)) == len(result) and set(dots) <= set(result) <= counts.keys()
    require("einsum", is_valid, f"the operands cannot give '{match[2]}'", *operands)
    return list(map(_Operand, operands, labelled)), result


def _summed(operand: _Operand, kept: str) -> _Operand:
    x, labels = operand
    for axis in reversed([axis for axis, label in enumerate(labels) if label not in kept]):
        x = squeeze(reduce_sum(x, mixed_axis("einsum", x, axis)), axis)
    return _Operand(x, "".join(label for label in labels if label in kept))


def _contracted(a: _Operand, b: _Operand, kept: str) -> _Operand:
    a, b = _summed(a, kept + b.labels), _summed(b, kept + a.labels)
    sizes: dict[str, Dim] = {}
    for label, dim in (pair for each in (a, b) for pair in zip(each.labels, each.x.shape, strict=True)):
        if (both := broadcast((sizes.get(label, 1),), (dim,))) is None:
            a.x.graph.refuse("einsum", f"'{label}' is both {sizes[label]} and {dim}", a.x, b.x)
        sizes[label] = both[0]
    shared = [label for label in a.labels if label in b.labels]
    batch, inner = (
        [label for label in shared if label in kept],
        [label for label in shared if label not in kept],
    )
    rows, columns = ([label for label in each.labels if label not in shared] for each in (a, b))

    def as_matrices(operand: _Operand, outer: list[str]) -> Tensor:
        for label in inner:
            mixed_axis("einsum", operand.x, operand.labels.index(label))
        with graph_of("einsum", operand.x).mixing_tokens():
            x = operand.ordered(batch + outer + inner)
            x = expand(x, (*x.shape[: len(batch + outer)], *map(sizes.__getitem__, inner)))
            return reshape(
                x,
                (*x.shape[: len(batch)], *(product(map(sizes.__getitem__, each)) for each in (outer, inner))),
            )

    labels, y = (
        batch + rows + columns,
        matmul(as_matrices(a, rows), as_matrices(b, columns), transpose_b=True),
    )
    with graph_of("einsum", y).mixing_tokens():
        return _Operand(reshape(y, [sizes[label] for label in labels]), "".join(labels))
