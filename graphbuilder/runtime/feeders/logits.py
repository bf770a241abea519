"""`State.feed` of a language model: token ids in, and logits out."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import count

import numpy as np
from numpy.typing import ArrayLike

from graphbuilder.core.signature import Role
from graphbuilder.core.weights import Floats
from graphbuilder.runtime.cache.batch import BatchCache
from graphbuilder.runtime.engine.runner import Chunk
from graphbuilder.runtime.execution.executor import Executor
from graphbuilder.runtime.execution.step import Inputs
from graphbuilder.runtime.feeders.base import Feeder
from graphbuilder.runtime.inputs.arrays import TokenIds, array_of, finite, token_rows
from graphbuilder.util.errors import InputError


class TokenFeeder(Feeder):
    def __init__(
        self, executor: Executor, context: ArrayLike | None = None, context_lengths: ArrayLike | None = None
    ) -> None:
        super().__init__(executor, context, context_lengths)
        self._vocab_size = self.signature.input_vocabulary
        # A result is the logits, and then any hidden states.
        self._roles = [Role.LOGITS, Role.HIDDEN_STATES] if self.signature.state_size else [Role.LOGITS]
        # Each row's tokens and last result after the latest feed, since which it may have been rewound.
        self._tokens: dict[int, list[int]] = {}
        self._last_logits: dict[int, Floats] = {}
        # The embeddings that were given, by the negative tokens that stand for them.
        self._embeddings: dict[int, Floats] = {}

    def feed(
        self,
        cache: BatchCache,
        input_ids: TokenIds | None = None,
        *,
        inputs_embeds: Sequence[ArrayLike] | None = None,
        all_positions: bool = False,
        hidden_states: bool = False,
        **token_inputs: ArrayLike,
    ) -> Floats:
        if hidden_states and not self.signature.state_size:
            raise InputError("this build gives no hidden states; build it with --hidden-states")
        if inputs_embeds is None:
            rows = token_rows([] if input_ids is None else input_ids, self._vocab_size)
        else:
            rows = self._with_embeddings(input_ids, inputs_embeds)
        outputs = self.outputs(cache, rows, all_positions, token_inputs)
        return outputs[Role.HIDDEN_STATES if hidden_states else Role.LOGITS]

    def outputs(
        self,
        cache: BatchCache,
        rows: list[list[int]],
        all_positions: bool,
        token_inputs: Mapping[str, ArrayLike],
    ) -> dict[str, Floats]:
        """Adds checked rows of tokens, and returns their logits and any hidden states."""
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
        if self._embeddings:
            tokens = (token for row in self._tokens.values() for token in row if token < 0)
            self._embeddings = {token: self._embeddings[token] for token in tokens}
        return dict(zip(map(str, self._roles), np.split(result, [self._vocab_size], -1), strict=False))

    def _with_embeddings(self, input_ids: TokenIds | None, given: Sequence[ArrayLike]) -> list[list[int]]:
        """The rows, in which each -1 has become the token of that row's next embedding."""
        if not (size := self.signature.embedding_size):
            raise InputError("this build takes no embeddings; build it with --inputs-embeds")
        dtype = self.dtype_of(Role.EMBEDDINGS)
        vectors = (
            [
                finite("inputs_embeds", array_of("inputs_embeds", row, "fiu", "numbers"), dtype)
                for row in given
            ]
            if isinstance(given, Iterable)
            else []
        )
        if not vectors or any(row.shape[1:] != (size,) and row.shape != (0,) for row in vectors):
            raise InputError(f"inputs_embeds must have an array [tokens, {size}] for each row")
        rows = token_rows(
            [[-1] * len(row) for row in vectors] if input_ids is None else input_ids, self._vocab_size, -1
        )
        if [row.count(-1) for row in rows] != list(map(len, vectors)):
            raise InputError("each row needs as many embeddings as it has token ids of -1")
        first = min(self._embeddings, default=0) - 1
        copies = (vector for row in vectors for vector in row.copy())
        self._embeddings = self._embeddings | dict(zip(count(first, -1), copies))
        numbers = count(first, -1)
        return [[next(numbers) if token < 0 else token for token in row] for row in rows]

    def rewind(self, cache: BatchCache, lengths: Sequence[int]) -> BatchCache:
        """A recurrent state goes back to a checkpoint, and then takes the tokens after that again."""
        if all(cache.reachable(row, length) == length for row, length in enumerate(lengths)):
            return super().rewind(cache, lengths)
        # Those tokens' padding writes over later ones, which a failure must leave as they were.
        twin = cache.copy()
        again = [_go_back(twin, row, n, self._tokens.get(row, [])[:n]) for row, n in enumerate(lengths)]
        self._last_of(twin, again)
        return twin

    def _all_logits(self, cache: BatchCache, rows: Sequence[list[int]]) -> Floats:
        """[batch, longest row, vocab], with zeros past each row's end."""
        width = self._vocab_size + (self.signature.state_size or 0)
        result = np.zeros((len(rows), max(map(len, rows)), width), np.float32)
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
        idle = [row for row, ids in enumerate(rows) if not ids and row not in known]
        spare, again = cache.copy() if idle and cache.states else cache, [list[int]() for _ in rows]
        for row in idle:
            again[row] = _go_back(spare, row, len(held[row]) - 1, held[row])
        return self._last_of(spare, again) | self._last_of(cache, rows)

    def _last_of(self, cache: BatchCache, rows: Sequence[list[int]]) -> dict[int, Floats]:
        """Runs the rows, and returns the last logits of those that have tokens."""
        parts = self._run(cache, rows, every_position=False) if any(rows) else ()
        return {row: logits[0].copy() for row, _, logits in parts}

    def _run(
        self, cache: BatchCache, rows: Sequence[list[int]], *, every_position: bool
    ) -> Iterator[tuple[int, range, Floats]]:
        """For each part of a row that has run: the row, its columns, and their logits or the last one's."""
        for chunk in self.runner.chunks(cache, list(map(len, rows))):
            columns = [range(chunk.start, chunk.start + filled) for filled in chunk.counts]
            ids = [rows[row][own.start : own.stop] for row, own in zip(chunk.rows, columns, strict=True)]
            last = [[max(filled - 1, 0)] for filled in chunk.counts]
            positions = list(np.minimum(np.arange(chunk.width), last)) if every_position else last
            logits = self.runner.run_tokens(
                cache, chunk, ids, positions, self._roles, self._others(cache, chunk, ids)
            )
            yield from (each for each in zip(chunk.rows, columns, logits, strict=True) if each[1])

    def _others(self, cache: BatchCache, chunk: Chunk, ids: Sequence[list[int]]) -> Inputs:
        """A chunk's context, which only a row's first step reads, and its embeddings."""
        own = slice(chunk.rows.start, chunk.rows.stop)
        others = {role: array[own] for role, array in self._context.items()}
        if others and all(cache.lengths[own]):
            others[Role.CONTEXT] = others[Role.CONTEXT][:, :0]
        if size := self.signature.embedding_size:
            given = others[Role.EMBEDDINGS] = np.zeros((len(ids), chunk.width, size), np.float32)
            for row, tokens in enumerate(ids):
                for column in np.flatnonzero(np.array(tokens) < 0):
                    given[row, column] = self._embeddings[tokens[column]]
        return others


def _go_back(cache: BatchCache, row: int, length: int, tokens: list[int]) -> list[int]:
    """Trims a row to at most `length`, and returns those of its `tokens` that it then lacks."""
    reached = cache.reachable(row, length) if cache.states else length
    cache.trim(row, reached)
    return tokens[reached:]
