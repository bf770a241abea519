"""`verify` raises no false alarm, says what it skipped, and meets damaged files calmly."""

import json
import shutil
import tempfile

import numpy as np
import onnx
import pytest

import graphbuilder as gb
from graphbuilder import layers, ops
from tests.support import tiny
from tests.support.commands import refuses, succeeds
from tests.support.parity import label, matrix
from tests.support.reports import LAYERS, assert_all_passed
from tests.support.tampering import editing, refresh_checksums

PRECISIONS = [
    {},
    {"target": "portable", "cache": "growing"},
    {"target": "cuda"},
    {"quantize": "int4", "tp": 3},
    {"quantize": "int8", "target": "portable", "pp": 2},
]
MORE = [
    {"dtype": "fp16"},
    {"dtype": "fp16", "target": "portable"},
    {"quantize": "int8"},
    {"quantize": "int4", "target": "portable"},
    {"quantize": "int4", "dtype": "fp16"},
    {"quantize": "int4", "target": "cuda"},
    {"quantize": "int8", "target": "cuda", "cache": "growing", "tp": 2},
    {"target": "cuda", "dtype": "fp32"},
    {"pp": "0,1,1,0"},
    {"max_length": 9},
    *({"target": target, scheme: 3} for target in ("cpu", "cuda") for scheme in ("patch", "ulysses", "ring")),
    {"ring": 2, "ulysses": 2, "tp": 2, "pp": 2},
]


@pytest.mark.parametrize(("family", "options"), matrix(tiny.FAMILIES, PRECISIONS, quick=1))
@pytest.mark.slow
@pytest.mark.full
def test_no_false_alarm_in_any_family(built, family, options):
    assert_all_passed(gb.verify(built(family, **options), threads=1))


@pytest.mark.parametrize("options", MORE, ids=label)
@pytest.mark.parametrize("family", ["gpt_bigcode", "qwen2"])
@pytest.mark.slow
def test_no_false_alarm_at_any_precision_or_on_any_mesh(built, family, options):
    if family == "qwen2" and options == {"pp": "0,1,1,0"}:
        options = {"pp": "0,2,1,0"}
    assert_all_passed(gb.verify(built(family, **options), threads=1))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("layer", "options"),
    [
        (layer, options)
        for layer in LAYERS
        for options in ({}, {"tp": 3, "target": "cuda"}, {"quantize": "int4"})
    ]
    + [
        (layer, {scheme: 2}) for layer in ("folded", "plain cross") for scheme in ("patch", "ulysses", "ring")
    ],
    ids=str,
)
def test_no_false_alarm_on_a_layer(tmp_path, layer, options):
    spec = gb.AttentionSpec(**{"hidden_size": 48, "heads": 4, "max_length": 300, **LAYERS[layer]})
    assert_all_passed(gb.verify(gb.build(spec, tmp_path, **options), threads=1))


@pytest.mark.parametrize("preset", ["chatglm2", "starcoder", "sdxl-self", "sdxl-cross", "opensora"])
@pytest.mark.slow
@pytest.mark.full
def test_presets_verify(tmp_path, preset):
    assert_all_passed(gb.verify(gb.build(preset, tmp_path, max_length=600)))


@pytest.mark.parametrize("options", [{}, {"tp": 2, "ring": 2}, {"quantize": "int4"}], ids=label)
@pytest.mark.slow
def test_bf16_is_checked_on_a_cpu_through_a_widened_copy(built, options):
    report = gb.verify(built("llama", target="cuda", dtype="bf16", **options))
    assert_all_passed(report)
    assert any("bf16 ran as a copy" in line for line in report.coverage)


def test_a_block_gets_the_checks_that_need_no_reference(tmp_path):
    spec = gb.AttentionSpec(hidden_size=8, heads=2, rotary={})
    weights = {f"{name}_proj.weight": np.random.default_rng(ord(name)).normal(size=(8, 8)) for name in "qkvo"}
    block = gb.Block(lambda w, x, tokens, _: layers.Attention(spec, w)(x, tokens), 8, weights, causal=True)
    report = gb.verify(gb.build(block, tmp_path, ring=2))
    assert report.ok
    assert [report[name].status for name in ("prefill", "chunking", "batching")] == [
        "skipped",
        "passed",
        "passed",
    ]


def test_transformers_catches_what_our_config_reader_gets_wrong(checkpoint, tmp_path, monkeypatch):
    monkeypatch.setattr("graphbuilder.models.families.llama.read_rotary", lambda *_: gb.RotarySpec())
    report = gb.verify(gb.build(checkpoint("llama")[0], tmp_path), transformers=True)
    assert [check.name for check in report.checks if check.status == "failed"] == ["transformers"]


def test_transformers_agrees_or_is_skipped(built):
    assert gb.verify(built("qwen3"), transformers=True)["transformers"].status == "passed"
    assert gb.verify(built("chatglm"), transformers=True)["transformers"].status == "skipped"


def test_a_moved_source_is_asked_for(checkpoint, tmp_path):
    gb.build(shutil.copytree(checkpoint("llama")[0], tmp_path / "old"), tmp_path / "build")
    (tmp_path / "old").rename(tmp_path / "new")
    moved = (tmp_path / "build").rename(tmp_path / "moved")
    with pytest.raises(gb.Error, match="--source"):
        gb.verify(moved)
    assert gb.verify(moved / "model.onnx", source=tmp_path / "new").ok
    with pytest.raises(gb.Error, match="not this build's source"):
        gb.verify(moved, source=checkpoint("gpt2")[0])


@pytest.fixture
def copy(built, tmp_path):
    return shutil.copytree(built("llama"), tmp_path / "copy")


@pytest.mark.parametrize("name", ["model.onnx", "model.onnx.data", "manifest.json"])
def test_a_truncated_file_is_a_fault(copy, name):
    (copy / name).write_bytes((copy / name).read_bytes()[:700])
    refuses("verify", copy, saying="truncated", status=1)
    with pytest.raises(gb.Error, match="truncated"):
        gb.load(copy)


def test_one_changed_byte_is_found(copy):
    with (copy / "model.onnx.data").open("r+b") as file:
        file.write(b"\x01")
    assert "checksum" in gb.verify(copy)["files"].detail


def test_a_foreign_file_inside_a_build_is_a_fault(copy):
    (copy / "model.onnx").write_text("not a graph")
    refresh_checksums(copy)
    assert "not an ONNX model" in gb.verify(copy)["onnx"].detail


@pytest.mark.parametrize("location", ["../model.onnx.data", "/etc/hostname"])
def test_a_data_path_may_not_leave_the_folder(copy, location):
    shutil.copy(copy / "model.onnx.data", copy.parent)
    with editing(copy / "model.onnx") as edit:
        edit.tensor("lm_head").external_data[0].value = location
    assert "leaves its folder" in gb.verify(copy)["onnx"].detail
    with pytest.raises(gb.Error, match="leaves its folder"):
        gb.load(copy)


def test_a_newer_format_or_a_foreign_path_is_refused(copy, tmp_path):
    manifest = json.loads((copy / "manifest.json").read_text())
    (copy / "manifest.json").write_text(json.dumps(manifest | {"format_version": 99}))
    (tmp_path / "photo.onnx").write_bytes(b"\x89PNG" * 50)
    for verb in ("verify", "inspect"):
        refuses(verb, copy, saying="upgrade graphbuilder")
        refuses(verb, tmp_path / "photo.onnx", saying="not an ONNX model")
    with pytest.raises(gb.Error, match="not a graphbuilder build"):
        gb.verify(tempfile.mkdtemp(dir=tmp_path))


@pytest.mark.slow
def test_json_is_the_report(built):
    printed = json.loads(succeeds("verify", built("llama", quantize="int8"), "--json"))
    report = gb.verify(built("llama", quantize="int8"))
    assert printed["ok"] is True
    assert [(c["name"], c["status"]) for c in printed["checks"]] == [
        (c.name, c.status) for c in report.checks
    ]
    assert (
        0 < printed["quantization"]["kl_divergence"] < 0.01
        and printed["quantization"]["top1_agreement"] > 0.9
    )


@pytest.fixture
def lone_graph(built, tmp_path):
    """A growing-cache graph with no manifest beside it, which is to us as anyone's."""
    for path in built("llama", cache="growing", target="portable").glob("model.onnx*"):
        shutil.copy(path, tmp_path)
    return tmp_path / "model.onnx"


def test_a_lone_graph_with_and_without_its_source(lone_graph, checkpoint):
    assert_all_passed(gb.verify(lone_graph, source=checkpoint("llama")[0]))
    statuses = {check.name: check.status for check in gb.verify(lone_graph).checks}
    assert [statuses[name] for name in ("prefill", "far positions")] == ["skipped"] * 2
    assert [statuses[name] for name in ("chunking", "batching", "causality", "finite")] == ["passed"] * 4
    assert not gb.verify(lone_graph, source=checkpoint("llama3")[0]).ok


def test_inputs_that_are_not_understood_are_named(lone_graph):
    with editing(lone_graph) as edit:
        edit.graph.input.append(onnx.helper.make_tensor_value_info("pixel_values", 1, [3]))
    refuses("verify", lone_graph, saying="does not understand the inputs pixel_values")


def test_check_graph_passes_and_fails():
    with gb.Graph() as graph:
        graph.output("y", ops.tanh(graph.input("x", "float32", ["batch", 3])))
    assert gb.check_graph(graph, np.tanh).ok
    assert not gb.check_graph(graph, np.sin).ok
    assert not gb.check_graph(graph, lambda x: np.tanh(x)[:1]).ok
    with pytest.raises(gb.Error, match="must be"):
        gb.check_graph(graph, np.tanh, {"x": np.zeros((2, 4))})
