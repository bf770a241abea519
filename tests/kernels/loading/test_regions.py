"""The loader swaps the regions that our ops record, and only while their nodes are as they were emitted."""

import shutil
from collections import Counter

import numpy as np
import onnx
import pytest

import graphbuilder as gb
from graphbuilder.core.weights import Rounded, Rounding, Segment, Weight
from graphbuilder.kernels.swap import preview_swap
from tests.support import ROOT, tiny


def ops_after_the_swap(path):
    model = onnx.load(path, load_external_data=False)
    return Counter(node.op_type for node in preview_swap(model, path.parent).model.graph)


@pytest.mark.parametrize("age", ["new", "format 2"])
def test_every_rotated_product_is_swapped(built, age):
    folder = built("llama", quantize="int8") if age == "new" else ROOT / "tests/released/format-2-int8"
    path = min(folder.glob("*.onnx"))
    assert "MatMulIntegerToFloat" in {node.op_type for node in onnx.load(path).graph.node}
    assert not ops_after_the_swap(path)["MatMulIntegerToFloat"]


def test_an_edited_region_keeps_its_own_nodes(built, tmp_path):
    path = shutil.copytree(built("llama", quantize="int8"), tmp_path / "build") / "model.onnx"
    model = onnx.load(path, load_external_data=False)
    next(node for node in model.graph.node if node.op_type == "Abs").op_type = "Relu"
    onnx.save(model, path)
    assert ops_after_the_swap(path)["MatMulIntegerToFloat"] == 1


@pytest.mark.parametrize("options", [{}, {"tp": 2}, {"target": "portable"}], ids=str)
def test_blocks_with_a_float_offset_keep_their_numbers(tmp_path, options):
    """As GGUF's Q4_1 has them: weight = code * scale + offset."""
    random = np.random.default_rng(0)

    def q4_1(name, rows, columns):
        codes = random.integers(0, 16, (rows, columns), np.uint8)
        scales = random.uniform(0.01, 0.03, (rows, columns // 32)).astype(np.float16).astype(np.float32)
        offsets = random.uniform(-0.25, -0.05, scales.shape).astype(np.float32)
        numbers = codes * scales.repeat(32, 1) + offsets.repeat(32, 1)
        rounding = Rounding(
            prepared=lambda at: Rounded(codes[at], scales[at], -offsets[at] / scales[at]),
            prepared_as="int4-offset",
        )
        segment = Segment(name, range(rows), range(columns), rounding=rounding)
        return numbers, Weight(name, numbers.shape, lambda a, b: numbers[a:b], segments=(segment,))

    (up, stored_up), (down, stored_down) = (
        q4_1("up_proj.weight", 256, 128),
        q4_1("down_proj.weight", 128, 256),
    )
    spec = gb.MLPSpec(hidden_size=128, inner_size=256, gated=False, activation="relu")
    block = gb.Block(
        lambda weights, x, *_: gb.layers.MLP(spec, weights)(x),
        128,
        {"up_proj.weight": stored_up, "down_proj.weight": stored_down},
        reference=lambda x: np.maximum(x @ up.T, 0) @ down.T,
    )
    folder = gb.build(block, tmp_path, quantize="int4", **options)
    assert '"int4-offset"' in (folder / "manifest.json").read_text()
    report = gb.verify(folder, source=block, threads=1)
    assert report.ok and report["kernels"].status == "passed", report
    x = random.standard_normal((1, 9, 128), np.float32)
    with gb.load(folder, threads=1) as model:
        assert tiny.relative_error(model.start().feed(x), np.maximum(x @ up.T, 0) @ down.T) < 0.03
