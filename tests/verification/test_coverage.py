"""Faults in our own builds that lie far from any sample.

In the middle of the context, the vocabulary, or a file.
"""

import json
import shutil
import tracemalloc

import numpy as np
import pytest

import graphbuilder as gb
from graphbuilder.ops import parameters
from graphbuilder.verification.instruments import synthetic_cache
from tests.support import tiny
from tests.support.commands import refuses
from tests.support.tampering import editing, refresh_checksums


@pytest.fixture
def source(checkpoint, tmp_path):
    folder = shutil.copytree(checkpoint("llama")[0], tmp_path / "source")
    tiny.write_word_tokenizer(folder)
    return folder


def test_sines_negated_in_the_middle(source, tmp_path):
    with editing(gb.build(source, tmp_path / "out", max_length=8192) / "model.onnx") as edit:
        edit.weight(".sin")[64:8000] *= -1
    report = gb.verify(tmp_path / "out")
    assert "from row 64" in report["positions"].detail and report["far positions"].status == "failed"
    assert (report.divergence.layer, report.divergence.step) == (0, "rotary")


@pytest.mark.parametrize(
    ("dtype", "window", "length"), [("fp32", 16384, 131072), ("fp16", 1024, 2048), ("fp32", 130000, 131072)]
)
@pytest.mark.slow
def test_a_window_shows_in_the_outputs_and_not_only_in_the_attribute(source, tmp_path, dtype, window, length):
    with editing(gb.build(source, tmp_path / "out", dtype=dtype, max_length=length) / "model.onnx") as edit:
        edit.set(edit.node("GroupQueryAttention", "layers.1"), local_window_size=window)
    report = gb.verify(tmp_path / "out")
    assert report["positions"].status == report["far positions"].status == "failed"
    assert (report.divergence.layer, report.divergence.step) == (1, "attention")


@pytest.mark.parametrize("quantize", [None, "int4"])
def test_one_embedding_row_outside_the_sample(source, tmp_path, quantize):
    unseen = max(set(range(tiny.VOCAB // 8)) - set(np.random.default_rng(0).integers(0, tiny.VOCAB, 40)))
    with editing(gb.build(source, tmp_path / "out", quantize=quantize) / "model.onnx") as edit:
        edit.weight("embed_tokens.weight")[unseen] = 0
    report = gb.verify(tmp_path / "out")
    assert f"at row {unseen}" in report["weights"].detail
    assert (report.divergence.step, report.divergence.weight) == ("embedding", "model.embed_tokens.weight")


def test_other_stop_tokens_and_another_tokenizer(source, tmp_path):
    out = gb.build(source, tmp_path / "out")
    tiny.write_word_tokenizer(out, shift=1)
    (out / "manifest.json").write_text(
        json.dumps(json.loads((out / "manifest.json").read_text()) | {"stop_tokens": [7]})
    )
    refresh_checksums(out)
    assert [check.name for check in gb.verify(out).checks if check.status == "failed"] == [
        "tokenizer",
        "stop tokens",
    ]


def test_a_sabotaged_quantizer_cannot_vouch_for_itself(source, tmp_path, monkeypatch):
    honest = parameters.quantize
    for module in ("graphbuilder.ops.parameters", "graphbuilder.quantization.rounding"):
        monkeypatch.setattr(f"{module}.quantize", lambda rows, *rest: honest(np.roll(rows, 1, axis=1), *rest))
    report = gb.verify(gb.build(source, tmp_path / "out", quantize="int4"))
    assert report["weights"].status == "failed" and report.divergence.weight == "model.embed_tokens.weight"


def test_no_comparison_is_not_ok(source, tmp_path, monkeypatch):
    from graphbuilder.verification.context import VerifyContext
    from graphbuilder.verification.under_test.base import CannotRunError

    def cannot(*_):
        raise CannotRunError("it cannot")

    monkeypatch.setattr(VerifyContext, "expect", cannot)
    report = gb.verify(gb.build(source, tmp_path / "out"))
    assert not report.ok and report.verdict == "unverified" and "unverified" in report.headline
    assert "failed" not in {check.status for check in report.checks}


@pytest.mark.slow
def test_memory_stops_growing_at_the_cap(source, tmp_path, monkeypatch):
    monkeypatch.setattr(synthetic_cache, "MAX_SYNTHETIC_TOKENS", 1 << 14)

    def peak(length):
        gb.build(source, tmp_path / "out", max_length=length, force=True)
        tracemalloc.start()
        report = gb.verify(tmp_path / "out")
        used = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        assert report.ok and "too much memory" in report["last slot"].detail
        return used

    assert peak(1 << 19) < 1.2 * peak(1 << 15)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--max-kl", -1], "from 0 up"),
        (["--text", "nowhere.txt"], "is missing"),
        (["--against", "nowhere"], "does not exist"),
    ],
)
def test_bad_requests(built, flags, message):
    refuses("verify", built("llama"), *flags, saying=message)


def test_an_epsilon_whose_effect_hides_in_the_rounding(source, tmp_path):
    folder = gb.build(source, tmp_path / "out", dtype="fp16")
    with editing(folder / "model.onnx") as edit:
        edit.set(edit.nodes("SkipSimplifiedLayerNormalization")[1], epsilon=1e-5)
    report = gb.verify(folder)
    assert not report.ok and "an epsilon of 1e-05" in report["weights"].detail
    assert (report.divergence.layer, report.divergence.step) == (1, "norm")
