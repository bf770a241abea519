"""Gives each sequence a row of cache, and keeps all caches within one limit on their memory.

A graph takes its cache as dense tensors, so the sequences of one step must be rows of one batch. A sequence
takes a free row and leaves it free again, which copies nothing. Other rows are copied only when their batch
is outgrown, or has become mostly empty.
"""

import math
from bisect import bisect_right
from contextlib import suppress
from dataclasses import dataclass

from graphbuilder.runtime.cache.batch import ALLOCATION_BYTES, BatchCache, Layout
from graphbuilder.runtime.cache.prefix import BLOCK_TOKENS, BlockHashes, PrefixCache, Stretch
from graphbuilder.runtime.execution.executor import Executor
from graphbuilder.util.errors import InputError

MOST_EXPECTED_TOKENS = 1024
# A new sequence leaves the running ones this share of their memory to grow into.
_HEADROOM = 1 / 8
# While a batch is resized, one tensor or this share of the limit is held twice. The limit may be passed by
# a tenth for that.
_ALLOCATION_SHARE, _OVERSHOOT = 1 / 32, 0.1
# A sequence may make a batch grow if that copies at most this many times its own cache, which is quick
# beside its prefill.
_MOST_COPIED = 8
# A batch shrinks once it has this many times the memory that its sequences need.
_MOST_WASTE = 4


@dataclass(eq=False)
class SequenceCache:
    """The row of a batch that one sequence owns, in which `reserved` tokens have room."""

    batch: BatchCache
    row: int
    reserved: int

    @property
    def length(self) -> int:
        return self.batch.lengths[self.row]

    def trim(self, length: int) -> None:
        """Takes the row back to `length` tokens, or to fewer if a window or a state cannot go just there."""
        self.batch.trim(self.row, self.batch.reachable(self.row, length))

    def spoil(self) -> None:
        """Empties a row that may hold NaN, which must reach neither its next owner nor the prefix cache."""
        self.trim(0)
        self.batch.may_hold_nan = True


class CachePool:
    """The running sequences' caches and the prefix cache, which gives way to them.

    `limit` is in bytes, on all ranks together. A step brings a row at most `chunk` tokens.
    """

    def __init__(
        self, executor: Executor, limit: float, *, most_rows: int, prefixes: int, chunk: int
    ) -> None:
        self._executor, self._most_rows, self._chunk = executor, most_rows, chunk
        self._allocation_bytes = int(min(ALLOCATION_BYTES, limit * _ALLOCATION_SHARE))
        self._owners: dict[BatchCache, dict[int, SequenceCache]] = {}
        # The batches that have lost a sequence since they were last tidied.
        self._thinned: set[BatchCache] = set()
        self._empty = self._new_batch()
        self.has_state = bool(self._empty.states)
        self.prefix_cache = PrefixCache(prefixes, has_state=self.has_state)
        tensors = [
            sum(len(each.sizes) for each in rank) for kind in self._empty.kinds for rank in kind.entries
        ]
        resizing = 1 / min(filter(None, tensors), default=math.inf) + _ALLOCATION_SHARE
        self._budget = limit * min(1, (1 + _OVERSHOOT) / (1 + resizing))
        self._weight_bytes = sum(rank.weight_bytes for rank in executor.graph.ranks)
        # Slots for tokens that may never come cost memory, and time too unless the kernel skips them.
        self._preallocates = limit == math.inf and executor.lowerings <= {"group_query"}

    @property
    def running_bytes(self) -> int:
        states = (kind for batch in self._owners for kind in batch.states)
        return sum(batch.nbytes() for batch in self._owners) + sum(each.checkpoint_bytes for each in states)

    @property
    def most_tokens(self) -> int:
        """The length of the longest sequence that fits."""
        lengths = range(1, self._executor.signature.max_length + 1)
        return bisect_right(
            lengths, self._budget, key=lambda tokens: self._empty.nbytes(self._fitted(tokens, 1))
        )

    def allocate(self, tokens: int, expected: int) -> SequenceCache | None:
        """A row with room for `tokens`, or None if that must wait. `expected` more are likely to follow."""
        alone = self._grown(self._empty, tokens, expected)._replace(rows=1)
        joined = {batch: self._joined(batch, tokens, expected) for batch in self._owners}
        for batch in sorted(joined, key=lambda batch: batch.nbytes(joined[batch]) - batch.nbytes()):
            if self._suits(batch, joined[batch], alone) and self._resize(batch, joined[batch], _HEADROOM):
                return self._take_row(batch, tokens)
        if self._resize(self._empty, alone, _HEADROOM) or not self._owners:
            batch, self._empty = self._empty, self._new_batch()
            batch.layout, self._owners[batch] = alone, {}
            return self._take_row(batch, tokens)
        return None

    def reserve(self, cache: SequenceCache, count: int, expected: int) -> bool:
        """Makes room for `count` more tokens in a row. It is False if another sequence must go first."""
        batch, length = cache.batch, cache.length
        cache.reserved = max(cache.reserved, length + count)
        if batch.has_room(length, count):
            return True
        if self._resize(batch, batch.grown(length, count, self._hint(expected))):
            return True
        for each in self._owners:
            self._shrink(each)
        is_alone = sum(map(len, self._owners.values())) == 1
        return self._resize(batch, batch.grown(length, count)) or is_alone

    def checkpoint(self, cache: SequenceCache, *, lasting: bool) -> bool:
        """Keeps a row's recurrent state, for which prefixes are evicted. It is False if there is no room."""
        if (room := self._budget - self.running_bytes - cache.batch.state_bytes) >= 0:
            self.prefix_cache.evict(room)
            with suppress(InputError):
                cache.batch.checkpoint(cache.row, lasting=lasting)
                return True
        return False

    def free(self, cache: SequenceCache) -> None:
        cache.trim(0)
        del self._owners[cache.batch][cache.row]
        self._thinned.add(cache.batch)
        if not self._owners[cache.batch]:
            del self._owners[cache.batch]
            for kind in cache.batch.kinds:
                kind.release()

    def tidy(self) -> None:
        """Closes the gaps in batches that have many, and shrinks those that are mostly unused."""
        for batch in [batch for batch in self._owners if batch in self._thinned]:
            owners = self._owners[batch]
            # A step computes the free rows between its first and its last too.
            if max(owners) - min(owners) + 1 - len(owners) > max(len(owners) // 2, 2):
                self._close_gaps(batch)
            if batch.nbytes() > _MOST_WASTE * max(batch.nbytes(self._needed(batch)), self._weight_bytes):
                self._shrink(batch)
        self._thinned.clear()

    def recover(self) -> None:
        """Mends the rows that a failed pass has left half changed. Their sequences compute tokens again."""
        for batch in self._owners:
            batch.recover()

    def restore_prefix(self, cache: SequenceCache, hashes: BlockHashes, most: int) -> int:
        """Extends a row to as many of `most` tokens as the prefix cache has, and returns by how many."""
        held, (length, stretches) = cache.length, self.prefix_cache.match(hashes, most)
        if length > held:
            # A lack of memory fails the step that follows.
            with suppress(InputError):
                cache.batch.restore(cache.row, [stretch.snapshots for stretch in stretches], length)
        return cache.length - held

    def save_prefix(self, cache: SequenceCache, hashes: BlockHashes) -> None:
        """Adds a row, whose tokens have these hashes, to the prefix cache if that has room."""
        batch, (start, stretches) = cache.batch, self.prefix_cache.match(hashes, cache.length)
        size, room = batch.snapshot_bytes(cache.length - start), self._budget - self.running_bytes
        adds_a_block = cache.length // BLOCK_TOKENS > start // BLOCK_TOKENS
        # The matched prefix is the last to be evicted.
        fits = size + (self.prefix_cache.newest_bytes if start else 0) <= room
        if adds_a_block and fits and batch.first_held(cache.row) <= start:
            self.prefix_cache.evict(room - size)
            with suppress(InputError):
                new = Stretch(batch.snapshot(cache.row, start), range(start, cache.length), size)
                self.prefix_cache.add(hashes, [*stretches, new])

    def _new_batch(self) -> BatchCache:
        return BatchCache(
            self._executor, self._executor.signature.context_length or 0, self._allocation_bytes
        )

    def _hint(self, expected: int) -> int:
        return min(expected, MOST_EXPECTED_TOKENS) * self._preallocates

    def _grown(self, batch: BatchCache, tokens: int, expected: int) -> Layout:
        """A batch's layout with room for a row of `tokens`, which arrive in chunks."""
        width = min(tokens, self._chunk)
        return batch.grown(tokens - width, width, self._hint(expected))

    def _fitted(self, tokens: int, rows: int) -> Layout:
        return self._grown(self._empty, tokens, 0)._replace(rows=rows)

    def _needed(self, batch: BatchCache) -> Layout:
        owners = self._owners[batch].values()
        return self._fitted(max(cache.reserved for cache in owners), len(owners))

    def _joined(self, batch: BatchCache, tokens: int, expected: int) -> Layout:
        """A batch's layout with room for one more sequence."""
        rows = batch.layout.rows
        if len(self._owners[batch]) == rows:
            # Doubling keeps the copying rare, and empty rows need none.
            rows = min(2 * rows, self._most_rows) if any(batch.lengths) else rows + 1
        return self._grown(batch, tokens, expected)._replace(rows=rows)

    def _suits(self, batch: BatchCache, joined: Layout, alone: Layout) -> bool:
        """True if joining a batch is cheaper than starting one, whose passes would read the weights again."""
        own = batch.nbytes(alone)
        before, after = (batch.nbytes(layout._replace(rows=1)) for layout in (batch.layout, joined))
        padding = after - own + (after - before) * len(self._owners[batch])
        copied = 0 if joined == batch.layout else batch.snapshot_bytes(sum(batch.lengths))
        return padding <= self._weight_bytes and copied <= max(self._weight_bytes, _MOST_COPIED * own)

    def _take_row(self, batch: BatchCache, tokens: int) -> SequenceCache:
        owners = self._owners[batch]
        row = next(row for row in range(batch.layout.rows) if row not in owners)
        owners[row] = SequenceCache(batch, row, tokens)
        return owners[row]

    def _resize(self, batch: BatchCache, layout: Layout, headroom: float = 0) -> bool:
        """Gives a batch this layout if it fits the limit, for which prefixes are evicted."""
        running, added = self.running_bytes, batch.nbytes(layout) - batch.nbytes()
        if added > 0 and running * (1 + headroom) + added > self._budget:
            return False
        self.prefix_cache.evict(self._budget - running - added)
        batch.layout = layout
        return True

    def _close_gaps(self, batch: BatchCache) -> None:
        owners = self._owners[batch]
        for row in [row for row in range(len(owners)) if row not in owners]:
            owners[row] = cache = owners.pop(max(owners))
            batch.move(cache.row, row)
            cache.row = row

    def _shrink(self, batch: BatchCache) -> None:
        self._close_gaps(batch)
        # The memory must be free before another batch takes it. After a failure, the next step tries again.
        with suppress(InputError):
            batch.shrink(self._needed(batch))
