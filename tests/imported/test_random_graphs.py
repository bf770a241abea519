"""A sharded graph gives the original's results, whatever its ops and sizes."""

import os

import numpy as np
import pytest

import graphbuilder as gb
from tests.support.exports import in_plain_session
from tests.support.random_graphs import random_graph
from tests.support.tiny import relative_error

MESHES = (
    {"patch": 2},
    {"ulysses": 2},
    {"ring": 3},
    {"tp": 2},
    {"patch": 4},
    {"ulysses": 3},
    {"ring": 2, "ulysses": 2},
    {"tp": 3},
    {"tp": 2, "patch": 3},
    {"tp": 2, "ulysses": 2},
    {"tp": 2, "ring": 2},
)
QUICK, ALL = len(MESHES), int(os.environ.get("RANDOM_GRAPHS", 66))


@pytest.mark.parametrize(
    "seed", [pytest.param(n, marks=[pytest.mark.slow] * (n >= QUICK)) for n in range(ALL)]
)
def test_the_sharded_graph_equals_the_original(tmp_path, seed):
    inputs = random_graph(seed, path := tmp_path / "graph.onnx")
    expected = in_plain_session(path, inputs)["y"]
    folder = gb.build(path, tmp_path / "out", **MESHES[seed % len(MESHES)])
    with gb.load(folder, threads=1, kernels="native" if seed % 2 else "stock") as model:
        actual = model.run(inputs)["y"]
    assert actual.shape == expected.shape and np.isfinite(expected).all()
    assert relative_error(actual, expected) < 1e-4
