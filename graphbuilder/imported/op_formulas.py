"""What each ONNX op makes of shapes, and of the small tensors that hold them, as formulas of free sizes."""

import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import onnx_ir as ir
import sympy
from numpy.typing import NDArray

from graphbuilder.imported.sizes import (
    ONE,
    Size,
    Sizes,
    broadcast,
    canonical,
    maximum,
    product,
    quotient,
    symbol,
    truncated,
)

# Arrays of formulas.
Contents = NDArray[np.object_]
MOST_CONTENTS = 16
# As the end of a slice, this much means "to the end".
_ENDLESS = (1 << 31) - 1
# A product with a scale of so few digits is exact in float32, at any size below a million.
_FINEST_SCALE = 16


def unknown() -> Size:
    return symbol(f"unknown_{sympy.Dummy().dummy_index}")


def formulas(values: Any) -> Contents:
    return np.asarray(np.frompyfunc(canonical, 1, 1)(np.asarray(values, object)), object)


def _integers(contents: Contents) -> tuple[int, ...]:
    return tuple(map(int, contents.flat))


def _each(function: Callable[..., Any], count: int) -> Callable[..., Any]:
    return lambda *operands, **_: np.frompyfunc(function, count, 1)(*operands)


def _equal(a: Size, b: Size) -> int:
    return int(bool(sympy.Eq(a, b)))


def _divided(a: Size, b: Size) -> Size:
    if b.is_negative:
        return -_divided(a, -b)
    if not b.is_nonnegative:
        raise ValueError("the divisor's sign is unknown")
    return truncated(a, b)


def _remainder(a: Contents, b: Contents, fmod: int = 0) -> Any:
    return a - b * _each(_divided if fmod else lambda x, y: sympy.floor(x / y), 2)(a, b)


def _multiplied(
    x: Contents, axes: Contents | None = None, keepdims: int = 1, noop_with_empty_axes: int = 0
) -> Any:
    listed = () if axes is None else _integers(axes)
    return np.prod(x, listed if listed or noop_with_empty_axes else None, keepdims=bool(keepdims))


def scaled_shape(shape: Sizes, scales: ir.Value | None, axes: Sequence[int] = (), **options: Any) -> Sizes:
    """The shape after a Resize by scales, which onnxruntime multiplies in float32."""
    is_cropped = options.get("coordinate_transformation_mode") == "tf_crop_and_resize"
    if scales is None or scales.const_value is None or is_cropped:
        return tuple(unknown() for _ in shape)
    sizes = list(shape)
    for axis, scale in zip(axes or range(len(shape)), scales.const_value.numpy(), strict=True):
        if sizes[axis].is_Integer:
            sizes[axis] = canonical(int(np.float32(int(sizes[axis])) * scale))
        elif (ratio := sympy.Rational(float(scale))).q <= _FINEST_SCALE:
            sizes[axis] = canonical(sympy.floor(sizes[axis] * ratio))
        else:
            sizes[axis] = unknown()
    return tuple(sizes)


def _sliced(x: Contents, starts: Contents, ends: Contents, axes: Any = None, steps: Any = None) -> Contents:
    cuts = [slice(None)] * x.ndim
    for index, axis in enumerate(range(len(starts)) if axes is None else _integers(axes)):
        # Backwards from before the first entry, ONNX gives that entry, and Python nothing.
        start = max(int(starts[index]), -x.shape[axis])
        cuts[axis] = slice(start, int(ends[index]), 1 if steps is None else int(steps[index]))
    return x[tuple(cuts)]


def padded_shape(shape: Sizes, pads: Contents, axes: Contents | None = None) -> Sizes:
    sizes, listed = list(shape), range(len(shape)) if axes is None else _integers(axes)
    for axis, before, after in zip(listed, *np.split(pads, 2), strict=True):
        sizes[axis] = canonical(sizes[axis] + before + after)
    return tuple(sizes)


def pooled_shape(shape: Sizes, kernel_shape: Sequence[int], **options: Any) -> Sizes:
    """The shape after a pooling. onnxruntime rounds towards zero, so the kernel may be the longer."""
    sizes, count = list(shape), len(kernel_shape)
    strides, dilations = (options.get(name, [1] * count) for name in ("strides", "dilations"))
    for axis, kernel in enumerate(kernel_shape):
        padded = shape[2 + axis] + sum(options.get("pads", ())[axis::count])
        sizes[2 + axis] = truncated(padded - (kernel - 1) * dilations[axis] - 1, canonical(strides[axis])) + 1
    return tuple(sizes)


def _reshaped(shape: Sizes, target: Contents, allowzero: int = 0) -> Sizes:
    sizes = [shape[axis] if size == 0 and not allowzero else size for axis, size in enumerate(target)]
    whole, rest = product(shape), product(size for size in sizes if size != -1)
    return tuple(
        (quotient(whole, rest) or sympy.floor(whole / rest)) if size == -1 else size for size in sizes
    )


def slice_bound(bound: Size, size: Size) -> Size:
    """Where a Slice's start or end lies on an axis of this size, if its step is positive."""
    if bound.is_Integer and abs(bound) >= _ENDLESS:
        return size if bound > 0 else canonical(0)
    return canonical(maximum(size + bound, 0) if bound < 0 else sympy.Min(bound, size))


def _slice_length(start: Size, end: Size, size: Size) -> Size:
    # A start past the end of the axis gives nothing, whether it is clamped or not.
    first = start if start.is_nonnegative and start.is_Integer else slice_bound(start, size)
    return maximum(slice_bound(end, size) - first, 0)


def _slice_shape(
    shape: Sizes, starts: Contents, ends: Contents, axes: Any = None, steps: Any = None
) -> Sizes:
    sizes = list(shape)
    for index, axis in enumerate(range(len(starts)) if axes is None else _integers(axes)):
        if (step := 1 if steps is None else int(steps[index])) < 1:
            raise ValueError("the slice runs backwards")
        length = _slice_length(starts[index], ends[index], shape[axis])
        sizes[axis] = canonical(sympy.floor((length + step - 1) / step))
    return tuple(sizes)


def _filled(shape: Contents, value: ir.TensorProtocol) -> Contents:
    if product(shape) > MOST_CONTENTS:
        raise ValueError("it is not a shape")
    return np.full(_integers(shape), int(value.numpy().item()), object)


def _cast(x: Contents, to: int, **_: object) -> Contents:
    return 1 - _each(_equal, 2)(x, 0) if to == ir.DataType.BOOL else x


ON_CONTENTS: dict[str, Callable[..., Any]] = {
    "Add": operator.add,
    "Cast": _cast,
    "Concat": lambda *parts, axis: np.concatenate(parts, axis),
    "ConstantOfShape": _filled,
    "Div": _each(_divided, 2),
    "Equal": _each(_equal, 2),
    "Gather": lambda x, indices, axis=0: np.take(x, indices.astype(np.int64), axis),
    "Identity": lambda x: x,
    "Max": _each(sympy.Max, 2),
    "Min": _each(sympy.Min, 2),
    "Mod": _remainder,
    "Mul": operator.mul,
    "Neg": operator.neg,
    "ReduceProd": _multiplied,
    "Reshape": lambda x, shape, **_: x.reshape(_integers(shape)),
    "Slice": _sliced,
    "Squeeze": lambda x, axes=None: np.squeeze(x, None if axes is None else _integers(axes)),
    "Sub": operator.sub,
    "Transpose": lambda x, perm=None: np.transpose(x, perm),
    "Unsqueeze": lambda x, axes: np.expand_dims(x, _integers(axes)),
    "Where": _each(lambda condition, a, b: a if condition == ONE else b, 3),
}
ON_SHAPES: dict[str, Callable[..., Sizes]] = {
    "Expand": lambda shape, target: broadcast(shape, tuple(target)),
    "Reshape": _reshaped,
    "Slice": _slice_shape,
}
