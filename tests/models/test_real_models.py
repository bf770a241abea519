"""Real weights, against transformers and onnxruntime-genai."""

import functools
import shutil
import sys

import numpy as np
import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, WhisperModel

import graphbuilder as gb
from graphbuilder.core.source import read_text_files
from graphbuilder.verification.instruments.samples import natural_text
from tests.support import peers, tiny
from tests.support.commands import succeeds
from tests.support.files import download
from tests.support.parity import label
from tests.support.tampering import Editor

pytestmark = pytest.mark.download
SMOLLM, QUESTION = "HuggingFaceTB/SmolLM2-135M-Instruct", "What is gravity?"
snapshot = functools.cache(download)


@pytest.fixture
def folder(tmp_path):
    """Removed at once, since each build is half a gigabyte."""
    yield tmp_path / "out"
    shutil.rmtree(tmp_path)


@functools.cache
def expected(name):
    """The prompt, 32 greedy tokens, their text, and the logits at every position."""
    tokenizer, model = (
        AutoTokenizer.from_pretrained(snapshot(name)),
        AutoModelForCausalLM.from_pretrained(snapshot(name), dtype=torch.float32),
    )
    prompt = tokenizer(QUESTION)["input_ids"]
    if tokenizer.chat_template:
        prompt = tokenizer.apply_chat_template(
            [{"role": "user", "content": QUESTION}], add_generation_prompt=True
        )["input_ids"]
    tokens = model.generate(torch.tensor([prompt]), max_new_tokens=32, do_sample=False)[
        0, len(prompt) :
    ].tolist()
    assert len(tokens) == 32
    return prompt, tokens, tokenizer.decode(tokens), tiny.logits(model, prompt + tokens)


@pytest.mark.full
def test_build_run_and_verify_from_the_command_line(folder):
    succeeds("build", SMOLLM, "-o", folder)
    answer = succeeds("run", folder, "--prompt", QUESTION, "--max-new-tokens", 32)
    assert answer == expected(SMOLLM)[2] + "\n" and "force" in answer
    assert "OK: 19 passed\n" in succeeds("verify", folder)
    with gb.load(folder) as model:
        prompts = ["Hi", f"\ufeff{QUESTION}"]
        assert model.generate(prompts, max_new_tokens=32) == [
            model.generate("Hi", max_new_tokens=32),
            answer[:-1],
        ]
        assert model.generate("One, two, three,", chat=False, max_new_tokens=2) == " four,"
        assert len(list(model.stream(QUESTION, max_new_tokens=5))) == 5
        with pytest.raises(gb.Error, match="prompt is empty"):
            model.generate("")


MESHES = [{}, {"tp": 2}, {"tp": 3}, {"tp": 4}, {"pp": 2}, {"tp": 2, "pp": 2}]


@pytest.mark.parametrize(
    ("name", "options"),
    [
        pytest.param(SMOLLM, {"target": target, **mesh}, marks=[pytest.mark.full] * (mesh not in covering))
        for target, covering in (("cpu", [{}, {"tp": 2, "pp": 2}]), ("portable", [{"tp": 3}]))
        for mesh in MESHES
    ]
    + [("distilbert/distilgpt2", {})],
    ids=lambda value: label(value) if isinstance(value, dict) else value,
)
def test_logits_and_greedy_tokens_match_transformers(folder, name, options):
    prompt, tokens, _, logits = expected(name)
    with gb.load(gb.build(snapshot(name), folder, **options)) as model:
        assert np.abs(model.start().feed([prompt + tokens], all_positions=True)[0] - logits).max() < 2e-3
        assert model.generate_tokens([prompt], max_new_tokens=32) == [tokens]


@pytest.mark.parametrize("scheme", ["tp", "pp", "ulysses", "ring", "patch"])
@pytest.mark.full
def test_greedy_tokens_under_mpi(folder, scheme):
    gb.build(snapshot(SMOLLM), folder, **{scheme: 2})
    answer = succeeds("run", folder, "--prompt", QUESTION, "--max-new-tokens", 32, "--launcher", "mpi")
    assert answer == expected(SMOLLM)[2] + "\n"


def test_onnxruntime_genai_generates_from_our_growing_build(folder):
    import onnxruntime_genai as og

    prompt, tokens, _, _ = expected(SMOLLM)
    with gb.load(gb.build(snapshot(SMOLLM), folder, runtime="genai")) as model:
        assert model.generate_tokens([prompt], max_new_tokens=32) == [tokens]
    theirs = og.Model(str(folder))
    generator = og.Generator(theirs, og.GeneratorParams(theirs))
    generator.append_tokens(prompt)
    for _ in tokens:
        generator.generate_next_token()
    assert generator.get_sequence(0).tolist() == prompt + tokens


@pytest.mark.full
def test_onnxruntime_genais_own_build_passes_until_its_rotary_table_is_damaged(folder):
    peers.genai_build(snapshot(SMOLLM), folder, "fp32")
    report = gb.verify(folder / "model.onnx", source=snapshot(SMOLLM))
    assert {check.status for check in report.checks} == {"passed"}
    Editor(folder / "model.onnx").weight("sin_cache")[4096:] = 0
    report = gb.verify(folder / "model.onnx", source=snapshot(SMOLLM))
    assert (report["prefill"].status, report["far positions"].status) == ("passed", "failed")
    assert (report.divergence.layer, report.divergence.step) == (0, "rotary")


@pytest.mark.full
def test_the_fp16_cuda_graph_on_the_cpu_agrees_with_fp32(folder):
    text = natural_text(read_text_files(snapshot(SMOLLM)), sys.maxsize)
    exact = tiny.logits(AutoModelForCausalLM.from_pretrained(snapshot(SMOLLM), dtype=torch.float32), text)
    with gb.load(gb.build(snapshot(SMOLLM), folder, target="cuda", max_length=512)) as model:
        logits = model.start().feed([text], all_positions=True)[0]
    assert np.mean(logits.argmax(-1) == exact.argmax(-1)) >= 0.97
    assert gb.verify(folder).ok


@pytest.mark.full
def test_int4_verifies_on_natural_text(folder):
    report = gb.verify(gb.build(snapshot(SMOLLM), folder, quantize="int4"))
    assert {check.status for check in report.checks} == {"passed"}
    assert "English" in report["quantization"].detail and report.quantization["kl_divergence"] < 0.21


@pytest.mark.parametrize("prefix", ["decoder.layers.2.encoder_attn", "encoder.layers.1.self_attn"])
def test_layers_lifted_from_whisper(folder, prefix):
    module = WhisperModel.from_pretrained(
        snapshot("openai/whisper-tiny"), attn_implementation="eager"
    ).get_submodule(prefix)
    torch.manual_seed(0)
    x, context = torch.randn(2, 9, 384), torch.randn(2, 30, 384) if "encoder_attn" in prefix else None
    spec = gb.AttentionSpec(
        hidden_size=384,
        heads=6,
        causal=False,
        qkv_bias=["q", "v"],
        out_bias=True,
        context_size=None if context is None else 384,
    )
    with gb.load(gb.build(spec, folder, weights="openai/whisper-tiny", prefix=f"model.{prefix}")) as model:
        y = model.start(context=None if context is None else context.numpy()).feed(x.numpy())
    with torch.no_grad():
        assert tiny.relative_error(y, module(x, key_value_states=context)[0].numpy()) < 1e-4
    assert gb.verify(folder).ok
