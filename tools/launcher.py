"""Starts this command again under mpiexec, or joins the MPI job that started it."""

import os
import select
import shutil
import signal
import subprocess
import sys
import sysconfig
import tempfile
import threading
import time
from contextlib import suppress
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from graphbuilder.core.errors import OptionError, RankError
from graphbuilder.tools.terminal import printable

_SIZE_VARIABLES = ("PMI_SIZE", "OMPI_COMM_WORLD_SIZE", "SLURM_STEP_NUM_TASKS")
_RANK_VARIABLES = ("PMI_RANK", "PMIX_RANK", "OMPI_COMM_WORLD_RANK")
# A folder of pipes, one a rank. Each rank holds its own open, so the launcher sees which dies first.
_LIFELINES = "GRAPHBUILDER_LIFELINES"
_GRACE_SECONDS, _CLEANUP_SECONDS = 3, 10
_INSTALL = 'MPI needs mpi4py and an MPI library; pip install "graphbuilder[mpi]" brings both'


class Finished(BaseException):
    """Ends a command with this status.

    Typer's own way would be taken for the 1 that it gives a closed pipe.
    """

    def __init__(self, status: int) -> None:
        self.status = status


def communicator(launcher: str | None, folder: Path, hosts: str | None, *, drains: bool = False) -> Any:
    """None for threads, and MPI's world in a process that MPI started. Otherwise it launches, and exits.

    In a job that `drains`, a SIGTERM goes on to rank 0, and the job ends in its own time.
    """
    sizes = [os.environ[name] for name in _SIZE_VARIABLES if name in os.environ]
    among_others = sizes[:1] not in ([], ["1"])
    if launcher == "threads" or (launcher is None and not among_others):
        if hosts:
            raise OptionError("--hosts needs --launcher mpi")
        return None
    if find_spec("mpi4py") is None:
        raise OptionError(_INSTALL)
    if among_others or any(name in os.environ for name in _RANK_VARIABLES):
        return _join()

    from graphbuilder.folder.access import open_build
    from graphbuilder.folder.reading import build_holding

    raise Finished(_launch(len(open_build(build_holding(folder) or folder).ranks), hosts, drains))


def report_failure(message: str) -> None:
    """Says it once if every rank failed. A rank that failed alone names itself and ends the job."""
    mpi, message = sys.modules.get("mpi4py.MPI"), printable(message)
    if mpi is None or not mpi.Is_initialized() or mpi.Is_finalized():
        print(f"error: {message}", file=sys.stderr)
        return
    world, deadline = mpi.COMM_WORLD, time.monotonic() + _GRACE_SECONDS
    everyone = world.Ibarrier()
    while not everyone.Test():
        if time.monotonic() > deadline:
            from graphbuilder.runtime.ranks.mpi import end_job

            end_job(world, f"rank {world.Get_rank()}: {message}")
        time.sleep(0.01)
    if world.Get_rank() == 0:
        print(f"error: {message}", file=sys.stderr, flush=True)


def _join() -> Any:
    # Python cannot raise KeyboardInterrupt inside a blocking MPI call.
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    try:
        from mpi4py import MPI
    except (ImportError, RuntimeError):
        raise OptionError(_INSTALL) from None
    lifeline = Path(os.environ.get(_LIFELINES, os.devnull), str(MPI.COMM_WORLD.Get_rank()))
    if lifeline.is_fifo():
        os.open(lifeline, os.O_WRONLY | os.O_NONBLOCK)
    if _LIFELINES in os.environ and MPI.COMM_WORLD.Get_rank() == 0:
        threading.Thread(target=_obey_launcher, name="launcher", daemon=True).start()
    return MPI.COMM_WORLD


def _obey_launcher() -> None:
    """mpiexec passes our launcher's pipe on as rank 0's input, on any host.

    It closes if the launcher is killed.
    """
    while os.read(0, 1):
        os.kill(os.getpid(), signal.SIGTERM)
    os._exit(2)


def _launch(ranks: int, hosts: str | None, drains: bool) -> int:
    # The environment's own comes first: it belongs to the MPI library that mpi4py will load.
    mpiexec = shutil.which("mpiexec", path=sysconfig.get_path("scripts")) or shutil.which("mpiexec")
    if mpiexec is None:
        raise OptionError(f"there is no mpiexec on the path. {_INSTALL}")
    command = [mpiexec, "-n", str(ranks), *(["-host", hosts] if hosts else [])]
    command += [sys.executable, "-m", "graphbuilder", *sys.argv[1:]]
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    with tempfile.TemporaryDirectory() as pipes:
        lifelines = {}
        for rank in range(ranks):
            os.mkfifo(Path(pipes, str(rank)))
            lifelines[os.open(Path(pipes, str(rank)), os.O_RDONLY | os.O_NONBLOCK)] = rank
        job = subprocess.Popen(command, stdin=subprocess.PIPE, env={**os.environ, _LIFELINES: pipes})
        if drains:
            signal.signal(signal.SIGTERM, lambda *_: _ask_to_stop(job))
        try:
            first_gone = _first_to_end(job, lifelines)
            status = job.wait(_CLEANUP_SECONDS)
        except subprocess.TimeoutExpired:
            raise RankError(
                f"rank {first_gone} has ended, but mpiexec cannot reach the others to end them"
            ) from None
        finally:
            _stop(job)
    if status in (0, 1, 2):
        return status
    who = "a rank" if first_gone is None else f"rank {first_gone}"
    raise RankError(f"{who} died or could not start, so the job was ended (mpiexec gave status {status})")


def _first_to_end(job: "subprocess.Popen[bytes]", lifelines: dict[int, int]) -> int | None:
    """None if no rank ran on this host."""
    poller = select.poll()
    for pipe in lifelines:
        poller.register(pipe, select.POLLHUP)
    while not (closed := poller.poll(100)):
        if job.poll() is not None:
            return None
    return lifelines[closed[0][0]]


def _ask_to_stop(job: "subprocess.Popen[bytes]") -> None:
    assert job.stdin is not None
    with suppress(OSError):
        os.write(job.stdin.fileno(), b"\n")


def _stop(job: "subprocess.Popen[bytes]") -> None:
    """mpiexec takes its ranks with it."""
    job.terminate()
    try:
        job.wait(_GRACE_SECONDS)
    except subprocess.TimeoutExpired:
        job.kill()
        job.wait()
