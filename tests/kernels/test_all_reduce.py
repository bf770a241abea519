"""The all-reduce that runs inside a session, between threads."""

import threading
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from onnx import TensorProto, helper

import graphbuilder as gb
from graphbuilder.core.target import COLLECTIVES
from graphbuilder.runtime.backends.cpu import HOST
from graphbuilder.runtime.execution.all_reduce import SharedAllReduce
from graphbuilder.runtime.execution.program import Binding, Program
from graphbuilder.runtime.execution.sessions import Settings
from graphbuilder.runtime.ranks.threads import ThreadWorld
from tests.kernels.graphs import RANDOM, assert_close, examples, node, normal


def summing_graph(ranks, outputs):
    """`first` is the sum of the ranks' x, and `second` that of their -x."""

    def all_reduce(x, y):
        return node(f"{COLLECTIVES}.AllReduce", [x], [y], name=f"{y}/sum", group=range(ranks))

    def declare(*names):
        return [helper.make_tensor_value_info(name, TensorProto.FLOAT, ["n"]) for name in names]

    nodes = [all_reduce("x", "first"), node("Neg", ["x"], ["minus"]), all_reduce("minus", "second")]
    graph = helper.make_graph(
        nodes, "test", declare("x"), declare(*outputs), value_info=declare("first", "minus", "second")
    )
    opsets = [helper.make_opsetid(*each) for each in (("", 24), (COLLECTIVES, 1))]
    return helper.make_model(graph, opset_imports=opsets, ir_version=10)


class Job:
    """Ranks as threads, each of which gives its own `outputs` of the summing graph."""

    def __init__(self, library, outputs, timeout=600):
        self.world, self._outputs = ThreadWorld(len(outputs), timeout), outputs
        ends, settings = (
            SharedAllReduce.for_ranks(library, self.world),
            Settings(threads=1, passes=HOST.load_passes(library)),
        )
        self.programs = [
            Program(summing_graph(len(outputs), names), Path(), settings, rank, all_reduce=ends[rank.rank])
            for names, rank in zip(outputs, self.world.communicators, strict=True)
        ]
        assert all(len(program.parts) == 1 for program in self.programs)

    def step(self, rank, x):
        binding = Binding(self.programs[rank], {"x": HOST.holding(np.float32(x))}, reusable=False)
        binding.run()
        return [binding.values[name].read() for name in self._outputs[rank]]

    def run(self, inputs):
        return self.world.run(lambda rank: self.step(rank, inputs[rank]))


@examples(15)
@given(RANDOM, st.integers(2, 5), st.sampled_from([0, 1, 37, 2**14, 2**14 + 1, 70001]))
def test_every_rank_gets_the_same_bits_of_the_sum(library, random, ranks, size):
    job = Job(library, [["first", "second"]] * ranks)
    for inputs in normal(random, 3, ranks, size):
        results = job.run(inputs)
        assert_close(np.array(results[0]), np.outer([1, -1], inputs.sum(0, np.float64)))
        assert all(np.array_equal(each, results[0]) for each in results)
    assert {program.bytes_sent for program in job.programs} == {6 * (2 * (ranks - 1) * 4 * size // ranks)}
    job.world.close()


def test_a_rank_takes_part_in_a_sum_that_it_does_not_use(library):
    job = Job(library, [["first"], ["second"]], timeout=20)
    assert np.array(job.run([[1], [2]])).tolist() == [[[3]], [[-3]]]


def test_the_ranks_go_on_after_one_has_raised(library):
    job = Job(library, [["second"]] * 3)
    for _ in range(2):
        with pytest.raises(gb.Error, match="rank 1 failed: division by zero"):
            job.world.run(lambda rank: 1 / 0 if rank == 1 else job.step(rank, [9]))
        assert np.array(job.run([[1], [2], [3]])).tolist() == [[[-6]]] * 3


def test_a_rank_that_stalls_is_named_with_the_node(library):
    job, never = Job(library, [["second"]] * 3, timeout=0.3), threading.Event()
    with pytest.raises(gb.Error, match="for rank 2 in AllReduce in first"):
        job.world.run(lambda rank: never.wait() if rank == 2 else job.step(rank, [1]))
    never.set()


@pytest.mark.parametrize("size", [0, 2])
def test_ranks_that_disagree_on_a_size_fail(library, size):
    with pytest.raises(gb.Error, match="differ in size"):
        Job(library, [["second"]] * 2, timeout=20).run([[1], [1] * size])
