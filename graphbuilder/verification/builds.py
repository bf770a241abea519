"""One of our own builds as a subject, driven through the same calls as a user's."""

import json
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import onnx

from graphbuilder.core.annotations import METADATA_KEY, Annotations, Placement, Probe
from graphbuilder.core.errors import DamageError
from graphbuilder.core.signature import CacheEntry
from graphbuilder.core.source import read_text_files
from graphbuilder.core.specs import Precision
from graphbuilder.core.weights import Weights
from graphbuilder.folder import format_1
from graphbuilder.folder.manifest import MANIFEST, Manifest
from graphbuilder.kernels.library import Kernels
from graphbuilder.reference.interface import Array, Past, by_token
from graphbuilder.runtime.encoder_rows import EncoderRows
from graphbuilder.runtime.engine import Engine
from graphbuilder.runtime.execution.protos import read_model
from graphbuilder.runtime.ranks.communicator import World
from graphbuilder.runtime.token_rows import TokenRows
from graphbuilder.runtime.vector_rows import VectorRows
from graphbuilder.verification import rewrites
from graphbuilder.verification.foreign_files import stated_stop_tokens
from graphbuilder.verification.samples import CONTEXT_LENGTH, CONTEXT_PADDING, LayerInputs
from graphbuilder.verification.stored import Holding, Initializers, StoredMatrix
from graphbuilder.verification.subject import Mode, Piece, Run, Traits

_COARSEST_FIRST: tuple[Precision, ...] = ("bf16", "fp16", "fp32")
# Padding is not zero, so that it shows if it leaks.
_PADDING_VALUE = 3


class BuildSubject:
    """It holds one loaded copy of the build at a time."""

    def __init__(
        self, folder: Path, manifest: Manifest, world: World, device: str, threads: int | None
    ) -> None:
        self.folder, self.manifest, self.signature = folder, manifest, manifest.signature
        options = manifest.options
        dtypes = {options.dtype, *(cache.dtype for rank in manifest.ranks for cache in rank.caches)}
        self.traits = Traits(
            next(precision for precision in _COARSEST_FIRST if precision in dtypes),
            int(options.quantize[3:]) if options.quantize else None,
            has_cache=self.signature.causal,
            has_int8_cache="int8" in dtypes,
            is_calibrated=options.calibrate,
            has_only_configs_stops=manifest.format_version == 1,
            mods=manifest.mods,
            is_widened="bf16" in dtypes and device == "cpu",
        )
        self._load = partial(
            Engine, folder, manifest, world, device=device, threads=threads, check_finite=False
        )
        self._loaded: dict[Mode, Engine] = {}
        self._probes: dict[int, Sequence[Probe]] = {}
        self._cache_scales: dict[str, Array] = {}

    def starts(self, mode: Mode) -> Sequence[Callable[[int], Run]]:
        mode = Mode.AS_SHIPPED if mode == Mode.EXACT and not self.traits.bits else mode
        if mode not in self._loaded:
            for engine in self._loaded.values():
                engine.unload()
            self._loaded.clear()
            kernels: Kernels = "native" if mode == Mode.NATIVE else "stock"
            self._loaded[mode] = self._load(kernels=kernels, rewrite=partial(self._rewrite, mode))
        return [
            partial(
                _BuildRun, self._loaded[mode], self._probes if mode == Mode.INSIDE else {}, self._cache_scales
            )
        ]

    def graph_files(self) -> Mapping[int | None, Path]:
        paths = {rank: self.folder / entry.graph for rank, entry in enumerate(self.manifest.ranks)}
        return {rank: path for rank, path in paths.items() if path.is_file()}

    def holdings(self, source: Weights) -> list[Holding]:
        shapes = {name: weight.shape for name, weight in source.entries.items()}
        holdings, seen = [], set()
        for rank, path in self.graph_files().items():
            model = read_model(path)
            tensors = Initializers(model.graph, path.parent)
            for placement in self._annotations(model, shapes).placements:
                # Ranks that differ only in their tokens read the same bytes.
                stored = [
                    tensors.protos.get(name or "")
                    for name in (placement.tensor, placement.scales, placement.zeros)
                ]
                if stored[0] is None or (key := tuple(t and t.SerializeToString() for t in stored)) in seen:
                    continue
                seen.add(key)
                matrix, first_row = _matrix(tensors, placement), 0
                for part in placement.slices:
                    rows = range(*part.rows)
                    if matrix and part.weight in shapes:
                        holdings.append(
                            Holding(part.weight, rows, range(*part.columns), matrix, first_row, rank)
                        )
                    first_row += len(rows)
        return holdings

    def text_files(self) -> Mapping[str, bytes]:
        return {
            name: text for name, text in read_text_files(self.folder).items() if name in self.manifest.files
        }

    def stop_tokens(self) -> Mapping[str, Sequence[int]]:
        # onnxruntime-genai insists on a stop token, so a model that has none is given its last.
        others = stated_stop_tokens(self.folder) if self.manifest.stop_tokens else {}
        return {
            MANIFEST: self.manifest.stop_tokens,
            **{k: v for k, v in others.items() if k in self.manifest.files},
        }

    def _annotations(self, model: onnx.ModelProto, shapes: dict[str, tuple[int, ...]]) -> Annotations:
        if self.manifest.format_version == 1:
            return format_1.annotations(model.graph, shapes)
        try:
            return Annotations(
                **json.loads({entry.key: entry.value for entry in model.metadata_props}[METADATA_KEY])
            )
        except (KeyError, ValueError):
            raise DamageError("the graph has lost the notes that say where its weights are") from None

    def _rewrite(self, mode: Mode, rank: int, model: onnx.ModelProto) -> None:
        tensors = Initializers(model.graph, self.folder)
        for cache in (cache for cache in self.manifest.ranks[rank].caches if cache.dtype == "int8"):
            self._cache_scales |= {name: np.array(tensors.array(name)[0]) for name in cache.scale_names()}
        if mode == Mode.INSIDE:
            self._probes[rank] = self._annotations(model, {}).probes
            rewrites.expose(model, [probe.value for probe in self._probes[rank]])
        if mode in (Mode.EXACT, Mode.INSIDE):
            rewrites.keep_activations_exact(model)
        if self.traits.is_widened:
            rewrites.widen(model)


def _matrix(tensors: Initializers, placement: Placement) -> StoredMatrix | None:
    dims, rows = (
        tensors.protos[placement.tensor].dims,
        sum(len(range(*part.rows)) for part in placement.slices),
    )
    # Experts and heads have an axis of their own, before their rows.
    stacked = len(dims) == 3 and dims[0] * dims[1] == rows
    if not (placement.bits and placement.scales and placement.scales in tensors):
        return tensors.floats(placement.tensor, stacked=stacked)
    if placement.rotation:
        return tensors.rotated(placement.tensor, placement.scales, placement.rotation)
    rows, size = rows if stacked else dims[0], placement.block_size or 1
    matrix = tensors.blockwise(
        placement.tensor, placement.scales, placement.zeros, rows=rows, bits=placement.bits, block_size=size
    )
    return (
        tensors.centred(matrix, placement.column_scales, placement.mean_row)
        if placement.column_scales and placement.mean_row
        else matrix
    )


class _BuildRun:
    def __init__(
        self,
        engine: Engine,
        probes: Mapping[int, Sequence[Probe]],
        cache_scales: Mapping[str, Array],
        rows: int,
    ) -> None:
        self._cache_scales = cache_scales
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

    def feed(self, rows: Sequence[Array]) -> list[Array]:
        past, lengths = self._batch.lengths, [len(row) for row in rows]
        self._fed = range(past[0], past[0] + lengths[0])
        result: Any
        if isinstance(self._rows, TokenRows):
            result = self._rows.all_logits([row.tolist() for row in rows])
        elif isinstance(self._rows, EncoderRows):
            types = [self._inputs.token_types(length).tolist() for length in lengths]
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
        outputs, self._probabilities = result if isinstance(result, tuple) else (result, None)
        return [output[:length] for output, length in zip(outputs, lengths, strict=True)]

    def seed(self, length: int, past: Past) -> None:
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

    def pieces(self) -> Iterator[Piece]:
        yield from self._probed()
        yield from self._cached()
        if self._probabilities is not None:
            keys = None if self._inputs.context is None else CONTEXT_LENGTH
            by_key = by_token(self._probabilities[0, :, :, :keys].transpose(2, 1, 0))
            yield Piece(None, 0, "probabilities", np.array(self._fed), 0, by_key)

    def _probed(self) -> Iterator[Piece]:
        assert self._batch.last_step is not None
        for program, binding in zip(self._engine.programs, self._batch.last_step.bindings, strict=True):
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
                yield Piece(
                    program.rank,
                    layer,
                    probe.step,
                    positions,
                    probe.first_channel,
                    value[real, probe.start : probe.stop],
                )

    def _evicted(self, entry: CacheEntry) -> int:
        return self._batch.windows.evicted[0] if entry.window else 0

    def _cached(self) -> Iterator[Piece]:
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
                    yield Piece(
                        caches.mesh.rank,
                        entry.index,
                        step,
                        positions,
                        entry.first_head * held.shape[1] // entry.heads,
                        held,
                    )
