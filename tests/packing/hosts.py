"""Starts hosts that cannot import graphbuilder."""

import pickle
import sys
from pathlib import Path

import numpy as np

from tests.support import tiny
from tests.support.commands import run_process
from tests.support.mpi_jobs import mpiexec

HOST = Path(__file__).with_name("host.py")
ROWS = np.array(tiny.rows(13, 13))
CUTS = ((0, 9), (9, 12), (12, 13))


def decoder_steps(ids=ROWS, **more):
    """A prompt, a second chunk and a decode step, for a static cache."""
    return [
        {
            "input_ids": ids[:, start:stop],
            "past_lengths": np.full(len(ids), start),
            "lengths": np.full(len(ids), stop - start),
            "total_length": np.int32([stop]),
            "logit_positions": np.tile(np.arange(stop - start), (len(ids), 1)),
            **more,
        }
        for start, stop in CUTS
    ]


def logits_of(results):
    return np.concatenate([step["logits"] for step in results], axis=1)


def expected_logits(oracle):
    return np.array([tiny.logits(oracle, row.tolist()) for row in ROWS])


def task(folder, steps, graph=None):
    graph = graph or ("rank{rank}.onnx" if (folder / "rank0.onnx").exists() else "model.onnx")
    return str(folder / "libgraphbuilder.so"), str(folder / graph), steps


def start_host(scratch, tasks, ranks=1, *, launcher=None, python=(sys.executable,), **options):
    (job := scratch / "job.pickle").write_bytes(pickle.dumps(tasks))
    launcher = launcher or (mpiexec(ranks) if ranks > 1 else [])
    return run_process([*launcher, *python, HOST, job], timeout=240, **options)


def in_host(scratch, tasks, ranks=1, **options):
    """For each rank, the results of each task."""
    done = start_host(scratch, tasks, ranks, **options)
    assert done.returncode == 0, done.stderr
    return [pickle.loads((scratch / f"job.{rank}").read_bytes()) for rank in range(ranks)]
