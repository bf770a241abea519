"""What `model.start()` returns: a batch of sequences in progress."""

from collections.abc import Sequence
from typing import Any, overload

import numpy as np
from numpy.typing import ArrayLike

from graphbuilder.core.errors import InputError
from graphbuilder.core.weights import Floats
from graphbuilder.runtime.inputs import TokenIds, array_of
from graphbuilder.runtime.rows import Rows


class State:
    """The KV caches of a batch. A call that fails, for any reason, leaves the state as it was."""

    def __init__(self, rows: Rows) -> None:
        self._rows = rows

    @property
    def lengths(self) -> list[int]:
        """How many tokens each row has in the cache. It is empty while no row has any."""
        return self._rows.lengths

    @overload
    def feed(self, input_ids: TokenIds, *, all_positions: bool = False) -> Floats: ...

    @overload
    def feed(self, input_ids: TokenIds, *, token_type_ids: TokenIds | None) -> Floats: ...

    @overload
    def feed(
        self,
        x: ArrayLike,
        *,
        lengths: ArrayLike | None = None,
        mask: ArrayLike | None = None,
        head_mask: ArrayLike | None = None,
    ) -> Floats | tuple[Floats, Floats]: ...

    def feed(self, *inputs: Any, **options: Any) -> Any:
        """Adds tokens to each row. Rows may differ in length.

        A language model takes token ids, and gives the logits [batch, vocab] at each row's last token. An
        empty row stands still and repeats its logits. With `all_positions` they are [batch, longest row,
        vocab].

        An encoder takes token ids too, and gives [batch, longest row, hidden].

        A layer takes x [batch, seq, hidden], and gives the same shape. `mask` broadcasts to
        [batch, heads, seq, keys], where a causal layer's keys are the longest row's cached tokens and then
        `seq`. With `probabilities` in the spec, they come second, in that shape.

        Results are zero past each row's end.
        """
        return self._rows.feed(*inputs, **options)

    def rewind(self, lengths: int | Sequence[int]) -> None:
        """Takes each row back to so many tokens, or all rows to one number.

        The next feed goes on from there. Under a sliding window, a row can go back to 0, or by at least 32
        tokens from the most that it has had.
        """
        held = self._rows.batch.lengths if self._rows.batch else []
        wanted = array_of("lengths", lengths, "iu", "whole numbers")
        if not any(held) and not wanted.any():
            return
        if wanted.shape not in ((), (len(held),)) or not held:
            raise InputError(
                f"this state has {len(self.lengths)} rows with tokens, and cannot rewind to {lengths}"
            )
        for row, (length, limit) in enumerate(zip(np.broadcast_to(wanted, len(held)), held, strict=True)):
            if not 0 <= length <= limit:
                raise InputError(f"row {row} has {limit} tokens, so it cannot rewind to {length}")
        self._rows.rewind(np.broadcast_to(wanted, len(held)).tolist())

    def fork(self) -> "State":
        """An independent copy."""
        return State(self._rows.fork())
