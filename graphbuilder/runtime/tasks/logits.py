"""`State.feed` of a language model: token ids in, and logits out."""

from collections import deque
from collections.abc import Iterator, Sequence

import numpy as np
from numpy.typing import ArrayLike

from graphbuilder.core.signature import Role
from graphbuilder.core.weights import Floats
from graphbuilder.runtime.cache.batch import BatchCache
from graphbuilder.runtime.execution.executor import Executor
from graphbuilder.runtime.tasks.feeder import Feeder
from graphbuilder.runtime.tasks.inputs import TokenIds, token_rows


class TokenFeeder(Feeder):
    def __init__(self, executor: Executor) -> None:
        super().__init__(executor)
        self._vocab_size = executor.signature.input_vocabulary
        # Each row's tokens and last logits after the latest feed, since which it may have been rewound.
        self._tokens: dict[int, list[int]] = {}
        self._last_logits: dict[int, Floats] = {}

    def feed(
        self,
        cache: BatchCache,
        input_ids: TokenIds,
        *,
        all_positions: bool = False,
        **token_inputs: ArrayLike,
    ) -> Floats:
        rows = token_rows(input_ids, self._vocab_size)
        self.admit(cache, list(map(len, rows)), token_inputs)
        held = [self._tokens.get(row, [])[:length] for row, length in enumerate(cache.lengths)]
        last = {
            row: logits
            for row, logits in self._last_logits.items()
            if row < len(rows) and not rows[row] and len(held[row]) == len(self._tokens[row])
        }
        with cache.all_or_nothing(list(map(len, rows))):
            if all_positions:
                result = self._all_logits(cache, rows)
                last |= {row: result[row, len(ids) - 1].copy() for row, ids in enumerate(rows) if ids}
            else:
                last |= self._new_last_logits(cache, rows, held, last)
                result = np.array([last[row] for row in range(len(rows))])
            self.runner.check_finite(result)
            self._tokens = {row: held[row] + ids for row, ids in enumerate(rows)}
            self._last_logits = last
        return result

    def rewind(self, cache: BatchCache, lengths: Sequence[int]) -> None:
        """A recurrent state goes back to a checkpoint, and then takes the tokens after that again."""
        if all(cache.reachable(row, length) == length for row, length in enumerate(lengths)):
            return super().rewind(cache, lengths)
        with cache.all_or_nothing([0] * len(lengths)):
            again = [
                self._go_back(cache, row, n, self._tokens.get(row, [])[:n]) for row, n in enumerate(lengths)
            ]
            deque(self._run(cache, again, every_position=False), maxlen=0)
        return None

    def _go_back(self, cache: BatchCache, row: int, length: int, tokens: list[int]) -> list[int]:
        """Trims a row to at most `length`, and returns those of its `tokens` that it then lacks."""
        reached = cache.reachable(row, length) if cache.state else length
        cache.trim(row, reached)
        return tokens[reached:]

    def _all_logits(self, cache: BatchCache, rows: Sequence[list[int]]) -> Floats:
        """[batch, longest row, vocab], with zeros past each row's end."""
        result = np.zeros((len(rows), max(map(len, rows)), self._vocab_size), np.float32)
        for row, columns, logits in self._run(cache, rows, every_position=True):
            result[row, columns.start : columns.stop] = logits[: len(columns)]
        return result

    def _new_last_logits(
        self,
        cache: BatchCache,
        rows: Sequence[list[int]],
        held: Sequence[list[int]],
        known: dict[int, Floats],
    ) -> dict[int, Floats]:
        """The last logits of the rows that are not `known`. An idle one runs its last token again."""
        fed = list(rows)
        for row in (row for row, ids in enumerate(rows) if not ids and row not in known):
            fed[row] = self._go_back(cache, row, len(held[row]) - 1, held[row])
        return {row: logits[0].copy() for row, _, logits in self._run(cache, fed, every_position=False)}

    def _run(
        self, cache: BatchCache, rows: Sequence[list[int]], *, every_position: bool
    ) -> Iterator[tuple[int, range, Floats]]:
        """For each part of a row that has run: the row, its columns, and their logits or the last one's."""
        for chunk in self.runner.chunks(cache, list(map(len, rows))):
            columns = [range(chunk.start, chunk.start + count) for count in chunk.counts]
            ids = [rows[row][own.start : own.stop] for row, own in zip(chunk.rows, columns, strict=True)]
            last = [[max(count - 1, 0)] for count in chunk.counts]
            positions = list(np.minimum(np.arange(chunk.width), last)) if every_position else last
            logits = self.runner.run_tokens(cache, chunk, ids, positions, Role.LOGITS)
            yield from (each for each in zip(chunk.rows, columns, logits, strict=True) if each[1])
