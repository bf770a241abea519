"""Who holds what: the mesh of ranks, and each rank's share of heads, layers and tokens."""

import math
from dataclasses import dataclass
from itertools import accumulate, pairwise
from typing import Any, Literal, TypeVar

from graphbuilder.specs.layers import AttentionSpec
from graphbuilder.util.errors import OptionError

Axis = Literal["pp", "ring", "ulysses", "patch", "tp"]
# Outermost first. Tensor parallelism talks the most, so its ranks are neighbours and share a host.
AXES: tuple[Axis, ...] = ("pp", "ring", "ulysses", "patch", "tp")
SEQUENCE_AXES: tuple[Axis, ...] = ("ring", "ulysses", "patch")
# A padded step may reach this many positions past `max_length`, so rotary tables are that much longer.
PADDING_SLACK = 64

# An integer, an array or a Tensor: the graph and the runtime share these formulas.
Index = TypeVar("Index", bound=Any)


@dataclass(frozen=True)
class Mesh:
    """The ranks of a job as a grid, seen from `rank`."""

    pp: int = 1
    ring: int = 1
    ulysses: int = 1
    patch: int = 1
    tp: int = 1
    rank: int = 0
    # How many layers each pipeline stage holds, if they are not dealt evenly.
    stage_layers: tuple[int, ...] | None = None

    def __post_init__(self) -> None:
        if min(map(self.size, AXES)) < 1 or not 0 <= self.rank < self.size(*AXES):
            raise OptionError(f"there is no such mesh: {self}")

    def size(self, *axes: Axis) -> int:
        return math.prod(getattr(self, axis) for axis in axes)

    def index(self, *axes: Axis) -> int:
        """This rank's place in `group(*axes)`."""
        return self.group(*axes).index(self.rank)

    def group(self, *axes: Axis) -> tuple[int, ...]:
        """The ranks that differ from this one only along `axes`."""
        ranks, stride = [self.rank], self.size(*AXES)
        for axis in AXES:
            size = self.size(axis)
            stride //= size
            if axis in axes:
                first = self.rank // stride % size
                ranks = [rank + (i - first) * stride for rank in ranks for i in range(size)]
        return tuple(ranks)

    def stages(self, layers: int) -> list[range]:
        """The layers of each pipeline stage."""
        if self.stage_layers is None:
            if self.pp > layers:
                raise OptionError(f"--pp {self.pp} is more than the model's {layers} layers")
            return split_evenly(layers, self.pp)
        if sum(self.stage_layers) != layers:
            raise OptionError(f"--pp lists {sum(self.stage_layers)} layers, but the model has {layers}")
        if 0 in self.stage_layers[1:-1]:
            raise OptionError("only the first and last stages of --pp may hold no layer")
        return consecutive(self.stage_layers)

    def tp_share(self, count: int, what: str, *, multiple: int = 1) -> range:
        """This rank's part of `count` items, cut at multiples of `multiple` if there are enough."""
        if count < self.tp:
            raise OptionError(f"--tp {self.tp} is more than the model's {count} {what}")
        unit = multiple if count >= multiple * self.tp else 1
        share = split_evenly(math.ceil(count / unit), self.tp)[self.index("tp")]
        return range(share.start * unit, min(share.stop * unit, count))


def consecutive(sizes: list[int] | tuple[int, ...]) -> list[range]:
    return [range(start, stop) for start, stop in pairwise(accumulate(sizes, initial=0))]


def split_evenly(count: int, parts: int) -> list[range]:
    """The first parts take the remainder."""
    return consecutive([count // parts + (part < count % parts) for part in range(parts)])


def scaled(share: range, size: int) -> range:
    return range(share.start * size, share.stop * size)


@dataclass(frozen=True)
class Heads:
    """A rank's query heads, and the KV heads that they read."""

    query: range
    kv: range


def deal_heads(heads: int, kv_heads: int, ranks: int) -> list[Heads]:
    """Whole KV groups for each rank. Only where ranks outnumber KV heads is a group split.

    Kernels pair heads by division, so a rank with parts of two groups would run, and be wrong.
    """
    if ranks > heads:
        raise OptionError(f"{ranks} ranks (--tp x --ulysses) cannot share {heads} query heads")
    group = heads // kv_heads
    if ranks <= kv_heads:
        return [Heads(scaled(kv, group), kv) for kv in split_evenly(kv_heads, ranks)]
    return [
        Heads(range(kv * group + part.start, kv * group + part.stop), range(kv, kv + 1))
        for kv, sharers in enumerate(split_evenly(ranks, kv_heads))
        for part in split_evenly(group, len(sharers))
    ]


@dataclass(frozen=True)
class HeadPlan:
    """Which heads of a layer one rank projects, and which it attends with. They differ only under Ulysses."""

    projected: Heads
    attended: Heads
    # What each rank of this one's Ulysses group attends with.
    ulysses_group: tuple[Heads, ...]

    @staticmethod
    def for_rank(spec: AttentionSpec, mesh: Mesh) -> "HeadPlan":
        # Cross attention has all of its context on every rank, so it trades no heads.
        group_size = 1 if spec.context_size else mesh.ulysses
        dealt = deal_heads(spec.heads, spec.kv_heads, mesh.tp * group_size)
        group = dealt[mesh.index("tp") * group_size :][:group_size]
        first, last = group[0], group[-1]
        projected = Heads(range(first.query.start, last.query.stop), range(first.kv.start, last.kv.stop))
        return HeadPlan(projected, group[mesh.index("ulysses") % group_size], tuple(group))


# Positions zigzag over a ring one token at a time: 0 1 2 2 1 0 0 1 2 ... Every rank then has early and late
# tokens alike, and a token's place does not depend on how the sequence was cut into steps.


def ring_count(length: Index, member: Index | int, ring: int) -> Index:
    """How many of the first `length` positions `member` holds."""
    count: Index = _whole(length + (2 * ring - 1 - member), 2 * ring) + _whole(length + member, 2 * ring)
    return count


def ring_member(position: Index, ring: int) -> Index:
    """The member that holds a position."""
    laps = _whole(position, ring)
    place = position - laps * ring
    member: Index = place + (laps - _whole(laps, 2) * 2) * (ring - 1 - 2 * place)
    return member


def ring_position(slot: Index, member: Index | int, ring: int) -> Index:
    """The position of the token in `member`'s `slot`."""
    position: Index = slot * ring + member + (slot - _whole(slot, 2) * 2) * (ring - 1 - 2 * member)
    return position


def tokens_per_rank(seq: Index, mesh: Mesh) -> Index:
    """The padded length of each rank's share of a step of `seq` tokens."""
    of_member = seq if mesh.ring == 1 else _whole(seq + (2 * mesh.ring - 1), 2 * mesh.ring) * 2
    sharers = mesh.size("ulysses", "patch")
    share: Index = _whole(of_member + (sharers - 1), sharers)
    return share


def _whole(count: Any, divisor: int) -> Any:
    """`count // divisor`, for a count that is not negative, which a graph can divide in one node."""
    return count.divide_towards_zero(divisor) if hasattr(count, "divide_towards_zero") else count // divisor
