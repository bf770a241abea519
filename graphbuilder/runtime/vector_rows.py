"""Feeds vectors to an attention layer or a Block."""

from collections.abc import Sequence
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike, NDArray

from graphbuilder.core.errors import InputError
from graphbuilder.core.signature import Role
from graphbuilder.core.weights import Floats
from graphbuilder.runtime import inputs
from graphbuilder.runtime.engine import Engine
from graphbuilder.runtime.rows import Rows

Arrays = dict[Role, NDArray[Any]]


class VectorRows(Rows):
    def __init__(self, engine: Engine, context: ArrayLike | None, lengths: ArrayLike | None) -> None:
        signature = self._signature = engine.manifest.signature
        self._dtype = engine.programs[0].input_dtypes[engine.manifest.inputs[Role.VECTORS]]
        self._context: Arrays = {}
        if signature.context_size:
            if context is None:
                raise InputError("cross attention needs a context: start(context=...)")
            states, counts = inputs.sequences(
                "context", context, lengths, signature.context_size, self._dtype
            )
            self._context = {Role.CONTEXT: states.copy(), Role.CONTEXT_LENGTHS: counts}
        elif context is not None or lengths is not None:
            raise InputError("this model takes no context; a spec with context_size does")
        super().__init__(engine, self._context[Role.CONTEXT].shape[1] if self._context else 0)

    def feed(
        self,
        x: ArrayLike,
        *,
        lengths: ArrayLike | None = None,
        mask: ArrayLike | None = None,
        head_mask: ArrayLike | None = None,
    ) -> Floats | tuple[Floats, Floats]:
        signature, context = self._signature, self._context
        x, given = inputs.sequences("x", x, lengths, signature.width or 0, self._dtype)
        (rows, seq, _), counts = x.shape, given.tolist()
        if context and rows != len(context[Role.CONTEXT]):
            raise InputError(f"x has {rows} rows, and the context has {len(context[Role.CONTEXT])}")
        batch = self.batch_of(rows)
        batch.check_room(counts)
        scores_shape = (rows, signature.heads or 0, seq, self._context_length or max(batch.lengths) + seq)
        masks = self._masks(mask, head_mask, scores_shape)
        y = np.zeros(x.shape, np.float32)
        probabilities = np.zeros(scores_shape if signature.probabilities else (rows, 0, 0, 0), np.float32)

        with batch.all_or_nothing():
            for start, width, real in batch.chunks(counts) if signature.causal else [(0, seq, counts)]:
                columns = slice(start, start + width)
                keys = self._context_length or max(batch.lengths) + width
                arrays = {Role.VECTORS: x[:, columns], **context, **masks}
                if Role.MASK in masks:
                    arrays[Role.MASK] = masks[Role.MASK][:, :, columns, :keys]
                step = batch.step(arrays, real, width, [array.shape for array in arrays.values()])
                output = step.output(Role.OUTPUT_VECTORS)
                scores = step.output(Role.PROBABILITIES) if signature.probabilities else None
                for row, count in enumerate(real):
                    y[row, columns][:count] = output[row, :count]
                    if scores is not None:
                        probabilities[row, :, columns][:, :count, :keys] = scores[row, :, :count, :keys]
                if signature.context_is_cached and (all(batch.lengths) or not signature.causal):
                    context = context | {Role.CONTEXT: context[Role.CONTEXT][:, :0]}
            batch.check_finite(y)
            self._context = context
        return (y, probabilities) if signature.probabilities else y

    def of_rows(self, sources: Sequence[tuple[Self, int]]) -> Self:
        if len({source._context[Role.CONTEXT].shape[1:] for source, _ in sources if source._context}) > 1:
            raise InputError("rows whose contexts differ in length cannot share a batch")
        result = super().of_rows(sources)
        result._context = {
            role: np.stack([source._context[role][row] for source, row in sources]) for role in self._context
        }
        return result

    def _masks(self, mask: ArrayLike | None, head_mask: ArrayLike | None, shape: tuple[int, ...]) -> Arrays:
        signature, arrays = self._signature, {}
        if signature.mask:
            arrays[Role.MASK] = inputs.attention_mask(
                True if mask is None else mask, shape, boolean=signature.mask == "boolean"
            )
        if signature.head_mask:
            factors = inputs.array_of(
                "head_mask",
                np.ones(shape[1]) if head_mask is None else head_mask,
                "fiub",
                "an array of numbers",
            )
            if factors.size != signature.heads:
                raise InputError(
                    f"head_mask must have {signature.heads} numbers, not the shape {list(factors.shape)}"
                )
            arrays[Role.HEAD_MASK] = inputs.finite("head_mask", factors.reshape(-1), self._dtype)
        for role, value in ((Role.MASK, mask), (Role.HEAD_MASK, head_mask)):
            if value is not None and role not in arrays:
                raise InputError(
                    f"this model takes no {role}; set `{role} = true` in its spec and build again"
                )
        return arrays
