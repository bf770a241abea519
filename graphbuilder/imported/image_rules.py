"""The rules for images that are split by rows, as in DistriFusion. They are like those in `token_rules`."""

from dataclasses import replace

import numpy as np
import sympy

from graphbuilder import ops
from graphbuilder.core.dims import replaced
from graphbuilder.core.dtypes import FLOAT32
from graphbuilder.core.sharding import SEQUENCE_AXES
from graphbuilder.imported.graph import FLOATS, Node
from graphbuilder.imported.layout import Layout, Segment
from graphbuilder.imported.placements import LocalShard, Placements
from graphbuilder.imported.redistribute import ShardedTokens
from graphbuilder.imported.sizes import ONE, Size, canonical, product, quotient
from graphbuilder.imported.token_rules import CannotSplitError
from graphbuilder.ops.shapes import size_on_device, sizes
from graphbuilder.tracing.tensor import Tensor

# The ways of placing and rounding under which a nearest-neighbour Resize by a whole factor repeats each row.
_REPEATING = {("asymmetric", "floor")} | {
    (placing, rounding)
    for placing in ("half_pixel", "pytorch_half_pixel")
    for rounding in ("round_prefer_floor", "round_prefer_ceil")
}


def convolve(placements: Placements, node: Node, layout: Layout) -> list[LocalShard]:
    """Each rank convolves its own rows and a halo of its neighbours'."""
    options, axis, spatial = node.attributes, layout.axis, node.x.rank - 2
    _require_rows(placements, node, layout)
    if not layout.is_contiguous or options.get("auto_pad", "NOTSET") not in ("NOTSET", "VALID"):
        raise CannotSplitError("its padding is automatic, or a rank's rows are not adjacent")
    stride, dilation = (options.get(name, [1] * spatial)[axis - 2] for name in ("strides", "dilations"))
    pads, reach = (
        list(options.get("pads", [0] * 2 * spatial)),
        (node.operands[1].sizes[axis] - 1) * dilation + 1,
    )
    x, result = placements.shard(node.x, layout), layout
    if (reach, stride, *pads[axis - 2 :: spatial]) != (1, 1, 0, 0):
        result = Layout.even(axis, node.y.sizes[axis])
        step = result.share(placements.ranks) * stride
        x = _window(placements, x, layout, -pads[axis - 2], step, step - stride + reach)
    pads[axis - 2 :: spatial] = 0, 0
    local = replace(node, attributes={**options, "pads": pads, "auto_pad": "NOTSET"})
    weights = map(placements.optional, node.inputs[1:])
    return [
        LocalShard(
            placements.emitter.emit(local, [x, *weights], [placements.local_shape(node.y, result)])[0], result
        )
    ]


def _window(
    placements: Placements, x: Tensor, layout: Layout, first: int, step: Size, length: Size
) -> Tensor:
    """For rank r, `length` rows of the whole from `first + r * step`, with zeros beyond its ends."""
    emitter, axis, rank = placements.emitter, layout.axis, placements.mesh.index(*SEQUENCE_AXES)
    share = layout.share(placements.ranks)
    # The farthest that any rank reaches outside its own rows. Past a whole share, the edges hold every row.
    offsets = [canonical(first + each * (step - share)) for each in (0, placements.ranks - 1)]
    reaches = [canonical(reach) for offset in offsets for reach in (-offset, offset + length - share)]
    halo = emitter.dim(sympy.Min(sympy.Max(1, *reaches, evaluate=False), share, evaluate=False))
    held, depth = size_on_device(emitter.dim(share)), size_on_device(halo)

    edges = ops.gather(x, ops.concat([ops.arange(halo), ops.arange(halo) + held - depth]), axis)
    everyones = ops.all_gather(edges, placements.mesh.group(*SEQUENCE_AXES), axis)
    zeros = ops.expand(ops.constant(np.zeros([1] * x.rank), x.dtype), replaced(x.shape, axis, 1))
    row = ops.arange(emitter.dim(canonical(length))) + size_on_device(emitter.dim(step)) * rank + first
    owner = row.divide_towards_zero(held)
    offset = row - owner * held
    in_edges = held + owner * 2 * depth + ops.where(offset < depth, offset, offset - held + 2 * depth)
    is_inside = (row >= 0) & (row < size_on_device(emitter.dim(layout.size)))
    index = ops.where(
        is_inside, ops.where(owner == rank, offset, in_edges), held + depth * 2 * placements.ranks
    )
    return ops.gather(ops.concat([x, everyones, zeros], axis), index, axis)


def group_norm(placements: Placements, node: Node, layout: Layout) -> list[LocalShard]:
    """Each rank finds the mean and variance of each of its rows, and all pool those of the real rows."""
    _require_rows(placements, node, layout)
    emitter, shape, axis = placements.emitter, node.x.sizes, layout.axis
    if len(layout.segments) > 1 or not shape[1].is_Integer:
        raise CannotSplitError("its channels are free, or it has several kinds of token")
    (batch, channels), rows = shape[:2], Layout.even(2, layout.segments[0].count)
    groups = canonical(node.attributes.get("num_groups", channels))
    planes = product((channels / groups, *shape[2:axis], layout.repeats))
    width = product((layout.segments[0].unit, *shape[axis + 1 :]))
    x = ops.cast(placements.shard(node.x, layout), FLOAT32)

    by_row = emitter.reshape(x, (batch, groups, planes, rows.share(placements.ranks), width))
    mean = ops.reduce_mean(by_row)
    squares = emitter.graph.emit("ReduceSumSquare", [by_row - mean, ops.constant([-1])], FLOAT32, mean.shape)
    own = _pooled(mean, squares / ops.cast(size_on_device(emitter.dim(width)), FLOAT32), 2)
    means, variances = ops.split(ShardedTokens(emitter, rows).join(ops.concat(own), 3), [1, 1])
    mean, variance = _pooled(means, variances, 3)

    gain, bias = (
        emitter.reshape(ops.cast(placements.replicate(value), FLOAT32), (groups, channels / groups, ONE, ONE))
        for value in node.operands[1:]
    )
    scale = gain / ops.sqrt(variance + node.attributes.get("epsilon", 1e-5))
    by_channel = (batch, channels, *[ONE] * (len(shape) - 2))
    y = x * emitter.reshape(scale, by_channel) + emitter.reshape(bias - mean * scale, by_channel)
    return [LocalShard(ops.cast(y, placements.shard(node.x, layout).dtype), layout)]


def _pooled(means: Tensor, variances: Tensor, axis: int) -> list[Tensor]:
    """The mean and variance of equally large parts, taken together."""
    mean = ops.reduce_mean(means, axis)
    return [mean, ops.reduce_mean(variances + (means - mean) * (means - mean), axis)]


def upsample(placements: Placements, node: Node, layout: Layout) -> list[LocalShard]:
    """A Resize that repeats each row, so that a rank's rows stay its own."""
    _require_rows(placements, node, layout)
    options, scales = {"coordinate_transformation_mode": "half_pixel", **node.attributes}, node.input(2)
    placing = options["coordinate_transformation_mode"], options.get("nearest_mode", "round_prefer_floor")
    factor = quotient(node.y.sizes[layout.axis], layout.size)
    is_plain = "axes" not in options and options.get("keep_aspect_ratio_policy", "stretch") == "stretch"
    is_whole = factor is not None and factor.is_Integer and is_plain
    if is_whole and not node.input(3):
        is_whole = bool(
            scales
            and scales.constant
            and factor == sympy.Rational(float(scales.constant.load()[layout.axis]))
        )
    if not (is_whole and options.get("mode", "nearest") == "nearest" and placing in _REPEATING):
        raise CannotSplitError("it does more than repeat each row")
    segments = tuple(Segment(each.count, canonical(each.unit * factor)) for each in layout.segments)
    result = replace(layout, segments=segments)
    shape, emitter = placements.local_shape(node.y, result), placements.emitter
    how = [None, sizes(emitter.shape(shape))] if node.input(3) else [placements.optional(scales)]
    return [
        LocalShard(emitter.emit(node, [placements.shard(node.x, layout), None, *how], [shape])[0], result)
    ]


def _require_rows(placements: Placements, node: Node, layout: Layout) -> None:
    if not all(map(placements.source.knows, (node.x, node.y))) or node.x.dtype not in FLOATS:
        raise CannotSplitError("its shape does not follow from the inputs' sizes, or it is not of floats")
    if layout.axis < 2:
        raise CannotSplitError("it mixes the split axis")
