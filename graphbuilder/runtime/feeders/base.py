"""The part of `State.feed` that depends on the task."""

from collections.abc import Mapping, Sequence
from operator import add
from typing import Any

from numpy.typing import ArrayLike, NDArray

from graphbuilder.core.dtypes import DType
from graphbuilder.core.signature import Role
from graphbuilder.runtime.cache.batch import BatchCache
from graphbuilder.runtime.engine.fixed_shapes import runner_for
from graphbuilder.runtime.engine.sequence import too_long
from graphbuilder.runtime.execution.executor import Executor
from graphbuilder.runtime.inputs.arrays import sequences
from graphbuilder.runtime.inputs.token_inputs import values_by_row
from graphbuilder.util.errors import InputError


class Feeder:
    """Checks a caller's inputs and runs them. It replaces what it remembers, so a shallow copy is a fork."""

    def __init__(
        self, executor: Executor, context: ArrayLike | None = None, context_lengths: ArrayLike | None = None
    ) -> None:
        self.runner, self.signature = runner_for(executor), executor.signature
        self._context: dict[str, NDArray[Any]] = {}
        # The tokens of the context that a state's cache must have room for.
        self.context_length = 0
        if size := self.signature.context_size:
            if context is None:
                raise InputError("cross attention needs a context: start(context=...)")
            states, counts = sequences("context", context, context_lengths, size, self.dtype_of(Role.CONTEXT))
            self._context = {Role.CONTEXT: states.copy(), Role.CONTEXT_LENGTHS: counts}
            self.context_length = states.shape[1]
        elif context is not None or context_lengths is not None:
            raise InputError(
                "this model takes no context; an encoder-decoder or a spec with context_size does"
            )

    def dtype_of(self, role: Role) -> DType:
        executor = self.runner.executor
        dtype: DType = executor.programs[0].input_dtypes[executor.graph.inputs[role].name]
        return dtype

    def new_cache(self) -> BatchCache:
        return BatchCache(self.runner.executor, self.context_length)

    def feed(self, cache: BatchCache, *inputs: Any, **options: Any) -> Any:
        raise NotImplementedError

    def rewind(self, cache: BatchCache, lengths: Sequence[int]) -> BatchCache:
        """The cache, or one that takes its place, with its rows at these lengths."""
        for row, length in enumerate(lengths):
            if (reachable := cache.reachable(row, length)) != length:
                raise InputError(
                    f"row {row} can rewind to {reachable} tokens, and not to {length}: "
                    "its recurrent state was kept only from before its last few feeds"
                )
        for row, length in enumerate(lengths):
            cache.trim(row, length)
        return cache

    def admit(self, cache: BatchCache, counts: Sequence[int], token_inputs: Mapping[str, Any]) -> None:
        """Checks that the rows can take so many more tokens, and notes those tokens' `token_inputs`."""
        self._check_room(cache, counts)
        for row, values in enumerate(values_by_row(self.signature, token_inputs, counts)):
            cache.token_values.write(row, cache.lengths[row], values)

    def _check_room(self, cache: BatchCache, counts: Sequence[int]) -> None:
        """An empty cache takes any number of rows."""
        if self._context and len(counts) != (rows := len(self._context[Role.CONTEXT])):
            raise InputError(f"the input has {len(counts)} rows, and the context has {rows}")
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
