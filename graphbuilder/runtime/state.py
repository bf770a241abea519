"""What `model.start()` returns: a batch of sequences in progress."""

import copy
from collections.abc import Sequence
from typing import Any, overload

import numpy as np
from numpy.typing import ArrayLike

from graphbuilder.core.signature import Task
from graphbuilder.core.weights import Floats
from graphbuilder.runtime.cache.batch import BatchCache
from graphbuilder.runtime.feeders.base import Feeder
from graphbuilder.runtime.feeders.hidden_states import EncoderFeeder
from graphbuilder.runtime.feeders.logits import TokenFeeder
from graphbuilder.runtime.feeders.vectors import TensorFeeder
from graphbuilder.runtime.inputs.arrays import TokenIds, array_of
from graphbuilder.util.errors import InputError

FEEDERS: dict[Task, type[Feeder]] = {
    Task.GENERATE: TokenFeeder,
    Task.EMBED: EncoderFeeder,
    Task.TENSORS: TensorFeeder,
}


class State:
    """The KV caches of a batch. A call that fails, for any reason, leaves the state as it was."""

    def __init__(self, feeder: Feeder, cache: BatchCache | None = None) -> None:
        self._feeder, self._cache = feeder, cache or feeder.new_cache()
        self._turn = feeder.runner.executor.turn

    @property
    def lengths(self) -> list[int]:
        """How many tokens each row has in the cache. It is empty while no row has any."""
        return list(self._cache.lengths) if any(self._cache.lengths) else []

    @overload
    def feed(
        self,
        input_ids: TokenIds | None = None,
        *,
        inputs_embeds: Sequence[ArrayLike] | None = None,
        all_positions: bool = False,
        hidden_states: bool = False,
        **token_inputs: Any,
    ) -> Floats: ...

    @overload
    def feed(
        self, input_ids: TokenIds, *, token_type_ids: TokenIds | None, **token_inputs: Any
    ) -> Floats: ...

    @overload
    def feed(
        self,
        x: ArrayLike,
        *,
        lengths: ArrayLike | None = None,
        mask: ArrayLike | None = None,
        head_mask: ArrayLike | None = None,
        **token_inputs: Any,
    ) -> Floats | tuple[Floats, Floats]: ...

    def feed(self, *inputs: Any, **options: Any) -> Any:
        """Adds tokens to each row. Rows may differ in length.

        A language model takes token ids, and gives the logits [batch, vocab] at each row's last token. An
        empty row stands still and repeats its logits. With `all_positions` they are [batch, longest row,
        vocab]. If it was built for that, it gives its `hidden_states` instead, and takes `inputs_embeds`: for
        each row an array [tokens, hidden], of all its tokens or of those whose ids are -1.

        An encoder takes token ids too, and gives [batch, longest row, hidden].

        A layer takes x [batch, seq, hidden], and gives the same shape. `mask` broadcasts to
        [batch, heads, seq, keys], where a causal layer's keys are the longest row's cached tokens and then
        `seq`. With `probabilities` in the spec, they come second, in that shape.

        A build with `token_inputs` takes each as a keyword, with one value for each new token.

        Results are zero past each row's end.
        """
        with self._turn:
            return self._feeder.feed(self._cache, *inputs, **options)

    def rewind(self, lengths: int | Sequence[int]) -> None:
        """Takes each row back to so many tokens, or all rows to one number.

        The next feed goes on from there. Under a sliding window, a row can go back to 0, or by at least 32
        tokens from the most that it has had. A language model with a recurrent state can go anywhere, by
        running tokens again. Any other model with one can go to the start of its last few feeds.
        """
        held = self._cache.lengths
        wanted = array_of("lengths", lengths, "iu", "whole numbers")
        if not any(held) and not wanted.any():
            return
        if wanted.shape not in ((), (len(held),)) or not held:
            raise InputError(
                f"this state has {len(self.lengths)} rows with tokens, and cannot rewind to {lengths}"
            )
        targets = np.broadcast_to(wanted, len(held)).tolist()
        for row, (length, limit) in enumerate(zip(targets, held, strict=True)):
            if not 0 <= length <= limit:
                raise InputError(f"row {row} has {limit} tokens, so it cannot rewind to {length}")
            if 0 < length < (earliest := self._cache.earliest(row)):
                raise InputError(
                    f"row {row} can rewind only to {earliest} tokens or to 0, and not to {length}: "
                    "its sliding window has dropped the earlier ones"
                )
        with self._turn:
            self._cache = self._feeder.rewind(self._cache, targets)

    def fork(self) -> "State":
        """An independent copy."""
        with self._turn:
            return State(copy.copy(self._feeder), self._cache.copy())
