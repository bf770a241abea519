"""Keeps what recent sequences computed, for later ones that start with the same blocks of tokens."""

import hashlib
from bisect import bisect_left
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from graphbuilder.runtime.cache.dense import Snapshot
from graphbuilder.text.prompts import Tile

# Prefixes match in whole blocks, so that nobody can guess another's prompt one token at a time.
BLOCK_TOKENS = 16


class BlockHashes:
    """A chain of hashes over a growing list of tokens, as in vLLM. Each covers all that comes before it.

    The chain starts from `salt`, and takes in the tokens' `token_inputs` and the pictures that they stand
    for.
    """

    def __init__(
        self,
        tokens: Sequence[int],
        salt: bytes,
        token_inputs: Mapping[str, NDArray[Any]],
        tiles: Sequence[Tile] = (),
    ) -> None:
        self._tokens, self._token_inputs, self._tiles = tokens, token_inputs, tiles
        self._chain = [hashlib.sha256(salt).digest()]

    def up_to(self, length: int) -> bytes:
        """The hash of the first `length` tokens, which may end inside a block."""
        blocks, rest = divmod(length, BLOCK_TOKENS)
        for block in range(len(self._chain), blocks + 1):
            self._chain.append(self._link(block - 1, block * BLOCK_TOKENS))
        return self._link(blocks, length) if rest else self._chain[blocks]

    def _link(self, block: int, stop: int) -> bytes:
        start = block * BLOCK_TOKENS
        values = (each.take(range(start, stop), mode="clip") for each in self._token_inputs.values())
        arrays = np.array(self._tokens[start:stop], np.int64), *values
        pictures = (tile.digest for tile in self._tiles if start <= tile.tokens.start < stop)
        return hashlib.sha256(
            b"".join([self._chain[block], *(each.tobytes() for each in arrays), *pictures])
        ).digest()


@dataclass(frozen=True, eq=False)
class Stretch:
    """A snapshot of consecutive tokens in each kind of cache. It never changes, so prefixes can share it."""

    snapshots: Sequence[Snapshot]
    positions: range
    nbytes: int


@dataclass(frozen=True, eq=False)
class Prefix:
    """The stretches that cover some tokens in order. A later one overrides the end of an earlier one.

    `ends` has each length from which a sequence can go on, with its hash, the shortest first.
    """

    stretches: Sequence[Stretch]
    ends: Sequence[tuple[int, bytes]]

    def shared_with(self, hashes: BlockHashes, most: int) -> int:
        """The longest of its ends, up to `most` tokens, that a sequence with these hashes has too."""
        count = bisect_left(self.ends, True, key=lambda end: end[0] > most or hashes.up_to(end[0]) != end[1])
        return self.ends[count - 1][0] if count else 0


class PrefixCache:
    """Up to `most` prefixes, the least recently used first.

    Windowed layers keep every token here, so a sequence can start after any block of a prefix. With
    `has_state` it can start only where a stretch ends, since a recurrent state is kept only there.
    """

    def __init__(self, most: int, *, has_state: bool) -> None:
        self.most, self.nbytes, self._has_state = most, 0, has_state
        self._prefixes: list[Prefix] = []

    @property
    def newest_bytes(self) -> int:
        """The memory of the prefix that was used last."""
        return sum(stretch.nbytes for prefix in self._prefixes[-1:] for stretch in prefix.stretches)

    def match(self, hashes: BlockHashes, most: int) -> tuple[int, list[Stretch]]:
        """How many of a sequence's first `most` tokens are cached, and the stretches that cover them."""
        lengths = [prefix.shared_with(hashes, most) for prefix in self._prefixes]
        if not (length := max(lengths, default=0)):
            return 0, []
        self._prefixes.append(prefix := self._prefixes.pop(lengths.index(length)))
        return length, [stretch for stretch in prefix.stretches if stretch.positions.start < length]

    def add(self, hashes: BlockHashes, stretches: Sequence[Stretch]) -> None:
        """Adds a prefix, in place of any that it extends."""
        stops = [stretch.positions.stop for stretch in stretches]
        lengths = stops if self._has_state else range(BLOCK_TOKENS, stops[-1] + 1, BLOCK_TOKENS)
        new = Prefix(stretches, [(length, hashes.up_to(length)) for length in lengths])
        others = [each for each in self._prefixes if each.ends[-1] not in new.ends]
        self._keep([*others, new][-self.most :])

    def evict(self, room: float) -> None:
        """Drops the least recently used prefixes, until the rest fit in `room` bytes."""
        while self._prefixes and self.nbytes > room:
            self._keep(self._prefixes[1:])

    def _keep(self, prefixes: list[Prefix]) -> None:
        self._prefixes = prefixes
        self.nbytes = sum(each.nbytes for each in {each for prefix in prefixes for each in prefix.stretches})
