"""The DSL's ops on the WebGPU provider."""

import numpy as np
import pytest

import graphbuilder as gb
from graphbuilder import ops
from graphbuilder.folder.protos import read_model
from graphbuilder.runtime.backends import choose_device
from graphbuilder.runtime.execution.sessions import Settings, open_session
from graphbuilder.verification.report import TOLERANCES, relative_error
from tests.support.onnx_cases import CASES, traced

pytestmark = pytest.mark.webgpu
FLOAT_OPS = {
    "exp": np.exp,
    "tanh": np.tanh,
    "sin": np.sin,
    "cos": np.cos,
    "sigmoid": lambda x: 1 / (1 + np.exp(-x)),
}


def assert_right(graph, reference, inputs):
    report = gb.check_graph(graph, reference, inputs, device="webgpu")
    assert report.ok, report.checks


@pytest.mark.slow
@pytest.mark.parametrize(
    "case", [case for case in CASES if "bf16" not in case.name], ids=lambda case: case.name
)
def test_onnxs_own_case(case, tmp_path):
    graph, arrays, expected = traced(case, "webgpu")
    graph.save(path := tmp_path / "case.onnx")
    results = open_session(read_model(path), path, Settings(choose_device("webgpu"))).run(None, arrays)
    for actual, wanted in zip(results, expected, strict=True):
        # Hidden scores are -inf.
        finite = np.isfinite(wanted)
        assert np.array_equal(actual[~finite], wanted[~finite])
        assert (
            relative_error(actual[finite], wanted[finite])
            < TOLERANCES["fp16" if wanted.itemsize == 2 else "fp32"]
        )


def test_integer_ops_without_a_kernel_follow_numpy():
    with gb.Graph("webgpu") as graph:
        a, b = (graph.input(name, "int64", ["count"]) for name in "ab")
        results = {
            "mod": a % b,
            "floor": ops.floor_divide(a, b),
            "abs": abs(a),
            "neg": -a,
            "or": (a > 0) | (b > 0),
        }
        for name, result in results.items():
            graph.output(name, result)
    a, b = np.mgrid[-7:8, -3:4].reshape(2, -1)
    assert_right(
        graph, lambda a, b: (a % b, a // b, abs(a), -a, (a > 0) | (b > 0)), {"a": a, "b": np.where(b, b, 5)}
    )


@pytest.mark.parametrize("name", FLOAT_OPS)
def test_float_op(name):
    with gb.Graph("webgpu") as graph:
        graph.output("y", getattr(ops, name)(graph.input("x", "float32", ["count"])))
    assert_right(graph, FLOAT_OPS[name], {"x": np.linspace(-80, 80, 101)})
