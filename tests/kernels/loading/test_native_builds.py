"""Whole graphs on our kernels: which nodes are swapped, and that the tools say so."""

import copy
import json
from pathlib import Path

import numpy as np
import onnx
import onnxruntime as ort
import pytest

import graphbuilder as gb
from graphbuilder.kernels import packing
from graphbuilder.kernels.swap import preview_swap
from graphbuilder.tools.commands.benchmark import Workload, measure
from graphbuilder.tools.commands.inspection import inspect
from tests.support import mutations, peers, tiny
from tests.support.mods import mask_mod
from tests.support.parity import assert_matches, label

STOCK_WORK = {"MatMulNBits", "MatMulIntegerToFloat", "GroupQueryAttention", "MultiHeadAttention", "Attention"}
STOCK_WORK |= {"QMoE", "Softmax"}


@pytest.mark.slow
@pytest.mark.parametrize("half", ["bfloat16", "float16"])
@pytest.mark.parametrize("family", tiny.FAMILIES)
def test_a_16_bit_checkpoint_gives_fp32_results(checkpoint, tmp_path, family, half):
    import torch

    oracle = copy.deepcopy(checkpoint(family)[1])
    for parameter in oracle.parameters():
        parameter.data = parameter.data.to(getattr(torch, half)).float()
    tiny.save_checkpoint(family, oracle, tmp_path / "source")
    folder = gb.build(tmp_path / "source", tmp_path / "out", tp=1 + (half == "float16"))
    assert inspect(folder)["ranks"][0]["native_ops"]["MatMul"] >= 4
    assert_matches(folder, oracle, ["native"])


@pytest.mark.parametrize(
    ("family", "options"),
    [
        ("llama", {"quantize": "int4", "cache_dtype": "int8"}),
        ("llama", {"quantize": "int8", "cache": "growing"}),
        ("llama", {"ring": 2}),
        ("llama", {"mask_mod": mask_mod}),
        ("llama", {"target": "portable"}),
        ("gpt_oss", {"quantize": "int4"}),
        ("gemma2", {}),
        ("bloom", {}),
        ("deepseek_v3", {}),
        ("bert", {}),
    ],
    ids=lambda each: label(dict.fromkeys(each, "")) if isinstance(each, dict) else each,
)
@pytest.mark.slow
def test_bench_finds_no_heavy_node_on_stock_kernels(built, family, options):
    settings = {"device": "cpu", "threads": 1, "kernels": "native", "comm": None, "timeout": 60}
    report = measure(built(family, **options), Workload(20, 2, 2, 1), **settings)
    # The ring also merges its ranks' results with a softmax.
    heavy = STOCK_WORK - {"Softmax"} if "ring" in options else STOCK_WORK
    for shares in report["time_by_op"].values():
        assert not heavy & set(shares)
        assert {"graphbuilder.kernels.Attention", "graphbuilder.kernels.GroupQueryAttention"} & set(shares)


@pytest.mark.parametrize("quantize", [None, "int4"])
def test_verify_proves_the_file_on_stock_kernels_and_catches_a_fault_in_ours(
    checkpoint, tmp_path, quantize, monkeypatch
):
    oracle = copy.deepcopy(checkpoint("llama")[1]).bfloat16()
    oracle.save_pretrained(tmp_path / "source")
    folder = gb.build(tmp_path / "source", tmp_path / "out", quantize=quantize)
    assert gb.verify(folder, kernels="native")["kernels"].status == "passed"
    monkeypatch.setattr(packing, "_fill", lambda field, rows, fill=packing._fill: fill(field, rows[:, ::-1]))
    assert [check.name for check in gb.verify(folder).checks if check.status == "failed"] == ["kernels"]
    assert gb.verify(folder, kernels="stock").ok


def assert_opens_alike(path, feeds):
    ours, stock = gb.open_session(path, kernels="native"), ort.InferenceSession(path)
    assert isinstance(ours, ort.InferenceSession)
    assert [(x.name, x.shape) for x in ours.get_inputs()] == [(x.name, x.shape) for x in stock.get_inputs()]
    for actual, expected in zip(ours.run(None, feeds), stock.run(None, feeds), strict=True):
        assert tiny.relative_error(actual, expected) < 1e-4


def assert_rounds_as_well(path, feeds):
    """Both kinds of kernel round activations, and not alike. So the oracle is the graph that rounds none."""
    unrounded = onnx.load(path)
    for attribute in (each for node in unrounded.graph.node for each in node.attribute):
        if attribute.name == "accuracy_level":
            attribute.i = 0
    sessions = gb.open_session(path, kernels="native"), ort.InferenceSession(path)
    sessions += (ort.InferenceSession(unrounded.SerializeToString()),)
    for ours, stock, exact in zip(*(each.run(None, feeds) for each in sessions), strict=True):
        assert np.linalg.norm(ours - exact) < 1.05 * np.linalg.norm(stock - exact)


@pytest.mark.parametrize(
    ("precision", "compare"), [("fp32", assert_opens_alike), ("int4", assert_rounds_as_well)]
)
@pytest.mark.slow
@pytest.mark.full
def test_open_session_on_genais_graph(tmp_path, precision, compare):
    mutations.write_checkpoint(tmp_path)
    path = peers.genai_build(tmp_path, tmp_path / "genai", precision) / "model.onnx"
    size = json.loads((tmp_path / "genai/genai_config.json").read_text())["model"]["decoder"]["head_size"]
    ids = np.array(tiny.rows(40, 40))
    feeds = {"input_ids": ids, "attention_mask": np.ones_like(ids)}
    for past in gb.open_session(path).get_inputs()[2:]:
        feeds[past.name] = np.zeros((2, past.shape[1], 0, size), np.float32)
    compare(path, feeds)
    replaced = preview_swap(onnx.load(path, load_external_data=False), path.parent).replaced
    assert "com.microsoft.GroupQueryAttention" in replaced
    assert ("com.microsoft.MatMulNBits" in replaced) == (precision == "int4")


@pytest.mark.download
def test_open_session_on_a_graph_from_the_hub():
    from huggingface_hub import hf_hub_download

    ids = np.array(tiny.rows(30, 30))
    feeds = {"input_ids": ids, "attention_mask": np.ones_like(ids), "token_type_ids": ids * 0}
    assert_opens_alike(Path(hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx")), feeds)


def test_open_session_refuses_what_is_no_whole_graph(built, tmp_path):
    (tmp_path / "notes.onnx").write_text("not a graph")
    for path, message in (
        (built("llama", tp=2) / "rank0.onnx", "gb.load"),
        (tmp_path / "notes.onnx", "notes.onnx"),
        (tmp_path / "missing.onnx", "missing.onnx"),
    ):
        with pytest.raises(gb.Error, match=message):
            gb.open_session(path)
