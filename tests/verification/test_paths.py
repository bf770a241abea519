"""`verify` takes the paths that users' calls take, and says which it did not reach."""

import json
import random
import shutil

import numpy as np
import onnx
import pytest

import graphbuilder as gb
from graphbuilder import layers
from graphbuilder.runtime.tasks import embed
from tests.support import path_mutations, tiny
from tests.support.checkpoints import edit, with_text_files
from tests.support.mods import score_mod
from tests.support.parity import label
from tests.support.reports import assert_all_passed
from tests.support.tampering import editing


def failed(folder, **options):
    return {
        check.name for check in gb.verify(folder, threads=1, **options).checks if check.status == "failed"
    }


def copy_of(folder, tmp_path):
    return shutil.copytree(folder, tmp_path / "copy")


def test_a_graph_that_answers_from_its_first_token(built, tmp_path):
    with editing(copy_of(built("llama"), tmp_path) / "model.onnx") as graph:
        graph.count_from_zero("logit_positions")
    assert failed(tmp_path / "copy") == {"last token", "generation"}


@pytest.mark.parametrize(
    ("family", "options"), [("llama", {"runtime": "genai"}), ("bert", {}), ("roberta", {})], ids=str
)
def test_a_graph_that_mishandles_padding_on_the_left(built, tmp_path, family, options):
    with editing(copy_of(built(family, **options), tmp_path) / "model.onnx") as graph:
        packing = next(node for node in graph.nodes("GatherElements") if node.input[0] == "input_ids")
        packing.CopyFrom(onnx.helper.make_node("Identity", ["input_ids"], packing.output))
    assert failed(tmp_path / "copy") == {"padding"}


@pytest.mark.parametrize("change", [{"pooling": ["cls"]}, {"normalize": True}, {"text_length": 9}], ids=str)
def test_a_build_that_embeds_unlike_its_source(checkpoint, tmp_path, change):
    folder = gb.build(with_text_files(checkpoint("bert")[0], tmp_path / "source"), tmp_path / "out")
    signature = json.loads((folder / "manifest.json").read_text())["signature"]
    edit(folder / "manifest.json", signature=signature | {"encoding": signature["encoding"] | change})
    assert failed(folder) == {"text settings", "embed"}


def test_a_fault_in_the_pooling_itself(checkpoint, tmp_path, monkeypatch):
    monkeypatch.setitem(embed._POOLINGS, "mean", lambda states: states[1:].mean(axis=0))
    folder = gb.build(with_text_files(checkpoint("bert")[0], tmp_path / "source"), tmp_path / "out")
    assert failed(folder) == {"embed"}


def test_a_fault_in_only_the_later_turns_of_a_loop(built, tmp_path):
    with editing(copy_of(built("llama", score_mod=score_mod), tmp_path) / "model.onnx") as graph:
        # Its first input has the tiles of queries, of which only the first stays as it was.
        graph.reroute(graph.node("Scan"), 0, "CumSum", np.int64(0))
    assert failed(tmp_path / "copy") & {"branches", "prefill", "layers"} == {"branches"}


@pytest.mark.parametrize(
    ("family", "options"),
    [
        ("gpt_bigcode", {}),
        ("bloom", {}),
        ("mixtral", {"target": "portable"}),
        ("mixtral", {"runtime": "openvino"}),
        ("llama", {"ring": 2, "max_length": 600}),
        ("llama", {"cache_dtype": "int8"}),
        ("bert", {}),
    ],
    ids=str,
)
def test_every_path_is_reached(built, family, options):
    report = gb.verify(built(family, **options), threads=1)
    (line,) = (line for line in report.coverage if line.startswith("branches and loops"))
    reached, total = (int(word) for word in line.split() if word.isdigit())
    assert report.ok and reached == total > 0 and report.unreached == ()


def test_scores_that_underflow_are_reached(tmp_path):
    spec = gb.AttentionSpec(hidden_size=32, heads=2, causal=False)
    report = gb.verify(gb.build(spec, tmp_path, ring=2), threads=1)
    assert report.ok and report.unreached == ()


def test_what_is_not_reached_is_named(built, tmp_path):
    with editing(copy_of(built("bloom", max_length=100), tmp_path) / "model.onnx") as graph:
        graph.graph.output.append(graph.graph.value_info[-1])
    report = gb.verify(tmp_path / "copy", threads=1)
    assert "Not reached: a second turn of layers.0.self_attn/Scan" in str(report)
    assert (
        report.verdict == "unverified" and f"the output {graph.graph.value_info[-1].name}" in report.headline
    )
    assert str(report).splitlines()[-1] == report.headline


def split_block(combine):
    def forward(weights, x, tokens, context):
        mine = gb.current_mesh().tp_share(64, "channels")
        inner = layers.Linear(weights.scope("up"), 64, 64, rows=mine)(x)
        return combine(layers.Linear(weights.scope("down"), 64, 64, columns=mine), inner)

    random = np.random.default_rng(0)
    return gb.Block(forward, 64, {f"{name}.weight": random.normal(size=(64, 64)) for name in ("up", "down")})


@pytest.mark.parametrize(
    ("combine", "with_source", "without"),
    [
        (lambda down, x: down(x), set(), set()),
        (lambda down, x: down.partial_sum(x), {"ranks", "one rank"}, {"ranks"}),
        (lambda down, x: gb.ops.all_reduce(down(x), gb.current_mesh().group("tp")), {"one rank"}, set()),
    ],
    ids=["right", "a forgotten all-reduce", "one too many"],
)
def test_a_users_model_is_compared_with_itself_on_one_rank(tmp_path, combine, with_source, without):
    folder = gb.build(block := split_block(combine), tmp_path, tp=2)
    assert (failed(folder, source=block), failed(folder)) == (with_source, without)


@pytest.mark.parametrize("length", [1, 2, 3, 4, 5])
def test_a_very_short_context(built, length):
    assert gb.verify(built("llama", max_length=length), threads=1).ok


def test_an_encoders_quantization_is_measured_from_the_source(built):
    four, eight = (
        gb.verify(built("bert", quantize=bits), threads=1)["quantization"] for bits in ("int4", "int8")
    )
    assert four.status == "passed" and four.error > 3 * eight.error > 0


@pytest.mark.slow
@pytest.mark.parametrize("options", [{"cache_dtype": "int8"}, {"dtype": "fp16"}], ids=label)
@pytest.mark.parametrize("seed", range(4))
def test_a_router_that_flips_is_no_false_alarm(tmp_path, seed, options):
    config = tiny.CONFIGS["mixtral"][1] | {"num_local_experts": 8}
    tiny.make_model("mixtral", seed=seed, **config).save_pretrained(tmp_path / "source")
    folder = gb.build(tmp_path / "source", tmp_path / "out", **options)
    assert_all_passed(gb.verify(folder, threads=1))
    with editing(folder / "model.onnx") as graph:
        graph.set(graph.node("MoE"), k=1)
    assert "layers" in failed(folder)


@pytest.mark.parametrize("family", ["bert", "bert-reranker"])
def test_text_and_against_for_an_encoder(checkpoint, tmp_path, family):
    source = with_text_files(checkpoint(family)[0], tmp_path / "source")
    (text := tmp_path / "text").write_text("\n".join(tiny.words(row) for row in tiny.rows(*range(3, 20))))
    exact, rounded = (gb.build(source, tmp_path / str(bits), quantize=bits) for bits in (None, "int4"))
    report = gb.verify(exact, text=text, against=rounded, threads=1)
    same, other = report.quality["source"], report.quality["against"]
    assert report.ok and same["texts"] == 17 and same["least_cosine"] > 0.99999 < same["rank_agreement"]
    assert 0.5 < other["rank_agreement"] < 1
    if family == "bert":
        with gb.load(exact, kernels="stock") as a, gb.load(rounded, kernels="stock") as b:
            x, y = (model.embed(text.read_text().split("\n")) for model in (a, b))
        cosines = (x * y).sum(1) / np.linalg.norm(x, axis=1) / np.linalg.norm(y, axis=1)
        assert other["mean_cosine"] == pytest.approx(cosines.mean(), abs=1e-5)


def test_text_and_against_for_a_layer(built, tmp_path):
    spec = gb.AttentionSpec(hidden_size=64, heads=4, rotary={})
    (text := tmp_path / "text").write_text("One two three. Four five.\nSix one two")
    ours, same = gb.build(spec, tmp_path / "ours"), gb.build(spec, tmp_path / "same", tp=2)
    assert failed(ours, text=text, against=same) == set()
    assert failed(ours, text=text, against=gb.build(spec.replace(window=1), tmp_path / "other")) == {
        "against"
    }
    with pytest.raises(gb.OptionError, match="must be a layer of width 64 too, and is a language model"):
        gb.verify(ours, against=built("llama"))


@pytest.mark.slow
@pytest.mark.parametrize("name", path_mutations.KINDS)
def test_each_kind_of_fault_on_one_path_is_caught(tmp_path, name):
    build = path_mutations.Build.measure(path_mutations.KINDS[name][1], tmp_path)
    effect, caught = build.mutate(name, random.Random(0), tmp_path / "mutant")
    assert effect > 1 and caught
