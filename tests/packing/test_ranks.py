"""Packed ranks under a real mpiexec, in hosts that have only onnxruntime."""

import os
import pickle
import sys
from pathlib import Path

import numpy as np
import pytest

import graphbuilder as gb
from tests.packing.hosts import (
    HOST,
    decoder_steps,
    expected_logits,
    in_host,
    logits_of,
    start_host,
    task,
)
from tests.support import tiny
from tests.support.commands import run_process
from tests.support.mpi_jobs import IS_MPICH, mpiexec, under_mpiexec
from tests.support.parity import label

pytestmark = pytest.mark.slow
MESHES = [{"tp": 3}, {"pp": 2}, {"patch": 2}, {"ulysses": 2}, {"ring": 3}, {"ring": 2, "tp": 2, "pp": 2}]
# The start of a host's program, in which `step()` opens the rank's graph and runs it.
MISBEHAVING = f"""
import pickle, runpy, sys, time
host = runpy.run_path({str(HOST)!r})
rank, (library, graph, steps) = host["RANK"], pickle.loads(bytes.fromhex(sys.argv[1]))
step = lambda steps=steps, graph=graph: host["run"](library, graph, steps)
"""


def misbehaves(folder, code, ranks=2):
    done = under_mpiexec(ranks, MISBEHAVING + code, pickle.dumps(task(folder, decoder_steps()[:1])).hex())
    assert done.returncode != 0
    return done.stderr


@pytest.mark.parametrize("mesh", MESHES, ids=label)
def test_each_mesh_matches_transformers(built, packed, checkpoint, tmp_path, mesh):
    tasks, ranks = [task(packed(built("llama", **mesh)), decoder_steps())], int(np.prod([*mesh.values()]))
    for (results,) in in_host(tmp_path, tasks, ranks):
        assert tiny.relative_error(logits_of(results), expected_logits(checkpoint("llama")[1])) < 2e-4


def test_a_mixed_mesh_on_two_hosts(built, packed, checkpoint, two_hosts, tmp_path):
    tasks = [task(packed(built("llama", ring=2, tp=2)), decoder_steps())]
    inside, env, _ = two_hosts
    hosts = ["-host" if IS_MPICH else "--host", "10.77.0.1:2,10.77.0.2:2"]
    for (results,) in in_host(tmp_path, tasks, 4, launcher=[*inside, *mpiexec(4), *hosts], env=env):
        assert tiny.relative_error(logits_of(results), expected_logits(checkpoint("llama")[1])) < 2e-4


def test_a_host_that_has_started_mpi_itself(built, packed):
    code = "from mpi4py import MPI\nassert MPI.COMM_WORLD.allreduce(1) == 2\nstep()\nMPI.COMM_WORLD.Barrier()"
    given = pickle.dumps(task(packed(built("llama", pp=2)), decoder_steps())).hex()
    done = under_mpiexec(2, MISBEHAVING + code, given)
    assert (done.returncode, done.stderr) == (0, "")


@pytest.mark.parametrize(
    ("code", "ranks", "message"),
    [
        ("step(graph=graph.format(rank=rank % 2))", 3, "is for 2 ranks, but MPI started 3"),
        ("step(graph=graph.format(rank=0))", 2, "rank 1 has opened the graph of rank 0"),
        ("steps[0]['input_ids'][0, 0] = rank; step()", 2, "rank 1 was given other tokens"),
        ("step(); rank or step()", 2, "rank 1 has ended"),
        ("step(); sys.exit(3) if rank else time.sleep(99)", 2, "rank 1 failed"),
        ("steps[0]['lengths'] += 99 * rank; step()", 2, "rank 1 failed"),
        (
            "import os; os.environ['GRAPHBUILDER_TIMEOUT'] = '2'; step(); time.sleep(99 * rank); step()",
            2,
            "waited 2 s for rank 1",
        ),
    ],
)
def test_ranks_that_do_not_belong_together_end_the_job(built, packed, code, ranks, message):
    assert message in misbehaves(packed(built("llama", pp=2)), code, ranks)


def test_a_rank_without_its_launcher(built, packed, tmp_path):
    done = start_host(tmp_path, [task(packed(built("llama", pp=2)), decoder_steps())])
    assert done.returncode == 1 and "mpiexec" in done.stderr


@pytest.mark.download
@pytest.mark.full
def test_smollm2_on_two_ranks_of_genai_gives_transformers_tokens(tmp_path):
    from transformers import AutoModelForCausalLM, AutoTokenizer

    name, question = "HuggingFaceTB/SmolLM2-135M-Instruct", "What is gravity?"
    folder = gb.pack(gb.build(name, tmp_path / "build", runtime="genai", tp=2), tmp_path / "packed")
    example = Path(__file__).parents[2] / "examples/generate_in_genai.py"
    done = run_process([*mpiexec(2), sys.executable, example, folder, question], timeout=200, cwd=os.sep)
    assert done.returncode == 0, done.stderr
    tokenizer, chat = AutoTokenizer.from_pretrained(name), [{"role": "user", "content": question}]
    prompt = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_tensors="pt")["input_ids"]
    oracle = AutoModelForCausalLM.from_pretrained(name, dtype="float32")
    answer = oracle.generate(prompt, max_new_tokens=32, do_sample=False)[0, prompt.shape[1] :]
    assert done.stdout.strip() == tokenizer.decode(answer).strip()
