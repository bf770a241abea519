"""A build, loaded: the ranks that run in this process, and the world that joins them to the others."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import onnx
import onnxruntime as ort

from graphbuilder.core.cores import check_threads
from graphbuilder.core.dtypes import BFLOAT16
from graphbuilder.core.errors import DeviceError, InputError
from graphbuilder.core.target import Version
from graphbuilder.folder.manifest import Manifest
from graphbuilder.folder.reading import check_size
from graphbuilder.kernels.library import Kernels, choose_library
from graphbuilder.runtime.execution.all_reduce import SharedAllReduce
from graphbuilder.runtime.execution.devices import HOST, choose_device
from graphbuilder.runtime.execution.fast_kernels import drop_query_lengths, gains_without_query_lengths
from graphbuilder.runtime.execution.program import Program
from graphbuilder.runtime.execution.protos import dtype_of, read_model
from graphbuilder.runtime.execution.sessions import Settings
from graphbuilder.runtime.execution.sharing import Sessions
from graphbuilder.runtime.ranks.communicator import World
from graphbuilder.runtime.ranks.joining import together


class Engine:
    """`rewrite(rank, model)` may change each graph before it is loaded, as `verify` does to look inside."""

    def __init__(
        self,
        folder: Path,
        manifest: Manifest,
        world: World,
        *,
        device: str = "cpu",
        threads: int | None = None,
        kernels: Kernels = "auto",
        check_finite: bool = True,
        rewrite: Callable[[int, onnx.ModelProto], None] | None = None,
        profile: Path | None = None,
    ) -> None:
        check_threads(threads)
        if Version.parse(ort.__version__) < Version.parse(manifest.lowest_onnxruntime):
            raise DeviceError(
                f"this build needs onnxruntime {manifest.lowest_onnxruntime}, not {ort.__version__}; "
                "upgrade it, or build again with --runtime"
            )
        self.manifest, self.world, self.check_finite = manifest, world, check_finite
        self.threads = threads or world.cores_per_rank or 0
        library = together(world, "compiling the kernels", lambda: choose_library(kernels, device))
        self.kernels = "native" if library else "stock"
        options = manifest.options
        can_capture = (options.target, options.cache, options.ranks, profile) == ("cuda", "static", 1, None)
        without_query_lengths = gains_without_query_lengths(manifest, device)
        # Whether several rows can each add several tokens to a filled cache in one step.
        self.batched_chunks = manifest.batched_chunks and not without_query_lengths
        # The decode steps that are CUDA graphs, by their shapes and their caches' addresses.
        self.captured_steps: dict[object, Any] = {}
        data_files = [manifest.ranks[communicator.rank].data for communicator in world.communicators]
        sessions, all_reduces = Sessions(), SharedAllReduce.for_ranks(library, world)

        def load(local: int) -> Program:
            communicator = world.communicators[local]
            entry, place = manifest.ranks[communicator.rank], choose_device(device, world.host_rank + local)
            for name in filter(None, (entry.graph, entry.data)):
                check_size(folder, name, manifest.files[name])
            model = read_model(folder / entry.graph)
            if rewrite:
                rewrite(communicator.rank, model)
            if without_query_lengths:
                drop_query_lengths(model)
            if (
                place == HOST
                and options.dtype == "bf16"
                and any(dtype_of(v) == BFLOAT16 for v in model.graph.value_info)
            ):
                raise DeviceError(
                    "a bf16 build needs --device cuda: onnxruntime has no bf16 kernels for the CPU"
                )
            has_twins = place == HOST and data_files.count(entry.data) > 1
            captures = can_capture and place != HOST
            settings = Settings(place, self.threads, captures, profile, has_twins, library=library)
            all_reduce = all_reduces.get(communicator.rank)
            return Program(model, folder / entry.graph, settings, communicator, sessions, all_reduce)

        def load_all() -> list[Program]:
            programs = list(map(load, range(len(world.communicators))))
            sessions.open()
            return programs

        self._programs = together(world, "loading", load_all)

    @property
    def programs(self) -> list[Program]:
        if not self._programs:
            raise InputError("the model is closed")
        return self._programs

    def unload(self) -> None:
        self._programs, self.captured_steps = [], {}
