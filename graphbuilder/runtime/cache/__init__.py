"""The caches of running sequences. Each kind of cache is a subclass of `DenseCache`, named by its `pool`."""

from graphbuilder.runtime.cache import cross, recurrent, window

__all__ = ["cross", "recurrent", "window"]
