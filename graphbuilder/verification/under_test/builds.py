"""One of our own builds under test, driven through the same calls as a user's."""

import json
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, closing
from dataclasses import replace
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
import onnx

from graphbuilder.core.annotations import METADATA_KEY, Annotations, NodeProbe, Placement
from graphbuilder.core.options import Options
from graphbuilder.core.sharding import SEQUENCE_AXES
from graphbuilder.core.signature import MAIN_GRAPH
from graphbuilder.core.source import TEXT_FILES, read_text_files
from graphbuilder.core.weights import Weights
from graphbuilder.export.build import compile_model
from graphbuilder.export.recorded_mods import replayed
from graphbuilder.folder.manifest import MANIFEST, Manifest
from graphbuilder.folder.migrations import format_1
from graphbuilder.folder.protos import read_model
from graphbuilder.folder.reading import read_manifest
from graphbuilder.kernels.library import Kernels, Library
from graphbuilder.models import Definition
from graphbuilder.quantization.formats import FORMATS
from graphbuilder.reference.interface import Array
from graphbuilder.runtime.backends import choose_device
from graphbuilder.runtime.execution.executor import Executor
from graphbuilder.runtime.execution.sessions import Settings
from graphbuilder.runtime.ranks.communicator import DEFAULT_TIMEOUT, World
from graphbuilder.runtime.ranks.threads import ThreadWorld
from graphbuilder.runtime.tasks.function import Arrays, run_step
from graphbuilder.specs.layers import Precision
from graphbuilder.util.errors import DamageError, Error
from graphbuilder.verification.instruments import rewrites
from graphbuilder.verification.instruments.control_flow import PathCoverage
from graphbuilder.verification.under_test.base import CannotRunError, Mode, ModelUnderTest, Tapped, Traits
from graphbuilder.verification.under_test.build_run import BuildRun, tapped_values
from graphbuilder.verification.under_test.foreign import ForeignGraph
from graphbuilder.verification.under_test.foreign_files import stated_stop_tokens
from graphbuilder.verification.weights.panels import Panels, packed_tensors
from graphbuilder.verification.weights.stored import Initializers, StoredMatrix, WeightShard

_COARSEST_FIRST: tuple[Precision, ...] = ("bf16", "fp16", "fp32")


class BuildUnderTest(ModelUnderTest):
    """The graph called `name` of a build folder."""

    def __init__(
        self,
        folder: Path,
        manifest: Manifest,
        world: World,
        device: str,
        threads: int | None,
        library: Library | None = None,
        name: str = MAIN_GRAPH,
    ) -> None:
        super().__init__(library)
        self.folder, self.manifest, self.graph = folder, manifest, manifest.graphs[name]
        self.signature, options, ranks = self.graph.signature, manifest.options, self.graph.ranks
        self.longest_reach = max((each.reach or 0 for rank in ranks for each in rank.lowerings), default=0)
        self.query_heads = max(rank.query_heads[1] if rank.query_heads else 1 for rank in ranks)
        self.sequence_ranks = options.mesh().size(*SEQUENCE_AXES)
        if name == MAIN_GRAPH:
            self.notes, self.exported_graphs = manifest.notes, _exported_graphs(manifest)
        dtypes = {options.dtype, *(cache.dtype for cache in self.graph.caches)}
        self.traits = Traits(
            next(precision for precision in _COARSEST_FIRST if precision in dtypes),
            FORMATS[options.quantize].bits if options.quantize else None,
            has_cache=self.signature.causal,
            gives_every_position=not options.prune_lm_head,
            has_int8_cache="int8" in dtypes,
            keeps_codes=bool(self.graph.storage) and not options.quantize,
            is_on_webgpu=device == "webgpu",
            is_calibrated=options.calibrate,
            has_only_configs_stops=manifest.format_version == 1,
            mods=self.graph.mods,
            is_widened="bf16" in dtypes and device == "cpu",
        )
        self.world, self.device, self.threads = world, device, threads
        self._options: dict[str, Any] = {"device": device, "threads": threads, "check_finite": False}
        self._load = partial(Executor, folder, manifest, world, name=name, **self._options)
        self._loaded: dict[Mode, Executor] = {}
        self._scratch = ExitStack()
        self._notes: dict[int, Annotations] = {}
        self._cache_scales: dict[str, Array] = {}

    def start(self, mode: Mode, rows: int = 1, *, pad_left: bool = False) -> BuildRun:
        notes, paths = (self._notes, self.paths) if mode == Mode.INSIDE else ({}, PathCoverage())
        return BuildRun(self.executor(mode), rows, notes, self._cache_scales, paths)

    def whole_model(self) -> Executor:
        """This graph and those that feed it, with exact activations."""
        executor = self.executor(Mode.EXACT)
        executor.load_upstream(
            self.folder,
            kernels=self.library or "stock",
            rewrite=lambda _, model: self.rewrite(model, Mode.EXACT),
            **self._options,
        )
        return executor

    def outputs_by_rank(self, inputs: Arrays, mode: Mode = Mode.EXACT) -> list[Arrays]:
        """A function's outputs on each rank of this process."""
        return run_step(self.executor(mode), inputs).outputs_by_rank()

    def tapped(self, inputs: Arrays) -> list[Tapped]:
        """The results of a function's steps, on each rank of this process."""
        executor = self.executor(Mode.INSIDE)
        return [
            Tapped(program.rank, order, tap, np.array(tapped_values(tap, binding)))
            for program, binding in zip(executor.programs, run_step(executor, inputs).bindings, strict=True)
            for order, tap in enumerate(self._notes[program.rank].taps)
            if tap.value in binding.values
        ]

    def rank_of(self, layer: int | None) -> int:
        """The first rank that holds a layer."""
        spans = (rank.layers or (0, 0) for rank in self.graph.ranks)
        return next((rank for rank, span in enumerate(spans) if layer in range(*span)), 0)

    def exposing(self, names: Mapping[int, list[str]]) -> Executor:
        """The build, exact, with these values of each rank as outputs too."""

        def rewrite(rank: int, model: onnx.ModelProto) -> None:
            self._rewrite(Mode.EXACT, rank, model)
            rewrites.expose(model, names[rank])

        self.unload()
        return self._load(kernels=self.library or "stock", rewrite=rewrite)

    def node_probes(self) -> dict[int, Sequence[NodeProbe]]:
        """For each rank of this process, where it holds the tensors of the file that it was imported from."""
        paths = {each.rank: self.graph_files()[each.rank] for each in self.world.communicators}
        return {rank: self._annotations(read_model(path), {}).node_probes for rank, path in paths.items()}

    def in_floats(self, source: Definition, weights: Weights) -> "BuildUnderTest":
        """The source built again with these weights: in float32, for one rank, and with this build's mods."""
        has_other_attention = self.manifest.source.kind != "python" and source.specs and not self.graph.specs
        if not source.can_be_traced or has_other_attention:
            raise CannotRunError(
                "it needs the model itself: pass `source=model`, or the build's `attention=`"
            )
        twin = replace(
            source,
            weights=Weights({name: weights.entries[name] for name in source.weights.entries}),
            signature=source.signature.replace(token_inputs=self.signature.token_inputs),
            upstream={},
            wires=(),
            **replayed(self.graph.mods),
        )
        scratch = self._scratch.enter_context(TemporaryDirectory())
        world = self._scratch.enter_context(closing(ThreadWorld(1, DEFAULT_TIMEOUT)))
        try:
            folder = compile_model(twin, Options(), Path(scratch))
        except Error as error:
            raise CannotRunError(f"the model cannot be built for one rank: {error}") from None
        return BuildUnderTest(folder, read_manifest(folder), world, "cpu", self.threads)

    def close(self) -> None:
        """Unloads the build, and deletes those that were made to compare it with."""
        self.unload()
        self._scratch.close()

    def as_exported(self, source: Definition | None) -> ForeignGraph:
        """The one graph in a plain session, as another runtime would drive it."""
        self.unload()
        settings = Settings(choose_device(self.device), self.threads or 0)
        graph = ForeignGraph(self.graph_files()[0], source, settings, self.signature, self.library)
        graph.traits = replace(graph.traits, bits=self.traits.bits)
        return graph

    def unload(self) -> None:
        while self._loaded:
            self._loaded.popitem()[1].unload()

    def unchecked_outputs(self) -> list[str]:
        known = {port.name for port in self.graph.outputs.values()}
        known |= {name for cache in self.graph.caches for _, name in cache.names()}
        outputs = (value for path in self.graph_files().values() for value in read_model(path).graph.output)
        return sorted({value.name for value in outputs} - known)

    def graph_files(self) -> Mapping[int | None, Path]:
        paths = {rank: self.folder / entry.graph for rank, entry in enumerate(self.graph.ranks)}
        return {rank: path for rank, path in paths.items() if path.is_file()}

    def shards(self, source: Weights) -> list[WeightShard]:
        shapes = {name: weight.shape for name, weight in source.entries.items()}
        shards, seen = [], set()
        for rank, path in self.graph_files().items():
            model = read_model(path)
            tensors = Initializers(model.graph, path.parent)
            packed = packed_tensors(model.graph)
            for placement in self._annotations(model, shapes).placements:
                copies = list(_copies(tensors, packed, placement))
                for matrix in copies:
                    # Ranks that differ only in their tokens read the same bytes.
                    if (key := (tensors.protos[matrix.name].SerializeToString(), placement)) in seen:
                        continue
                    seen.add(key)
                    # A tied weight is both a table and a packed factor.
                    is_packed, is_alone = matrix.name in packed, len(copies) == 1
                    uses = {"is_table": is_alone or not is_packed, "is_factor": is_alone or is_packed}
                    first_row = 0
                    for part in placement.slices:
                        rows, columns = range(*part.rows), range(*part.columns)
                        if part.weight in shapes:
                            shards.append(
                                WeightShard(part.weight, rows, columns, matrix, first_row, rank, **uses)
                            )
                        first_row += len(rows)
        return shards

    def text_files(self) -> Mapping[str, bytes]:
        return read_text_files(self.folder, self.manifest.files.keys() & TEXT_FILES)

    def stop_tokens(self) -> Mapping[str, Sequence[int]]:
        # onnxruntime-genai insists on a stop token, so a model that has none is given its last.
        others = stated_stop_tokens(self.folder) if self.manifest.stop_tokens else {}
        return {
            MANIFEST: self.manifest.stop_tokens,
            **{k: v for k, v in others.items() if k in self.manifest.files},
        }

    def executor(self, mode: Mode) -> Executor:
        """The graph, loaded in a mode."""
        # An imported file may have been quantized before.
        may_round = self.traits.rounds_on_our_kernels or self.manifest.source.kind == "onnx"
        mode = Mode.AS_SHIPPED if mode == Mode.EXACT and not may_round else mode
        if mode not in self._loaded:
            self.unload()
            kernels: Kernels = "native" if mode.is_native else "stock"
            self._loaded[mode] = self._load(
                kernels=self.library or kernels, rewrite=partial(self._rewrite, mode)
            )
        return self._loaded[mode]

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
        tensors = Initializers(model.graph, self.graph_files()[rank].parent)
        for cache in (cache for cache in self.graph.ranks[rank].caches if cache.dtype == "int8"):
            self._cache_scales |= {name: np.array(tensors.array(name)[0]) for name in cache.scale_names()}
        if mode == Mode.INSIDE:
            notes = self._notes[rank] = self._annotations(model, {})
            rewrites.expose(
                model, [probe.value for probe in notes.probes] + [tap.value for tap in notes.taps]
            )
            # On a GPU, the nodes that count could fall to the host, which is refused.
            if self.device == "cpu":
                self.paths.instrument(model, rank)
        self.rewrite(model, mode)


def _exported_graphs(manifest: Manifest) -> list[str]:
    """The graph files that are no copy of a rank's, in reverse order, which puts an encoder's first."""
    own = {manifest.files[rank.graph] for graph in manifest.graphs.values() for rank in graph.ranks}
    files = manifest.files.items()
    return sorted(
        (name for name, entry in files if name.endswith(".onnx") and entry not in own), reverse=True
    )


def _copies(
    tensors: Initializers, packed: Mapping[str, Mapping[str, str]], placement: Placement
) -> Iterator[StoredMatrix]:
    """Each matrix of the graph that holds a placement: its own tensor, and any that it was packed into."""
    matrices = [_matrix(tensors, placement)] if placement.tensor in tensors else []
    for name, role in ((name, role) for name, notes in packed.items() for role in notes):
        if packed[name][role] == placement.tensor:
            panels, transposed = Panels(name, tensors.array(name)), role == "transposed"
            matrices.append(
                panels.bias()
                if role == "bias"
                else panels.matrix(placement.block_size, transposed=transposed)
            )
    for matrix in filter(None, matrices):
        is_centred = placement.column_scales and placement.mean_row and matrix.bits
        yield (
            tensors.centred(matrix, str(placement.column_scales), str(placement.mean_row))
            if is_centred
            else matrix
        )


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
    return tensors.blockwise(
        placement.tensor, placement.scales, placement.zeros, rows=rows, bits=placement.bits, block_size=size
    )
