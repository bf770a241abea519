"""Which of a step's tokens this rank holds."""

from graphbuilder import ops
from graphbuilder.core.dims import Dim, product
from graphbuilder.core.graph import current_graph
from graphbuilder.core.sharding import SEQUENCE_AXES, ring_count, ring_position, tokens_per_rank
from graphbuilder.core.tensor import Tensor
from graphbuilder.ops.shapes import size_on_device


class Tokens:
    """A step of `seq` tokens a row, dealt over the sequence-parallel ranks.

    `step` gives causal layers a cache. Without one, `lengths` [batch] may say how many tokens are real.
    Every rank holds equally many tokens, so some hold padding.
    """

    def __init__(
        self, batch: Dim, seq: Dim, *, step: ops.Step | None = None, lengths: Tensor | None = None
    ) -> None:
        graph = current_graph()
        self.batch, self.seq, self.step = batch, seq, step
        self.lengths = step.lengths if step else lengths
        self._mesh = mesh = graph.mesh
        self.is_split = mesh.size(*SEQUENCE_AXES) > 1
        self.local: Dim = seq
        if self.is_split:
            count = tokens_per_rank(seq if isinstance(seq, int) else ops.size(seq), mesh)
            self.local = count if isinstance(count, int) else graph.define("local", count)
        # The tokens of one member of the ring, which the ranks of a Ulysses or patch group share.
        self.block = product([mesh.size("ulysses", "patch"), self.local])

    @property
    def past(self) -> Tensor:
        """[batch, 1]"""
        if self.step:
            return ops.unsqueeze(self.step.past, 1)
        return ops.expand(ops.constant([[0]]), (self.batch, 1))

    @property
    def end(self) -> Tensor:
        """[batch, 1]: the position after each row's last real token."""
        return self.past + (
            size_on_device(self.seq) if self.lengths is None else ops.unsqueeze(self.lengths, 1)
        )

    @property
    def first_in_block(self) -> Tensor:
        """[1]: where this rank's tokens start in its block."""
        return size_on_device(self.local) * self._mesh.index("ulysses", "patch")

    def block_positions(self, member: int) -> Tensor:
        """[batch, block]: the positions of the tokens that a member of the ring holds in this step."""
        return self._positions(member, ops.arange(self.block))

    def positions(self) -> Tensor:
        """[batch, local]: the positions of this rank's tokens."""
        whole = self.step.token_positions(self.seq) if self.step else self.past + ops.arange(self.seq)
        return self.split(whole)

    def split(self, x: Tensor, axis: int = 1) -> Tensor:
        """This rank's share of x [batch, ...], whose `axis` runs over the step's tokens."""
        if not self.is_split:
            return x
        positions = self._positions(self._mesh.index("ring"), self.first_in_block + ops.arange(self.local))
        indices = positions - self.past
        with x.graph.scope(""):
            x.graph.probe(indices, "tokens")
        return ops.take(x, ops.minimum(indices, size_on_device(self.seq) - 1), axis)

    def join(self, x: Tensor) -> Tensor:
        """The inverse of `split`, on every rank."""
        if not self.is_split:
            return x
        gathered = ops.all_gather(x, self._mesh.group(*SEQUENCE_AXES), 1)
        if self._mesh.ring == 1:
            return ops.narrow(gathered, 1, 0, self.seq)
        return ops.take(gathered, self._places(ops.arange(self.seq)))

    def select(self, x: Tensor, wanted: Tensor) -> Tensor:
        """The step's tokens `wanted` [batch, n] on every rank, whichever holds them."""
        if not self.is_split:
            return ops.take(x, wanted)
        local = size_on_device(self.local)
        index = self._places(wanted) - local * self._mesh.index(*SEQUENCE_AXES)
        mine = (index >= 0) & (index < local)
        taken = ops.cast(ops.take(x, ops.where(mine, index, 0)), "float32")
        summed = ops.all_reduce(ops.where(ops.unsqueeze(mine, 2), taken, 0), self._mesh.group(*SEQUENCE_AXES))
        return ops.cast(summed, x.dtype)

    def _positions(self, member: int, indices: Tensor) -> Tensor:
        ring = self._mesh.ring
        if ring == 1:
            return self.past + indices
        return ring_position(ring_count(self.past, member, ring) + indices, member, ring)

    def _places(self, indices: Tensor) -> Tensor:
        """Where tokens of the step stand when the ranks' shares are put end to end."""
        ring = self._mesh.ring
        if ring == 1:
            return indices
        position = self.past + indices
        phase = position - position // (2 * ring) * (2 * ring)
        member = ops.minimum(phase, 2 * ring - 1 - phase)
        return member * size_on_device(self.block) + position // ring - ring_count(self.past, member, ring)
