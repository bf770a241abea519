"""The cache of cross attention, which holds the keys and values of a context."""

from graphbuilder.runtime.cache.dense import CacheTensor, DenseCache


class CrossCache(DenseCache):
    """A cache that the first step fills. Every rank holds the whole context, however long its row is."""

    pool = "cross"

    def slots_needed(self, past: int, width: int) -> int:
        return self._context_length

    def capacity_for(self, past: int, width: int, expected: int) -> int:
        return self._context_length

    def slots(self, tensor: CacheTensor, row: int, start: int, stop: int) -> range:
        # Only a causal model counts a row's tokens, so only there can a row be known to be empty.
        return range(tensor.buffer.shape[2] if stop or not self._executor.signature.causal else 0)
