"""The cache of the index keys by which attention chooses its keys."""

from graphbuilder.runtime.cache.dense import DenseCache


class IndexCache(DenseCache):
    """A cache that every rank of a ring holds whole, since each chooses among all keys."""

    pool, is_dealt = "index", False
