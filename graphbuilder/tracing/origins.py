"""How a tensor was made, so that a later op can undo that for free or fuse with it."""

from collections.abc import Sequence
from dataclasses import dataclass

from graphbuilder.tracing.tensor import Sum, Tensor


@dataclass(frozen=True)
class SplitPart:
    """Part number `index` of `whole`, cut into `sizes` along `axis`."""

    whole: Tensor
    axis: int
    sizes: tuple[int, ...]
    index: int


@dataclass(frozen=True)
class SplitHeads:
    """The origin of `split_heads(merged)`."""

    merged: Tensor


@dataclass(frozen=True)
class Reshaped:
    """The origin of a tensor that has the entries of `source`, in their order."""

    source: Tensor


def before_reshapes(x: Tensor) -> Tensor:
    """The tensor that `x` was reshaped from, or else `x`."""
    return x.origin.source if isinstance(x.origin, Reshaped) else x


def before_split_heads(x: Tensor) -> Tensor | None:
    """The tensor whose heads were split to give `x`, if there is one."""
    return x.origin.merged if isinstance(x.origin, SplitHeads) else None


def whole_of(parts: Sequence[Tensor], axis: int) -> Tensor | None:
    """The tensor that was split along `axis` into exactly these parts."""
    if not isinstance(first := parts[0].origin, SplitPart) or (first.axis, len(first.sizes)) != (
        axis,
        len(parts),
    ):
        return None
    for index, origin in enumerate(part.origin for part in parts):
        if not isinstance(origin, SplitPart) or origin.whole.value is not first.whole.value:
            return None
        if (origin.axis, origin.sizes, origin.index) != (axis, first.sizes, index):
            return None
    return first.whole


def channels_within(x: Tensor) -> tuple[Tensor, int]:
    """The tensor whose channels `x` was split from, or else `x`, and where its channels start in that."""
    if isinstance(part := x.origin, SplitPart) and part.axis == x.rank - 1:
        return part.whole, sum(part.sizes[: part.index])
    return x, 0


def addends(x: Tensor) -> tuple[Tensor, Tensor] | None:
    """The two tensors of its own shape whose sum `x` is."""
    if isinstance(total := x.origin, Sum) and total.a.shape == total.b.shape:
        return total.a, total.b
    return None
