"""A batch in progress on one of our own builds, and what can be seen inside it."""

import sys
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from graphbuilder.core.annotations import Annotations, ProbeTokens, Tap
from graphbuilder.core.sharding import ring_position
from graphbuilder.core.signature import WANTED_TOKENS
from graphbuilder.reference.interface import Array, Past, by_token
from graphbuilder.runtime.cache.dense import CacheTensor, DenseCache
from graphbuilder.runtime.engine.runner import CHUNK
from graphbuilder.runtime.execution.executor import Executor
from graphbuilder.runtime.execution.program import Binding, Program
from graphbuilder.runtime.feeders.base import Feeder
from graphbuilder.runtime.feeders.hidden_states import EncoderFeeder
from graphbuilder.runtime.feeders.logits import TokenFeeder
from graphbuilder.runtime.state import FEEDERS
from graphbuilder.verification.instruments.control_flow import PathCoverage
from graphbuilder.verification.instruments.samples import (
    CONTEXT_LENGTH,
    CONTEXT_PADDING,
    PADDING_VALUE,
    LayerInputs,
)
from graphbuilder.verification.under_test.base import Activation, Tapped


def tapped_values(tap: Tap, binding: Binding) -> Array:
    """A step's result in a pass that has run."""
    values: Array = binding.values[tap.value].read()
    return values if tap.channels is None else values[..., slice(*tap.channels)]


class BuildRun:
    """A batch on a build. `notes` say where each rank's graph shows its steps."""

    def __init__(
        self,
        executor: Executor,
        rows: int,
        notes: Mapping[int, Annotations],
        cache_scales: Mapping[str, Array],
        paths: PathCoverage,
    ) -> None:
        self._cache_scales, self._paths = cache_scales, paths
        self._executor, self._notes, self._inputs = executor, notes, LayerInputs(executor.signature)
        sizes, causal = executor.fixed_sizes, executor.signature.causal
        self._is_pruned = executor.manifest.options.prune_lm_head
        sizes = {**sizes, WANTED_TOKENS: 1} if self._is_pruned else sizes
        self.widest = (
            min(sizes.get(axis, CHUNK) for axis in ("seq", WANTED_TOKENS)) if causal else sys.maxsize
        )
        self._feeder = self._new_feeder(rows)
        self._cache = self._feeder.new_cache()
        self._cache.layout = self._cache.layout._replace(rows=rows)
        # The positions of the first row's last feed.
        self._fed = range(0)
        self._probabilities: Array | None = None

    def feed(self, rows: Sequence[Array], token_types: Sequence[Array] | None = None) -> list[Array]:
        past, lengths = list(self._cache.lengths), [len(row) for row in rows]
        self._fed = range(past[0], past[0] + lengths[0])
        values = self._inputs.token_inputs(
            [(start, start + n) for start, n in zip(past, lengths, strict=True)]
        )
        result: Any
        if isinstance(self._feeder, TokenFeeder):
            ids = [row.tolist() for row in rows]
            result = self._feeder.feed(self._cache, ids, all_positions=not self._is_pruned, **values)
            result = result[:, None] if self._is_pruned else result
        elif isinstance(self._feeder, EncoderFeeder):
            types = [each.tolist() for each in token_types or map(self._inputs.token_types, lengths)]
            states, logits = self._feeder.encode(self._cache, [row.tolist() for row in rows], types, values)
            result = np.concatenate([states, logits], axis=2)
        else:
            seq = max(lengths)
            x = np.array(
                [np.pad(row, ((0, seq - len(row)), (0, 0)), constant_values=PADDING_VALUE) for row in rows]
            )
            keys = max(past) + seq if self._inputs.context is None else CONTEXT_LENGTH + CONTEXT_PADDING
            masks = [self._inputs.mask(start, seq, keys) for start in past]
            mask = None if masks[0] is None else np.array(masks)
            result = self._feeder.feed(
                self._cache, x, lengths=lengths, mask=mask, head_mask=self._inputs.head_mask, **values
            )
        for program, binding in self._last_step():
            # A ring's loop does not run in a step of one token.
            names = binding.values.keys() & self._paths.output_names(program.rank)
            self._paths.record(program.rank, {name: binding.values[name].read() for name in names})
        outputs, self._probabilities = result if isinstance(result, tuple) else (result, None)
        return [output[:length] for output, length in zip(outputs, lengths, strict=True)]

    def outputs_by_rank(self) -> list[dict[str, Array]]:
        """The last step's results by name, as each rank of this process has them."""
        assert self._feeder.runner.last_step is not None
        return self._feeder.runner.last_step.outputs_by_rank()

    def fill_cache(self, length: int, past: Past) -> None:
        self._cache.prepare(range(1), length, 1)
        self._cache.lengths[0] = length
        values = self._inputs.token_inputs([(0, length)])
        self._cache.token_values.write(0, 0, {name: rows[0] for name, rows in values.items()})
        for kind in self._cache.kinds:
            kind.skip_to(0, length)
            for tensor in kind.tensors:
                slots, positions = self._held(kind, tensor, range(length))
                entry, held = tensor.entry, tensor.buffer.read()
                own = past(entry.index)[tensor.part][entry.first_head :][: entry.heads]
                own = own if len(slots) == length else own[:, positions]
                if entry.dtype == "int8":
                    own = np.rint(own / self._scales(tensor)).clip(-128, 127)
                held[0, :, : len(slots)] = own
                if not tensor.buffer.device.is_host:
                    tensor.buffer.write(held)

    def activations(self) -> Iterator[Activation | Tapped]:
        yield from self._probed()
        yield from self._cached()
        if self._probabilities is not None:
            keys = None if self._inputs.context is None else CONTEXT_LENGTH
            by_key = by_token(self._probabilities[0, :, :, :keys].transpose(2, 1, 0))
            yield Activation(None, 0, "probabilities", np.array(self._fed), 0, by_key)

    def _new_feeder(self, rows: int) -> Feeder:
        return FEEDERS[self._executor.signature.task](self._executor, **self._inputs.context_for(rows))

    def _last_step(self) -> Iterator[tuple[Program, Binding]]:
        step = self._feeder.runner.last_step
        assert step is not None
        return zip(self._executor.programs, step.bindings, strict=True)

    def _probed(self) -> Iterator[Activation | Tapped]:
        for program, binding in self._last_step():
            notes = self._notes.get(program.rank, Annotations())
            values = {
                probe: binding.values[probe.value].read()[0]
                for probe in notes.probes
                if probe.value in binding.values
            }
            own_tokens = next((indices for probe, indices in values.items() if probe.step == "tokens"), None)
            for probe, value in ((probe, value) for probe, value in values.items() if probe.step != "tokens"):
                by_position = value.swapaxes(0, 1) if value.ndim == 3 else value
                positions, real = self._real_tokens(probe.tokens, by_position, own_tokens)
                layer, channels = (
                    None if probe.step == "embedding" else probe.layer,
                    slice(probe.start, probe.stop),
                )
                yield Activation(
                    program.rank, layer, probe.step, positions, probe.first_channel, real[:, channels]
                )
            for order, tap in (
                (order, tap) for order, tap in enumerate(notes.taps) if tap.value in binding.values
            ):
                value = np.array(tapped_values(tap, binding))
                if tap.token_axis is None:
                    yield Tapped(program.rank, order, tap, value[0] if tap.has_batch else value)
                else:
                    by_position = np.moveaxis(
                        value[0] if tap.has_batch else value, tap.token_axis - tap.has_batch, 0
                    )
                    positions, real = self._real_tokens(tap.tokens, by_position, own_tokens)
                    yield Tapped(program.rank, order, tap, real, positions)

    def _real_tokens(
        self, tokens: ProbeTokens, values: Array, own_tokens: Array | None
    ) -> tuple[Array, Array]:
        """The positions and the values of the tokens that are no padding.

        `own_tokens` are a rank's, in the step.
        """
        indices = own_tokens if tokens == "rank" and own_tokens is not None else np.arange(len(values))
        real = indices < (CONTEXT_LENGTH if tokens == "context" else len(self._fed))
        return self._fed.start + indices[real], values[real]

    def _cached(self) -> Iterator[Activation]:
        for kind in (kind for kind in self._cache.kinds if not kind.is_state and kind.pool != "index"):
            for tensor in kind.tensors:
                entry, (slots, positions) = tensor.entry, self._held(kind, tensor, self._fed)
                held = tensor.buffer.read()[0][:, slots]
                held = by_token(held * self._scales(tensor) if entry.dtype == "int8" else held)
                step, first_channel = ("keys", "values")[tensor.part], entry.first_head * tensor.width
                yield Activation(tensor.program.rank, entry.index, step, positions, first_channel, held)

    def _held(self, kind: DenseCache, tensor: CacheTensor, wanted: range) -> tuple[Array, Array]:
        """The slots of a tensor that hold any of the first row's `wanted` positions, and which those are."""
        if tensor.entry.kind == "cross":
            return np.arange(CONTEXT_LENGTH), np.arange(CONTEXT_LENGTH)
        slots = np.array(kind.slots(tensor, 0, wanted.start, wanted.stop), np.int64)
        return slots, ring_position(slots, tensor.ring_member, self._executor.mesh.ring) + kind.evicted[0]

    def _scales(self, tensor: CacheTensor) -> Array:
        return self._cache_scales[tensor.entry.scale_names()[tensor.part]]
