"""Builds whose head runs only on each row's last token."""

import numpy as np
import onnxruntime as ort
import onnxruntime_genai as og
import pytest

import graphbuilder as gb
from tests.support import tiny

PRUNED = {"runtime": "genai", "prune_lm_head": True}


@pytest.mark.parametrize("side", ["left", "right"])
def test_a_padded_row_gets_the_logits_of_its_last_real_token(built, checkpoint, side):
    session, rows = ort.InferenceSession(built("llama", **PRUNED) / "model.onnx"), tiny.rows(9, 4)
    pads = [(9 - len(row), 0) if side == "left" else (0, 9 - len(row)) for row in rows]
    feeds = {
        "input_ids": np.array([np.pad(row, pad) for row, pad in zip(rows, pads, strict=True)]),
        "attention_mask": np.array(
            [np.pad([1] * len(row), pad) for row, pad in zip(rows, pads, strict=True)]
        ),
    }
    pasts = (each for each in session.get_inputs() if each.name not in feeds)
    feeds |= {each.name: np.zeros((2, each.shape[1], 0, each.shape[3]), np.float32) for each in pasts}
    expected = np.array([tiny.logits(checkpoint("llama")[1], row)[-1:] for row in rows])
    (logits,) = session.run(["logits"], feeds)
    assert logits.shape == expected.shape and tiny.relative_error(logits, expected) < 1e-4


def test_genai_gives_the_tokens_of_transformers(built, checkpoint):
    model, (row,) = og.Model(str(built("llama", **PRUNED))), tiny.rows(9)
    options = og.GeneratorParams(model)
    options.set_search_options(max_length=32)
    generator = og.Generator(model, options)
    generator.append_tokens(row)
    for _ in range(4):
        generator.generate_next_token()
        row = [*row, int(tiny.logits(checkpoint("llama")[1], row)[-1].argmax())]
    assert generator.get_sequence(0).tolist() == row


@pytest.mark.parametrize("family", ["llama", "qwen3_5_text"])
def test_our_runtime_still_gives_every_position(built, checkpoint, family):
    rows = tiny.rows(9, 4)
    with gb.load(built(family, **PRUNED), threads=1) as model:
        every, last = model.start().feed(rows, all_positions=True), model.start().feed(rows)
    for index, row in enumerate(rows):
        expected = tiny.logits(checkpoint(family)[1], row)
        assert tiny.relative_error(every[index, : len(row)], expected) < 1e-4
        assert tiny.relative_error(last[index], expected[-1]) < 1e-4


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "options"),
    [
        ("llama", {"tp": 2, "quantize": "int4"}),
        ("gemma2", {"runtime": "transformers.js", "target": "cpu"}),
        ("qwen3_5_text", {"runtime": "openvino"}),
        ("mixtral", {"runtime": None, "cache": "growing", "pp": 2, "ulysses": 2}),
    ],
    ids=str,
)
def test_it_verifies(talker, family, options):
    report = gb.verify(talker(family, **PRUNED | options), threads=1)
    assert report.ok and "the graph gives only the last token's logits" in report.coverage, report


@pytest.mark.parametrize(
    ("family", "options"), [("llama", {}), ("whisper", {"runtime": "genai"}), ("bert", {"cache": "growing"})]
)
def test_other_builds_refuse_it(built, family, options):
    with pytest.raises(gb.OptionError, match="--prune-lm-head is for"):
        built(family, prune_lm_head=True, **options)
