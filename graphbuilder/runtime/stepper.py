"""Runs a batch of sequences a step at a time, on every rank of this process."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from operator import add
from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray

from graphbuilder.core.errors import Error, InputError
from graphbuilder.core.sharding import PADDING_SLACK, SEQUENCE_AXES, ring_count, ring_position
from graphbuilder.core.specs import AttentionSpec, DecoderSpec
from graphbuilder.core.weights import Floats
from graphbuilder.runtime.caches import Caches
from graphbuilder.runtime.devices import HOST, Buffer
from graphbuilder.runtime.engine import Engine
from graphbuilder.runtime.program import Recording
from graphbuilder.runtime.sessions import summary

# Plain lists: a step sweeps the processor's caches, after which each NumPy call costs microseconds.
Lengths = list[int]
Arrays = dict[str, NDArray[Any]]
T = TypeVar("T")
CHUNK = 512


@dataclass(frozen=True)
class _Steady:
    """Each rank's token, past and total inputs as plain memory, the logits, and how long a row may get."""

    inputs: list[list[memoryview]]
    logits: Floats
    room: int


class Stepper:
    """Knows how long each row is, and checks every length on the host, since CUDA kernels do not."""

    def __init__(self, engine: Engine, batch: int, context: int = 0) -> None:
        spec = engine.manifest.spec
        self.engine = engine
        self.past: Lengths = [0] * batch
        self.causal = isinstance(spec, DecoderSpec) or spec.causal
        self.caches = [Caches(engine.manifest, p.rank, p.device, batch, context) for p in engine.programs]
        # What the last step left on each rank.
        self.recordings: list[Recording] = []
        self._bounded = self.causal or (isinstance(spec, AttentionSpec) and spec.rotary is not None)
        self._max_length = spec.max_length
        self._chunk = CHUNK * engine.manifest.options.mesh().size(*SEQUENCE_AXES)
        self._replayable: object = None
        self._steady: _Steady | None = None
        self._broken = False

    @contextmanager
    def feeding(self, lengths: Lengths) -> Iterator[None]:
        """Refuses rows that do not fit, before anything changes. A failure inside spoils the state."""
        if self._broken:
            raise InputError("this state failed in mid-step; start a new one")
        ends = list(map(add, self.past, lengths))
        if self._bounded and max(ends) > self._max_length:
            problem = "the cache is full" if self.causal else "the input is too long"
            raise InputError(
                f"{problem}: row {ends.index(max(ends))} would have {max(ends)} tokens, "
                f"and this build holds {self._max_length} (see --max-length)"
            )
        if self.causal and 0 in ends:
            raise InputError(f"row {ends.index(0)} is empty; a row may be empty only once it has tokens")
        if self.causal:
            self._reserve(max(ends) - max(lengths), max(lengths))
        self._broken = True
        yield
        self._broken = False

    def chunks(self, lengths: Lengths) -> Iterator[tuple[slice, Lengths]]:
        """The columns of each step, and how many of them each row fills."""
        start, longest = 0, max(lengths)
        while start < longest:
            # A short row's padding must not run past the rotary table.
            room = self._max_length + PADDING_SLACK - max(self.past)
            width = min(longest - start, self._chunk, room)
            if len(lengths) > 1 and not self.engine.manifest.batched_chunks:
                width = 1 if any(self.past) else min(longest, room)
            yield slice(start, start + width), [min(max(length - start, 0), width) for length in lengths]
            start += width

    def step(self, arrays: Arrays, lengths: Lengths, seq: int) -> dict[str, Buffer]:
        """The outputs, valid until the next step. One-token steps run again on the same bindings."""
        programs, longest_past = self.engine.programs, max(self.past)
        if self.causal:
            self._reserve(longest_past, seq)
        arrays = {**arrays, **self._index_inputs(lengths, longest_past, seq)}
        if seq == 1 and longest_past and programs[0].captures:
            # A captured graph keeps the value that it was captured with, so that must cover every step.
            arrays["total_length"][0] = self.caches[0].capacity
        key = [array.shape for array in arrays.values()] if seq == 1 and longest_past else None

        def replay(local: int) -> None:
            for name, array in arrays.items():
                self.recordings[local].values[name].write(array)
            self._replay(local)

        def record(local: int) -> Recording:
            program = programs[local]
            buffers = {
                name: Buffer.holding(
                    HOST if name == "total_length" else program.device, array.copy() if key else array
                )
                for name, array in arrays.items()
            }
            return program.run(buffers | self.caches[local].buffers, keep=key is not None)

        if key is not None and key == self._replayable:
            self._on_every_rank(replay)
        else:
            self._forget()
            self.recordings, self._replayable = self._on_every_rank(record), key
        self._steady = self._as_steady() if key and all(lengths) else None
        if self.causal:
            self.past = list(map(add, self.past, lengths))
        return self.recordings[0].values

    def advance(self, tokens: list[int]) -> Floats | None:
        """A decoder's commonest step, by the shortest path: one more token for every row, as last time.

        Gives the logits [batch, vocab] where they lie, or None if `step` is needed. With the processor's
        caches swept by the weights, `step`'s bookkeeping would take a tenth of a small model's time.
        """
        steady, total = self._steady, max(self.past) + 1
        if steady is None or self._broken or total > steady.room or len(tokens) != len(self.past):
            return None
        # Raises if the model is closed.
        _ = self.engine.programs
        self._broken = True
        for ids, past, total_length in steady.inputs:
            total_length[0] = total
            for row, token in enumerate(tokens):
                ids[row], past[row] = token, self.past[row]
        self._on_every_rank(self._replay)
        self.past = [length + 1 for length in self.past]
        self._broken = False
        return steady.logits

    def seed(self, length: int, past: Callable[[int], tuple[NDArray[Any], NDArray[Any]]]) -> None:
        """Puts every row at `length` without running. `past(index)` gives a whole cache's K and V."""
        self._reserve(length, 1)
        self.past = [length] * len(self.past)
        for caches in self.caches:
            member, ring = caches.mesh.index("ring"), caches.mesh.ring
            slots = np.arange(ring_count(length, member, ring))
            positions = ring_position(slots, member, ring) if ring > 1 else slice(length)
            for entry in caches.entries:
                for (name, _), whole in zip(entry.names(), past(entry.index), strict=True):
                    held = caches.buffers[name].read()
                    held[:, :, : len(slots)] = whole[entry.first_head :][: entry.heads, positions]
                    caches.buffers[name].write(held)

    def _reserve(self, past: int, seq: int) -> None:
        for caches in self.caches:
            if caches.reserve(past, seq):
                self._forget()

    def _forget(self) -> None:
        self.recordings, self._replayable, self._steady = [], None, None

    def _replay(self, local: int) -> None:
        self.engine.programs[local].replay(self.recordings[local])

    def _on_every_rank(self, work: Callable[[int], T]) -> list[T]:
        try:
            return self.engine.world.run(work)
        except Error:
            raise
        except Exception as error:  # onnxruntime's errors share no base class
            raise Error(f"onnxruntime failed: {summary(error)}") from None

    def _as_steady(self) -> _Steady | None:
        values = self.recordings[0].values
        if "logit_positions" not in values or values["logits"].device != HOST or self.caches[0].mesh.ring > 1:
            return None
        names = ("input_ids", "past_lengths", "total_length")
        inputs = [
            [recording.values[name].read().reshape(-1).data for name in names]
            for recording in self.recordings
        ]
        return _Steady(inputs, values["logits"].read()[:, 0], min(self.caches[0].capacity, self._max_length))

    def _index_inputs(self, lengths: Lengths, longest_past: int, seq: int) -> Arrays:
        if not self.causal:
            return {"lengths": np.array(lengths, np.int64)}
        if self.engine.manifest.options.cache == "static":
            total = np.array([longest_past + seq], np.int32)
            past, new = np.array([self.past, lengths], np.int64)
            return {"past_lengths": past, "lengths": new, "total_length": total}
        past, new = np.array([self.past, lengths], np.int64)[..., None]
        mask = np.concatenate([np.arange(longest_past) < past, np.arange(seq) < new], axis=1, dtype=np.int64)
        if "position_ids" not in self.engine.programs[0].inputs:
            return {"attention_mask": mask}
        return {"attention_mask": mask, "position_ids": past + np.arange(seq)}
