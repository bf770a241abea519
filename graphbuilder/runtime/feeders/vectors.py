"""`State.feed` of an attention layer or a Block: vectors in, and vectors out."""

from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from graphbuilder.core.dtypes import DType
from graphbuilder.core.signature import Role
from graphbuilder.core.weights import Floats
from graphbuilder.runtime.cache.batch import BatchCache
from graphbuilder.runtime.engine.runner import Chunk
from graphbuilder.runtime.feeders.base import Feeder
from graphbuilder.runtime.inputs import arrays as inputs
from graphbuilder.util.errors import InputError

Arrays = dict[str, NDArray[Any]]


class TensorFeeder(Feeder):
    @property
    def _dtype(self) -> DType:
        return self.dtype_of(Role.VECTORS)

    def feed(
        self,
        cache: BatchCache,
        x: ArrayLike,
        *,
        lengths: ArrayLike | None = None,
        mask: ArrayLike | None = None,
        head_mask: ArrayLike | None = None,
        **token_inputs: ArrayLike,
    ) -> Floats | tuple[Floats, Floats]:
        signature, context = self.signature, self._context
        x, given = inputs.sequences("x", x, lengths, signature.width or 0, self._dtype)
        (rows, seq, _), counts = x.shape, given.tolist()
        self.admit(cache, counts, token_inputs)
        scores_shape = (rows, signature.heads or 0, seq, self.context_length or max(cache.lengths) + seq)
        masks = self._masks(mask, head_mask, scores_shape)
        y = np.zeros(x.shape, np.float32)
        probabilities = np.zeros(scores_shape if signature.probabilities else (rows, 0, 0, 0), np.float32)

        chunks = self.runner.chunks(cache, counts) if signature.causal else [Chunk(range(rows), counts, seq)]
        with cache.all_or_nothing(counts):
            for chunk in chunks:
                own = slice(chunk.rows.start, chunk.rows.stop)
                columns = slice(chunk.start, chunk.start + chunk.width)
                keys = self.context_length or max(cache.lengths[own]) + chunk.width
                arrays = {role: array[own] for role, array in context.items()} | masks
                arrays[Role.VECTORS] = x[own, columns]
                if Role.MASK in masks:
                    arrays[Role.MASK] = masks[Role.MASK][own, :, columns, :keys]
                step = self.runner.run(cache, chunk, arrays, [array.shape for array in arrays.values()])
                output = step.output(Role.OUTPUT_VECTORS)
                scores = step.output(Role.PROBABILITIES) if signature.probabilities else None
                for place, (row, count) in enumerate(zip(chunk.rows, chunk.counts, strict=True)):
                    y[row, columns][:count] = output[place, :count]
                    if scores is not None:
                        probabilities[row, :, columns][:, :count, :keys] = scores[place, :, :count, :keys]
                if signature.context_is_cached and (all(cache.lengths) or not signature.causal):
                    context = context | {Role.CONTEXT: context[Role.CONTEXT][:, :0]}
            self.runner.check_finite(y)
            self._context = context
        return (y, probabilities) if signature.probabilities else y

    def _masks(self, mask: ArrayLike | None, head_mask: ArrayLike | None, shape: tuple[int, ...]) -> Arrays:
        signature, arrays = self.signature, Arrays()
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
