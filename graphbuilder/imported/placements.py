"""What one sequence-parallel rank holds of each value of an imported graph."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from graphbuilder.core.annotations import Gather
from graphbuilder.core.sharding import SEQUENCE_AXES
from graphbuilder.imported.arithmetic import multiply_adds
from graphbuilder.imported.axes import InputAxes, input_axes
from graphbuilder.imported.emitter import Emitter
from graphbuilder.imported.graph import ALL_REDUCE, SPLIT_RMS_NORM, ImportedGraph, Node, Value
from graphbuilder.imported.layout import Layout
from graphbuilder.imported.redistribute import ShardedTokens
from graphbuilder.imported.sizes import Sizes, with_size
from graphbuilder.tracing.tensor import Tensor

# A share of a whole value is computed from shares of its operands, up to so many cheap nodes back.
_LOOK_BACK = 8


@dataclass(frozen=True)
class LocalShard:
    tensor: Tensor
    layout: Layout


class Placements:
    """Each value is computed whole or as a share. The other form is made when a node asks for it.

    `gathers` lists where a share had to be made whole, each for the `reason` of the time.
    """

    def __init__(self, source: ImportedGraph, emitter: Emitter, inputs: dict[Value, Tensor]) -> None:
        self.source, self.emitter, self.mesh = source, emitter, emitter.graph.mesh
        self.ranks = self.mesh.size(*SEQUENCE_AXES)
        self.computed: dict[Value, LocalShard] = {}
        self.gathers: list[Gather] = []
        self.reason = Gather(node="", op="", why="")
        self._whole = dict(inputs)
        self._split: dict[tuple[Value, Layout], Tensor] = {}

    def replicate(self, value: Value) -> Tensor:
        if value.constant:
            return self.emitter.constant(value)
        if value not in self._whole:
            share = self.computed[value]
            joined = ShardedTokens(self.emitter, share.layout).join(share.tensor, share.layout.axis)
            self._whole[value] = replace(joined, shape=self.emitter.shape(value.sizes))
            self.gathers += [self.reason] * (self.reason not in self.gathers[-1:])
        return self._whole[value]

    def optional(self, value: Value | None) -> Tensor | None:
        """`replicate`, for an input that may be left out."""
        return self.replicate(value) if value else None

    def shard(self, value: Value, layout: Layout, look_back: int = _LOOK_BACK) -> Tensor:
        if (computed := self.computed.get(value)) and computed.layout == layout:
            return computed.tensor
        if (value, layout) not in self._split:
            node = None if computed or not look_back else self.source.producers.get(value)
            is_cheap = (
                node and node.y is value and _is_cheap(node) and value.sizes[layout.axis] == layout.size
            )
            if node and is_cheap and (axes := input_axes(self.source, node, layout.axis)):
                self._split[value, layout] = self.along(node, axes, layout, look_back - 1)[0]
            else:
                self._split[value, layout] = ShardedTokens(self.emitter, layout).split(
                    self.replicate(value), layout.axis
                )
        return self._split[value, layout]

    def local_shape(self, value: Value, layout: Layout) -> Sizes:
        return with_size(value.sizes, layout.axis, layout.share(self.ranks))

    def along(self, node: Node, axes: InputAxes, layout: Layout, look_back: int = _LOOK_BACK) -> list[Tensor]:
        """Emits a node on shares of its inputs, each along its own axis."""
        inputs = [
            self.shard(value, layout.on(axis), look_back)
            if value and axis is not None
            else self.optional(value)
            for value, axis in zip(
                node.inputs[:1] if node.op == "Expand" else node.inputs, axes, strict=False
            )
        ]
        return self.emitter.emit(
            node, inputs, [self.local_shape(y, layout) if y else None for y in node.outputs]
        )

    def emit_replicated(self, node: Node) -> None:
        for value in node.operands:
            self.replicate(value)
        # Only a tensor can pass from one session to the next, so a sequence is made again for each use.
        for value in (value for value in node.operands if value.dtype is None and self.ranks > 1):
            self.emit_replicated(self.source.producers[value])
        inputs = list(map(self.optional, node.inputs))
        captured = {outer: self.replicate(value) for outer, value in node.captured.items()}
        results = self.emitter.emit(node, inputs, [y.shape if y else None for y in node.outputs], captured)
        self._whole |= zip(filter(None, node.outputs), results, strict=True)

    def keep(self, node: Node, shares: Sequence[LocalShard]) -> None:
        for value, share in zip(filter(None, node.outputs), shares, strict=True):
            shape = self.emitter.shape(self.local_shape(value, share.layout))
            self.computed[value] = replace(share, tensor=replace(share.tensor, shape=shape))


def _is_cheap(node: Node) -> bool:
    return not multiply_adds(node) and node.op not in (ALL_REDUCE, SPLIT_RMS_NORM)
