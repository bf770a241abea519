"""Every scheme and command under a real mpiexec, on one host and on two."""

import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from tests.support import tiny
from tests.support.commands import GRAPHBUILDER, command, refuses, succeeds
from tests.support.mpi_jobs import EVERY_RANK, MPIEXEC, mpiexec, talking, under_mpiexec
from tests.support.parity import label
from tests.support.tampering import editing

IN_PIECES = """
import sys, numpy as np
from mpi4py import MPI
from graphbuilder.runtime.ranks import mpi
mpi._PIECE = 4
world, group, me = mpi.MPIWorld(MPI.COMM_WORLD, 30), (0, 1, 2), MPI.COMM_WORLD.Get_rank()
floats, total = np.arange(10, dtype="f4") * (me + 1), np.zeros(10, "f4")
world.all_reduce("", group, floats, total)
assert total.tolist() == list(range(0, 60, 6))
mine, everyones = np.arange(9, dtype="u1") + 9 * me, np.zeros(27, "u1")
world.all_gather("", group, mine, everyones)
assert everyones.tolist() == list(range(27))
sizes, traded = [0, 2, 7], np.zeros(3 * [0, 2, 7][me], "u1")
world.all_to_all("", group, mine, sizes, traded, [sizes[me]] * 3)
assert traded.tolist() == [9 * peer + sum(sizes[:me]) + i for peer in group for i in range(sizes[me])]
arrived = np.zeros(9, "u1")
for transfer in (world.start_receive("", (me - 1) % 3, arrived), world.start_send("", (me + 1) % 3, mine)):
    transfer.wait()
assert arrived.tolist() == [9 * ((me - 1) % 3) + i for i in range(9)]
"""
BOUND = """
import os, sys, graphbuilder as gb
from mpi4py import MPI
rank = MPI.COMM_WORLD.Get_rank()
os.sched_getaffinity = lambda _: set(range(3 * rank, 3 * rank + 3))
os.cpu_count = lambda: 6
assert gb.load(sys.argv[1], comm=MPI.COMM_WORLD)._executor.threads == 3
"""
OWN_KERNELS = """
import sys, numpy as np, graphbuilder as gb
from mpi4py import MPI
rank = MPI.COMM_WORLD.Get_rank()
model = gb.load(sys.argv[1], comm=MPI.COMM_WORLD, threads=1, kernels=sys.argv[3 + rank])
logits = model.start().feed([[1, 2, 3]])[0]
np.savez(f"{sys.argv[2]}/{rank}.npz", logits=logits, sessions=len(model._executor.programs[0].sessions))
"""
MESHES = [
    {"tp": 3},
    {"pp": 2},
    {"tp": 2, "pp": 2},
    {"patch": 2},
    {"ulysses": 4},
    {"ring": 3},
    {"ring": 2, "ulysses": 2},
    {"ring": 2, "tp": 2},
]


@pytest.mark.parametrize("mesh", MESHES, ids=label)
@pytest.mark.slow
def test_run_equals_transformers(built, checkpoint, tmp_path, mesh):
    ids, lengths, oracle = np.array(tiny.rows(11, 11)), [11, 2], checkpoint("llama")[1]
    np.savez(tmp_path / "in.npz", input_ids=ids, lengths=lengths)
    files = ["--input", tmp_path / "in.npz", "--output", tmp_path / "out.npz"]
    succeeds(
        "run", built("llama", **mesh), *files, "--all-positions", "--max-new-tokens", 3, "--launcher", "mpi"
    )
    results = np.load(tmp_path / "out.npz")
    for row, length, logits, tokens in zip(ids, lengths, results["logits"], results["tokens"], strict=True):
        expected = tiny.logits(oracle, [*row[:length], *tokens])
        assert tiny.relative_error(logits[:length], expected[:length]) < 1e-4
        assert tokens.tolist() == expected[length - 1 : -1].argmax(-1).tolist()


@pytest.mark.slow
def test_verify_by_our_launcher_and_by_the_users(built, tmp_path):
    folder = shutil.copytree(built("llama", ring=2), tmp_path / "copy")
    report = json.loads(succeeds("verify", folder, "--json", launcher=mpiexec(2)))
    assert {check["status"] for check in report["checks"]} == {"passed"}
    with editing(folder / "rank1.onnx") as edit:
        edit.set(edit.nodes("FusedMatMul", "layers.1.self_attn/")[-1], alpha=0.5)
    done = command("verify", folder, "--launcher", "mpi", "--json")
    place = json.loads(done.stdout)["divergence"]
    assert (done.returncode, place["rank"], place["layer"]) == (1, 1, 1)


def test_large_buffers_go_in_pieces():
    done = under_mpiexec(3, IN_PIECES)
    assert done.returncode == 0, done.stderr


@pytest.mark.slow
@pytest.mark.parametrize("second", ["native", "stock"])
def test_a_rank_is_one_session_only_if_all_have_our_kernels(built, checkpoint, tmp_path, second):
    done = under_mpiexec(2, OWN_KERNELS, built("llama", tp=2), tmp_path, "native", second)
    assert (done.returncode, done.stderr) == (0, "")
    for result in (np.load(tmp_path / f"{rank}.npz") for rank in range(2)):
        assert (
            tiny.relative_error(result["logits"], tiny.logits(checkpoint("llama")[1], [1, 2, 3])[-1]) < 1e-4
        )
        assert (result["sessions"] <= 2) == (second == "native")


@pytest.mark.slow
def test_ranks_that_are_bound_to_cores_use_them_all(built):
    done = under_mpiexec(2, BOUND, built("llama", tp=2))
    assert done.returncode == 0, done.stderr


@pytest.mark.parametrize("flags", [[], ["--launcher", "mpi"]], ids=["threads", "mpi"])
@pytest.mark.parametrize(
    "variables",
    [{}, {"SLURM_PTY_PORT": "4", "PMIX_RANK": "0", "PMIX_NAMESPACE": "x"}],
    ids=["bare", "srun --pty"],
)
@pytest.mark.slow
def test_a_slurm_shell_is_not_a_rank(endless_talker, variables, flags):
    env = os.environ | {"SLURM_STEP_NUM_TASKS": "4", "SLURM_PROCID": "0"} | variables
    command = [*GRAPHBUILDER, "run", endless_talker, "--prompt", "w1", "--max-new-tokens", "2", *flags]
    on_a_terminal = "import pty, sys; sys.exit(bool(pty.spawn(sys.argv[1:])))"
    done = subprocess.run(
        [sys.executable, "-c", on_a_terminal, *command],
        env=env,
        stdin=subprocess.DEVNULL,
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0 and len(re.findall(r"\bw\d+", done.stdout)) == 2, done.stdout


@pytest.mark.slow
def test_the_tasks_of_an_srun_from_such_a_shell_are_one_job(endless_talker):
    # Without this variable of its own, MPICH's mpiexec gives a task what `srun --mpi=pmi2` does.
    task = [
        "env",
        "-u",
        "MPI_LOCALRANKID",
        *GRAPHBUILDER,
        "run",
        endless_talker,
        "--prompt",
        "w1",
        "--max-new-tokens",
        "1",
    ]
    env = os.environ | {"SLURM_PTY_PORT": "4"}
    done = subprocess.run(
        [MPIEXEC, "-n", "2", *task], env=env, capture_output=True, text=True, start_new_session=True
    )
    assert done.returncode == 0 and len(done.stdout.split()) == 1, done.stderr


def test_a_later_task_of_an_srun_without_mpi_is_refused(endless_talker):
    env = os.environ | {"SLURM_STEP_NUM_TASKS": "2", "SLURM_PROCID": "1"}
    refuses("run", endless_talker, "--prompt", "w1", env=env, saying="--mpi=pmi2")


@pytest.mark.slow
def test_bench(built):
    figures = json.loads(
        succeeds("bench", built("llama", tp=2), "--launcher", "mpi", "--json", "--repeats", 1)
    )
    assert figures["ranks"] == 2 and figures["decode_tokens_per_s"] > 0


@pytest.mark.slow
def test_each_process_needs_only_its_own_files_and_all_get_one_result(built, checkpoint, tmp_path):
    for rank in range(2):
        shutil.copytree(
            built("llama", pp=2), tmp_path / str(rank), ignore=shutil.ignore_patterns(f"rank{1 - rank}.*")
        )
    done = under_mpiexec(2, EVERY_RANK, tmp_path)
    assert done.returncode == 0, done.stderr
    first, second = (np.load(tmp_path / f"result{rank}.npz") for rank in range(2))
    assert all(np.array_equal(first[key], second[key]) for key in ("logits", "tokens"))
    assert tiny.relative_error(first["logits"][1], tiny.logits(checkpoint("llama")[1], [4])[0]) < 1e-4


@pytest.mark.slow
@pytest.mark.full
def test_two_hosts_over_tcp_and_a_cut_link(endless_talker, built, two_hosts, tmp_path):
    launcher, env, cut_link = two_hosts
    there = {"launcher": launcher, "env": env}
    hosts = ["--hosts", "10.77.0.1,10.77.0.2"]

    short = ["run", endless_talker, "--prompt", "w1", "--max-new-tokens", 8]
    assert succeeds(*short, "--launcher", "mpi", *hosts, **there) == command(*short).stdout
    assert "OK" in succeeds("verify", built("llama", tp=3), "--launcher", "mpi", *hosts, **there)
    with talking(endless_talker, *hosts, "--timeout", 8, **there) as (job, ranks):
        assert len({Path(f"/proc/{process.pid}/ns/net").readlink() for process in ranks.values()}) == 2
        cut_link()
        _, errors = job.communicate(timeout=60)
        assert job.returncode == 2 and "rank 0 waited 8 s for rank 1 in " in errors
