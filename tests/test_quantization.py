"""Quantized graphs hold what they should, whatever the mesh."""

import shutil

import numpy as np
import pytest

import graphbuilder as gb
from graphbuilder import layers, ops
from graphbuilder.core.quantization import SCHEMES, quantize
from graphbuilder.folder.reading import read_manifest
from tests import tiny
from tests.tampering import Editor, editing
from tests.test_families import feed_in_steps, label

MATRIX = np.random.default_rng(0).standard_t(5, (7, 150)).astype(np.float32)


def exact_arithmetic(build, folder):
    """A copy whose kernels do not round their activations."""
    shutil.copytree(build, folder)
    for path in folder.glob("*.onnx"):
        with editing(path) as edit:
            for node in edit.nodes("MatMulNBits"):
                edit.set(node, accuracy_level=1)
    return folder


@pytest.mark.parametrize("target", ["portable", "cuda"])
@pytest.mark.parametrize("mode", SCHEMES)
def test_a_quantized_op_equals_floats_holding_the_dequantized_weights(mode, target):
    weight, floats = layers.Weight.from_array("w", MATRIX), quantize(MATRIX, SCHEMES[mode]).values()[:, :150]
    with gb.Graph(target, quantize=mode) as graph:
        x = graph.input("x", "float32", ["batch", 150])
        graph.output("whole", ops.linear(x, weight))
        graph.output("share", ops.linear(ops.narrow(x, 1, 70, 60), weight, columns=range(70, 130)))
        graph.output("rows", ops.embedding(ops.constant([[6, 0, 3]]), weight))
    report = gb.check_graph(
        graph,
        lambda x: (x @ floats.T, x[:, 70:130] @ floats[:, 70:130].T, floats[None, [6, 0, 3]]),
        tolerance=1e-5,
    )
    assert report.ok, report.checks


@pytest.mark.parametrize(("mode", "levels"), [("int4", 15), ("int8", 255)])
def test_the_search_is_no_worse_than_rounding_to_nearest(mode, levels):
    blocks = MATRIX[:, :128].reshape(-1, 64)
    step = np.ptp(blocks, axis=1, keepdims=True) / levels
    zero = np.rint(-blocks.min(axis=1, keepdims=True) / step)
    nearest = ((np.rint(blocks / step) + zero).clip(0, levels) - zero) * step
    ours = quantize(blocks, SCHEMES[mode]).values()
    assert np.square(ours - blocks).sum() <= np.square(nearest - blocks).sum()


@pytest.mark.parametrize("value", [0.0, 3.0, -1e-20])
def test_flat_blocks_survive(value):
    rows = np.full((2, 64), value, np.float32)
    np.testing.assert_allclose(quantize(rows, SCHEMES["int4"]).values(), rows, rtol=1e-5)


@pytest.mark.parametrize("mesh", [{"tp": 2}, {"tp": 5}, {"pp": 2}, {"tp": 3, "pp": 2}], ids=label)
@pytest.mark.parametrize(("family", "mode"), [("llama-tied", "int4"), ("gpt_bigcode", "int8")])
def test_sharding_is_exact(built, tmp_path, family, mode, mesh):
    rows = tiny.rows(19, 16, 5)
    with gb.load(built(family, quantize=mode, target="portable")) as model:
        expected = np.concatenate(feed_in_steps(model, rows))
    with gb.load(
        exact_arithmetic(built(family, quantize=mode, **mesh), tmp_path / "copy"), threads=1
    ) as model:
        assert tiny.relative_error(np.concatenate(feed_in_steps(model, rows)), expected) < 1e-4


@pytest.mark.parametrize("mode", [None, "int8", "int4"])
def test_tied_embeddings_are_stored_once(built, mode):
    graph = Editor(built("llama-tied", quantize=mode) / "model.onnx").graph
    tables = [t for t in graph.initializer if t.name.startswith(("embed_tokens.", "lm_head."))]
    assert sum(t.dims[0] for t in tables if not t.name.endswith(("scales", "zeros"))) == tiny.VOCAB


def test_each_rank_stores_only_its_share(built):
    def stored(**mesh):
        return [rank.weight_bytes for rank in read_manifest(built("llama", max_length=8, **mesh)).ranks]

    (whole,) = stored()
    for mesh in ({"tp": 2}, {"pp": 3}, {"tp": 2, "pp": 3}):
        assert whole <= sum(stored(**mesh)) < 1.06 * whole
    assert len(list(built("llama", ring=2, ulysses=2).glob("*.data"))) == 1
