"""Which of a step's tokens this rank holds."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar

from graphbuilder import ops
from graphbuilder.core.dims import Dim, product
from graphbuilder.core.sharding import SEQUENCE_AXES, ring_count, ring_member, ring_position, tokens_per_rank
from graphbuilder.core.signature import LOCAL_TOKENS, WANTED_TOKENS
from graphbuilder.ops.rope import multimodal_table
from graphbuilder.ops.shapes import iota, size_on_device
from graphbuilder.specs.layers import AttentionSpec
from graphbuilder.tracing.graph import current_graph
from graphbuilder.tracing.tensor import Tensor

_of_the_model: ContextVar["Tokens | None"] = ContextVar("tokens", default=None)


def model_tokens() -> "Tokens | None":
    """Those that the model being traced was given."""
    return _of_the_model.get()


class Tokens:
    """A step of `seq` tokens a row, dealt over the sequence-parallel ranks.

    `step` gives causal layers a cache. Without one, `lengths` [batch] may say how many tokens are real.
    `logit_positions` [batch, wanted] are the tokens that a language model must give logits for.
    Every rank holds equally many tokens, so some hold padding.
    """

    def __init__(
        self,
        batch: Dim,
        seq: Dim,
        *,
        step: ops.Step | None = None,
        lengths: Tensor | None = None,
        logit_positions: Tensor | None = None,
    ) -> None:
        self._graph = current_graph()
        self.batch, self.seq, self.step, self.logit_positions = batch, seq, step, logit_positions
        self.lengths = step.lengths if step else lengths
        # Gives a layer the angles of this rank's tokens, where they are not those of their positions.
        self.rotary: Callable[[AttentionSpec], ops.RotaryTable] | None = None
        # [batch, seq]: how many later tokens each of a causal step sees too.
        self.lookahead: Tensor | None = None
        self._mesh = mesh = self._graph.mesh
        self.is_split = mesh.size(*SEQUENCE_AXES) > 1
        self.local = self._share() if self.is_split else seq
        # The tokens of one member of the ring, which the ranks of a Ulysses or patch group share.
        self.per_member = product([mesh.size("ulysses", "patch"), self.local])

    @contextmanager
    def of_the_model(self) -> Iterator[None]:
        """Layers that are called inside without any tokens use these."""
        token = _of_the_model.set(self)
        try:
            yield
        finally:
            _of_the_model.reset(token)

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
    def first_in_member(self) -> Tensor:
        """[1]: where this rank's tokens start among those of its member of the ring."""
        return size_on_device(self.local) * self._mesh.index("ulysses", "patch")

    def turn_by_axes(self, offsets: Tensor, axes: Sequence[int]) -> None:
        """Multimodal rotary: pair `j` turns by a token's position plus `offsets` [batch, seq, axes[j]]."""
        positions = ops.maximum(ops.unsqueeze(self.positions(), 2) + self.split(offsets), 0)
        self.rotary = lambda spec: multimodal_table(
            ops.rotary_table(spec.head_dim, spec.rotary, spec.max_length), positions, axes
        )

    def member_positions(self, member: int | Tensor) -> Tensor:
        """[batch, per_member]: the positions of the tokens that a member of the ring holds in this step."""
        with self._graph.mixing_tokens():
            return self._positions(member, ops.arange(self.per_member))

    def first_positions_of_all_members(self, count: Dim) -> Tensor:
        """[batch, ring * count]: the first `count` of each member's positions, put end to end."""
        ring = self._mesh.ring
        with self._graph.mixing_tokens():
            places = ops.arange(product([ring, count]))
            members = places.divide_towards_zero(size_on_device(count))
            return self._positions(members, places - members * size_on_device(count))

    def positions(self) -> Tensor:
        """[batch, local]: the positions of this rank's tokens."""
        return self.split(self.step.token_positions(self.seq) if self.step else self.past + iota(self.seq))

    def split(self, x: Tensor, axis: int = 1) -> Tensor:
        """This rank's share of x [batch, ...], whose `axis` runs over the step's tokens."""
        if not self.is_split:
            return x
        with self._graph.mixing_tokens():
            slots = self.first_in_member + ops.arange(self.local)
            indices = self._positions(self._mesh.index("ring"), slots) - self.past
            self._graph.probe(indices, "tokens")
            return ops.take(x, ops.minimum(indices, size_on_device(self.seq) - 1), axis)

    def join(self, x: Tensor) -> Tensor:
        """The inverse of `split`, on every rank."""
        if not self.is_split:
            return x
        with self._graph.mixing_tokens():
            gathered = ops.all_gather(x, self._mesh.group(*SEQUENCE_AXES), 1)
            if self._mesh.ring == 1:
                return self.without_padding(gathered)
            return ops.take(gathered, self._places(ops.arange(self.seq)))

    def without_padding(self, x: Tensor) -> Tensor:
        """The step's tokens, from x [batch, per_member, ...], which has every rank's share.

        There is no ring.
        """
        return ops.narrow(x, 1, 0, self.seq)

    def with_padding(self, x: Tensor) -> Tensor:
        """The inverse of `without_padding`."""
        return ops.pad(x, 1, self.per_member)

    def for_logits(self, x: Tensor) -> Tensor:
        """The tokens of x [batch, local, width] whose logits are asked for, on every rank.

        Calling it again on its result changes nothing, and nor does calling it in a model without logits.
        """
        if self.logit_positions is None or x.shape[1] == WANTED_TOKENS:
            return x
        return self.select(x, self.logit_positions)

    def select(self, x: Tensor, indices: Tensor) -> Tensor:
        """The step's tokens `indices` [batch, n] of x [batch, local, width], on every rank."""
        with self._graph.mixing_tokens():
            return self._select(x, indices)

    def _share(self) -> Dim:
        count = tokens_per_rank(
            self.seq if isinstance(self.seq, int) else self._graph.size(self.seq), self._mesh
        )
        return count if isinstance(count, int) else self._graph.define(LOCAL_TOKENS, count)

    def _select(self, x: Tensor, indices: Tensor) -> Tensor:
        if not self.is_split:
            return ops.take(x, indices)
        local = size_on_device(self.local)
        index = self._places(indices) - local * self._mesh.index(*SEQUENCE_AXES)
        mine = (index >= 0) & (index < local)
        taken = ops.cast(ops.take(x, ops.where(mine, index, 0)), "float32")
        summed = ops.all_reduce(ops.where(ops.unsqueeze(mine, 2), taken, 0), self._mesh.group(*SEQUENCE_AXES))
        return ops.cast(summed, x.dtype)

    def _positions(self, member: int | Tensor, indices: Tensor) -> Tensor:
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
        member = ring_member(position, ring)
        return (
            member * size_on_device(self.per_member)
            + position.divide_towards_zero(ring)
            - ring_count(self.past, member, ring)
        )
