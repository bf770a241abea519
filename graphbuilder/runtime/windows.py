"""Keeps the caches of sliding-window layers small, by evicting the tokens that no query can see again."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from graphbuilder.core.errors import InputError
from graphbuilder.core.signature import REWIND_TOKENS
from graphbuilder.folder.manifest import Manifest


@dataclass(frozen=True)
class Windows:
    """The windowed caches of a batch have `capacity` slots, and lack each row's first `evicted` tokens.

    `size` is the largest window, or 0 in a model that has none.
    """

    size: int
    # A ring's zigzag repeats after so many tokens, so evicting a multiple leaves every token on its rank.
    period: int
    evicted: list[int] = field(default_factory=list)
    capacity: int = 0

    @staticmethod
    def of(manifest: Manifest, rows: int) -> "Windows":
        sizes = [cache.window or 0 for rank in manifest.ranks for cache in rank.caches]
        return Windows(max(sizes, default=0), 2 * manifest.options.ring, [0] * rows)

    def held(self, lengths: Sequence[int]) -> list[int]:
        return [length - evicted for length, evicted in zip(lengths, self.evicted, strict=True)]

    def evictable(self, lengths: Sequence[int]) -> list[int]:
        """How many more tokens each row can lose."""
        return [
            max(held - self.size - REWIND_TOKENS, 0) // self.period * self.period
            for held in self.held(lengths)
        ]

    def earliest(self, row: int) -> int:
        """The fewest tokens, besides none, that the row can rewind to."""
        return self.evicted[row] + self.size if self.evicted[row] else 0

    def after_rewinding(self, lengths: Sequence[int]) -> list[int]:
        """What is then `evicted`. A row can always start again."""
        for row, length in enumerate(lengths):
            if 0 < length < self.earliest(row):
                raise InputError(
                    f"row {row} can rewind only to {self.earliest(row)} tokens or to 0, and not to {length}: "
                    "its sliding window has dropped the earlier ones"
                )
        return [evicted if length else 0 for length, evicted in zip(lengths, self.evicted, strict=True)]
