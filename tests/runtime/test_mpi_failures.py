"""How an MPI job fails: it says why, and leaves no process behind."""

import os
import shutil
import signal
import subprocess
from contextlib import suppress

import psutil
import pytest

from tests.support.commands import GRAPHBUILDER, command, refuses
from tests.support.mpi_jobs import EVERY_RANK, IS_MPICH, mpiexec, ranks_of, talking, under_mpiexec

pytestmark = pytest.mark.slow
SLOW_REFERENCE = """
import sys, time, numpy as np, graphbuilder as gb
from mpi4py import MPI
ends = []
def reference(tokens):
    ends.append(time.monotonic() + 5)
    while time.monotonic() < ends[0]:
        sys.argv[2] == "works" or time.sleep(1000)
    return np.zeros((len(tokens), 101))
gb.verify(sys.argv[1], reference=reference, comm=MPI.COMM_WORLD, timeout=3, threads=1)
"""
RAISING = """
import sys, graphbuilder as gb
from mpi4py import MPI
model = gb.load(sys.argv[1], comm=MPI.COMM_WORLD, threads=1)
if MPI.COMM_WORLD.Get_rank() == 1:
    model._executor.programs[0].sessions[0].run_with_iobinding = lambda *_: 1 / 0
model.start().feed([[1]])
"""


def test_mpiexecs_own_failure_is_not_a_fault_of_the_graph(built, tmp_path):
    (tmp_path / "sitecustomize.py").write_text(
        "import os\nif 'GRAPHBUILDER_LIFELINES' in os.environ: os._exit(1)"
    )
    env = os.environ | {"PYTHONPATH": str(tmp_path)}
    done = command("verify", built("llama", ring=2), "--launcher", "mpi", env=env)
    assert done.returncode == 2 and "could not start" in done.stderr


def test_the_launcher_of_another_mpi_is_named(endless_talker):
    """Each library is given what the other one's launcher would set."""
    theirs = (
        {"PMIX_RANK": "0", "OMPI_COMM_WORLD_SIZE": "2"} if IS_MPICH else {"PMI_RANK": "0", "PMI_SIZE": "2"}
    )
    advice = "pip uninstall mpich" if IS_MPICH else "use that library's own mpiexec"
    refuses("run", endless_talker, "--prompt", "w1", env=os.environ | theirs, saying=advice)


@pytest.mark.parametrize("reference", ["works", "sleeps"])
@pytest.mark.full
def test_verify_waits_for_a_reference_only_while_it_works(built, reference):
    done = under_mpiexec(2, SLOW_REFERENCE, built("llama", tp=2), reference)
    stalled = "rank 1 waited 3 s for rank 0 in waiting for the reference" in done.stderr
    assert (done.returncode != 0, stalled) == (reference == "sleeps",) * 2, done.stderr


def test_a_rank_that_stalls_before_mpi_starts_ends_the_job(endless_talker):
    words = [*GRAPHBUILDER, "run", endless_talker, "--prompt", "w1", "--launcher", "mpi", "--timeout", "3"]
    with subprocess.Popen(words, stderr=subprocess.PIPE, text=True) as job:
        while not (second := ranks_of(job).get(1)):
            assert job.poll() is None
        second.suspend()
        try:
            _, errors = job.communicate(timeout=60)
            assert psutil.wait_procs([second], timeout=10)[1] == [] or second.status() == psutil.STATUS_ZOMBIE
        finally:
            with suppress(psutil.NoSuchProcess):
                second.kill()
    assert job.returncode == 2 and "rank 0 waited 3 s for the other ranks to start MPI" in errors


def test_ranks_with_different_builds_stop_before_any_work(built, tmp_path):
    for rank, family in enumerate(["llama", "llama3"]):
        shutil.copytree(built(family, pp=2), tmp_path / str(rank))
    done = under_mpiexec(2, EVERY_RANK, tmp_path)
    assert done.returncode != 0 and "rank 1 holds another build" in done.stderr


def test_the_wrong_number_of_processes_is_said_once(built):
    done = refuses(
        "run",
        built("llama", tp=3),
        "--prompt",
        "x",
        launcher=mpiexec(2),
        saying="has 3 ranks, but MPI started 2",
    )
    assert done.stderr.count("error") == 1


def test_a_file_missing_on_one_rank_names_it(built, tmp_path):
    folder = shutil.copytree(
        built("llama", tp=2), tmp_path / "copy", ignore=shutil.ignore_patterns("rank1.onnx.data")
    )
    refuses("run", folder, "--prompt", "x", "--launcher", "mpi", saying="rank 1: ")


def test_a_rank_that_raises_ends_the_job(built):
    done = under_mpiexec(2, RAISING, built("llama", tp=2))
    assert done.returncode != 0 and "rank 1 failed: division by zero" in done.stderr


@pytest.mark.parametrize(
    ("fate", "message"),
    [(signal.SIGKILL, "rank 1 died"), (signal.SIGSTOP, "rank 0 waited 8 s for rank 1 in ")],
    ids=["dies", "stalls"],
)
@pytest.mark.full
def test_a_lost_rank_is_named_and_nothing_is_left(endless_talker, fate, message):
    with talking(endless_talker, "--timeout", 8) as (job, ranks):
        ranks[1].send_signal(fate)
        _, errors = job.communicate(timeout=60)
        assert job.returncode == 2 and message in errors and "Traceback" not in errors


@pytest.mark.parametrize("interrupt", [os.killpg, os.kill], ids=["from a terminal", "to the command alone"])
def test_ctrl_c_leaves_no_process(endless_talker, interrupt):
    with talking(endless_talker) as (job, ranks):
        interrupt(job.pid, signal.SIGINT)
        _, errors = job.communicate(timeout=60)
        assert len(ranks) == 2 and job.returncode == 130 and "Traceback" not in errors


def test_killing_the_launcher_ends_the_ranks(endless_talker):
    with talking(endless_talker) as (job, ranks):
        assert len(ranks) == 2
        job.kill()
