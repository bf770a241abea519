"""The nodes that move a tensor's entries between a `Layout` and the whole."""

from functools import cached_property

from graphbuilder import ops
from graphbuilder.core.dims import Dim
from graphbuilder.core.dtypes import INT64
from graphbuilder.core.sharding import SEQUENCE_AXES
from graphbuilder.imported.emitter import Emitter
from graphbuilder.imported.layout import Layout
from graphbuilder.imported.sizes import canonical, total
from graphbuilder.layers.tokens import Tokens
from graphbuilder.ops.shapes import size_on_device
from graphbuilder.tracing.tensor import Tensor


class ShardedTokens(Tokens):
    """A layout's tokens, as the strategies of attention take them."""

    def __init__(self, emitter: Emitter, layout: Layout, batch: Dim = 1) -> None:
        self._emitter, self._layout = emitter, layout
        self._ranks = emitter.graph.mesh.size(*SEQUENCE_AXES)
        super().__init__(batch, emitter.dim(layout.size))

    def split(self, x: Tensor, axis: int = 1) -> Tensor:
        """This rank's share. Its padding repeats the last entry, and so does an axis that broadcasts."""
        if x.shape[axis] == 1 != self.seq:
            return x
        own = ops.gather(self._table, ops.constant(self._mesh.index(*SEQUENCE_AXES)))
        return ops.gather(x, ops.minimum(own, size_on_device(x.shape[axis]) - 1), axis)

    def join(self, x: Tensor, axis: int = 1) -> Tensor:
        return self.without_padding(ops.all_gather(x, self._mesh.group(*SEQUENCE_AXES), axis), axis)

    def without_padding(self, x: Tensor, axis: int = 1) -> Tensor:
        slots = ops.reshape(self._table, (-1,))
        # All padding lands on one spare place.
        spare = ops.expand(ops.constant([0]), (self._emitter.dim(canonical(self._layout.size + 1)),))
        places = self._graph.emit(
            "ScatterElements", [spare, slots, ops.arange(slots.shape[0])], INT64, spare.shape
        )
        return ops.gather(x, ops.narrow(places, 0, 0, self.seq), axis)

    def with_padding(self, x: Tensor) -> Tensor:
        return ops.gather(x, ops.minimum(ops.reshape(self._table, (-1,)), size_on_device(self.seq) - 1), 1)

    def member_positions(self, member: int | Tensor) -> Tensor:
        by_member = ops.reshape(self._table, (self._mesh.ring, self.per_member))
        own = ops.gather(by_member, member if isinstance(member, Tensor) else ops.constant([member]))
        return ops.expand(own, (self.batch, self.per_member))

    def _share(self) -> Dim:
        return self._emitter.dim(self._layout.share(self._ranks))

    @cached_property
    def _table(self) -> Tensor:
        """[ranks, local]: the position of each rank's entries. Padding stands just past the end."""
        emitter, layout, columns = self._emitter, self._layout, []
        rank = ops.unsqueeze(ops.arange(self._ranks), 1, 2)
        period = size_on_device(emitter.dim(total(segment.size for segment in layout.segments)))
        start = ops.unsqueeze(ops.arange(emitter.dim(layout.repeats)), 0, 2) * period
        for segment in layout.segments:
            share, size = emitter.dim(segment.share(self._ranks)), size_on_device(emitter.dim(segment.size))
            index = rank * size_on_device(share) + ops.arange(share)
            columns.append(ops.where(index < size, start + index, size_on_device(self.seq)))
            start = start + size
        return emitter.reshape(ops.concat(columns), (canonical(self._ranks), layout.share(self._ranks)))
