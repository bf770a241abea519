"""What is common to feeding token ids and feeding vectors: rows that can rewind, fork, join and leave."""

import copy
from collections.abc import Sequence
from typing import Any, Self

from graphbuilder.core.errors import InputError
from graphbuilder.runtime.batch import Batch
from graphbuilder.runtime.engine import Engine


class Rows:
    """There is no batch until the first feed says how many rows there are."""

    def __init__(self, engine: Engine, context_length: int = 0) -> None:
        self.engine, self._context_length = engine, context_length
        self.batch: Batch | None = None

    @property
    def lengths(self) -> list[int]:
        return list(self.batch.lengths) if self.batch and any(self.batch.lengths) else []

    def feed(self, *inputs: Any, **options: Any) -> Any:
        raise NotImplementedError

    def batch_of(self, rows: int) -> Batch:
        """The number of rows is fixed once something is cached."""
        if self.batch is None or (len(self.batch.lengths) != rows and not self.lengths):
            self._start_again(Batch(self.engine, rows, self._context_length))
        assert self.batch is not None
        if len(self.batch.lengths) != rows:
            raise InputError(f"this state has {len(self.batch.lengths)} rows, and was given {rows}")
        return self.batch

    def rewind(self, lengths: Sequence[int]) -> None:
        if self.batch is not None:
            self.batch.rewind(lengths)

    def fork(self) -> Self:
        if self.batch is None:
            return copy.copy(self)
        return self.of_rows([(self, row) for row in range(len(self.batch.lengths))])

    def of_rows(self, sources: Sequence[tuple[Self, int]]) -> Self:
        """A copy of these rows, from this state or from others of the same model.

        The originals are untouched.
        """
        result = copy.copy(self)
        result.batch = Batch.of_rows([(source.batch, row) for source, row in sources if source.batch])
        return result

    def _start_again(self, batch: Batch) -> None:
        self.batch = batch
