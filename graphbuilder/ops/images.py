"""Convolution and group norm, over [batch, channels, ...]."""

from collections.abc import Sequence
from typing import Literal

from graphbuilder.core.dims import Dim
from graphbuilder.ops.checks import fixed, mixed_axis, require, require_type
from graphbuilder.ops.shapes import reshape, size, sizes, unsqueeze
from graphbuilder.tracing.tensor import Tensor


def conv(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    *,
    stride: int | Sequence[int] = 1,
    padding: int | Sequence[int] = 0,
    dilation: int | Sequence[int] = 1,
    groups: int = 1,
) -> Tensor:
    """A convolution by `weight` [out, in / groups, *kernel], as in torch. Its padding is zeros."""
    graph = require_type("conv", x, weight, *([] if bias is None else [bias]))
    require(
        "conv", x.rank == weight.rank > 2, "they need a batch, channels and the same other axes", x, weight
    )
    out_channels, in_channels, *kernel = (fixed("conv", weight, axis) for axis in range(weight.rank))
    fits = groups > 0 and x.shape[1] == in_channels * groups and out_channels % groups == 0
    require("conv", fits, f"the channels do not fit {groups} group(s)", x, weight)
    require(
        "conv", bias is None or bias.shape == (out_channels,), f"the bias must be [{out_channels}]", weight
    )
    strides, pads, dilations = (
        [given] * len(kernel) if isinstance(given, int) else list(given)
        for given in (stride, padding, dilation)
    )
    fits = len(strides) == len(pads) == len(dilations) == len(kernel) and min(strides + dilations) > 0 <= min(
        pads
    )
    require(
        "conv", fits, "stride, padding and dilation need a valid number for each axis of the kernel", weight
    )

    def length(index: int) -> Dim:
        dim, lost = x.shape[2 + index], (kernel[index] - 1) * dilations[index] - 2 * pads[index]
        if (kernel[index], strides[index], pads[index]) != (1, 1, 0):
            mixed_axis("conv", x, 2 + index)
        if isinstance(dim, int):
            require("conv", dim > lost, "the kernel is larger than the input", x, weight)
            return (dim - lost - 1) // strides[index] + 1
        if (lost, strides[index]) == (0, 1):
            return dim
        return graph.define("convolved", (size(dim) - lost - 1).divide_towards_zero(strides[index]) + 1)

    shape = (x.shape[0], out_channels, *map(length, range(len(kernel))))
    options = {"strides": strides, "pads": pads * 2, "dilations": dilations, "group": groups}
    return graph.emit("Conv", [x, weight, bias], x.dtype, shape, **options)


def group_norm(x: Tensor, groups: int, weight: Tensor, bias: Tensor, *, eps: float = 1e-5) -> Tensor:
    """Normalizes each group of channels over all of its entries. `weight` and `bias` are [channels]."""
    graph, channels = require_type("group_norm", x, weight, bias), fixed("group_norm", x, 1)
    require("group_norm", groups > 0 and channels % groups == 0, f"it has no {groups} equal groups", x)
    require(
        "group_norm",
        weight.shape == bias.shape == (channels,),
        f"parameters must be [{channels}]",
        weight,
        bias,
    )
    for axis in range(2, x.rank):
        mixed_axis("group_norm", x, axis)
    # More providers have a kernel for this than for GroupNormalization.
    grouped = reshape(x, (x.shape[0], groups, -1))
    neutral = [graph.constant([number] * groups, x.dtype) for number in (1, 0)]
    normed = graph.emit(
        "InstanceNormalization", [grouped, *neutral], x.dtype, grouped.shape, epsilon=float(eps)
    )
    weight, bias = (unsqueeze(each, 0, *range(2, x.rank)) for each in (weight, bias))
    return reshape(normed, x.shape) * weight + bias


def resized(x: Tensor, sides: Sequence[Dim], mode: Literal["cubic", "linear"]) -> Tensor:
    """Resizes the last two axes as torch does: "cubic" by its pixels' centres, "linear" by its corners."""
    shape, rule = (*x.shape[:2], *sides), "half_pixel" if mode == "cubic" else "align_corners"
    options = {"mode": mode, "coordinate_transformation_mode": rule}
    return x.graph.emit("Resize", [x, None, None, sizes(shape)], x.dtype, shape, **options)
