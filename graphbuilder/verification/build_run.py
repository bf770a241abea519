"""A batch in progress on one of our own builds, and what can be seen inside it."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from graphbuilder.core.annotations import Probe
from graphbuilder.core.signature import CacheEntry
from graphbuilder.reference.interface import Array, Past, by_token
from graphbuilder.runtime.encoder_rows import EncoderRows
from graphbuilder.runtime.engine import Engine
from graphbuilder.runtime.execution.program import Binding, Program
from graphbuilder.runtime.token_rows import TokenRows
from graphbuilder.runtime.vector_rows import VectorRows
from graphbuilder.verification.control_flow import PathCoverage
from graphbuilder.verification.samples import CONTEXT_LENGTH, CONTEXT_PADDING, LayerInputs
from graphbuilder.verification.under_test import Activation

# Padding is not zero, so that it shows if it leaks.
_PADDING_VALUE = 3


class BuildRun:
    def __init__(
        self,
        engine: Engine,
        rows: int,
        probes: Mapping[int, Sequence[Probe]],
        cache_scales: Mapping[str, Array],
        paths: PathCoverage,
    ) -> None:
        self._cache_scales, self._paths = cache_scales, paths
        self._engine, self._probes, self._inputs = engine, probes, LayerInputs(engine.manifest.signature)
        self._rows: TokenRows | EncoderRows | VectorRows
        if engine.manifest.signature.vocab_size:
            self._rows = TokenRows(engine)
        elif engine.manifest.signature.encoding:
            self._rows = EncoderRows(engine)
        elif (context := self._inputs.context) is None:
            self._rows = VectorRows(engine, None, None)
        else:
            padded = np.pad(context, ((0, CONTEXT_PADDING), (0, 0)), constant_values=_PADDING_VALUE)
            self._rows = VectorRows(engine, [padded] * rows, [CONTEXT_LENGTH] * rows)
        self._batch = self._rows.batch_of(rows)
        # The positions of the first row's last feed.
        self._fed = range(0)
        self._probabilities: Array | None = None

    def feed(self, rows: Sequence[Array], token_types: Sequence[Array] | None = None) -> list[Array]:
        past, lengths = self._batch.lengths, [len(row) for row in rows]
        self._fed = range(past[0], past[0] + lengths[0])
        result: Any
        if isinstance(self._rows, TokenRows):
            result = self._rows.feed([row.tolist() for row in rows], all_positions=True)
        elif isinstance(self._rows, EncoderRows):
            types = [each.tolist() for each in token_types or map(self._inputs.token_types, lengths)]
            states, logits = self._rows.run([row.tolist() for row in rows], types)
            result = np.concatenate([states, logits[:, None].repeat(max(lengths), axis=1)], axis=2)
        else:
            seq = max(lengths)
            x = np.array(
                [np.pad(row, ((0, seq - len(row)), (0, 0)), constant_values=_PADDING_VALUE) for row in rows]
            )
            keys = max(past) + seq if self._inputs.context is None else CONTEXT_LENGTH + CONTEXT_PADDING
            masks = [self._inputs.mask(start, seq, keys) for start in past]
            mask = None if masks[0] is None else np.array(masks)
            result = self._rows.feed(x, lengths=lengths, mask=mask, head_mask=self._inputs.head_mask)
        for program, binding in self._last_step():
            # A ring's loop does not run in a step of one token.
            names = binding.values.keys() & self._paths.output_names(program.rank)
            self._paths.record(program.rank, {name: binding.values[name].read() for name in names})
        outputs, self._probabilities = result if isinstance(result, tuple) else (result, None)
        return [output[:length] for output, length in zip(outputs, lengths, strict=True)]

    def outputs_by_rank(self) -> dict[int, dict[str, Array]]:
        """The last step's results by name, as each rank of this process has them."""
        names = self._engine.manifest.outputs.values()
        return {
            program.rank: {name: np.array(binding.values[name].read(), np.float64) for name in names}
            for program, binding in self._last_step()
        }

    def fill_cache(self, length: int, past: Past) -> None:
        self._batch.reserve(length, 1)
        self._batch.lengths = [length]
        self._batch.slide_windows(1)
        for caches in self._batch.caches:
            for entry in caches.entries:
                slots, positions = caches.slots(0, length, self._evicted(entry))
                for (name, _), scales, whole in zip(
                    entry.names(), entry.scale_names(), past(entry.index), strict=False
                ):
                    own = whole[entry.first_head :][: entry.heads]
                    if entry.dtype == "int8":
                        own = np.rint(own / self._cache_scales[scales]).clip(-128, 127)
                    with caches.editing(name) as held:
                        held[0, :, : len(slots)] = own if len(slots) == length else own[:, positions]

    def activations(self) -> Iterator[Activation]:
        yield from self._probed()
        yield from self._cached()
        if self._probabilities is not None:
            keys = None if self._inputs.context is None else CONTEXT_LENGTH
            by_key = by_token(self._probabilities[0, :, :, :keys].transpose(2, 1, 0))
            yield Activation(None, 0, "probabilities", np.array(self._fed), 0, by_key)

    def _last_step(self) -> Iterator[tuple[Program, Binding]]:
        assert self._batch.last_step is not None
        return zip(self._engine.programs, self._batch.last_step.bindings, strict=True)

    def _probed(self) -> Iterator[Activation]:
        for program, binding in self._last_step():
            probes = [probe for probe in self._probes.get(program.rank, ()) if probe.value in binding.values]
            values = {probe: binding.values[probe.value].read()[0] for probe in probes}
            own_tokens = next((indices for probe, indices in values.items() if probe.step == "tokens"), None)
            for probe, value in values.items():
                if probe.step == "tokens":
                    continue
                indices = (
                    own_tokens if probe.tokens == "rank" and own_tokens is not None else np.arange(len(value))
                )
                real = indices < (CONTEXT_LENGTH if probe.tokens == "context" else len(self._fed))
                layer, positions = (
                    None if probe.step == "embedding" else probe.layer,
                    self._fed.start + indices[real],
                )
                yield Activation(
                    program.rank,
                    layer,
                    probe.step,
                    positions,
                    probe.first_channel,
                    value[real, probe.start : probe.stop],
                )

    def _evicted(self, entry: CacheEntry) -> int:
        return self._batch.windows.evicted[0] if entry.window else 0

    def _cached(self) -> Iterator[Activation]:
        for caches in self._batch.caches:
            for entry in caches.entries:
                whole_context = (np.arange(CONTEXT_LENGTH),) * 2
                slots, positions = (
                    caches.slots(self._fed.start, self._fed.stop, self._evicted(entry))
                    if entry.kind == "self"
                    else whole_context
                )
                for step, (name, _), scales in zip(
                    ("keys", "values"), entry.names(), entry.scale_names(), strict=False
                ):
                    held = caches.buffers[name].read()[0][:, slots]
                    held = by_token(held * self._cache_scales[scales] if entry.dtype == "int8" else held)
                    yield Activation(
                        caches.mesh.rank,
                        entry.index,
                        step,
                        positions,
                        entry.first_head * held.shape[1] // entry.heads,
                        held,
                    )
