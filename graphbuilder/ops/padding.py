"""The ecosystem pads rows on either side, and the attention kernels only on the right."""

from graphbuilder.core.dtypes import INT64
from graphbuilder.ops.arithmetic import cumsum, reduce_sum, where
from graphbuilder.tracing.tensor import Tensor


def real_tokens_first(mask: Tensor) -> tuple[Tensor, Tensor]:
    """The order that moves the zeros of a mask [batch, seq] to the right, and its inverse."""
    real_so_far, padding_so_far = cumsum(mask), cumsum(1 - mask)
    # Counted, since `arange` would need the mask's shape on the host.
    columns = real_so_far + padding_so_far - 1
    places = where(mask > 0, real_so_far, reduce_sum(mask) + padding_so_far) - 1
    return mask.graph.emit("ScatterElements", [columns, places, columns], INT64, mask.shape, axis=1), places
