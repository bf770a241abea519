"""Files with fixed shapes and an older opset, as NPU toolchains and TensorRT take them."""

import shutil

import numpy as np
import onnx
import pytest
import torch

import graphbuilder as gb
from tests.support import tiny
from tests.support.commands import refuses, succeeds
from tests.support.fixed_shapes import FIXED, assert_static, fixed_steps
from tests.support.reports import assert_all_passed

QUICK = ("llama", "gpt_oss", "qwen3_5_text")


@pytest.mark.parametrize(
    "family",
    [pytest.param(f, marks=[pytest.mark.slow] * (f not in QUICK)) for f in [*tiny.FAMILIES, *tiny.SPARSE]],
)
def test_each_family_matches_transformers_to_the_last_slot(checkpoint, built, family):
    folder, (row,) = built(family, **FIXED), tiny.rows(32)
    assert_static(folder / "model.onnx", 17)
    with gb.load(folder, threads=1, kernels="stock") as model, torch.no_grad():
        state = model.start()
        logits = np.concatenate([state.feed([ids], all_positions=True)[0] for ids in fixed_steps(row)])
        assert (
            tiny.relative_error(logits, checkpoint(family)[1](torch.tensor([row])).logits[0].numpy()) < 2e-4
        )
        with pytest.raises(gb.InputError, match="32"):
            state.feed([[1]])


@pytest.mark.parametrize(
    ("family", "options"),
    [
        ("mistral", {"shapes": "batch=2, seq=5, wanted=1, capacity=48", "opset": 18}),
        *(
            pytest.param(*case, marks=pytest.mark.slow)
            for case in [
                ("lfm2", {"shapes": {"batch": 3, "seq": 4, "wanted": 2, "capacity": 48}, "target": "cpu"}),
                ("llama", {"shapes": {"seq": 8}, "target": "cpu", "quantize": "int8"}),
                ("llama", {"shapes": {"batch": 2}, "target": "cpu"}),
                ("qwen2", {"shapes": {"capacity": 64}, "opset": 23, "tp": 2, "pp": 2}),
                ("gpt2", {"shapes": FIXED["shapes"] | {"capacity": 48}, "ulysses": 2}),
                (
                    "llama",
                    {"shapes": {"batch": 1, "seq": 1, "capacity": 48}, "opset": 21, "quantize": "int4"},
                ),
                ("llama", {"shapes": {"seq": 3, "capacity": 48}, "target": "cpu", "cache_dtype": "int8"}),
            ]
        ),
    ],
    ids=str,
)
def test_our_runtime_pads_any_batch(built, family, options):
    prompts, free = (
        tiny.rows(9, 1, 14, 3, 6),
        {k: v for k, v in options.items() if k not in ("shapes", "opset")},
    )
    report = gb.verify(built(family, **options), threads=1)
    assert report.ok, str(report)
    if not options.keys() & {"quantize", "cache_dtype"}:
        with (
            gb.load(built(family, **options), threads=1) as fixed,
            gb.load(built(family, **free), threads=1) as usual,
        ):
            settings = {"max_new_tokens": 7, "stop_tokens": [], "lookup": True}
            assert fixed.generate_tokens(prompts, **settings) == usual.generate_tokens(prompts, **settings)


def test_mods_leave_no_loop(checkpoint, tmp_path):
    folder = gb.build(
        checkpoint("llama")[0],
        tmp_path,
        token_inputs={"document": "int64"},
        score_mod=lambda score, head, query, key: score + (key - query).float() * 0.1,
        mask_mod=lambda head, query, key, document: document[query] == document[key],
        **FIXED,
    )
    assert_static(folder / "model.onnx", 17)
    assert_all_passed(gb.verify(folder, threads=1))


@pytest.mark.parametrize(
    ("source", "shapes"),
    [
        ("bert-reranker", {"batch": 2, "seq": 48}),
        (
            {"mask": "boolean", "head_mask": True, "probabilities": True},
            {"batch": 2, "seq": 4, "capacity": 48},
        ),
        ({"context_size": 8}, {"batch": 2, "seq": 48, "context_seq": 16}),
    ],
    ids=str,
)
def test_encoders_and_layers(checkpoint, tmp_path, source, shapes):
    source = (
        checkpoint(source)[0]
        if isinstance(source, str)
        else gb.AttentionSpec(hidden_size=16, heads=2, **source)
    )
    assert_static(gb.build(source, tmp_path, shapes=shapes, opset=17) / "model.onnx", 17)
    report = gb.verify(tmp_path, threads=1)
    assert report.ok, str(report)


def test_an_onnx_file_takes_shapes(tmp_path):
    function = gb.Function(
        lambda _, x: {"y": x[:, 1:].softmax(1).reshape(x.shape[0], -1)}, {"x": ("float32", ["n", "m", 3])}, {}
    )
    file = shutil.copy(
        gb.build(function, tmp_path / "free", target="portable") / "model.onnx", tmp_path / "f.onnx"
    )
    succeeds("build", file, "-o", tmp_path / "out", "--shapes", "n=2,m=5")
    assert_static(tmp_path / "out/model.onnx")
    assert gb.verify(tmp_path / "out").ok


@pytest.mark.parametrize("options", [FIXED, {}], ids=["fixed", "free"])
@pytest.mark.parametrize("family", ["mistral", pytest.param("lfm2", marks=pytest.mark.slow)])
@pytest.mark.slow
def test_verify_takes_the_bare_file_after_another_tool(checkpoint, built, tmp_path, family, options):
    model = onnx.load(built(family, **options) / "model.onnx")
    model.ClearField("metadata_props")
    onnx.save(model, tmp_path / "touched.onnx")
    report = gb.verify(tmp_path / "touched.onnx", source=checkpoint(family)[0], threads=1)
    assert report.ok and report["decode"].status == "passed", str(report)
    assert gb.verify(tmp_path / "touched.onnx", threads=1).ok
    next(
        n for n in model.graph.node if (n.op_type == "Mul" and "mlp" in n.name) or "feed" in n.name
    ).op_type = "Add"
    onnx.save(model, tmp_path / "touched.onnx")
    assert gb.verify(tmp_path / "touched.onnx", source=checkpoint(family)[0], threads=1).verdict == "failed"


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--shapes", "tokens=4"], "the free axes are batch, capacity, seq, wanted"),
        (["--shapes", "seq"], "batch=1,seq=4"),
        (["--shapes", "seq=0"], "shapes.seq"),
        (["--shapes", "seq=4", "--ring", 2], "--ring"),
        (["--shapes", "seq=4", "--runtime", "genai"], "genai"),
        (["--opset", 16], "17"),
        (["--opset", 17, "--target", "cpu"], "portable"),
        (["--opset", 17, "--quantize", "int4"], "--opset 21"),
    ],
)
def test_what_cannot_be_is_refused(checkpoint, tmp_path, flags, message):
    refuses("build", checkpoint("llama")[0], "-o", tmp_path / "out", *flags, saying=message)
