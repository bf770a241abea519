"""What tests need of the runtime's insides."""

import weakref
from contextlib import contextmanager
from itertools import count

from graphbuilder.runtime.backends.cpu import CPU
from graphbuilder.runtime.backends.cuda import drop_query_lengths
from graphbuilder.runtime.execution.program import Binding


def cache_buffers(state, rank=0):
    """A rank's caches by the names of their inputs."""
    tensors = (tensor for kind in state._cache.kinds for tensor in kind.tensors)
    return {tensor.names[0]: tensor.buffer for tensor in tensors if tensor.program.rank == rank}


def without_query_lengths(monkeypatch):
    """Makes the CPU take the route of a GPU."""
    passes = CPU.load_passes
    monkeypatch.setattr(CPU, "load_passes", lambda *given: (drop_query_lengths, *passes(*given)))


class CacheMemory:
    """Counts the bytes that caches really hold, in the models that are loaded after it was made."""

    def __init__(self, monkeypatch):
        self.held = self.peak = 0
        allocate = CPU.allocate_persistent

        def counted(device, nbytes):
            buffer = allocate(device, nbytes)
            self._add(nbytes)
            weakref.finalize(buffer, self._add, -nbytes)
            return buffer

        monkeypatch.setattr(CPU, "allocate_persistent", counted)

    def _add(self, nbytes):
        self.held += nbytes
        self.peak = max(self.peak, self.held)


@contextmanager
def failing(monkeypatch, chance, errors=(KeyboardInterrupt, RuntimeError)):
    """One of the next few allocations or runs fails. A run first spoils the slots that it wrote."""
    calls, fatal, run = count(), chance.randrange(4), Binding.run

    def or_out_of_memory(allocate):
        def attempt(*arguments):
            if next(calls) == fatal:
                raise MemoryError
            return allocate(*arguments)

        return attempt

    def run_and_fail(binding):
        run(binding)
        if next(calls) == fatal:
            raise chance.choice(errors)

    # Every allocation of cache memory ends in `holding`.
    faults = [(CPU, name, or_out_of_memory(getattr(CPU, name))) for name in ("zeros", "holding")]
    with monkeypatch.context() as patch:
        patch.setattr(*chance.choice([*faults, (Binding, "run", run_and_fail)]))
        yield
