"""The methods that NumPy and torch give an array, each of which calls one of the ops."""

from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any, NoReturn, cast

from numpy.typing import ArrayLike, DTypeLike

# The ops are built on tensors, so they are looked up only as a method is called.
import graphbuilder as gb
from graphbuilder.core.dims import Dim, product
from graphbuilder.tracing.mistakes import explaining_mistakes

if TYPE_CHECKING:
    from graphbuilder.tracing.tensor import Operand, Tensor

Axes = int | Sequence[int] | None


@explaining_mistakes
class ArrayMethods:
    """A tensor's methods. Reductions take NumPy's `axis` and `keepdims`, or torch's `dim` and `keepdim`."""

    @property
    def _x(self) -> "Tensor":
        return cast("Tensor", self)

    @property
    def ndim(self) -> int:
        """The number of axes."""
        return self._x.rank

    @property
    def T(self) -> "Tensor":  # noqa: N802
        """The tensor with its axes reversed."""
        return self.permute(range(self.ndim)[::-1])

    @property
    def mT(self) -> "Tensor":  # noqa: N802
        """The tensor with its last two axes swapped."""
        return self.swapaxes(-1, -2)

    def __getitem__(self, key: Any) -> "Tensor":
        return gb.ops.indexing.index(self._x, key)

    def __matmul__(self, other: "Tensor | ArrayLike") -> "Tensor":
        return gb.ops.contractions.array_matmul(self._x, other)

    def __rmatmul__(self, other: ArrayLike) -> "Tensor":
        return gb.ops.constant(other, self._x.dtype) @ self._x

    def __len__(self) -> int:
        return gb.ops.checks.fixed("len", self._x, 0)

    def __iter__(self) -> Iterator["Tensor"]:
        return iter(self.unbind())

    def __setitem__(self, *_: object) -> NoReturn:
        self._x.graph.refuse("setitem", "a tensor never changes; make a new one with ops.where or ops.concat")

    def _has_no_value(self, *_: object, **__: object) -> NoReturn:
        self._x.graph.refuse("value", "a tensor has no value until the graph runs, so use ops on it", self)

    if not TYPE_CHECKING:
        __array__ = __float__ = __int__ = __index__ = item = tolist = _has_no_value

    def size(self, axis: int | None = None) -> Any:
        """The shape, or one axis of it, as in torch."""
        return self._x.shape if axis is None else self._x.shape[self._axis("size", axis)]

    def reshape(self, *shape: Any) -> "Tensor":
        """The tensor in another shape, one entry of which may be -1."""
        return gb.ops.reshape(self._x, _listed(shape))

    view = reshape

    def flatten(self, start_dim: int = 0, end_dim: int = -1) -> "Tensor":
        """Merges a run of axes into one."""
        shape = self._x.shape or (1,)
        first, last = (self.reshape(shape)._axis("flatten", each) for each in (start_dim, end_dim))
        return self.reshape(*shape[:first], product(shape[first : last + 1]), *shape[last + 1 :])

    def unflatten(self, axis: int, sizes: Sequence[Dim]) -> "Tensor":
        """Splits one axis into several."""
        axis = self._axis("unflatten", axis)
        return self.reshape(*self._x.shape[:axis], *sizes, *self._x.shape[axis + 1 :])

    def permute(self, *order: Any) -> "Tensor":
        """The tensor with its axes in this order."""
        return gb.ops.transpose(self._x, [self._axis("permute", axis) for axis in _listed(order)])

    def swapaxes(self, first: int, second: int) -> "Tensor":
        """The tensor with two axes swapped."""
        a, b = (self._axis("swapaxes", axis) for axis in (first, second))
        return self.permute([{a: b, b: a}.get(axis, axis) for axis in range(self.ndim)])

    def transpose(self, *axes: Any) -> "Tensor":
        """Swaps two axes, as in torch, or takes an order of all of them, as in NumPy."""
        if len(axes) != 2:
            return self.permute(*axes) if axes else self.T
        if self.ndim == 2 and [self._axis("transpose", axis) for axis in axes] == [0, 1]:
            self._x.graph.refuse("transpose", "NumPy and torch differ on (0, 1) for a matrix; write .T", self)
        return self.swapaxes(*axes)

    def unsqueeze(self, axis: int) -> "Tensor":
        """Adds an axis of size 1."""
        return gb.ops.unsqueeze(self._x, axis)

    def squeeze(self, axis: Axes = None) -> "Tensor":
        """Drops these axes, or all of size 1."""
        return gb.ops.squeeze(self._x, *([] if axis is None else _listed((axis,))))

    def expand(self, *shape: Any) -> "Tensor":
        """Repeats axes of size 1, and adds leading ones. An entry of -1 keeps its axis."""
        sizes = _listed(shape)
        x = self.reshape(*[1] * (len(sizes) - self.ndim), *self._x.shape)
        return gb.ops.expand(x, [x.shape[axis] if size == -1 else size for axis, size in enumerate(sizes)])

    def repeat_interleave(self, repeats: int, dim: int) -> "Tensor":
        """Repeats each entry of an axis, as for grouped KV heads."""
        axis = self._axis("repeat_interleave", dim)
        sizes = [repeats if other == axis + 1 else -1 for other in range(self.ndim + 1)]
        return self.unsqueeze(axis + 1).expand(sizes).flatten(axis, axis + 1)

    def split(self, sizes: int | Sequence[int], dim: int = 0) -> list["Tensor"]:
        """Cuts an axis into pieces of these sizes, or all of one size, as in torch."""
        if isinstance(sizes, int):
            whole = gb.ops.checks.fixed("split", self._x, dim)
            gb.ops.checks.require("split", sizes > 0, "a piece needs a size above 0", self._x)
            sizes = [min(sizes, whole - start) for start in range(0, whole, sizes)] or [0]
        return gb.ops.split(self._x, sizes, dim)

    def chunk(self, count: int, dim: int = 0) -> list["Tensor"]:
        """Cuts an axis into so many pieces, as in torch."""
        return self.split(-(-gb.ops.checks.fixed("chunk", self._x, dim) // max(count, 1)), dim)

    def unbind(self, dim: int = 0) -> list["Tensor"]:
        """Each entry of an axis, without that axis."""
        return [part.squeeze(dim) for part in self.split(1, dim) if part.shape[dim]]

    def contiguous(self) -> "Tensor":
        """The tensor itself, so that code from torch reads the same."""
        return self._x

    def astype(self, dtype: DTypeLike) -> "Tensor":
        """The tensor in another dtype."""
        return gb.ops.cast(self._x, dtype)

    to = astype

    def type_as(self, other: "Tensor") -> "Tensor":
        """The tensor in another's dtype."""
        return self.astype(other.dtype)

    def masked_fill(self, mask: "Tensor", value: "Operand") -> "Tensor":
        """The tensor with `value` wherever the mask is true."""
        return gb.ops.where(mask, value, self._x)

    def clip(self, min: "Operand | None" = None, max: "Operand | None" = None) -> "Tensor":
        """The tensor within these limits."""
        return gb.ops.clip(self._x, min, max)

    clamp = clip

    def pow(self, exponent: "Operand") -> "Tensor":
        """The tensor to a power."""
        return self._x**exponent

    def abs(self) -> "Tensor":
        """The absolute values."""
        return abs(self._x)

    def exp(self) -> "Tensor":
        """The exponentials."""
        return gb.ops.exp(self._x)

    def log(self) -> "Tensor":
        """The natural logarithms."""
        return gb.ops.log(self._x)

    def sqrt(self) -> "Tensor":
        """The square roots."""
        return gb.ops.sqrt(self._x)

    def rsqrt(self) -> "Tensor":
        """One over the square roots."""
        return gb.ops.rsqrt(self._x)

    def sin(self) -> "Tensor":
        """The sines."""
        return gb.ops.sin(self._x)

    def cos(self) -> "Tensor":
        """The cosines."""
        return gb.ops.cos(self._x)

    def tanh(self) -> "Tensor":
        """The hyperbolic tangents."""
        return gb.ops.tanh(self._x)

    def sigmoid(self) -> "Tensor":
        """The logistic function of each entry."""
        return gb.ops.sigmoid(self._x)

    def softmax(self, axis: int = -1, *, dim: int | None = None) -> "Tensor":
        """The softmax along an axis."""
        return gb.ops.softmax(self._x, axis if dim is None else dim)

    def log_softmax(self, axis: int = -1, *, dim: int | None = None) -> "Tensor":
        """The logarithm of the softmax along an axis."""
        return gb.ops.log_softmax(self._x, axis if dim is None else dim)

    def cumsum(self, axis: int = -1, *, dim: int | None = None) -> "Tensor":
        """The running sums along an axis, which is the last by default."""
        return gb.ops.cumsum(self._x, axis if dim is None else dim)

    def sum(self, axis: Axes = None, keepdims: bool = False, **torch: Any) -> "Tensor":
        """The sum over some axes, or over all."""
        return self._reduced(gb.ops.reduce_sum, axis, keepdims, **torch)

    def mean(self, axis: Axes = None, keepdims: bool = False, **torch: Any) -> "Tensor":
        """The mean over some axes, or over all."""
        return self._reduced(gb.ops.reduce_mean, axis, keepdims, **torch)

    def max(self, axis: Axes = None, keepdims: bool = False, **torch: Any) -> "Tensor":
        """The maximum over some axes, or over all. As in NumPy, it gives no indices."""
        return self._reduced(gb.ops.reduce_max, axis, keepdims, **torch)

    def min(self, axis: Axes = None, keepdims: bool = False, **torch: Any) -> "Tensor":
        """The minimum over some axes, or over all. As in NumPy, it gives no indices."""
        return self._reduced(gb.ops.reduce_min, axis, keepdims, **torch)

    amax, amin = max, min

    def argmax(self, axis: int, keepdims: bool = False) -> "Tensor":
        """The first largest entry's index along an axis."""
        return self._reduced(gb.ops.argmax, axis, keepdims)

    def float(self) -> "Tensor":
        """The tensor in float32."""
        return self.astype("float32")

    def _axis(self, op: str, axis: int) -> int:
        return gb.ops.checks.axis_of(op, self._x, axis)

    def _reduced(
        self, op: Any, axis: Axes, keepdims: bool, dim: Axes = None, keepdim: bool = False
    ) -> "Tensor":
        x, chosen = self._x, axis if dim is None else dim
        axes = range(self.ndim) if chosen is None else _listed((chosen,))
        for each in axes:
            x = op(x, each)
        return x if keepdims or keepdim or not axes else gb.ops.squeeze(x, *axes)


def _listed(arguments: tuple[Any, ...]) -> list[Any]:
    """The entries of `f(1, 2)` or of `f([1, 2])`."""
    is_nested = len(arguments) == 1 and isinstance(arguments[0], tuple | list | range)
    return list(arguments[0] if is_nested else arguments)
