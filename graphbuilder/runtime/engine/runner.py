"""Runs forward passes over rows of a batch's cache."""

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import compress
from operator import add
from typing import Any, Protocol
from weakref import WeakKeyDictionary

import numpy as np
from numpy.typing import NDArray

from graphbuilder.core.sharding import PADDING_SLACK, SEQUENCE_AXES, Mesh
from graphbuilder.core.signature import CacheEntry, Role
from graphbuilder.runtime.cache.batch import BatchCache
from graphbuilder.runtime.cache.dense import DenseCache, Snapshot
from graphbuilder.runtime.execution.executor import Executor
from graphbuilder.runtime.execution.step import BoundStep, Inputs

# The most tokens that a row brings to one pass, for each rank that shares them.
CHUNK = 512
# A windowed cache has room for a whole chunk, so where every cache is windowed, chunks are shorter.
_LEAST_WINDOWED_CHUNK = 128
# Reading the weights for one more pass takes about as long as computing this many tokens.
_PASS_TOKENS = 16


@dataclass(frozen=True)
class Chunk:
    """Adjacent rows of a batch, and how many of the `width` columns from `start` on each fills."""

    rows: range
    counts: Sequence[int]
    width: int
    start: int = 0


class PassResults(Protocol):
    """What a forward pass gave."""

    def output(self, role: str) -> NDArray[Any]:
        """A whole result, which the next pass may overwrite."""


class ModelRunner:
    """Makes a pass's inputs from the cache's lengths, runs it, and then advances those lengths."""

    def __init__(self, executor: Executor) -> None:
        self.executor, self._signature = executor, executor.signature
        self.last_step: BoundStep | None = None
        self._takes_mask = Role.ATTENTION_MASK in executor.graph.inputs
        # Steps of one token come in long runs, so each batch keeps its last one, with what that was bound to.
        self._decode_steps: WeakKeyDictionary[BatchCache, tuple[object, BoundStep]] = WeakKeyDictionary()

    def run(self, cache: BatchCache, chunk: Chunk, given: Inputs, shapes: object = None) -> PassResults:
        """Runs a chunk, whose tokens and the like are `given`. `shapes` stands for any other sizes there."""
        rows, width, self.last_step = chunk.rows, chunk.width, None
        past = cache.lengths[rows.start : rows.stop]
        cache.prepare(rows, max(past), width)
        tables = cache.token_values.of_rows(rows, max(past) + width)
        bound, inputs = self._as_declared(
            rows, {**given, **tables, **self._length_inputs(cache, chunk, past)}
        )
        if width > 1 or self._takes_mask or not any(past) or not self.executor.reuses_bindings:
            step = BoundStep(self.executor, cache.buffers(bound), inputs)
        else:
            step = self._decode_step(cache, bound, inputs, (shapes, *map(np.shape, tables.values())))
        idle = self._idle_states(cache, chunk, past)
        if cache.states:
            cache.unsettled.update((row for _, row in idle), compress(rows, chunk.counts))
        try:
            step.run(inputs, [tensor.buffer for kind in cache.kinds for tensor in kind.tensors])
        except BaseException:
            self._decode_steps.pop(cache, None)
            cache.may_hold_nan = True
            raise
        for (kind, row), snapshot in idle.items():
            kind.restore(row, [snapshot], snapshot.positions)
        if self._signature.causal:
            cache.lengths[rows.start : rows.stop] = map(add, past, chunk.counts)
        cache.unsettled.clear()
        self.last_step = step
        return step

    def run_tokens(
        self,
        cache: BatchCache,
        chunk: Chunk,
        ids: Sequence[list[int]],
        positions: Sequence[Any],
        roles: Sequence[Role],
        others: Inputs,
    ) -> NDArray[Any]:
        """Runs a language model, and joins its outputs `roles` at each row's `positions` [rows, wanted].

        `others` are any context or embeddings.
        """
        is_pruned = self.executor.manifest.options.prune_lm_head
        if is_pruned and len(positions[0]) > 1:
            return self._token_by_token(cache, chunk, ids, roles)[np.arange(len(ids))[:, None], positions]
        padded = [row + [0] * (chunk.width - len(row)) for row in ids]
        given: dict[str, Any] = {Role.TOKEN_IDS: padded, Role.LOGIT_POSITIONS: positions, **others}
        if size := self._signature.embedding_size:
            given.setdefault(Role.EMBEDDINGS, np.zeros((len(ids), chunk.width, size), np.float32))
        if self._signature.images:
            given.setdefault(Role.ROTARY_OFFSETS, np.zeros((len(ids), chunk.width, 3), np.int64))
            given.setdefault(Role.LOOKAHEAD, np.zeros((len(ids), chunk.width), np.int64))
        step = self.run(cache, chunk, given, [np.shape(each) for each in others.values()])
        output = step.output(roles[0]) if len(roles) == 1 else np.concatenate([*map(step.output, roles)], 2)
        gives_all = self._takes_mask and not is_pruned
        return output[np.arange(len(ids))[:, None], positions] if gives_all else output

    def _token_by_token(
        self, cache: BatchCache, chunk: Chunk, ids: Sequence[list[int]], roles: Sequence[Role]
    ) -> NDArray[Any]:
        """The outputs at every position of a chunk, from a graph that gives only those of the last."""
        outputs = []
        for column in range(chunk.width):
            tokens = [row[column : column + 1] for row in ids]
            step = Chunk(chunk.rows, list(map(len, tokens)), 1)
            outputs.append(self.run_tokens(cache, step, tokens, [[0]] * len(ids), roles, {}).copy())
        return np.concatenate(outputs, 1)

    def chunks(self, cache: BatchCache, counts: Sequence[int]) -> Iterator[Chunk]:
        """The passes that add `counts` tokens to a batch's rows, each to be run before the next is taken."""
        rows, start, longest = range(len(counts)), 0, max(counts)
        if longest == 1 or not self._signature.causal:
            yield Chunk(rows, counts, longest)
            return
        most = chunk_tokens(self.executor.graph.caches, self.executor.mesh)
        cache.reserve(max(map(add, cache.lengths, counts)) - min(longest, most), min(longest, most))
        while start < longest:
            width = min(longest - start, most, self._widest(max(cache.lengths)))
            filled = [min(max(count - start, 0), width) for count in counts]
            if self._takes_rows_together(cache, rows, width):
                yield Chunk(rows, filled, width, start)
            else:
                yield from (Chunk(rows[i : i + 1], [n], n, start) for i, n in enumerate(filled) if n)
            start += width

    def group_rows(self, cache: BatchCache, counts: Mapping[int, int]) -> Iterator[list[int]]:
        """Deals rows with `counts` new tokens out to passes. A pass pads the rows between its own too."""
        group: list[int] = []
        span, width = range(0), 0
        for row in sorted(counts, key=lambda row: (counts[row], row)):
            count, joined = counts[row], range(min(span.start, row), max(span.stop, row + 1))
            saves_time = len(joined) * count <= len(span) * width + count + _PASS_TOKENS
            if not (group and saves_time and self._fits_one_pass(cache, joined, count)):
                yield from filter(None, [group])
                group, joined = [], range(row, row + 1)
            group.append(row)
            span, width = joined, count
        yield group

    def chunk_of(self, cache: BatchCache, counts: Mapping[int, int]) -> Chunk:
        """The pass for one of those groups."""
        rows, width = range(min(counts), max(counts) + 1), max(counts.values())
        # Idle rows cost a GPU little, and each span of rows would be a captured graph or a copy of its own.
        if width == 1 and not self.executor.device.is_host and cache.has_room(max(cache.lengths), 1):
            rows = range(len(cache.lengths))
        return Chunk(rows, [counts.get(row, 0) for row in rows], width)

    def check_finite(self, values: NDArray[Any]) -> None:
        if (
            self.executor.check_finite
            and values.size
            and not -math.inf < values.min() <= values.max() < math.inf
        ):
            raise self.executor.not_finite()

    def _as_declared(self, rows: range, inputs: dict[str, Any]) -> tuple[range, dict[str, Any]]:
        """A pass's rows of the cache and its inputs, in shapes that the graph takes."""
        return rows, inputs

    def _idle_states(
        self, cache: BatchCache, chunk: Chunk, past: list[int]
    ) -> dict[tuple[DenseCache, int], Snapshot]:
        """The recurrent states of the rows in which padding will pass for a token."""
        if self.executor.batched_chunks or chunk.width > 1:
            return {}
        return {
            (kind, row): kind.snapshot(row, range(held))
            for kind in cache.states
            for row, count, held in zip(chunk.rows, chunk.counts, past, strict=True)
            if held and not count
        }

    def _length_inputs(self, cache: BatchCache, chunk: Chunk, past: list[int]) -> Inputs:
        """The inputs that say where a pass stands in the cache."""
        counts, width = chunk.counts, chunk.width
        if self._signature.causal:
            # Where a kernel needs a token in an idle row, padding passes for one, and is overwritten.
            fills_rows = width == 1 and not self.executor.batched_chunks
            counts = [count or int(fills_rows or not held) for count, held in zip(counts, past, strict=True)]
        if self._takes_mask:
            old, new = np.array([past, counts], np.int64)[..., None]
            mask = np.concatenate([np.arange(max(past)) < old, np.arange(width) < new], axis=1)
            return {Role.ATTENTION_MASK: mask, Role.POSITION_IDS: old + np.arange(width)}
        return {
            Role.LENGTHS: counts,
            Role.PAST_LENGTHS: past,
            Role.TOTAL_LENGTH: [max(past) + width],
            Role.EVICTED: list(map(cache.first_held, chunk.rows)) if cache.evicts else [0],
        }

    def _decode_step(
        self, cache: BatchCache, rows: range, inputs: dict[str, Any], shapes: object
    ) -> BoundStep:
        if self.executor.programs[0].captures:
            # A captured graph keeps the value that it was captured with, so that must cover every step.
            inputs[Role.TOTAL_LENGTH] = [max(cache.layout.capacities, default=1)]
        key, kept = (cache.version, rows, shapes), self._decode_steps.get(cache)
        if kept is None or kept[0] != key:
            step = BoundStep.for_decode(self.executor, cache.buffers(rows), inputs)
            kept = self._decode_steps[cache] = key, step
        return kept[1]

    def _widest(self, past: int) -> int:
        """The most columns after `past` whose padding stays inside the tables of positions."""
        return max(self._signature.max_length + PADDING_SLACK - past - self.executor.mesh.patch + 1, 1)

    def _takes_rows_together(self, cache: BatchCache, rows: range, width: int) -> bool:
        """False if GroupQueryAttention lacks the rows' lengths, and takes the pass for a continuation."""
        if self.executor.batched_chunks or width == 1 or len(rows) == 1:
            return True
        return not (cache.evicts or any(cache.lengths[rows.start : rows.stop]))

    def _fits_one_pass(self, cache: BatchCache, rows: range, width: int) -> bool:
        past = max(cache.lengths[rows.start : rows.stop])
        return (
            len(rows) * width <= self.executor.device.step_tokens
            and width <= self._widest(past)
            and cache.has_room(past, width)
            and self._takes_rows_together(cache, rows, width)
        )


def chunk_tokens(caches: Iterable[CacheEntry], mesh: Mesh) -> int:
    """The most tokens that a row brings to one pass."""
    windows = [cache.window or 0 for cache in caches if cache.kind == "self"]
    per_rank = min(max(*windows, _LEAST_WINDOWED_CHUNK), CHUNK) if windows and all(windows) else CHUNK
    return per_rank * mesh.size(*SEQUENCE_AXES)
