"""Feeds token ids to a language model. Generation and `State.feed` both come here."""

from collections.abc import Iterator, Sequence
from typing import Self

import numpy as np
from numpy.typing import NDArray

from graphbuilder.core.signature import Role
from graphbuilder.core.weights import Floats
from graphbuilder.runtime import inputs
from graphbuilder.runtime.batch import Batch
from graphbuilder.runtime.engine import Engine
from graphbuilder.runtime.rows import Rows
from graphbuilder.runtime.step import BoundStep


class TokenRows(Rows):
    def __init__(self, engine: Engine) -> None:
        super().__init__(engine)
        self.vocab_size = engine.manifest.signature.vocab_size or 0
        # Each row's tokens, and the logits after its last one, if those were kept and are not out of date.
        self.tokens: list[list[int]] = []
        self._last_logits: list[Floats | None] = []

    def feed(self, input_ids: inputs.TokenIds, *, all_positions: bool = False) -> Floats:
        rows = inputs.token_rows(input_ids, self.vocab_size)
        if all_positions:
            return self.all_logits(rows)
        logits = self.last_logits(rows).copy()
        self._last_logits = list(logits.copy())
        return logits

    def last_logits(self, rows: Sequence[list[int]], *, check_finite: bool = True) -> Floats:
        """[batch, vocab], valid until the next feed. A fresh array would cost a small model's decode 2%."""
        batch = self._batch_for(rows)
        found: dict[int, Floats] = {}
        with batch.all_or_nothing():
            fed = rows if all(rows) else self._with_idle_rows(batch, rows, found)
            for start, counts, step in self._steps(batch, fed, every_position=False):
                given = step.output(Role.LOGITS)
                ending = [row for row, count in enumerate(counts) if count and start + count == len(fed[row])]
                if given.shape[:2] == (len(ending), 1):
                    logits = given[:, 0]
                    break
                # A graph with a growing cache gives every position, whatever is asked.
                found |= {row: given[row, min(counts[row], given.shape[1]) - 1].copy() for row in ending}
            else:
                logits = np.array([found[row] for row in range(len(rows))])
            if check_finite:
                batch.check_finite(logits)
            self._record(rows, [None] * len(rows))
        return logits

    def all_logits(self, rows: Sequence[list[int]]) -> Floats:
        """[batch, longest row, vocab], with zeros past each row's end."""
        batch = self._batch_for(rows)
        logits = np.zeros((len(rows), max(map(len, rows)), self.vocab_size), np.float32)
        with batch.all_or_nothing():
            for start, counts, step in self._steps(batch, rows, every_position=True):
                given = step.output(Role.LOGITS)
                for row, count in enumerate(counts):
                    logits[row, start : start + count] = given[row, :count]
            batch.check_finite(logits)
            ends = zip(logits, rows, self._last_logits, strict=True)
            self._record(rows, [every[len(row) - 1].copy() if row else last for every, row, last in ends])
        return logits

    def likeliest_tokens(self, rows: Sequence[list[int]]) -> NDArray[np.int64]:
        """From a graph that picks them itself, so that the logits stay on the GPU. An empty row gets 0,
        and one whose logits are not finite -1.
        """
        batch, tokens = self._batch_for(rows), np.zeros(len(rows), np.int64)
        with batch.all_or_nothing():
            for _, counts, step in self._steps(batch, rows, every_position=False):
                np.copyto(tokens, step.output(Role.NEXT_TOKEN)[:, 0, 0], where=np.array(counts) > 0)
            self._record(rows, [None] * len(rows))
        return tokens if self.engine.check_finite else np.maximum(tokens, 0)

    def rewind(self, lengths: Sequence[int]) -> None:
        super().rewind(lengths)
        kept = list(zip(self.tokens, self._last_logits, lengths, strict=True))
        self._last_logits = [logits if length == len(tokens) else None for tokens, logits, length in kept]
        self.tokens = [tokens[:length] for tokens, _, length in kept]

    def of_rows(self, sources: Sequence[tuple[Self, int]]) -> Self:
        result = super().of_rows(sources)
        result.tokens = [list(source.tokens[row]) for source, row in sources]
        result._last_logits = [source._last_logits[row] for source, row in sources]
        return result

    def reusable(self, row: int, prompt: Sequence[int]) -> int:
        """How many of the prompt's first tokens that row can rewind to. One is left over, to give logits."""
        assert self.batch is not None
        count = min(len(self.tokens[row]), len(prompt) - 1)
        differing = np.flatnonzero(np.not_equal(self.tokens[row][:count], prompt[:count]))
        shared = int(differing[0]) if len(differing) else count
        return shared if shared >= self.batch.windows.earliest(row) else 0

    def prefix(self, row: int, length: int) -> "TokenRows":
        """A copy of a row's first tokens."""
        assert self.batch is not None
        result = TokenRows(self.engine)
        result._start_again(Batch.of_rows([(self.batch, row)], [length]))
        result.tokens = [self.tokens[row][:length]]
        return result

    def _start_again(self, batch: Batch) -> None:
        self.batch, self.tokens = batch, [[] for _ in batch.lengths]
        self._last_logits = [None] * len(batch.lengths)

    def _batch_for(self, rows: Sequence[list[int]]) -> Batch:
        batch = self.batch_of(len(rows))
        batch.check_room(list(map(len, rows)))
        return batch

    def _with_idle_rows(
        self, batch: Batch, rows: Sequence[list[int]], logits: dict[int, Floats]
    ) -> list[list[int]]:
        """An empty row repeats its logits. If those were not kept, its last token is fed again."""
        fed, lengths = list(rows), list(batch.lengths)
        for index, (row, last) in enumerate(zip(rows, self._last_logits, strict=True)):
            if not row and last is not None:
                logits[index] = last
            elif not row:
                fed[index], lengths[index] = self.tokens[index][-1:], lengths[index] - 1
        batch.lengths = lengths
        return fed

    def _steps(
        self, batch: Batch, rows: Sequence[list[int]], *, every_position: bool
    ) -> Iterator[tuple[int, Sequence[int], BoundStep]]:
        """Runs each chunk, and gives its first column and how many tokens each row had in it."""
        for start, width, counts in batch.chunks(list(map(len, rows))):
            ids = [
                row[start : start + count] + [0] * (width - count)
                for row, count in zip(rows, counts, strict=True)
            ]
            last = [[max(count - 1, 0)] for count in counts]
            given = {
                Role.TOKEN_IDS: ids,
                Role.LOGIT_POSITIONS: np.minimum(np.arange(width), last) if every_position else last,
            }
            yield start, counts, batch.step(given, counts, width)

    def _record(self, rows: Sequence[list[int]], last_logits: list[Floats | None]) -> None:
        for tokens, row in zip(self.tokens, rows, strict=True):
            tokens += row
        self._last_logits = last_logits
