"""Keeps what recent sequences computed, for later ones that start with the same tokens."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike, NDArray

from graphbuilder.runtime.cache.dense import Snapshot


@dataclass(frozen=True, eq=False)
class Block:
    """A snapshot of consecutive tokens in each kind of cache. It never changes, so prefixes can share it."""

    snapshots: Sequence[Snapshot]
    positions: range
    nbytes: int


@dataclass(frozen=True, eq=False)
class Prefix:
    """Tokens, and the blocks that cover them in order. A later block overrides the end of an earlier one."""

    tokens: NDArray[np.int64]
    blocks: Sequence[Block]


class PrefixCache:
    """Up to `most` prefixes, the least recently used first.

    Windowed layers keep every token here, so a sequence can start from any point of a prefix. A recurrent
    state is kept only at the end of each block, so it needs `whole_blocks`.
    """

    def __init__(self, most: int, *, whole_blocks: bool = False) -> None:
        self.most, self.nbytes, self._whole_blocks = most, 0, whole_blocks
        self._prefixes: list[Prefix] = []

    @property
    def newest_bytes(self) -> int:
        """The memory of the prefix that was used last."""
        return sum(block.nbytes for prefix in self._prefixes[-1:] for block in prefix.blocks)

    def match(self, tokens: Sequence[int]) -> tuple[int, list[Block]]:
        """The length of the longest start of these tokens that is cached, and the blocks that cover it."""
        wanted = np.array(tokens)
        lengths = [self._usable(prefix, common_length(prefix.tokens, wanted)) for prefix in self._prefixes]
        if not (length := max(lengths, default=0)):
            return 0, []
        self._prefixes.append(prefix := self._prefixes.pop(lengths.index(length)))
        return length, [block for block in prefix.blocks if block.positions.start < length]

    def add(self, tokens: Sequence[int], blocks: Sequence[Block]) -> None:
        """Adds a prefix, in place of any that it extends."""
        new = Prefix(np.array(tokens), blocks)
        others = [
            each for each in self._prefixes if common_length(each.tokens, new.tokens) < len(each.tokens)
        ]
        self._keep([*others, new][-self.most :])

    def evict(self, room: float) -> None:
        """Drops the least recently used prefixes, until the rest fit in `room` bytes."""
        while self._prefixes and self.nbytes > room:
            self._keep(self._prefixes[1:])

    def _usable(self, prefix: Prefix, length: int) -> int:
        ends = (block.positions.stop for block in prefix.blocks)
        return max((end for end in ends if end <= length), default=0) if self._whole_blocks else length

    def _keep(self, prefixes: list[Prefix]) -> None:
        self._prefixes = prefixes
        self.nbytes = sum(block.nbytes for block in {block for each in prefixes for block in each.blocks})


def common_length(first: ArrayLike, second: ArrayLike) -> int:
    """How many tokens two sequences share at their start."""
    a, b = np.asarray(first), np.asarray(second)
    count = min(len(a), len(b))
    return int(np.append(a[:count] != b[:count], True).argmax())
