"""Starts or joins the world of ranks that runs a build."""

import hashlib
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

from graphbuilder.folder.access import open_build
from graphbuilder.folder.manifest import Manifest
from graphbuilder.runtime.ranks.communicator import DEFAULT_TIMEOUT, World
from graphbuilder.runtime.ranks.threads import ThreadWorld
from graphbuilder.util.errors import Error, OptionError, RankError

T = TypeVar("T")


def join_world(folder: Path, comm: Any, timeout: float = DEFAULT_TIMEOUT) -> tuple[Manifest, World]:
    """Under MPI, the ranks first make sure that they are the right number and hold the same build."""
    if isinstance(timeout, bool) or not isinstance(timeout, int | float) or not timeout > 0:
        raise OptionError(f"timeout must be a number of seconds above 0, not {timeout!r}")
    if comm is None:
        manifest = open_build(folder)
        return manifest, ThreadWorld(manifest.options.ranks, timeout)
    from graphbuilder.runtime.ranks.mpi import MPIWorld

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
        if world.size != manifest.options.ranks:
            raise RankError(
                f"the build has {manifest.options.ranks} ranks, but MPI started {world.size} processes"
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
