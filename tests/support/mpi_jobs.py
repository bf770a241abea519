"""Starts jobs under a real mpiexec, and finds their ranks' processes."""

import select
import shutil
import subprocess
import sys
import sysconfig
from contextlib import contextmanager, suppress

import psutil

from tests.support.commands import GRAPHBUILDER, run_process, take_ctrl_c

# The MPICH wheel's, or in an environment without it, the system's.
MPIEXEC = shutil.which("mpiexec", path=sysconfig.get_path("scripts")) or shutil.which("mpiexec")
IS_MPICH = b"HYDRA" in subprocess.check_output([MPIEXEC, "--version"])
EVERY_RANK = """
import sys, numpy as np, graphbuilder as gb
from mpi4py import MPI
rank = MPI.COMM_WORLD.Get_rank()
with gb.load(f"{sys.argv[1]}/{rank}", comm=MPI.COMM_WORLD, threads=1) as model:
    logits = model.start().feed([[1, 2, 3], [4]])
    tokens = model.generate_tokens([[1, 2, 3]], max_new_tokens=20, temperature=2.0)
np.savez(f"{sys.argv[1]}/result{rank}.npz", logits=logits, tokens=tokens)
"""


def mpiexec(ranks):
    return [MPIEXEC, "-n", ranks, *([] if IS_MPICH else ["--oversubscribe"])]


def ranks_of(job):
    """The processes of its ranks so far."""
    found = {}
    for process in psutil.Process(job.pid).children(recursive=True):
        with suppress(psutil.Error):
            if rank := process.environ().get("PMI_RANK" if IS_MPICH else "OMPI_COMM_WORLD_RANK"):
                found.setdefault(int(rank), process)
    return found


def under_mpiexec(ranks, script, *arguments):
    return run_process([*mpiexec(ranks), sys.executable, "-c", script, *arguments], timeout=120)


@contextmanager
def talking(folder, *flags, launcher=(), env=None):
    """Yields the command in mid-generation and its ranks' processes. Afterwards none may be left."""
    words = [
        *launcher,
        *GRAPHBUILDER,
        "run",
        folder,
        "--prompt",
        "w1",
        "--max-new-tokens",
        199000,
        "--launcher",
        "mpi",
        *flags,
    ]
    job = subprocess.Popen(
        list(map(str, words)),
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
        env=env,
        start_new_session=True,
        preexec_fn=take_ctrl_c,
    )
    family = []
    try:
        assert select.select([job.stdout], [], [], 60)[0], "no text was streamed"
        assert job.stdout.read(20), job.stderr.read()
        family = psutil.Process(job.pid).children(recursive=True)
        yield job, ranks_of(job)
        _, alive = psutil.wait_procs(family, timeout=10)
        assert [process for process in alive if process.status() != psutil.STATUS_ZOMBIE] == []
    finally:
        job.kill()
        for process in family:
            with suppress(psutil.NoSuchProcess):
                process.kill()
