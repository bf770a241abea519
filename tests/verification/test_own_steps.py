"""A fault in a model of one's own is placed by layer, step and rank, and gates a shell by its exit status."""

import ast
import json
import subprocess
import sys

import numpy as np
import pytest
import torch

import graphbuilder as gb
from graphbuilder import layers, ops
from graphbuilder.models.python_file import named_model
from tests.support import ROOT, own_mutations, tiny
from tests.support.commands import in_process, refuses
from tests.support.own_mutations import MODELS, gated, write

INT4 = {"quantize": "int4"}


def output_of(*arguments):
    done = in_process(*arguments)
    assert done.returncode == 0, done.stderr
    return done.stdout


@pytest.mark.parametrize("name", MODELS)
@pytest.mark.parametrize("is_hard", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_a_right_model_raises_no_alarm_and_has_steps_in_every_layer(tmp_path, name, is_hard):
    source = write(name, tmp_path)
    folder = gb.build(source, tmp_path / "out", **(MODELS[name][1] | INT4 if is_hard else {}))
    report = gb.verify(folder, source=source, threads=1, strict=True)
    assert report.ok and not [line for line in report.unreached if "steps" in line], str(report)
    assert {step.layer for step in report.steps} >= set(range(own_mutations.LAYERS))


@pytest.mark.parametrize(
    ("name", "options", "fault", "rank", "place"),
    [
        ("decoder", {}, "rotary pairs", None, (0, "attention.wo input")),
        ("block", {"tp": 2}, "queries for keys", 1, (1, "attended")),
        ("resampler", INT4, "activation", None, (0, "down input")),
        *(
            pytest.param(*case, marks=pytest.mark.slow)
            for case in [
                ("decoder", {"tp": 2, "pp": 2, **INT4}, "activation", 1, (3, "w2 input")),
                ("decoder", {"pp": 2, **INT4}, "residual", None, (1, "layer output")),
                ("decoder", {}, "long window", None, (0, "attention.wo input")),
                ("block", INT4, "window off by one", None, (0, "attended")),
                ("resampler", {"tp": 2}, "softmax axis", 1, (1, "o input")),
            ]
        ),
    ],
)
def test_a_fault_is_placed(tmp_path, name, options, fault, rank, place):
    status, found = gated(write(name, tmp_path, fault, 2, rank), tmp_path / "out", options)
    assert (status, found["layer"], found["rank"], found["step"]) == (1, 2, *place)


def test_without_a_reference_a_rank_is_held_to_the_trace_on_one(tmp_path):
    block = named_model(write("block", tmp_path, "value share", 1, 1))
    block = gb.Block(block.forward, 64, block.weights, causal=True, max_length=128)
    place = gb.verify(gb.build(block, tmp_path / "out", tp=2), source=block, threads=1).divergence
    assert (place.rank, place.layer, place.step) == (1, 1, "attended")


def test_a_port_may_differ_inside_a_layer(tmp_path):
    """Here it orders the channels of `up` otherwise, and those of `down` to match."""
    torch.manual_seed(0)
    pairs = [
        torch.nn.ModuleDict({"up": torch.nn.Linear(8, 16, False), "down": torch.nn.Linear(16, 8, False)})
        for _ in range(3)
    ]

    class Original(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.layers, self.dropout = torch.nn.ModuleList(pairs), torch.nn.Dropout(0.5)

        def forward(self, x):
            for pair in self.layers:
                x = x + self.dropout(pair["down"](pair["up"](x).relu()))
            return x

    def block(faulty):
        def forward(weights, x, *_):
            for index in range(3):
                y = layers.Linear(weights.scope(f"layers.{index}.up"), 8, 16)(x)
                y = ops.silu(y) if index == faulty else ops.relu(y)
                x = x + layers.Linear(weights.scope(f"layers.{index}.down"), 16, 8)(y)
            return x

        flipped = {name: w.flip(int("down" in name)) for name, w in original.state_dict().items()}
        return gb.Block(forward, 8, flipped, reference=original)

    original = Original()
    assert gb.verify(gb.build(block(None), tmp_path), source=block(None)).ok
    assert original.training
    place = gb.verify(gb.build(block(1), tmp_path, force=True), source=block(1)).divergence
    assert (place.layer, place.step) == (1, "down")


def test_rows_that_no_rank_stores_fail_by_name(tmp_path):
    def forward(weights, x, *_):
        rows = (
            [range(5), range(3, 7)][gb.current_mesh().index("tp")] if gb.current_mesh().tp > 1 else range(8)
        )
        y = layers.Linear(weights.scope("up"), 4, 8, rows=rows)(x)
        return x + ops.all_reduce(y.sum(-1, keepdims=True), gb.current_mesh().group("tp"))

    block = gb.Block(forward, 4, {"up.weight": np.ones((8, 4))})
    report = gb.verify(gb.build(block, tmp_path, tp=2), source=block)
    assert report["weights"].detail == "no rank stores rows 7 to 7 of 'up.weight'"
    assert report.divergence.weight == "up.weight"


def test_a_build_is_unverified_without_its_reference_and_no_file_runs_unasked(tmp_path):
    source, mark = write("block", tmp_path), tmp_path / "ran"
    output_of("build", source, "-o", tmp_path / "out")
    (tmp_path / "model.py").write_text(f"open({str(mark)!r}, 'w')")
    manifest = json.loads((tmp_path / "out/manifest.json").read_text())
    manifest["source"]["location"] = source
    (tmp_path / "out/manifest.json").write_text(json.dumps(manifest))
    done = in_process("verify", tmp_path / "out")
    assert done.returncode == 1 and "UNVERIFIED" in done.stdout and "--source model.py:NAME" in done.stdout
    assert not mark.exists()


def test_strict_fails_on_a_skipped_check(tmp_path):
    folder = gb.build(gb.Block(lambda _, x, *__: x * 2, 4, {}), tmp_path)
    assert [in_process("verify", folder, *flags).returncode for flags in ([], ["--strict"])] == [0, 1]


@pytest.mark.parametrize(
    ("code", "name", "message"),
    [
        ("model = 3", ":model", "is a int"),
        ("", ":model", "does not exist"),
        ("", "", "say which model"),
        ("\nraise SystemExit(0)", ":model", "model.py:2: SystemExit"),
        ("def (", ":model", "SyntaxError"),
        (
            "import graphbuilder as gb\nmodel = gb.Block(lambda w, x, t, c: x[0, 0, 9], 4, {})",
            ":model",
            "model.py:2",
        ),
        (
            "import graphbuilder as gb\nmodel = gb.Block(lambda w, x: x, 4, {})",
            ":model",
            "positional arguments",
        ),
    ],
)
def test_a_mistake_in_the_file_is_explained(tmp_path, code, name, message):
    (tmp_path / "model.py").write_text(code)
    refuses("build", f"{tmp_path / 'model.py'}{name}", "-o", tmp_path / "out", saying=message)


@pytest.mark.parametrize("name", MODELS)
@pytest.mark.slow
def test_plan_weighs_a_model_as_inspect_does(tmp_path, name):
    source, flags = write(name, tmp_path), ["--tp", 2, "--quantize", "int4"]
    output_of("build", source, "-o", tmp_path / "out", *flags)
    planned, built = (
        json.loads(output_of(*command, "--json"))["ranks"]
        for command in (["plan", source, *flags], ["inspect", tmp_path / "out"])
    )
    for key in built[0].keys() & {"weight_bytes", "cache_bytes_per_token", "decode_bytes_sent_per_token"}:
        assert [rank[key] for rank in planned] == [rank[key] for rank in built]
    assert "rank" in output_of("plan", source, *flags).lower()


@pytest.mark.parametrize("family", ["llama", "bert-reranker", "t5"])
def test_input_is_compared_with_the_outputs_in_its_file(built, tmp_path, family):
    arrays = {"input_ids": [[5, 6, 7, 8], [9, 10, 0, 0]], "lengths": [4, 2]}
    arrays |= {"decoder_input_ids": [[1, 2], [3, 4]]} if family == "t5" else {}
    with gb.load(built(family)) as model:
        logits = model.run(arrays)["logits"]
    for factor, status in ((1, "passed"), (1.01, "failed")):
        np.savez(tmp_path / "in.npz", **arrays, logits=logits * factor)
        report = json.loads(
            in_process("verify", built(family), "--input", tmp_path / "in.npz", "--json").stdout
        )
        statuses = {check["name"]: check["status"] for check in report["checks"]}
        assert (statuses["expected outputs"], statuses.get("given inputs", "passed")) == (status, "passed")


def test_input_finds_what_random_inputs_miss(tmp_path):
    block = gb.Block(lambda _, x, *__: x.clip(-50, 50), 4, {}, reference=lambda x: x)
    assert gb.verify(folder := gb.build(block, tmp_path), source=block).ok
    assert (
        gb.verify(folder, source=block, inputs={"x": np.full((1, 2, 4), 60.0)})["given inputs"].status
        == "failed"
    )


def test_attention_brings_weights_of_its_own(checkpoint, tmp_path):
    def gated_attention(spec, weights):
        own = weights.including({"gate.weight": np.zeros((spec.hidden_size,) * 2)})
        gate, inner = (
            layers.Linear(own.scope("gate"), spec.hidden_size, spec.hidden_size),
            layers.Attention(spec, weights),
        )
        return lambda x, tokens: 2 * gate(x).sigmoid() * inner(x, tokens)

    source, oracle = checkpoint("llama")
    folder = gb.build(source, tmp_path, attention=gated_attention, tp=2, quantize="int8")
    report = gb.verify(folder, attention=gated_attention, reference=oracle, threads=1)
    assert report.ok and "self_attn.q_proj" in {step.step for step in report.steps}, str(report)


def test_the_port_is_no_longer_than_its_original():
    tree = ast.parse((ROOT / "examples/ported_from_torch.py").read_text())
    lines = {node.name: node.end_lineno - node.lineno + 1 for node in tree.body if hasattr(node, "name")}
    assert lines["attention"] <= lines["Attention"] and lines["block"] + lines["norm"] <= lines["Block"]


def test_nodes_are_named_by_their_layers_and_reshapes_are_merged(tmp_path):
    import onnx

    nodes = onnx.load(gb.build(write("decoder", tmp_path), tmp_path / "out") / "model.onnx").graph.node
    assert not [node.name for node in nodes if node.name.startswith("/")]
    attending = [node.name.partition("/")[0] for node in nodes if node.op_type == "GroupQueryAttention"]
    assert attending == [f"layers.{index}.attention" for index in range(4)]
    with gb.Graph() as graph:
        graph.output("y", graph.input("x", "float32", ["n", 12]).view(-1, 3, 4).unsqueeze(1).flatten(1, 2))
    assert [node.op_type for node in graph.traced().nodes] == ["Reshape"]


@pytest.mark.slow
def test_a_numpy_reference_needs_no_torch(tmp_path):
    source = write("block", tmp_path)
    code = (
        f"import graphbuilder as gb, sys; m = {source!r}; assert gb.verify(gb.build(m, 'out'), source=m).ok; "
    )
    subprocess.run(
        [sys.executable, "-c", code + "assert 'torch' not in sys.modules"], cwd=tmp_path, check=True
    )


@pytest.mark.parametrize("mesh", [{"pp": 3}, {"pp": 2, "tp": 2, "ring": 2}], ids=str)
def test_a_pipeline_carries_a_tuple(tmp_path, mesh):
    source = write("block", tmp_path)
    assert (
        tiny.relative_error(
            *(own_mutations.outputs("block", source, tmp_path / "out", each) for each in (mesh, {}))
        )
        < 1e-5
    )
