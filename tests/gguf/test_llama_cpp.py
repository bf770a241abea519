"""Files that llama.cpp itself converted and quantized, against it and against their originals."""

import unicodedata
from pathlib import Path

import gguf
import numpy as np
import pytest
import torch
from tokenizers import Tokenizer
from transformers import AutoModelForCausalLM, AutoTokenizer

import graphbuilder as gb
from graphbuilder.checkpoint.gguf.files import read_gguf
from graphbuilder.checkpoint.gguf.vocabulary import _PRE_TOKENIZERS, Vocabulary
from graphbuilder.folder.reading import read_manifest
from graphbuilder.text.tokenizer import tokenizer_from
from graphbuilder.verification.instruments.samples import sample_text
from tests.gguf import peer
from tests.gguf.converted import CHANGES, ROW, converted, tolerance_beside_llama_cpp
from tests.gguf.written import finish
from tests.runtimes.test_chat import CAPITAL, SMOLLM, in_genai, in_node
from tests.support import tiny
from tests.support.files import download

pytestmark = pytest.mark.llama_cpp


def our_logits(path, kernels="stock", **options):
    with gb.load(
        gb.build(path, path.with_name("out"), force=True, **options), threads=1, kernels=kernels
    ) as model:
        return model.start().feed([ROW], all_positions=True)[0]


@pytest.mark.parametrize("name", CHANGES)
def test_each_architecture(tmp_path, name):
    path, oracle = converted(name, tmp_path)
    ours = our_logits(path)
    assert tiny.relative_error(ours, tiny.logits(oracle, ROW)) < 1e-4
    # llama.cpp aborts on an index this small.
    if name not in tiny.SPARSE:
        assert tiny.relative_error(ours, peer.logits(path, ROW)) < tolerance_beside_llama_cpp(
            tmp_path / "out"
        )


@pytest.mark.parametrize("kind", ["Q4_K_M", "Q5_K_M", "Q4_0"])
def test_quantized_heads_that_are_tiled_keep_their_codes_under_tp(tmp_path, kind):
    wide = {"hidden_size": 256, "moe_intermediate_size": 256, "shared_expert_intermediate_size": 256}
    wide |= {"linear_key_head_dim": 64, "linear_value_head_dim": 64, "head_dim": 128}
    path = peer.quantize(converted("qwen3_5_moe_text", tmp_path, **wide)[0], tmp_path / "small.gguf", kind)
    theirs = peer.logits(peer.quantize(path, tmp_path / "wide.gguf", "ALL_F32"), ROW)
    # A portable graph rounds no activations, which this model would magnify.
    errors = abs(our_logits(path, tp=2, target="portable") - theirs).max(axis=1) / abs(theirs).max()
    assert np.median(errors) < 0.05 and gb.verify(gb.build(path, tmp_path / "out", tp=2, force=True)).ok
    storage = read_manifest(tmp_path / "out").main.storage
    assert {*storage["layers.0.mixer.o_proj.weight"]} <= {"int4", "int4-offset", "int8-offset"}


def metadata_of(path):
    return read_gguf(str(path), lambda name: Path(name).open("rb")).metadata


def our_tokenizer(path):
    return tokenizer_from(Vocabulary(metadata_of(path)).files())


def cases_of(name):
    """llama.cpp's test texts, and the tokens that the model's original tokenizer gave for them."""
    texts, tokens = (
        Path(f"{peer.SOURCE}/models/ggml-vocab-{name}.gguf.{end}").read_bytes() for end in ("inp", "out")
    )
    rows = [list(map(int, line.split())) for line in tokens.splitlines()]
    return texts.decode().split("\n__ggml_vocab_test__\n")[: len(rows)], rows


@pytest.mark.parametrize(
    "name",
    [
        "falcon",
        "gemma-4",
        "gpt-2",
        "llama-bpe",
        "llama-spm",
        "mpt",
        "phi-3",
        "qwen2",
        "qwen35",
        "refact",
        "starcoder",
    ],
)
def test_published_vocabularies(name):
    (texts, expected), ours = cases_of(name), our_tokenizer(peer.SOURCE / f"models/ggml-vocab-{name}.gguf")
    # Qwen3.5's own tokenizer composes accents, which llama.cpp's cases leave apart.
    cases = [case for case in zip(texts, expected, strict=True) if unicodedata.is_normalized("NFC", case[0])]
    assert len(cases) > 20 and [(text, ours.encode_within(text)) for text, _ in cases] == cases


def test_each_pre_tokenizer_cuts_as_llama_cpps_does(tmp_path):
    stated = metadata_of(peer.SOURCE / "models/ggml-vocab-gpt-2.gguf").values
    texts = [
        *cases_of("gpt-2")[0],
        "CamelCaseWord's HTTPServer'S a/b/\n 2024-01-01, 1234567 日本語のtext(x).",
    ]
    for name in _PRE_TOKENIZERS:
        finish(
            gguf.GGUFWriter(path := tmp_path / "vocabulary.gguf", "gpt2"),
            stated | {"tokenizer.ggml.pre": name},
        )
        assert list(map(our_tokenizer(path).encode_within, texts)) == peer.tokenize(path, texts), name


@pytest.fixture(scope="module")
def smollm(made_once):
    folder = made_once(
        "GGUF", lambda folder: peer.convert(download(SMOLLM), folder / "f16.gguf", "--outtype", "f16")
    )
    return folder / "f16.gguf"


@pytest.mark.parametrize("kind", ["Q4_0", "Q4_K_M", "Q8_0"])
def test_smollm_against_transformers_on_the_same_file(smollm, tmp_path, kind):
    path, original = (
        peer.quantize(smollm, tmp_path / "model.gguf", kind),
        AutoTokenizer.from_pretrained(download(SMOLLM)),
    )
    row = original(sample_text())["input_ids"][:256]
    oracle = AutoModelForCausalLM.from_pretrained(tmp_path, gguf_file=path.name, dtype=torch.float32)
    messages = [{"role": "user", "content": text} for text in cases_of("gpt-2")[0] if text.strip()]
    with gb.load(gb.build(path, tmp_path / "out"), threads=1) as model:
        logits = model.start().feed([row], all_positions=True)[0]
        text = original.apply_chat_template(messages, add_generation_prompt=True, tokenize=False)
        # transformers' class for it leaves out a step of tokenizer.json.
        as_published = Tokenizer.from_file(str(download(SMOLLM) / "tokenizer.json"))
        assert model.tokenizer.encode_chat(messages) == as_published.encode(text).ids
        assert "Paris" in (answer := model.complete("What is the capital of France?")).text
        assert answer.finish_reason == "stop"
    ours, theirs = (torch.tensor(each).log_softmax(-1) for each in (logits, tiny.logits(oracle, row)))
    print("KL", kind, divergence := (theirs.exp() * (theirs - ours)).sum(-1).mean())
    assert divergence < 0.01


def test_smollm_in_other_runtimes(smollm, tmp_path):
    path = peer.quantize(smollm, tmp_path / "model.gguf", "Q4_K_M")
    assert "Paris" in in_genai(gb.build(path, tmp_path / "genai", runtime="genai"), [CAPITAL])[0]
    folder = gb.build(path, tmp_path / "js", runtime="transformers.js")
    for runtime in ("transformers.js", "onnxruntime-web"):
        assert "Paris" in in_node(runtime, folder, [CAPITAL])[0]
