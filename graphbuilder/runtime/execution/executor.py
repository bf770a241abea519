"""A build, loaded: the ranks that run in this process, and the world that joins them to the others."""

import threading
import weakref
from collections import ChainMap
from collections.abc import Callable
from pathlib import Path
from typing import Any

import onnx
import onnxruntime as ort

from graphbuilder.core.dtypes import BFLOAT16
from graphbuilder.core.signature import MAIN_GRAPH, Role
from graphbuilder.core.target import Version
from graphbuilder.folder.access import unchanged
from graphbuilder.folder.manifest import Manifest
from graphbuilder.folder.protos import dtype_of, read_model
from graphbuilder.folder.reading import check_size, read_side_files
from graphbuilder.kernels.library import Kernels, Library, choose_library
from graphbuilder.runtime.backends import choose_device
from graphbuilder.runtime.backends.base import CannotCaptureError
from graphbuilder.runtime.backends.cuda import drop_query_lengths
from graphbuilder.runtime.backends.huge_pages import on_huge_pages
from graphbuilder.runtime.execution.links import open_links
from graphbuilder.runtime.execution.program import Program
from graphbuilder.runtime.execution.sessions import Settings
from graphbuilder.runtime.execution.sharing import Sessions
from graphbuilder.runtime.ranks.communicator import World
from graphbuilder.runtime.ranks.joining import join_world, together
from graphbuilder.util.cores import check_threads
from graphbuilder.util.errors import DeviceError, FolderError, InputError, NumericError


class Executor:
    """One of a build's graphs, as a program for each rank of this process.

    `rewrite(rank, model)` may change each graph before it is loaded, as `verify` does to look inside.
    """

    def __init__(
        self,
        folder: Path,
        manifest: Manifest,
        world: World,
        *,
        name: str = MAIN_GRAPH,
        device: str = "cpu",
        threads: int | None = None,
        kernels: Kernels | Library = "auto",
        check_finite: bool = True,
        rewrite: Callable[[int, onnx.ModelProto], None] | None = None,
        profile: Path | None = None,
    ) -> None:
        check_threads(threads)
        if manifest.packed and not isinstance(kernels, Library):
            raise FolderError(
                f"{folder} is packed for another host, and its library is code that graphbuilder does not "
                "load unasked; use the build that it was packed from, or `verify --trust-library`"
            )
        if Version.parse(ort.__version__) < Version.parse(manifest.lowest_onnxruntime):
            raise DeviceError(
                f"this build needs onnxruntime {manifest.lowest_onnxruntime}, not {ort.__version__}; "
                "upgrade it, or build again with --runtime"
            )
        self.manifest, self.world, self.check_finite = manifest, world, check_finite
        self.name, self.graph, self.mesh = name, manifest.graphs[name], manifest.options.mesh()
        self.signature, self.fixed_sizes = self.graph.signature, manifest.options.fixed_sizes
        self.threads = threads or world.cores_per_rank
        # Threads that share the model hold this for a step at a time.
        self.turn = threading.RLock()
        library = together(world, "compiling the kernels", lambda: choose_library(kernels, device))
        self.kernels = "native" if library else "stock"
        self.device = together(world, "choosing a device", lambda: choose_device(device, world.host_rank))
        passes, options = self.device.load_passes(library), manifest.options
        self.lowerings = {lowering.chosen for rank in self.graph.ranks for lowering in rank.lowerings}
        # True if several rows can each add several tokens to a filled cache in one step.
        self.batched_chunks = self.graph.batched_chunks and not (
            drop_query_lengths in passes and self.lowerings & {"group_query", "folded"}
        )
        # In another target's graph, a node on the host may read an input that is copied only as it is bound.
        self.reuses_bindings = self.device.is_host or options.target == self.device.name
        # The decode steps that are CUDA graphs, by their shapes and their caches' addresses.
        self.captured_steps: dict[object, Any] = {}
        may_capture = (options.target, options.cache, options.ranks) == (self.device.name, "static", 1)
        # Capturing runs a step more than once, which would advance a recurrent state each time.
        may_capture &= not any(cache.slots for cache in self.graph.caches)
        data_files = [self.graph.ranks[communicator.rank].data for communicator in world.communicators]
        # Threads that hold the same weights keep one copy of them only by sharing their segments' sessions.
        has_twins = (
            len(set(filter(None, data_files))) < len([*filter(None, data_files)]) and not manifest.packed
        )
        links = open_links(None if has_twins else library, world)

        def load(local: int, sessions: Sessions, capture: bool) -> Program:
            communicator = world.communicators[local]
            rank, backend = communicator.rank, choose_device(device, world.host_rank + local)
            model, entry = self._read_graph(folder, rank, rewrite), self.graph.ranks[rank]
            shares_weights = backend.is_host and data_files.count(entry.data) > 1
            caches = tuple(tuple(name for name, _ in each.names()) for each in entry.caches if not each.slots)
            settings = Settings(
                backend, self.threads, passes, capture, profile, shares_weights, caches=caches
            )
            return Program(model, folder / entry.graph, settings, communicator, sessions, links.get(rank))

        def load_all(capture: bool) -> list[Program]:
            sessions = Sessions()
            programs = [load(local, sessions, capture) for local in range(len(world.communicators))]
            sessions.open()
            return programs

        try:
            self._programs = together(world, "loading", lambda: load_all(may_capture and not profile))
        except CannotCaptureError:
            self._programs = load_all(capture=False)
        coded = {program.rank: program.coded_caches() for program in self._programs}
        # By rank and input: the type and the width of each cache that our kernels hold as codes.
        self.coded_caches = ChainMap(*world.exchange("describing the caches", coded))
        self.side_files = read_side_files(folder, manifest)
        self._upstream: dict[str, Executor] = {}

    def load_upstream(self, folder: Path, **options: Any) -> None:
        """Loads the graphs that are wired into this one, on the same ranks, unless they are loaded."""
        for wire in self.manifest.wires:
            if wire.to_graph == self.name and wire.graph not in self._upstream:
                self._upstream[wire.graph] = Executor(
                    folder, self.manifest, self.world, name=wire.graph, **options
                )
                self._upstream[wire.graph].load_upstream(folder, **options)

    def source_of(self, role: Role) -> "tuple[Executor, str]":
        """The graph that is wired into one of this one's inputs, and the name of its output."""
        wires = (wire for wire in self.manifest.wires if (wire.to_graph, wire.to_input) == (self.name, role))
        if not self.programs or (wire := next(wires, None)) is None:
            raise InputError(f"this model has no graph that makes its {role}")
        return self._upstream[wire.graph], wire.output

    @staticmethod
    def open(folder: Path, *, device: str, comm: Any, timeout: float, **options: Any) -> "Executor":
        """Joins a world of ranks, and loads the build in it. The arguments are those of `gb.load`."""
        manifest, world = join_world(folder, comm, timeout)
        try:
            weight_bytes = manifest.main.ranks[0].weight_bytes if device == "cpu" else 0
            with unchanged(folder, manifest), on_huge_pages(weight_bytes):
                executor = Executor(folder, manifest, world, device=device, **options)
                executor.load_upstream(folder, device=device, **options)
        except BaseException:
            world.close()
            raise
        if comm is None:
            # A state may outlive its model, and still needs the ranks' threads.
            weakref.finalize(executor, world.close)
        return executor

    @property
    def programs(self) -> list[Program]:
        if not self._programs:
            raise InputError("the model is closed")
        return self._programs

    def unload(self) -> None:
        """Frees the sessions, and leaves the world open."""
        self._programs, self.captured_steps, self._upstream = [], {}, {}

    def close(self) -> None:
        with self.turn:
            self.unload()
            self.world.close()

    def not_finite(self) -> NumericError:
        """The error for a result that holds NaN or infinity."""
        is_half = self.manifest.options.dtype == "fp16"
        hint = "its activations may overflow fp16, so try --dtype bf16 or fp32"
        return NumericError(
            f"the model produced NaN or infinity; {hint if is_half else 'run `verify` on it'}"
        )

    def _read_graph(
        self, folder: Path, rank: int, rewrite: Callable[[int, onnx.ModelProto], None] | None
    ) -> onnx.ModelProto:
        entry = self.graph.ranks[rank]
        for name in filter(None, (entry.graph, entry.data)):
            check_size(folder, name, self.manifest.files[name])
        model = read_model(folder / entry.graph)
        if rewrite:
            rewrite(rank, model)
        lacks_kernels = self.manifest.options.dtype == "bf16" and not self.device.computes_bf16
        if lacks_kernels and any(dtype_of(value) == BFLOAT16 for value in model.graph.value_info):
            raise DeviceError("a bf16 build needs --device cuda: onnxruntime has no bf16 kernels elsewhere")
        return model
