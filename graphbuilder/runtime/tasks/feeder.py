"""The part of `State.feed` that depends on the task."""

from collections.abc import Mapping, Sequence
from operator import add
from typing import Any

import numpy as np

from graphbuilder.core.errors import InputError
from graphbuilder.runtime.cache.batch import BatchCache
from graphbuilder.runtime.engine.runner import ModelRunner
from graphbuilder.runtime.engine.sequence import too_long
from graphbuilder.runtime.execution.executor import Executor
from graphbuilder.runtime.tasks.inputs import token_values


class Feeder:
    """Checks a caller's inputs and runs them. It replaces what it remembers, so a shallow copy is a fork."""

    # The tokens of the context that a state's cache must have room for.
    context_length = 0

    def __init__(self, executor: Executor) -> None:
        self.runner, self.signature = ModelRunner(executor), executor.signature

    def new_cache(self) -> BatchCache:
        return BatchCache(self.runner.executor, self.context_length)

    def feed(self, cache: BatchCache, *inputs: Any, **options: Any) -> Any:
        raise NotImplementedError

    def rewind(self, cache: BatchCache, lengths: Sequence[int]) -> None:
        for row, length in enumerate(lengths):
            if (reachable := cache.reachable(row, length)) != length:
                raise InputError(
                    f"row {row} can rewind to {reachable} tokens, and not to {length}: "
                    "its recurrent state was kept only from before its last few feeds"
                )
        for row, length in enumerate(lengths):
            cache.trim(row, length)

    def admit(self, cache: BatchCache, counts: Sequence[int], token_inputs: Mapping[str, Any]) -> None:
        """Checks that the rows can take so many more tokens, and notes those tokens' `token_inputs`."""
        self._check_room(cache, counts)
        dtypes = self.signature.token_inputs
        if token_inputs.keys() != dtypes.keys():
            raise InputError(
                f"this model's token inputs are {', '.join(dtypes) or 'none'}, "
                f"and it was given {', '.join(token_inputs) or 'none'}"
            )
        rows = {
            name: token_values(name, token_inputs[name], counts, np.dtype(dtypes[name])) for name in dtypes
        }
        for row, past in enumerate(cache.lengths):
            cache.token_values.write(row, past, {name: values[row] for name, values in rows.items()})

    def _check_room(self, cache: BatchCache, counts: Sequence[int]) -> None:
        """An empty cache takes any number of rows."""
        if len(counts) != cache.layout.rows:
            if any(cache.lengths):
                raise InputError(f"this state has {cache.layout.rows} rows, and was given {len(counts)}")
            cache.layout = cache.layout._replace(rows=len(counts))
        # CUDA's kernels do not check lengths.
        ends = list(map(add, cache.lengths, counts))
        if max(ends) > self.signature.max_length and not self.signature.any_length:
            raise too_long(self.signature, ends.index(max(ends)), max(ends))
        if self.signature.causal and 0 in ends:
            raise InputError(f"row {ends.index(0)} is empty; a row may be empty only once it has tokens")
