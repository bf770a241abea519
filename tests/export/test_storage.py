"""Storage follows from what a layer takes a weight for, and from what the model's activations need."""

import numpy as np
import pytest
import torch

import graphbuilder as gb
from graphbuilder import layers
from graphbuilder.folder.reading import read_manifest
from graphbuilder.text.tokenizer import Tokenizer
from tests.support import tiny
from tests.support.reports import assert_all_passed


def test_a_matrix_as_high_as_the_vocabulary_is_not_the_head(tmp_path):
    sizes = tiny.CONFIGS["llama"][1] | {"vocab_size": 128, "hidden_size": 128, "num_attention_heads": 4}
    tiny.make_model("llama", **sizes).save_pretrained(tmp_path / "source")
    storage = read_manifest(gb.build(tmp_path / "source", tmp_path / "out", quantize="int8")).main.storage
    assert storage["layers.0.mlp.down_proj.weight"] == {"int8-rotated": 128}
    assert storage["lm_head.weight"] == {"int8": 128}


def test_names_do_not_decide(tmp_path):
    random = np.random.default_rng(0)
    names = ("words", "pooler", "v_proj", "gate")
    weights = {f"{name}.weight": random.normal(size=(64, 64)) for name in names}

    def forward(weights, ids, tokens):
        x = layers.Embedding(weights.scope("words"), 64, 64)(ids)
        for name, purpose in zip(names[1:], ("projection", "projection", "router"), strict=True):
            x = layers.Linear(weights.scope(name), 64, 64, purpose=purpose)(x)
        return x

    folder = gb.build(gb.LanguageModel(forward, 64, weights), tmp_path, quantize="int4")
    assert read_manifest(folder).main.storage == {
        "words.weight": {"int8": 8, "int4": 56},
        "pooler.weight": {"int4": 64},
        "v_proj.weight": {"int4": 64},
    }


def test_an_unknown_purpose_is_refused(tmp_path):
    block = gb.Block(lambda w, x, *_: layers.Linear(w, 8, 8, purpose="haed")(x), 8, {"weight": np.eye(8)})
    with pytest.raises(gb.GraphError, match="'haed'"):
        gb.build(block, tmp_path)


@pytest.mark.parametrize("mesh", [{}, {"pp": 2, "tp": 2}], ids=str)
def test_gemmas_residual_stream_may_pass_the_range_of_fp16(tmp_path, mesh):
    oracle, (row,) = tiny.oracle("gemma3_text"), tiny.rows(12)
    for layer in oracle.model.layers:
        for norm in (layer.post_attention_layernorm, layer.post_feedforward_layernorm):
            norm.weight.data = (norm.weight.data + 1) * 20000
    oracle.save_pretrained(tmp_path / "source")
    with torch.no_grad():
        assert oracle(torch.tensor([row]), output_hidden_states=True).hidden_states[1].abs().max() > 65504
    folder = gb.build(tmp_path / "source", tmp_path / "out", dtype="fp16", **mesh)
    with gb.load(folder, threads=1) as model:
        logits = model.start().feed([row], all_positions=True)[0]
    assert tiny.relative_error(logits, tiny.logits(oracle, row)) < 0.03
    assert_all_passed(gb.verify(folder, threads=1))


@pytest.mark.parametrize(
    ("family", "options", "dtype"),
    [
        ("gemma2", {}, "bf16"),
        ("gemma3_text", {"runtime": "genai"}, "fp32"),
        ("glm4", {}, "bf16"),
        ("gemma2", {"dtype": "fp16"}, "fp16"),
        ("llama", {}, "fp16"),
    ],
    ids=str,
)
def test_the_default_dtype_on_cuda(built, family, options, dtype):
    assert read_manifest(built(family, target="cuda", **options)).options.dtype == dtype


def test_quantized_experts_that_cuda_cannot_run_are_refused(tmp_path):
    tiny.make_model("mixtral", **tiny.CONFIGS["mixtral"][1] | {"intermediate_size": 96}).save_pretrained(
        tmp_path / "a"
    )
    with pytest.raises(gb.OptionError, match="must divide by 64"):
        gb.build(tmp_path / "a", tmp_path / "out", target="cuda", quantize="int4")


def test_only_what_is_read_of_a_calibration_text_is_tokenized(talker, tmp_path, monkeypatch):
    sizes, encode = [], Tokenizer.encode
    monkeypatch.setattr(Tokenizer, "encode", lambda self, text: sizes.append(len(text)) or encode(self, text))
    (tmp_path / "text").write_text("w1 w2 w3 w4 " * 400_000)
    source = talker("llama").with_name("source")
    gb.build(source, tmp_path / "out", quantize="int4", calibration_text=tmp_path / "text", max_length=32)
    assert 0 < sum(sizes) < 200_000
