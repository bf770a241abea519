"""Rows in progress.

How long each is, their caches on every rank of this process, and the steps that extend them.
"""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from operator import add
from typing import Any

import numpy as np
from numpy.typing import NDArray

from graphbuilder.core.errors import InputError, NumericError
from graphbuilder.core.sharding import PADDING_SLACK, SEQUENCE_AXES, Mesh, ring_count, tokens_per_rank
from graphbuilder.core.signature import REWIND_TOKENS, CacheEntry, Role
from graphbuilder.runtime.caches import Caches
from graphbuilder.runtime.engine import Engine
from graphbuilder.runtime.execution.buffers import Buffer
from graphbuilder.runtime.execution.devices import HOST
from graphbuilder.runtime.ranks.joining import together
from graphbuilder.runtime.step import BoundStep, Inputs
from graphbuilder.runtime.windows import Windows

# The tokens of one step, for each rank that shares them.
CHUNK = 512
# A windowed cache has room for a whole step, so where every cache is windowed, steps are shorter.
_LEAST_WINDOWED_CHUNK = 128
_SPARE_SLOTS, _MOST_EXPECTED = 64, 1024
_SAME_FOR_ALL_ROWS = (Role.HEAD_MASK,)


class Batch:
    """`lengths` and `windows` say what the caches hold, so putting them back undoes a feed.

    Every length is checked here on the host, since CUDA kernels do not check them.
    """

    def __init__(self, engine: Engine, rows: int, context_length: int = 0) -> None:
        self.engine, self.lengths, self.capacity = engine, [0] * rows, 0
        self.caches = [Caches(engine.manifest, program, rows, context_length) for program in engine.programs]
        self.last_step: BoundStep | None = None
        self._signature, self._mesh = engine.manifest.signature, engine.manifest.options.mesh()
        self.windows = Windows.of(engine.manifest, rows)
        # Each rank's windowed buffers from before the current feed, once that has replaced them.
        self._before_eviction: list[dict[str, Buffer]] = []
        entries = [cache for rank in engine.manifest.ranks for cache in rank.caches]
        self._context_length, self._chunk = context_length, _chunk_tokens(entries, self._mesh)
        # The shapes for which `last_step` can run again.
        self._reusable_for: object = None
        self._unused_slots_are_finite = True
        self._expected = 0

    @staticmethod
    def of_rows(sources: Sequence[tuple["Batch", int]], lengths: Sequence[int] = ()) -> "Batch":
        """A new batch with a copy of each of these rows, or of `lengths` of them.

        So rows fork, join and leave.
        """
        first = sources[0][0]
        batch = Batch(first.engine, len(sources), max(source._context_length for source, _ in sources))
        batch.lengths = list(lengths) or [source.lengths[row] for source, row in sources]
        batch.windows = replace(
            batch.windows, evicted=[source.windows.evicted[row] for source, row in sources]
        )
        batch.reserve(max(batch.lengths), 1)
        batch.slide_windows(1, evict=False)
        for local, caches in enumerate(batch.caches):
            caches.copy_rows([(source.caches[local], row) for source, row in sources])
        batch._unused_slots_are_finite = all(source._unused_slots_are_finite for source, _ in sources)
        return batch

    def rewind(self, lengths: Sequence[int]) -> None:
        self.windows = replace(self.windows, evicted=self.windows.after_rewinding(lengths))
        self.lengths = list(lengths)
        self._unused_slots_are_finite &= self.engine.check_finite

    def expect(self, tokens: int) -> None:
        """So many more will follow. Where spare slots cost no time, the caches then grow less often."""
        if all(
            lowering.chosen == "group_query"
            for rank in self.engine.manifest.ranks
            for lowering in rank.lowerings
        ):
            self._expected = min(tokens, _MOST_EXPECTED)

    def check_room(self, counts: Sequence[int]) -> None:
        """Refuses rows that cannot take so many more tokens."""
        signature, ends = self._signature, list(map(add, self.lengths, counts))
        if max(ends) > signature.max_length and not signature.any_length:
            problem = "the cache is full" if signature.causal else "the input is too long"
            raise InputError(
                f"{problem}: row {ends.index(max(ends))} would have {max(ends)} tokens, "
                f"and this build holds {signature.max_length} (see --max-length)"
            )
        if signature.causal and 0 in ends:
            raise InputError(f"row {ends.index(0)} is empty; a row may be empty only once it has tokens")

    @contextmanager
    def all_or_nothing(self) -> Iterator[None]:
        """If anything inside fails, the rows are as they were."""
        lengths, windows, self._before_eviction = self.lengths, self.windows, []
        try:
            yield
        except BaseException:
            self.lengths, self.windows = lengths, windows
            self._reusable_for, self._unused_slots_are_finite = None, False
            for caches, buffers in zip(self.caches, self._before_eviction, strict=False):
                caches.buffers |= buffers
            raise
        finally:
            self._before_eviction = []

    def chunks(self, counts: Sequence[int]) -> Iterator[tuple[int, int, Sequence[int]]]:
        """The first column and the width of each step, and how many of its columns each row fills."""
        start, longest = 0, max(counts)
        if longest == 1 or not self._signature.causal:
            yield 0, longest, counts
            return
        self.reserve(max(map(add, self.lengths, counts)) - longest, longest)
        while start < longest:
            # A short row's padding, and a rank's under --patch, must not run past a table of positions.
            room = max(
                self._signature.max_length + PADDING_SLACK - max(self.lengths) - self._mesh.patch + 1, 1
            )
            width = min(longest - start, room, self._chunk)
            filled = [min(max(count - start, 0), width) for count in counts]
            if self._takes_all_rows(width):
                yield start, width, filled
            else:
                for row in np.flatnonzero(filled).tolist():
                    yield start, filled[row], [count * (other == row) for other, count in enumerate(filled)]
            start += width

    def step(self, given: Inputs, counts: Sequence[int], width: int, shapes: object = None) -> BoundStep:
        """Runs `width` columns, of which each row fills `counts`.

        `shapes` stands for any other sizes in `given`.
        """
        if not self._unused_slots_are_finite:
            for caches in self.caches:
                caches.clear_after(self.lengths, "self")
                caches.clear_after(self.windows.held(self.lengths), "window")
            self._unused_slots_are_finite = True
        past, fed, row = self.lengths, counts, None
        if not self._takes_all_rows(width):
            row = list(counts).index(width)
            past, fed = [past[row]], [width]
            given = {role: x if role in _SAME_FOR_ALL_ROWS else x[row : row + 1] for role, x in given.items()}
        elif width == 1 and not self.engine.batched_chunks:
            # An idle row's padding passes for a token, which its next step writes over.
            fed = [1] * len(counts)
        longest = max(past)
        self.reserve(longest, width)
        self.slide_windows(width)
        evicted = self.windows.evicted if row is None else [self.windows.evicted[row]]
        inputs = {
            **given,
            Role.LENGTHS: fed,
            Role.PAST_LENGTHS: past,
            Role.EVICTED: evicted,
            Role.TOTAL_LENGTH: [longest + width],
        }
        # Steps of one token come in long runs, so they keep their buffers.
        reusable_for = ("decode", shapes) if width == 1 and longest else None
        if Role.ATTENTION_MASK in self.engine.manifest.inputs:
            inputs |= _growing_inputs(past, fed, width)
            reusable_for = None
        elif reusable_for and self.engine.programs[0].captures:
            # A captured graph keeps the value that it was captured with, so that must cover every step.
            inputs[Role.TOTAL_LENGTH] = [self.capacity]

        if self.last_step is None or reusable_for is None or reusable_for != self._reusable_for:
            self.last_step = None
            if reusable_for:
                self.last_step = BoundStep.for_decode(self.engine, self.caches, inputs)
            else:
                self.last_step = BoundStep(self.engine, self.caches, inputs, row=row)
            self._reusable_for = reusable_for
        self.last_step.run(inputs)
        if self._signature.causal:
            self.lengths = list(map(add, self.lengths, counts))
        return self.last_step

    def reserve(self, past: int, width: int) -> None:
        """Makes room for `width` tokens, padding included, after `past`. Every rank has the same capacity."""
        needed = self._slots_needed(past, width)
        if needed <= self.capacity or not self._signature.causal:
            return
        # A long row stays whole even if the ones that are fed now are short.
        needed = max(needed, self._ring_slots(max(self.lengths)))
        capacity = self._with_room_to_spare(needed, self._expected)
        capacity = max(needed, min(capacity, self._signature.max_length + PADDING_SLACK))
        # Until every cache has the new size, none counts as having any: a failure makes the next step try
        # again.
        self.capacity, self.last_step = 0, None

        def resize() -> None:
            for caches in self.caches:
                caches.resize(capacity)

        together(self.engine.world, "growing the cache", resize)
        self.capacity = capacity

    def slide_windows(self, width: int, *, evict: bool = True) -> None:
        """The same for the windowed caches, which drop what they can when they are full."""
        windows = self.windows
        if not windows.size or self._slots_needed(max(windows.held(self.lengths)), width) <= windows.capacity:
            return
        dropped = windows.evictable(self.lengths) if evict else [0] * len(self.lengths)
        windows = replace(windows, evicted=list(map(add, windows.evicted, dropped)))
        needed = self._slots_needed(max(windows.held(self.lengths)), width)
        windows, self.last_step = replace(windows, capacity=self._with_room_to_spare(needed)), None
        self._before_eviction = self._before_eviction or [
            caches.buffers_of("window") for caches in self.caches
        ]

        def resize() -> None:
            for caches in self.caches:
                caches.resize(windows.capacity, "window", dropped)

        together(self.engine.world, "sliding the cache's window", resize)
        self.windows = windows

    def check_finite(self, values: NDArray[Any]) -> None:
        if (
            self.engine.check_finite
            and values.size
            and not -math.inf < values.min() <= values.max() < math.inf
        ):
            raise self.not_finite()

    def not_finite(self) -> NumericError:
        half = self.engine.manifest.options.dtype == "fp16"
        hint = (
            "its activations may overflow fp16, so try --dtype bf16 or fp32" if half else "run `verify` on it"
        )
        return NumericError(f"the model produced NaN or infinity; {hint}")

    def _slots_needed(self, past: int, width: int) -> int:
        if self._mesh.ring == 1:
            return past + width
        return self._ring_slots(past) + tokens_per_rank(width, self._mesh) * self._mesh.ulysses

    def _takes_all_rows(self, width: int) -> bool:
        """Otherwise rows go one at a time.

        To the kernel, a step with a windowed cache is never a first one.
        """
        if self.engine.batched_chunks or width == 1 or len(self.lengths) == 1:
            return True
        return not (any(self.lengths) or self.windows.size)

    def _with_room_to_spare(self, needed: int, expected: int = 0) -> int:
        """On the CPU some kernels read the spare slots too. On a GPU, few sizes mean few captured graphs."""
        if self.engine.programs[0].device == HOST:
            return needed + max(_spare_slots(needed), expected)
        return 1 << (needed + max(_SPARE_SLOTS, expected) - 1).bit_length()

    def _ring_slots(self, length: int) -> int:
        """The most of so many tokens that any one rank holds."""
        return max(ring_count(length, member, self._mesh.ring) for member in {0, self._mesh.ring - 1})


def most_window_slots(caches: Sequence[CacheEntry], mesh: Mesh) -> int:
    """The most slots that a row of a windowed cache takes on a CPU, over all ranks of a ring."""
    window = max((cache.window or 0 for cache in caches), default=0)
    needed = -(-(window + REWIND_TOKENS + 2 * mesh.ring + _chunk_tokens(caches, mesh)) // mesh.ring)
    return mesh.ring * (needed + _spare_slots(needed))


def _chunk_tokens(caches: Sequence[CacheEntry], mesh: Mesh) -> int:
    """The most tokens that a row brings to one step."""
    windows = [cache.window or 0 for cache in caches if cache.kind == "self"]
    per_rank = min(max(*windows, _LEAST_WINDOWED_CHUNK), CHUNK) if windows and all(windows) else CHUNK
    return per_rank * mesh.size(*SEQUENCE_AXES)


def _spare_slots(needed: int) -> int:
    return _SPARE_SLOTS + needed // 16


def _growing_inputs(lengths: Sequence[int], counts: Sequence[int], width: int) -> Inputs:
    past, new = np.array([lengths, counts], np.int64)[..., None]
    mask = np.concatenate([np.arange(past.max()) < past, np.arange(width) < new], axis=1)
    return {Role.ATTENTION_MASK: mask, Role.POSITION_IDS: past + np.arange(width)}
