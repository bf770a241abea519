"""`verify` on other tools' exports.

It takes them as they come, passes the right ones, and fails the wrong.
"""

import functools
import json
import random
import shutil

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

import graphbuilder as gb
from tests.support import mutations, peers
from tests.support.commands import refuses, succeeds
from tests.support.reports import assert_all_passed
from tests.support.tampering import editing

pytestmark = pytest.mark.slow


@pytest.fixture(scope="session")
def source(tmp_path_factory):
    """A checkpoint with a tokenizer, and its transformers model."""
    folder = tmp_path_factory.mktemp("source")
    return folder, mutations.write_checkpoint(folder)


@pytest.fixture(scope="session")
def genai(source, tmp_path_factory):
    return functools.cache(
        lambda *options: peers.genai_build(source[0], tmp_path_factory.mktemp("genai") / "out", *options)
    )


def verify_edited(folder, source, tmp_path, plant):
    with editing(shutil.copytree(folder, tmp_path / "edited") / "model.onnx") as edit:
        plant(edit)
    report = gb.verify(tmp_path / "edited", source=source[0])
    assert report.verdict == "failed"
    return report.divergence


def zero_two_sublayers(edit):
    for name in ("layers.1.mlp.down_proj", "layers.2.attn.o_proj"):
        edit.change(f"{name}.MatMul.weight_scales", lambda values: values.fill(0))


FAULTS = {
    "a window": (
        lambda e: [e.set(n, local_window_size=256) for n in e.nodes("GroupQueryAttention")],
        0,
        "attention",
    ),
    "rotary pairing": (lambda e: e.set(e.nodes("GroupQueryAttention")[1], rotary_interleaved=1), 1, "rotary"),
    "two sublayers": (zero_two_sublayers, 1, "MLP"),
    "tables past 512": (lambda e: e.weight("cos_cache")[512:].fill(0), 0, "rotary"),
}


@pytest.mark.parametrize("name", FAULTS)
@pytest.mark.full
def test_faults_in_genais_int4_are_placed(genai, source, tmp_path, name):
    plant, *place = FAULTS[name]
    found = verify_edited(genai("int4"), source, tmp_path, plant)
    assert [found.layer, found.step] == place


def test_genais_int4_passes_as_a_folder_and_says_what_was_switched_off(genai, source):
    report = gb.verify(genai("int4"), source=source[0])
    assert_all_passed(report)
    assert any("rounding of activations was switched off" in line for line in report.coverage)


@pytest.mark.full
def test_dynamic_int8_passes_until_its_rotary_is_wrong(genai, source, tmp_path):
    folder = peers.quantize_dynamically(genai("fp32"), tmp_path / "int8")
    report = gb.verify(folder, source=source[0])
    assert_all_passed(report)
    assert "activations" in report["quantization"].detail
    found = verify_edited(folder, source, tmp_path, FAULTS["rotary pairing"][0])
    assert (found.layer, found.step) == (1, "rotary")


def test_sines_negated_in_the_middle_of_genais_fp32(genai, source, tmp_path):
    found = verify_edited(
        genai("fp32"), source, tmp_path, lambda e: np.negative(t := e.weight("sin_cache")[64:900], t)
    )
    assert (found.step, found.weight) == ("rotary", "sin_cache")


def test_a_pruned_head_is_compared_with_its_source(genai, source, tmp_path):
    pruned, other = genai("fp32", "prune_lm_head=true"), shutil.copytree(source[0], tmp_path / "other")
    report = gb.verify(pruned, source=source[0])
    assert (
        report.ok
        and [report[name].status for name in ("prefill", "batching", "far positions")] == ["passed"] * 3
    )
    weights = load_file(other / "model.safetensors")
    save_file(weights | {"lm_head.weight": -weights["lm_head.weight"]}, other / "model.safetensors")
    report = gb.verify(pruned, source=other)
    assert report["prefill"].status == "failed" and report.divergence.step == "head"


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("embeddings", [False, True])
@pytest.mark.full
def test_a_torch_export_without_a_cache(source, tmp_path, embeddings):
    folder = peers.torch_export(source[1], tmp_path / "out", embeddings=embeddings)
    report = gb.verify(folder, source=source[0])
    assert report.ok and report["decode"].status == "skipped"
    assert {report[name].status for name in ("weights", "prefill", "batching", "far positions")} == {"passed"}
    assert "only self-consistency" in succeeds("verify", folder)


@pytest.mark.parametrize(
    ("tool", "precision"), [("ours", "fp16"), ("ours", "int8"), ("genai", "fp32"), ("genai", "int4")]
)
@pytest.mark.full
def test_a_slice_of_the_mutation_benchmark(genai, source, tmp_path, tool, precision):
    options = {"dtype": precision} if precision == "fp16" else {"quantize": precision}
    folder = genai(precision) if tool == "genai" else gb.build(source[0], tmp_path / "out", **options)
    export, chance = mutations.Export.measure(folder, *source), random.Random(precision)
    names = chance.sample(
        [name for name, (*_, quantized_only) in mutations.KINDS.items() if not quantized_only], 8
    )
    results = {name: export.mutate(name, chance, tmp_path / "mutant") for name in names}
    assert sum(effect > 1 for effect, _ in results.values()) >= 3
    assert [name for name, (effect, caught) in results.items() if effect > 1 and not caught] == []


@pytest.mark.parametrize("precision", ["int8", "int4"])
def test_every_mutation_changes_our_quantized_graphs(source, tmp_path, precision):
    """The benchmark plants them all, and their places move when the quantized kernels do."""

    def contents(folder):
        return {path.name: path.read_bytes() for path in folder.iterdir() if path.name != "manifest.json"}

    folder = gb.build(source[0], tmp_path / "out", quantize=precision)
    for name, (group, plant, _) in mutations.KINDS.items():
        if group != "side files":
            with editing(shutil.copytree(folder, tmp_path / name) / "model.onnx") as edit:
                plant(edit, random.Random(name))
            assert contents(tmp_path / name) != contents(folder), name


@pytest.mark.full
def test_the_gate_measures_all_of_a_text(genai, source, tmp_path):
    import torch
    from transformers import AutoTokenizer

    text, ours = (
        tmp_path / "text.txt",
        gb.build(source[0], tmp_path / "ours", quantize="int8", target="portable"),
    )
    text.write_text(2 * mutations.sample_text(), encoding="utf-16", newline="\r\n")
    page = tmp_path / "page.html"
    report = json.loads(
        succeeds("verify", ours, "--text", text, "--against", genai("fp32"), "--json", "--html", page)
    )
    windows = torch.tensor(
        AutoTokenizer.from_pretrained(source[0])(2 * mutations.sample_text()).input_ids
    ).split(1024)
    with torch.no_grad(), gb.load(ours) as model:
        exact = [source[1](ids[None]).logits[0].log_softmax(-1) for ids in windows]
        rounded = [
            torch.tensor(model.start().feed([ids.tolist()], all_positions=True)[0]).log_softmax(-1)
            for ids in windows
        ]
    divergence = torch.cat([(p.exp() * (p - q)).sum(-1) for p, q in zip(exact, rounded, strict=True)])
    losses = torch.cat([-q[:-1].gather(1, ids[1:, None]) for q, ids in zip(rounded, windows, strict=True)])
    assert len(windows) > 1 and "KL divergence by position" in page.read_text()
    for figures in (report["quality"]["source"], report["quality"]["against"]):
        assert figures["tokens"] == len(divergence)
        assert figures["kl_divergence"] == pytest.approx(float(divergence.mean()), rel=0.01)
        assert figures["perplexity"] == pytest.approx(float(losses.mean().exp()), rel=1e-3)
    refuses(
        "verify", ours, "--text", text, "--max-kl", float(divergence.mean()) / 2, saying="FAILED", status=1
    )
    refuses("verify", genai("fp32"), "--text", text, saying="need something to compare with")
