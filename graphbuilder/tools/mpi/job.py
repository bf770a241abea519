"""A command's side of being one process of an MPI job: noticing it, joining it, and failing in it."""

import ctypes
import os
import signal
import sys
import threading
import time
from importlib.metadata import distributions
from pathlib import Path
from typing import Any

from graphbuilder.util.errors import OptionError
from graphbuilder.util.printable import printable

# A folder of pipes, one a rank. Each rank holds its own open, so the launcher sees which dies first.
LIFELINES = "GRAPHBUILDER_LIFELINES"
INSTALL = 'MPI needs mpi4py and an MPI library; pip install "graphbuilder[mpi]" brings both'
_RANK_VARIABLES = ("OMPI_COMM_WORLD_RANK", "PMI_RANK", "PMIX_RANK")
_GRACE_SECONDS = 3


def stated_size() -> int | None:
    """How many processes MPI's launcher started, as far as it says. None if it did not start this one."""
    env = os.environ
    if "OMPI_COMM_WORLD_SIZE" in env:
        return int(env["OMPI_COMM_WORLD_SIZE"])
    if _stated_rank() is None:
        return None
    size = int(env.get("PMI_SIZE") or env.get("SLURM_STEP_NUM_TASKS") or 1)
    # Only MPICH's mpiexec sets this variable, so it tells its ranks from the shell that started them.
    return None if _is_in_slurm_shell() and "MPI_LOCALRANKID" not in env else size


def check_not_a_lone_task() -> None:
    """Refuses to run all ranks once more, in a later one of the tasks that `srun` started without MPI."""
    tasks = int(os.environ.get("SLURM_STEP_NUM_TASKS") or 1)
    if tasks > 1 and os.environ.get("SLURM_PROCID", "0") != "0":
        raise OptionError(
            f"srun started {tasks} tasks without MPI, so each would run every rank; add --mpi=pmi2 or "
            "--mpi=pmix to srun, or --launcher threads to this command if that is what you want"
        )


def _is_in_slurm_shell() -> bool:
    """True if this runs in the shell of `srun --pty`, which looks like a task, and not in a task from there.

    Both have the variable. Slurm starts each task in a session of its own, which has no terminal.
    """
    if "SLURM_PTY_PORT" not in os.environ:
        return False

    try:
        os.close(os.open("/dev/tty", os.O_RDONLY))
    except OSError:
        return False
    return True


def join(timeout: float) -> Any:
    """Joins the MPI job, and returns its world communicator."""
    # Python cannot raise KeyboardInterrupt inside a blocking MPI call.
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    if LIFELINES in os.environ:
        _hold_lifeline()
    try:
        import mpi4py

        mpi4py.rc(initialize=False, finalize=True)
        from mpi4py import MPI
    except (ImportError, RuntimeError):
        raise OptionError(INSTALL) from None
    _check_pmix(MPI)
    _initialize(MPI, timeout)
    if MPI.COMM_WORLD.Get_size() == 1 < (stated_size() or 1):
        raise OptionError(
            f"mpi4py loaded {MPI.get_vendor()[0]}, but another MPI's launcher started it, so every process "
            "stands alone; use that library's own mpiexec"
        )
    return MPI.COMM_WORLD


def report_failure(message: str) -> None:
    """Prints an error once if every rank failed. A rank that failed alone ends the job."""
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


def _stated_rank() -> str | None:
    return next((os.environ[name] for name in _RANK_VARIABLES if name in os.environ), None)


def _check_pmix(mpi: Any) -> None:
    """Refuses a launcher whose PMIx the MPI library lacks. The library would abort without a cause."""
    is_the_wheel = mpi.get_vendor()[0] == "MPICH" and any(distributions(name="mpich"))
    needs_pmix = "PMIX_RANK" in os.environ and "PMI_RANK" not in os.environ
    if is_the_wheel and needs_pmix and "pmix" not in mpi.Get_library_version().lower():
        raise OptionError(
            "this launcher speaks PMIx, which the MPICH wheel does not; `pip uninstall mpich`, so that "
            "mpi4py loads the cluster's own MPI, or use --launcher mpi or `srun --mpi=pmi2`"
        )


def _initialize(mpi: Any, timeout: float) -> None:
    def give_up() -> None:
        print(
            f"error: rank {_stated_rank()} waited {timeout:g} s for the other ranks to start MPI; "
            "if they are just slow, raise --timeout",
            file=sys.stderr,
            flush=True,
        )
        os._exit(2)

    deadline = threading.Timer(min(timeout, threading.TIMEOUT_MAX), give_up)
    if timeout > 0:
        deadline.start()
    try:
        # mpi4py's own call keeps the GIL while it waits, so the timer could never fire.
        ctypes.CDLL(mpi.__file__).MPI_Init_thread(
            None, None, mpi.THREAD_MULTIPLE, ctypes.byref(ctypes.c_int())
        )
    finally:
        deadline.cancel()
    mpi.COMM_WORLD.Set_errhandler(mpi.ERRORS_RETURN)


def _hold_lifeline() -> None:
    lifeline = Path(os.environ[LIFELINES], str(_stated_rank()))
    if lifeline.is_fifo():
        os.open(lifeline, os.O_WRONLY | os.O_NONBLOCK)
    if _stated_rank() == "0":
        threading.Thread(target=_obey_launcher, name="launcher", daemon=True).start()


def _obey_launcher() -> None:
    """Follows our launcher's pipe, which mpiexec passes on as rank 0's input on any host.

    It closes if the launcher dies.
    """
    while os.read(0, 1):
        os.kill(os.getpid(), signal.SIGTERM)
    os._exit(2)
