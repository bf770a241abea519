"""Starts this command again under mpiexec, or joins the MPI job that started it."""

import os
import select
import shutil
import signal
import subprocess
import sys
import sysconfig
import tempfile
from collections import Counter
from contextlib import suppress
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from graphbuilder.tools.mpi import job as mpi_job
from graphbuilder.util.errors import OptionError, RankError

FAULT, REFUSAL = 1, 2
# mpiexec exits with 1 when it fails itself, so our ranks say "verify found a fault" with this.
_FAULT_OF_RANKS = 71
# Unlike MPICH, Open MPI passes to other hosts only the variables that it is told to.
_PASSED_ON = ("GRAPHBUILDER_", "HF_", "ORT_", "PYTHONPATH", "LD_LIBRARY_PATH")
_GRACE_SECONDS, _CLEANUP_SECONDS = 3, 10


class Finished(BaseException):
    """Ends a command with this status.

    Typer's own way would be taken for the 1 that it gives a closed pipe.
    """

    def __init__(self, status: int) -> None:
        self.status = status


def verdict(ok: bool) -> Finished:
    return Finished(0 if ok else _FAULT_OF_RANKS if mpi_job.LIFELINES in os.environ else FAULT)


def speaks(comm: Any) -> bool:
    """Whether this process gives the results. Under MPI, only rank 0 does."""
    return comm is None or comm.Get_rank() == 0


def communicator(
    launcher: str | None, folder: Path, hosts: str | None, timeout: float, *, drains: bool = False
) -> Any:
    """None for threads, and MPI's world in a process that MPI started. Otherwise it launches, and exits.

    In a job that `drains`, a SIGTERM goes on to rank 0, and the job ends in its own time.
    """
    size = mpi_job.stated_size()
    if size is None and launcher != "threads" and "SLURM_STEP_NUM_TASKS" in os.environ and _ranks(folder) > 1:
        mpi_job.check_not_a_lone_task()
    if launcher == "threads" or (launcher is None and size in (None, 1)):
        if hosts:
            raise OptionError("--hosts needs --launcher mpi")
        return None
    if find_spec("mpi4py") is None:
        raise OptionError(mpi_job.INSTALL)
    if size is not None:
        return mpi_job.join(timeout)
    if mpi_job.LIFELINES in os.environ:
        raise RankError(
            "mpiexec did not tell this process its rank; start the command under your own launcher"
        )

    raise Finished(_launch(_ranks(folder), hosts, drains))


def _ranks(path: Path) -> int:
    """How many ranks a build has. Another tool's graph has one."""
    from graphbuilder.folder.access import open_build
    from graphbuilder.folder.manifest import MANIFEST
    from graphbuilder.folder.reading import build_holding

    folder = build_holding(path) or path
    is_foreign = folder.is_file() or (not (folder / MANIFEST).exists() and any(folder.rglob("*.onnx")))
    return 1 if is_foreign else open_build(folder).options.ranks


def _mpiexec(ranks: int, hosts: str | None, env: dict[str, str]) -> list[str]:
    # The environment's own comes first: it belongs to the MPI library that mpi4py will load.
    mpiexec = shutil.which("mpiexec", path=sysconfig.get_path("scripts")) or shutil.which("mpiexec")
    if mpiexec is None:
        raise OptionError(f"there is no mpiexec on the path. {mpi_job.INSTALL}")
    version = subprocess.run([mpiexec, "--version"], capture_output=True, stdin=subprocess.DEVNULL).stdout
    if b"Open MPI" not in version and b"OpenRTE" not in version:
        return [mpiexec, "-n", str(ranks), *(["-host", hosts] if hosts else [])]
    # Left alone, Open MPI gives a rank one core, and refuses more ranks than there are cores or hosts.
    options = ["--bind-to", "none", "--oversubscribe"]
    options += [word for name in env if name.startswith(_PASSED_ON) for word in ("-x", name)]
    if hosts and ":" not in hosts:
        names = hosts.split(",")
        slots = Counter(names[rank % len(names)] for rank in range(ranks))
        hosts, options = ",".join(f"{name}:{n}" for name, n in slots.items()), [*options, "--map-by", "node"]
    return [mpiexec, "-n", str(ranks), *(["--host", hosts] if hosts else []), *options]


def _environment(lifelines: str) -> dict[str, str]:
    """The ranks' environment, without the variables that make a Slurm shell look like a rank."""
    stale = ("PMI_", "PMIX_") if {"PMI_RANK", "PMIX_RANK"} & os.environ.keys() else ()
    kept = {
        name: value for name, value in os.environ.items() if "_MCA_" in name or not name.startswith(stale)
    }
    return kept | {mpi_job.LIFELINES: lifelines}


def _launch(ranks: int, hosts: str | None, drains: bool) -> int:
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    with tempfile.TemporaryDirectory() as pipes:
        lifelines = {}
        for rank in range(ranks):
            os.mkfifo(Path(pipes, str(rank)))
            lifelines[os.open(Path(pipes, str(rank)), os.O_RDONLY | os.O_NONBLOCK)] = rank
        env = _environment(pipes)
        command = [*_mpiexec(ranks, hosts, env), sys.executable, "-m", "graphbuilder", *sys.argv[1:]]
        job = subprocess.Popen(command, stdin=subprocess.PIPE, env=env)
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
            if job.returncode not in (0, _FAULT_OF_RANKS):
                _kill_stragglers(pipes)
    if status in (0, _FAULT_OF_RANKS, REFUSAL):
        return FAULT if status == _FAULT_OF_RANKS else status
    who = "a rank" if first_gone is None else f"rank {first_gone}"
    raise RankError(f"{who} died or could not start, so the job was ended (mpiexec gave status {status})")


def _first_to_end(job: "subprocess.Popen[bytes]", lifelines: dict[int, int]) -> int | None:
    """The rank of this host that ended first, or None if none ran here."""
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


def _kill_stragglers(lifelines: str) -> None:
    """Kills the ssh that Open MPI leaves to a lost host, which holds our output open."""
    mark = os.fsencode(f"{mpi_job.LIFELINES}={lifelines}")
    for variables in Path("/proc").glob("[0-9]*/environ"):
        with suppress(OSError):
            if mark in variables.read_bytes().split(b"\0"):
                os.kill(int(variables.parent.name), signal.SIGKILL)


def _stop(job: "subprocess.Popen[bytes]") -> None:
    """Stops mpiexec, which takes its ranks with it."""
    job.terminate()
    try:
        job.wait(_GRACE_SECONDS)
    except subprocess.TimeoutExpired:
        job.kill()
        job.wait()
