"""A build, loaded: the ranks that run in this process, and the world that joins them to the others."""

import hashlib
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

import onnxruntime as ort

from graphbuilder.core.errors import DeviceError, Error, InputError, OptionError, RankError
from graphbuilder.core.folder import open_build
from graphbuilder.core.manifest import Manifest, check_size
from graphbuilder.core.target import Version
from graphbuilder.runtime.communicator import DEFAULT_TIMEOUT, World
from graphbuilder.runtime.devices import HOST, choose_device
from graphbuilder.runtime.program import Program
from graphbuilder.runtime.sessions import Settings
from graphbuilder.runtime.threads import ThreadWorld

T = TypeVar("T")


def join_world(folder: Path, comm: Any, timeout: float = DEFAULT_TIMEOUT) -> tuple[Manifest, World]:
    """Under MPI, the ranks first make sure that they are the right number and hold the same build."""
    if isinstance(timeout, bool) or not isinstance(timeout, int | float) or not timeout > 0:
        raise OptionError(f"timeout must be a number of seconds above 0, not {timeout!r}")
    if comm is None:
        manifest = open_build(folder)
        return manifest, ThreadWorld(len(manifest.ranks), timeout)
    from graphbuilder.runtime.mpi import MPIWorld

    world = MPIWorld(comm, timeout)
    try:
        manifest = together(world, "opening the build", lambda: open_build(folder))
        # The manifest has every file's checksum. Where its source lay on each host does not matter.
        digest = hashlib.sha256(manifest.model_dump_json(exclude={"source"}).encode()).hexdigest()
        digests = world.exchange("comparing builds", digest)
        if others := [rank for rank, theirs in enumerate(digests) if theirs != digests[0]]:
            raise RankError(
                f"rank {others[0]} holds another build than rank 0; copy one folder to every host"
            )
        if world.size != len(manifest.ranks):
            raise RankError(
                f"the build has {len(manifest.ranks)} ranks, but MPI started {world.size} processes"
            )
    except Error:
        world.close()
        raise
    return manifest, world


def together(world: World, label: str, work: Callable[[], T]) -> T:
    """Does `work` in every process. If it fails in any, it fails in all."""
    results, failure = [], None
    try:
        results.append(work())
    except Error as error:
        failure = error
    failures = world.exchange(label, failure)
    for rank, theirs in enumerate(failures):
        if theirs is not None:
            everywhere = all(str(other) == str(theirs) for other in failures)
            raise theirs if everywhere else type(theirs)(f"rank {rank}: {theirs}")
    return results[0]


class Engine:
    def __init__(
        self,
        folder: Path,
        manifest: Manifest,
        world: World,
        *,
        device: str = "cpu",
        threads: int | None = None,
        check_finite: bool = True,
        probes: bool = False,
        exact_activations: bool = False,
        profile: Path | None = None,
    ) -> None:
        if threads is not None and (isinstance(threads, bool) or not isinstance(threads, int) or threads < 1):
            raise OptionError(f"threads must be a whole number from 1 up, not {threads!r}")
        self.folder, self.manifest, self.world, self.check_finite = folder, manifest, world, check_finite
        self.threads = threads or (0 if world.host_ranks == 1 else max(1, usable_cores() // world.host_ranks))
        options = manifest.options
        if Version.parse(ort.__version__) < Version.parse(manifest.lowest_onnxruntime):
            raise DeviceError(
                f"this build needs onnxruntime {manifest.lowest_onnxruntime}, not {ort.__version__}; "
                "upgrade it, or build again with --runtime"
            )

        def load(local: int) -> Program:
            communicator = world.communicators[local]
            entry, place = manifest.ranks[communicator.rank], choose_device(device, world.host_rank + local)
            if place == HOST and options.dtype == "bf16":
                raise DeviceError(
                    "a bf16 build needs --device cuda: onnxruntime has no bf16 kernels for the CPU"
                )
            for name in filter(None, (entry.graph, entry.data)):
                check_size(folder, name, manifest.files[name])
            capture = place != HOST and (options.target, options.cache, options.ranks) == (
                "cuda",
                "static",
                1,
            )
            settings = Settings(place, self.threads, capture and profile is None, profile, exact_activations)
            return Program(folder / entry.graph, settings, communicator, probes=probes)

        self._programs = together(world, "loading", lambda: list(map(load, range(len(world.communicators)))))

    @property
    def programs(self) -> list[Program]:
        if not self._programs:
            raise InputError("the model is closed")
        return self._programs

    def unload(self) -> None:
        self._programs = []


def usable_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
