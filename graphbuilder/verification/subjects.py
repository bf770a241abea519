"""A model under test, reduced to one form: rows of tokens go in, and a vector comes out for each token."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

from graphbuilder.core.sharding import ring_count, ring_position
from graphbuilder.core.specs import AttentionSpec, BlockSpec, DecoderSpec
from graphbuilder.runtime.engine import Engine
from graphbuilder.runtime.states import DecoderState, LayerState
from graphbuilder.runtime.stepper import Stepper

# Token ids [n] for a decoder, and vectors [n, hidden] for a layer.
Row = NDArray[Any]
# A layer's keys and values, each [kv_heads, tokens, head_dim].
Seed = Callable[[int], tuple[NDArray[Any], NDArray[Any]]]
CONTEXT_TOKENS, CONTEXT_PADDING = 11, 3
_MASK_PERIOD = 61


class CannotRunError(Exception):
    """The subject cannot take a trial, through no fault. The message is the reason for skipping."""


@dataclass(frozen=True)
class Piece:
    """Part of what the first row made inside the model: `values` is [len(positions), channels]."""

    rank: int | None
    layer: int | None
    step: str
    positions: NDArray[np.int64]
    first_channel: int
    values: NDArray[Any]


class Run(Protocol):
    def feed(self, rows: Sequence[Row]) -> list[NDArray[Any]]:
        """The outputs of each row's new tokens."""

    def seed(self, length: int, past: Seed) -> None:
        """Starts one row at `length` tokens, with this in its cache."""

    def pieces(self) -> Iterator[Piece]:
        """Whatever can be seen of the inside, for the tokens of the last feed."""


@dataclass(frozen=True)
class Extras:
    """A layer's other inputs. They depend only on position, so they hold however rows are cut or batched."""

    context: NDArray[np.float32] | None = None
    mask_pattern: NDArray[Any] | None = None
    head_mask: NDArray[np.float32] | None = None

    @staticmethod
    def for_spec(spec: AttentionSpec | BlockSpec) -> "Extras":
        random = np.random.default_rng(1)
        context = (
            random.standard_normal((CONTEXT_TOKENS, spec.context_size), np.float32)
            if spec.context_size
            else None
        )
        if isinstance(spec, BlockSpec):
            return Extras(context)
        scores = random.standard_normal((spec.heads, _MASK_PERIOD, _MASK_PERIOD), np.float32)
        # Query 2 sees no key at all.
        scores[:, 2] = -np.inf
        patterns = {
            "boolean": scores > -0.7,
            "additive": np.where(scores > -0.7, scores, -np.inf),
            None: None,
        }
        head_mask = random.uniform(0.2, 1.2, spec.heads).astype(np.float32) if spec.head_mask else None
        return Extras(context, patterns[spec.mask], head_mask)

    def mask(self, start: int, queries: int, keys: int) -> NDArray[Any] | None:
        if self.mask_pattern is None:
            return None
        return self.mask_pattern[
            :, np.arange(start, start + queries)[:, None] % _MASK_PERIOD, np.arange(keys) % _MASK_PERIOD
        ]


class BuildRun:
    """One state of one of our builds, driven through the same calls as a user's."""

    def __init__(self, engine: Engine, extras: Extras, batch: int) -> None:
        self._engine, self._extras, self._spec = engine, extras, engine.manifest.spec
        self._span = range(0)
        self._state: DecoderState | LayerState
        if isinstance(self._spec, DecoderSpec):
            self._state = DecoderState(engine, self._spec)
        elif extras.context is None:
            self._state = LayerState(engine, self._spec, None, None)
        else:
            padded = np.pad(extras.context, ((0, CONTEXT_PADDING), (0, 0)), constant_values=3)
            self._state = LayerState(engine, self._spec, [padded] * batch, [CONTEXT_TOKENS] * batch)
        self._stepper: Stepper = self._state._stepper_for(batch)
        self.probabilities: NDArray[np.float32] | None = None

    def feed(self, rows: Sequence[Row]) -> list[NDArray[Any]]:
        past, lengths = self._stepper.past, [len(row) for row in rows]
        self._span = range(past[0], past[0] + lengths[0])
        if isinstance(self._state, DecoderState):
            outputs = self._state.feed([row.tolist() for row in rows], all_positions=True)
        else:
            seq = max(lengths)
            x = [np.pad(row, ((0, seq - len(row)), (0, 0)), constant_values=3) for row in rows]
            keys = max(past) + seq if self._extras.context is None else CONTEXT_TOKENS + CONTEXT_PADDING
            masks = [self._extras.mask(start, seq, keys) for start in past]
            mask = None if masks[0] is None else np.array(masks)
            result = self._state.feed(
                np.array(x), lengths=lengths, mask=mask, head_mask=self._extras.head_mask
            )
            outputs, self.probabilities = result if isinstance(result, tuple) else (result, None)
        return [output[:length] for output, length in zip(outputs, lengths, strict=True)]

    def seed(self, length: int, past: Seed) -> None:
        self._stepper.seed(length, past)

    def pieces(self) -> Iterator[Piece]:
        yield from self._probed()
        yield from self._cached()
        if self.probabilities is not None:
            keys = None if self._extras.context is None else CONTEXT_TOKENS
            by_key = by_token(self.probabilities[0, :, :, :keys].transpose(2, 1, 0))
            yield Piece(None, 0, "probabilities", np.array(self._span), 0, by_key)

    def _probed(self) -> Iterator[Piece]:
        spec, whole = self._spec, np.arange(len(self._span))
        for program, recording in zip(self._engine.programs, self._stepper.recordings, strict=True):
            values = {probe: recording.values[probe.value].read()[0] for probe in program.probes}
            mine = next((indices for probe, indices in values.items() if probe.step == "tokens"), whole)
            for probe, value in values.items():
                layer = int(probe.scope.split(".")[1]) if probe.scope.startswith("layers.") else 0
                indices, count = mine, len(whole)
                if isinstance(spec, DecoderSpec) and (probe.step, layer) == ("mlp", len(spec.layers) - 1):
                    indices = whole
                elif self._extras.context is not None and probe.step in ("k", "v"):
                    indices, count = np.arange(len(value)), CONTEXT_TOKENS
                if probe.step != "tokens":
                    real = value[indices < count, probe.start : probe.stop]
                    place = None if probe.step == "embedding" else layer
                    positions = self._span.start + indices[indices < count]
                    yield Piece(program.rank, place, probe.step, positions, probe.first_channel, real)

    def _cached(self) -> Iterator[Piece]:
        for caches in self._stepper.caches:
            member, ring = caches.mesh.index("ring"), caches.mesh.ring
            for entry in caches.entries:
                slots = positions = np.arange(CONTEXT_TOKENS)
                if entry.kind == "self":
                    slots = np.arange(
                        *(ring_count(end, member, ring) for end in (self._span.start, self._span.stop))
                    )
                    positions = ring_position(slots, member, ring)
                for step, held in zip(("keys", "values"), caches.read(entry), strict=True):
                    first = entry.first_head * entry.head_dim
                    yield Piece(
                        caches.mesh.rank, entry.index, step, positions, first, by_token(held[0][:, slots])
                    )


def by_token(heads: NDArray[Any]) -> NDArray[Any]:
    """[heads, tokens, head_dim] to [tokens, heads * head_dim]"""
    return heads.swapaxes(0, 1).reshape(heads.shape[1], heads.shape[0] * heads.shape[2])
