"""Decides which sequences run in each step, and how many tokens each brings.

Its decisions depend only on its calls, so every rank of an MPI job has a scheduler and all stay in step.
"""

import math
from collections import deque
from collections.abc import Iterable
from dataclasses import dataclass, replace
from functools import partial
from typing import Generic, TypeVar

from graphbuilder.runtime.cache.pool import CachePool
from graphbuilder.runtime.engine.runner import chunk_tokens
from graphbuilder.runtime.engine.sequence import Output, Sequence
from graphbuilder.runtime.execution.executor import Executor

# Of two prompts whose next so many tokens are the same too, one waits to take them from the prefix cache.
SHARED_TOKENS = 64
# A chat template may end a prompt otherwise than it will once that is history. So where a recurrent state is
# kept for later prompts, these last tokens run in a step of their own.
_PROMPT_END_TOKENS = 12
S = TypeVar("S", bound=Sequence)


@dataclass(frozen=True)
class SchedulerConfig:
    """The limits of an engine. The defaults suit one caller who waits for all of the results."""

    max_sequences: int = 256
    cache_bytes: float = math.inf
    # How many prefixes are kept for later sequences.
    prefixes: int = 0
    # The prompt tokens of one step: when no sequence is decoding, and when some are.
    prefill_tokens: float = math.inf
    prefill_tokens_beside_decode: float = math.inf
    # A sequence that has ended keeps its cache, to hand it on.
    keeps_caches: bool = False


class Scheduler(Generic[S]):
    """Admits requests' sequences in turn while they fit, and preempts the latest when memory runs out."""

    def __init__(self, executor: Executor, config: SchedulerConfig) -> None:
        # A decoder's cache depends on its encoder's input too, so tokens that are the same can share nothing.
        config = replace(config, prefixes=0) if executor.signature.is_conditioned else config
        self._config, self._has_cache = config, executor.signature.causal
        # A sequence without a cache runs whole.
        self._chunk = chunk_tokens(executor.graph.caches, executor.mesh) if self._has_cache else 0
        self._new_pool = partial(
            CachePool,
            executor,
            config.cache_bytes,
            most_rows=config.max_sequences,
            prefixes=config.prefixes,
            chunk=self._chunk,
        )
        self.pool = self._new_pool()
        self._stops_short = self.pool.has_state and bool(config.keeps_caches or config.prefixes)
        self.waiting: dict[int, deque[S]] = {}
        self.preempted: deque[S] = deque()
        # In the order of their admission.
        self.running: list[S] = []
        self._steps = self.preemptions = 0

    @property
    def has_unfinished(self) -> bool:
        return bool(self.running or self.preempted or self.waiting)

    def add(self, request_id: int, sequences: Iterable[S]) -> None:
        # Sequences of like length then lie side by side, and can share a step without much padding.
        if queue := deque(sorted(sequences, key=lambda sequence: -len(sequence.tokens))):
            self.waiting[request_id] = queue
        for sequence in queue:
            sequence.request_id = request_id

    def abort(self, request_id: int) -> None:
        self.waiting.pop(request_id, None)
        self.preempted = deque(each for each in self.preempted if each.request_id != request_id)
        for sequence in [each for each in self.running if each.request_id == request_id]:
            self._retire(sequence)

    def reset(self) -> list[S]:
        """Drops every cache, after a failure between passes, and returns the sequences that this ends."""
        ended, self.running, self.pool = self.running, [], self._new_pool()
        if not ended:
            # The failure came from admitting a sequence, and would come again.
            ended = [*self.preempted, *(each for queue in self.waiting.values() for each in queue)]
            self.waiting, self.preempted = {}, deque()
        for sequence in ended:
            sequence.cache = None
        return ended

    def schedule(self) -> dict[S, int]:
        """The next step's sequences, each with the number of its tokens to run."""
        self._admit()
        self.pool.tidy()
        self._steps += 1
        batch = {each: 1 + len(each.draft) for each in self.running if each.is_decoding}
        if len(batch) < len(self.running):
            batch |= self._prefill_chunks([each for each in self.running if each not in batch], bool(batch))
        for sequence in list(self.running):
            while sequence in batch and sequence.cache:
                if self.pool.reserve(sequence.cache, batch[sequence], sequence.remaining):
                    break
                batch.pop(self._preempt_latest(), None)
        if self.pool.has_state:
            self._checkpoint(batch)
        return batch

    def postprocess(self, batch: dict[S, int], outputs: Iterable[Output]) -> None:
        """Retires the sequences that have ended, and shares the prompts' new tokens."""
        ended = {(output.request_id, output.index) for output in outputs if output.result is not None}
        for sequence, count in batch.items():
            if (sequence.request_id, sequence.index) in ended:
                self._retire(sequence)
            elif count > 1 and not sequence.draft:
                self._save_prefix(sequence)

    def _admit(self) -> None:
        while (self.preempted or self.waiting) and len(self.running) < self._config.max_sequences:
            queue = self.preempted or next(iter(self.waiting.values()))
            sequence = queue[0]
            if self._has_cache and not sequence.cache:
                sequence.cache = self.pool.allocate(len(sequence.tokens), sequence.remaining)
                if not sequence.cache:
                    return
            self.running.append(queue.popleft())
            # The request goes to the back, so that one with many sequences holds up no other.
            if queue is not self.preempted and self.waiting.pop(sequence.request_id):
                self.waiting[sequence.request_id] = queue

    def _prefill_chunks(self, prefilling: list[S], beside_decode: bool) -> dict[S, int]:
        config, chunks, starts = self._config, {}, set[bytes]()
        budget = config.prefill_tokens_beside_decode if beside_decode else config.prefill_tokens
        # Shortest first and oldest first take turns: a long prompt neither holds up others nor starves.
        if self._steps % 2:
            prefilling.sort(key=lambda sequence: sequence.uncomputed)
        for sequence in prefilling:
            if budget <= 0:
                break
            if sequence.cache and config.prefixes:
                hashes = sequence.block_hashes
                sequence.cached_tokens += self.pool.restore_prefix(sequence.cache, hashes, sequence.reusable)
                start = hashes.up_to(min(sequence.computed + SHARED_TOKENS, len(sequence.tokens)))
                if sequence.uncomputed > SHARED_TOKENS and start in starts:
                    continue
                starts.add(start)
            sequence.draft = []
            chunks[sequence] = int(min(sequence.uncomputed, self._chunk, budget)) or sequence.uncomputed
            if self._stops_short and chunks[sequence] == sequence.uncomputed > 2 * _PROMPT_END_TOKENS:
                chunks[sequence] -= _PROMPT_END_TOKENS
            chunks[sequence] = sequence.whole_chunk(chunks[sequence])
            budget -= chunks[sequence]
        return chunks

    def _checkpoint(self, batch: dict[S, int]) -> None:
        """Keeps recurrent states from before drafts, and before prompts that the next may depart from."""
        for sequence, count in batch.items():
            assert sequence.cache is not None
            if sequence.draft:
                if not self.pool.checkpoint(sequence.cache, lasting=False):
                    sequence.draft, batch[sequence] = [], 1
            elif count > 1 and self._config.keeps_caches:
                self.pool.checkpoint(sequence.cache, lasting=True)

    def _preempt_latest(self) -> S:
        """Frees the cache of the sequence that was admitted last. It computes its tokens again later."""
        sequence = self.running.pop()
        self._free(sequence)
        self.preempted.appendleft(sequence)
        self.preemptions += 1
        return sequence

    def _retire(self, sequence: S) -> None:
        self.running.remove(sequence)
        if not self._config.keeps_caches:
            self._save_prefix(sequence)
            self._free(sequence)

    def _save_prefix(self, sequence: S) -> None:
        if sequence.cache and self._config.prefixes:
            self.pool.save_prefix(sequence.cache, sequence.block_hashes)

    def _free(self, sequence: S) -> None:
        if sequence.cache:
            self.pool.free(sequence.cache)
        sequence.cache = None
