"""The caches of running sequences. Each kind of cache is a subclass of `DenseCache`, named by its `pool`."""

from graphbuilder.runtime.cache import cross, index, recurrent, window

__all__ = ["cross", "index", "recurrent", "window"]
