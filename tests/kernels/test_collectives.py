"""The collectives that run inside a session, between threads."""

import threading
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from onnx import helper

import graphbuilder as gb
from graphbuilder.core.target import COLLECTIVES
from graphbuilder.runtime.backends.cpu import HOST
from graphbuilder.runtime.execution.links import open_links
from graphbuilder.runtime.execution.program import Binding, Program
from graphbuilder.runtime.execution.sessions import Settings
from graphbuilder.runtime.ranks.threads import ThreadWorld
from tests.kernels.graphs import RANDOM, assert_close, examples, node, normal

DTYPES = st.sampled_from([np.float32, np.float16, np.int64, np.uint8]).map(np.dtype)


def collective(op, inputs, outputs, **attributes):
    return node(f"{COLLECTIVES}.{op}", inputs, outputs, name=f"{[*outputs, 'x'][0]}/{op}", **attributes)


def graph_of(nodes, outputs, dtype=np.float32, shape=("n",)):
    """A rank's graph, whose one input is x."""

    def declare(name, dims=None):
        element = helper.np_dtype_to_tensor_dtype(np.dtype(dtype))
        return helper.make_tensor_value_info(name, element, dims)

    graph = helper.make_graph(nodes, "test", [declare("x", shape)], list(map(declare, outputs)))
    opsets = [helper.make_opsetid(*each) for each in (("", 24), (COLLECTIVES, 1))]
    return helper.make_model(graph, opset_imports=opsets, ir_version=10)


def summing(ranks, *outputs):
    """`first` is the sum of the ranks' x, and `second` that of their -x."""
    nodes = [
        collective("AllReduce", ["x"], ["first"], group=range(ranks)),
        node("Neg", ["x"], ["minus"]),
        collective("AllReduce", ["minus"], ["second"], group=range(ranks)),
    ]
    return graph_of(nodes, outputs)


class Job:
    """Ranks as threads, each with its own graph."""

    def __init__(self, library, graphs, timeout=600):
        self.world = ThreadWorld(len(graphs), timeout)
        self._outputs = [[value.name for value in each.graph.output] for each in graphs]
        links, settings = (
            open_links(library, self.world),
            Settings(threads=1, passes=HOST.load_passes(library)),
        )
        self.programs = [
            Program(graph, Path(), settings, rank, link=links[rank.rank])
            for graph, rank in zip(graphs, self.world.communicators, strict=True)
        ]

    def step(self, rank, x):
        x = x if isinstance(x, np.ndarray) else np.float32(x)
        binding = Binding(self.programs[rank], {"x": HOST.holding(x)}, reusable=False)
        binding.run()
        return [binding.values[name].read() for name in self._outputs[rank]]

    def run(self, inputs):
        return self.world.run(lambda rank: self.step(rank, inputs[rank]))


@examples(15)
@given(RANDOM, st.integers(2, 5), st.sampled_from([0, 1, 37, 2**14, 2**14 + 1, 70001]))
def test_every_rank_gets_the_same_bits_of_the_sum(library, random, ranks, size):
    job = Job(library, [summing(ranks, "first", "second") for _ in range(ranks)])
    for inputs in normal(random, 3, ranks, size):
        results = job.run(inputs)
        assert_close(np.array(results[0]), np.outer([1, -1], inputs.sum(0, np.float64)))
        assert all(np.array_equal(each, results[0]) for each in results)
    assert {program.bytes_sent for program in job.programs} == {6 * (2 * (ranks - 1) * 4 * size // ranks)}
    job.world.close()


@examples(15)
@given(RANDOM, st.integers(2, 4), st.sampled_from([0, 1, 33]), DTYPES)
def test_each_collective_moves_what_numpy_does(library, random, ranks, width, dtype):
    group, sizes = random.permutation(ranks).tolist(), random.integers(0, 3, (ranks, ranks))
    inputs = [
        random.integers(0, 99, (sizes[group.index(r)].sum(), width)).astype(dtype) for r in range(ranks)
    ]

    def graph(me):
        nodes = [
            node("ReduceMax", ["x", "first_axis"], ["peaks"]),
            collective("ShiftStart", ["peaks"], ["ticket"], group=group),
            collective("AllGather", ["peaks"], ["gathered"], group=group),
            collective(
                "AllToAll", ["x"], ["traded"], group=group, send_sizes=sizes[me], receive_sizes=sizes[:, me]
            ),
            collective("ShiftWait", ["ticket"], ["shifted"]),
        ]
        axis = node("Constant", [], ["first_axis"], value_ints=[0])
        return graph_of([axis, *nodes], ["peaks", "gathered", "traded", "shifted"], dtype, ("n", "m"))

    job = Job(library, [graph(group.index(rank)) for rank in range(ranks)])
    results = job.run(inputs)
    for me, rank in enumerate(group):
        _, gathered, traded, shifted = results[rank]
        parts = [np.split(inputs[peer], sizes[i].cumsum())[me] for i, peer in enumerate(group)]
        assert np.array_equal(gathered, [results[peer][0] for peer in group])
        assert np.array_equal(traded, np.concatenate(parts))
        assert np.array_equal(shifted, results[group[me - 1]][0])
    job.world.close()


def test_a_rank_takes_part_in_a_sum_that_it_does_not_use(library):
    job = Job(library, [summing(2, "first"), summing(2, "second")], timeout=20)
    assert np.array(job.run([[1], [2]])).tolist() == [[[3]], [[-3]]]


def test_the_ranks_go_on_after_one_has_raised(library):
    job = Job(library, [summing(3, "second") for _ in range(3)])
    for _ in range(2):
        with pytest.raises(gb.Error, match="rank 1 failed: division by zero"):
            job.world.run(lambda rank: 1 / 0 if rank == 1 else job.step(rank, [9]))
        assert np.array(job.run([[1], [2], [3]])).tolist() == [[[-6]]] * 3


def test_a_rank_that_stalls_is_named_with_the_node(library):
    job, never = Job(library, [summing(3, "second") for _ in range(3)], timeout=0.3), threading.Event()
    with pytest.raises(gb.Error, match="for rank 2 in AllReduce in first"):
        job.world.run(lambda rank: never.wait() if rank == 2 else job.step(rank, [1]))
    never.set()


@pytest.mark.parametrize("size", [0, 2])
def test_ranks_that_disagree_on_a_size_fail(library, size):
    with pytest.raises(gb.Error, match="differ in size"):
        Job(library, [summing(2, "second") for _ in range(2)], timeout=20).run([[1], [1] * size])
