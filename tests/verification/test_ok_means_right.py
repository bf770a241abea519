"""`verify` is not OK for a wrong model of the user's own, and not for an output that it has not compared."""

import shutil

import numpy as np
import onnx
import pytest

import graphbuilder as gb
from graphbuilder import layers
from graphbuilder.kernels import packing
from graphbuilder.verification.metrics import products
from tests.support.tampering import editing

WEIGHTS = {
    f"{name}_proj.weight": np.random.default_rng(seed).normal(0, 0.15, (64, 64))
    for seed, name in enumerate("qkvo")
}


def attended(x, visible=lambda query, key: key <= query):
    q, k, v = (x @ WEIGHTS[f"{name}_proj.weight"].T for name in "qkv")
    odds = np.exp(q @ k.T / 8) * visible(*np.ogrid[: len(x), : len(x)])
    return odds / odds.sum(-1, keepdims=True) @ v @ WEIGHTS["o_proj.weight"].T


def block(reference=attended, max_length=100, **settings):
    spec = gb.AttentionSpec(hidden_size=64, heads=1, **settings)

    def forward(weights, x, tokens, context):
        return layers.Attention(spec, weights)(x)

    return gb.Block(forward, 64, WEIGHTS, causal=spec.causal, reference=reference, max_length=max_length)


def verified(model, folder, **options):
    return gb.verify(gb.build(model, folder, force=True, **options), source=model, threads=1)


@pytest.mark.parametrize(
    "options",
    [{"quantize": "int4"}, {"quantize": "int8", "ring": 2}, {"dtype": "fp16"}, {"cache_dtype": "int8"}],
    ids=str,
)
def test_rounding_hides_no_mistake(tmp_path, options):
    assert verified(block(), tmp_path, **options).ok
    assert verified(block(scale=0.126), tmp_path, **options)["wiring"].status == "failed"


def test_a_quantized_model_with_mods_and_token_inputs(tmp_path):
    def hidden(head, query, key, part):
        return (query - key < 9) & (part[query] == part[key])

    def reference(x):
        return attended(
            x, lambda query, key: (key <= query) & (query - key < 9) & (query // 7 % 3 == key // 7 % 3)
        )

    options = {"quantize": "int4", "mask_mod": hidden, "token_inputs": {"part": "int64"}}
    assert verified(block(reference), tmp_path, **options, score_mod=lambda score, *_: score * 2 / 2).ok
    assert not verified(block(reference), tmp_path, **options, score_mod=lambda score, *_: score * 1.01).ok


def test_a_quantized_build_with_only_a_reference_is_unverified(tmp_path):
    report = gb.verify(gb.build(block(), tmp_path, quantize="int4"), reference=attended)
    assert report.verdict == "unverified" and "source=model" in report["wiring"].detail


def test_a_quantized_function(tmp_path):
    def function(gain):
        return gb.Function(
            lambda weights, x: {"y": layers.Linear(weights.scope("q_proj"), 64, 64)(x) * gain},
            {"x": ("float32", ["batch", 64])},
            {"q_proj.weight": WEIGHTS["q_proj.weight"]},
            reference=lambda x: {"y": x @ WEIGHTS["q_proj.weight"].T},
        )

    assert verified(function(1), tmp_path, quantize="int4").ok
    assert not verified(function(1.01), tmp_path, quantize="int4").ok


@pytest.mark.parametrize("causal", [True, False])
def test_a_window_that_only_one_side_has(tmp_path, causal):
    def reference(window):
        return lambda x: attended(
            x, lambda query, key: ((key <= query) | (not causal)) & (abs(query - key) < window)
        )

    for ours, theirs, is_right in ((700, 700, True), (700, 1000, False), (None, 700, False)):
        assert verified(block(reference(theirs), 1000, window=ours, causal=causal), tmp_path).ok == is_right


def test_an_attention_that_mixes_heads_is_refused_on_ranks(checkpoint, tmp_path):
    def make(mixes):
        def layer(spec, weights):
            inner = layers.Attention(spec, weights)
            share = len(layers.HeadPlan.for_rank(spec, gb.current_mesh()).projected.query)
            return lambda x, tokens: inner(x, tokens) * (1 / share if mixes else 1)

        return layer

    source = checkpoint("llama")[0]
    with pytest.raises(gb.GraphError, match=r"layers\.0\.self_attn is off by .* on 2 ranks"):
        gb.build(source, tmp_path / "wrong", attention=make(True), tp=2)
    report = gb.verify(
        gb.build(source, tmp_path / "out", attention=make(False), tp=2), attention=make(False), threads=1
    )
    assert report.ok and report["one rank"].status == report["weights"].status == "passed"


@pytest.mark.parametrize(
    ("pooling", "verdict"), [("masked", "ok"), ("unmasked", "failed"), ("unknown", "unverified")]
)
def test_another_tools_pooled_output(checkpoint, built, tmp_path, pooling, verdict):
    path = (
        shutil.copytree(built("bert"), tmp_path / "theirs", ignore=lambda *_: ["manifest.json"])
        / "model.onnx"
    )
    model, node = onnx.load(path, load_external_data=False), onnx.helper.make_node
    name, mask = "pooler_output" if pooling == "unknown" else "sentence_embedding", "attention_mask"
    model.graph.node.extend(
        [
            node("Equal", [mask, mask], ["all"]),
            node("Cast", ["all" if pooling == "unmasked" else mask], ["real"], to=1),
            node("LpNormalization", ["real"], ["shares"], p=1),
            node("Einsum", ["shares", "last_hidden_state"], [name], equation="bt,btd->bd"),
        ]
    )
    model.graph.output.append(onnx.helper.make_tensor_value_info(name, 1, ["batch", 48]))
    onnx.save(model, path)
    report = gb.verify(path, source=checkpoint("bert")[0], threads=1)
    assert report.verdict == verdict and (verdict != "unverified" or name in report.headline), str(report)
    assert gb.verify(path, threads=1).ok


@pytest.mark.parametrize(
    ("family", "runtime", "file"),
    [
        ("whisper", "genai", "decoder.onnx"),
        ("t5", "transformers.js", "onnx/encoder_model.onnx"),
        ("whisper", "transformers.js", "onnx/decoder_model_merged.onnx"),
    ],
)
@pytest.mark.slow
def test_the_graphs_that_another_runtime_opens(built, tmp_path, family, runtime, file):
    folder = shutil.copytree(built(family, runtime=runtime), tmp_path / "copy")
    assert gb.verify(folder, threads=1)["exported graphs"].status == "passed"
    with editing(folder / file) as graph:
        graph.change(
            "layers.0.post_attention_layernorm.weight", lambda values: np.multiply(values, 1.2, out=values)
        )
    assert gb.verify(folder, threads=1)["exported graphs"].status == "failed"


@pytest.mark.parametrize(("family", "quantize"), [("llama", "int4"), ("llama", "int8"), ("mixtral", "int4")])
@pytest.mark.slow
def test_the_kernels_check_can_fail_where_a_model_magnifies_rounding(built, monkeypatch, family, quantize):
    monkeypatch.setattr("graphbuilder.verification.checks.kernels.MOST_ROUNDING", 0)
    check = gb.verify(built(family, quantize=quantize), threads=1)["kernels"]
    assert check.status == "passed" and check.tolerance <= products.TOLERANCE
    pack = packing._pack

    def wrongly(matrix, record):
        pack(matrix, record)
        record["panels"]["scales"] *= 1.1 if matrix.bits < 16 else 1

    monkeypatch.setattr(packing, "_pack", wrongly)
    assert gb.verify(built(family, quantize=quantize), threads=1)["kernels"].status == "failed"
