"""The ecosystem pads rows on either side, and the attention kernels only on the right."""

from graphbuilder.core.dtypes import INT64
from graphbuilder.ops.arithmetic import cumulative_sum, reduce_sum, where
from graphbuilder.ops.shapes import arange, expand, unsqueeze
from graphbuilder.tracing.tensor import Tensor


def real_tokens_first(mask: Tensor) -> tuple[Tensor, Tensor]:
    """The order that moves the zeros of a mask [batch, seq] to the right, and its inverse."""
    columns = expand(unsqueeze(arange(mask.shape[1]), 0), mask.shape)
    real_so_far = cumulative_sum(mask)
    places = where(mask > 0, real_so_far - 1, reduce_sum(mask) + columns - real_so_far)
    return mask.graph.emit("ScatterElements", [columns, places, columns], INT64, mask.shape, axis=1), places
