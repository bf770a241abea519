"""A value that comes with each token at run time, such as its document, as a mod sees it."""

from graphbuilder.core.dims import broadcast
from graphbuilder.core.dtypes import BOOL, INT32, INT64, INTEGERS
from graphbuilder.ops.arithmetic import cast, constant, maximum, minimum
from graphbuilder.ops.checks import require, require_type
from graphbuilder.ops.shapes import arange, reshape, size_on_device, unsqueeze
from graphbuilder.tracing.tensor import Tensor


class TokenInput:
    """`input[positions]` gives each row's own values, from a `table` [batch, tokens] of all its tokens."""

    def __init__(self, name: str, table: Tensor) -> None:
        self.name, self.table = name, table
        # Made here, since in a loop's body CUDA would copy the batch's size back to the host.
        self._rows = unsqueeze(arange(table.shape[0]), 1, 2, 3)

    def __getitem__(self, positions: Tensor | int) -> Tensor:
        """A position before the first token stands for that one."""
        positions = constant(positions) if isinstance(positions, int) else positions
        graph, (batch, tokens) = require_type(self.name, positions, dtypes=INTEGERS), self.table.shape
        width = size_on_device(tokens)
        fits = broadcast(positions.shape, (batch, 1, 1, 1)) is not None
        require(self.name, fits, "index it by positions, such as `query` or `key`", positions)
        # Padding may stand past the table's end.
        indices = self._rows * width + maximum(minimum(cast(positions, INT64), width - 1), 0)
        # A flat table is what our kernels can look up. Not every provider gathers booleans.
        flat = reshape(cast(self.table, INT32) if self.table.dtype == BOOL else self.table, (-1,))
        return cast(graph.emit("Gather", [flat, indices], flat.dtype, indices.shape), self.table.dtype)
