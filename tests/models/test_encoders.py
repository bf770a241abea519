"""BERT and its relatives against transformers, with `embed` and `rerank`."""

import json
import shutil

import numpy as np
import onnxruntime as ort
import pytest

import graphbuilder as gb
from tests.support import tiny
from tests.support.checkpoints import with_text_files
from tests.support.commands import refuses, succeeds
from tests.support.files import download
from tests.support.parity import KERNELS, matrix
from tests.support.reports import assert_all_passed

BUILDS = [{}, {"target": "portable"}, {"tp": 4, "pp": 2}, {"ring": 2, "ulysses": 3}, {"patch": 2}]
TEXTS = ["w5 w9 w7", "W8", "", "w6 " * 100, "w11 w12 w13"]
REAL_TEXTS = ["Berlin has 3.5 million inhabitants.", " Café naïve 重力 ", "", "A cat sat on the mat. " * 120]


@pytest.mark.parametrize(("family", "options"), matrix(tiny.ENCODERS, BUILDS))
@pytest.mark.parametrize("kernels", KERNELS)
def test_a_ragged_batch_matches_transformers(checkpoint, built, family, options, kernels):
    oracle, rows = checkpoint(family)[1], tiny.rows(64, 1, 13)
    # RoBERTa skips its padding token when it counts positions.
    # A decoder that classifies skips it too, at the end.
    rows[2][4] = rows[2][12] = 1
    types = [[token % getattr(oracle.config, "type_vocab_size", 1) for token in row] for row in rows]
    with gb.load(built(family, **options), threads=1, kernels=kernels) as model:
        states = model.start().feed(rows, token_type_ids=types)
        padded = {"input_ids": rows, "token_type_ids": types}
        padded = {name: [row + [0] * (64 - len(row)) for row in each] for name, each in padded.items()}
        logits = model.run(padded | {"lengths": [64, 1, 13]}).get("logits")
    for index, row in enumerate(rows):
        expected, labels = tiny.encoded(oracle, input_ids=[row], token_type_ids=[types[index]])
        assert tiny.relative_error(states[index, : len(row)], expected[0]) < 1e-4
        if labels is not None:
            assert np.abs(logits[index][: labels.shape[1]] - labels[0]).max() < 1e-4 * np.abs(logits).max()
        assert not states[index, len(row) :].any()


def ecosystem_inputs(names, has_holes):
    last = [1, 1, 0, 1, 1, 1, 0, 1, 1] if has_holes else [0, 0] + [1] * 7
    mask = np.array([[1] * 9, [1] * 4 + [0] * 5, last])
    given = {
        "input_ids": np.where(mask | has_holes, tiny.rows(9, 9, 9), 1),
        "attention_mask": mask,
        "token_type_ids": mask[::-1].copy(),
    }
    return {name: given[name] for name in names}


@pytest.mark.parametrize("family", tiny.ENCODERS)
def test_a_plain_session_takes_the_ecosystems_inputs(checkpoint, built, family):
    session = ort.InferenceSession(built(family, runtime="onnxruntime-1.22") / "model.onnx")
    # Relative positions do not count a hole in a mask, and transformers' do.
    inputs = ecosystem_inputs(
        (given.name for given in session.get_inputs()), family.startswith(("bert", "rob", "xlm"))
    )
    states, logits = tiny.encoded(checkpoint(family)[1], **inputs)
    real = inputs["attention_mask"] > 0
    assert tiny.relative_error(session.run(["last_hidden_state"], inputs)[0][real], states[real]) < 1e-4
    if logits is not None:
        # A classifier of the first token reads padding there in transformers.
        kept = real if logits.ndim == 3 else real[:, 0] | (family != "distilbert")
        assert tiny.relative_error(session.run(["logits"], inputs)[0][kept], logits[kept]) < 1e-4


@pytest.mark.parametrize(
    ("family", "options"),
    [
        ("bert", {"quantize": "int8", "pp": 2}),
        ("bert-reranker", {"ring": 2, "tp": 2}),
        ("roberta", {"target": "cuda"}),
        ("xlm-roberta", {"quantize": "int4", "target": "portable"}),
        ("modernbert", {"ulysses": 2}),
        ("mpnet", {"tp": 2, "pp": 2}),
        ("distilbert", {}),
        ("qwen3-reranker", {"quantize": "int8"}),
    ],
    ids=str,
)
@pytest.mark.slow
def test_no_false_alarm(built, family, options):
    assert_all_passed(gb.verify(built(family, **options), threads=1))


@pytest.mark.parametrize("family", ["bert", "xlm-roberta"])
def test_as_another_tools_graph(checkpoint, built, tmp_path, family):
    graph = (
        shutil.copytree(built(family), tmp_path / "theirs", ignore=lambda *_: ["manifest.json"])
        / "model.onnx"
    )
    report = gb.verify(graph, source=checkpoint(family)[0])
    assert report.ok and report["prefill"].status == report["batching"].status == "passed"
    other = shutil.copytree(checkpoint(family)[0], tmp_path / "other")
    config = json.loads((other / "config.json").read_text())
    (other / "config.json").write_text(json.dumps(config | {"hidden_act": "relu"}))
    assert gb.verify(graph, source=other)["prefill"].status == "failed"


def modules(*kinds):
    paths = {"Transformer": "", "Pooling": "1_Pooling"}
    return [
        {"type": f"sentence_transformers.models.{kind}", "path": paths.get(kind, f"2_{kind}")}
        for kind in kinds
    ]


def test_embed_follows_the_checkpoints_pooling_and_length(checkpoint, tmp_path):
    source, oracle = checkpoint("bert")
    files = {
        "modules": modules("Transformer", "Pooling", "Normalize"),
        "1_Pooling/config": {"pooling_mode_max_tokens": True, "pooling_mode_cls_token": True},
        "sentence_bert_config": {"max_seq_length": 12},
        "config_sentence_transformers": {"default_prompt_name": "query", "prompts": {"query": "w99 "}},
    }
    with gb.load(gb.build(with_text_files(source, tmp_path / "source", **files), tmp_path / "out")) as model:
        vectors = model.embed(TEXTS)
        assert model.embed([]).shape == (0, 96)
        for call in (
            lambda: model.embed("w5"),
            lambda: model.rerank("w5", ["w6"]),
            lambda: model.generate("w5"),
        ):
            with pytest.raises(gb.InputError):
                call()
    for text, vector in zip(TEXTS, vectors, strict=True):
        states = tiny.encoded(
            oracle, input_ids=[[2, *[99, *(int(word[1:]) for word in text.split())][:10], 3]]
        )[0][0]
        pooled = np.concatenate([states[0], states.max(0)])
        assert tiny.relative_error(vector, pooled / np.linalg.norm(pooled)) < 1e-4


@pytest.mark.parametrize("family", ["qwen3", "qwen3_5_text"])
def test_a_headless_decoder_with_modules_embeds_its_last_token(checkpoint, tmp_path, family):
    oracle = checkpoint(family)[1].model
    oracle.save_pretrained(tmp_path / "headless")
    files = {
        "modules": modules("Transformer", "Pooling", "Normalize"),
        "1_Pooling/config": {"pooling_mode_lasttoken": True},
    }
    folder = gb.build(
        with_text_files(tmp_path / "headless", tmp_path / "source", **files), tmp_path / "out", tp=2
    )
    with gb.load(folder, threads=1) as model:
        vectors = model.embed(["w5 w9 w7", "w8"])
    for ids, vector in zip(([2, 5, 9, 7, 3], [2, 8, 3]), vectors, strict=True):
        last = tiny.encoded(oracle, input_ids=[ids])[0][0, -1]
        assert tiny.relative_error(vector, last / np.linalg.norm(last)) < 1e-4
    assert_all_passed(gb.verify(folder, threads=1))


def test_the_task_can_be_stated(checkpoint, built, tmp_path):
    with gb.load(built("llama", task="embed", ring=2), threads=1) as model:
        states = model.start().feed(rows := tiny.rows(9))
    assert tiny.relative_error(states, tiny.encoded(checkpoint("llama")[1], input_ids=rows)[0]) < 1e-4
    with pytest.raises(gb.OptionError, match="a bert model cannot be built to generate"):
        gb.build(checkpoint("bert")[0], tmp_path, task="generate")


def test_tags_have_their_tokens_places(checkpoint, built, tmp_path):
    source, oracle = checkpoint("mpnet")
    with gb.load(gb.build(with_text_files(source, tmp_path / "source"), tmp_path / "out")) as model:
        tags, none = model.tag([" w5  w19", ""])
        with pytest.raises(gb.InputError, match="more than the model's 64 tokens"):
            model.tag(["w5 " * 63])
    odds = np.exp(tiny.encoded(oracle, input_ids=[[2, 5, 19, 3]])[1][0, 1:3])
    assert none == [] and [(tag.start, tag.end) for tag in tags] == [(1, 3), (5, 8)]
    assert [tag.label for tag in tags] == [f"LABEL_{label}" for label in odds.argmax(1)]
    assert [tag.score for tag in tags] == pytest.approx(odds.max(1) / odds.sum(1), abs=1e-4)


def test_a_module_that_we_lack_is_refused(checkpoint, tmp_path):
    folder = with_text_files(
        checkpoint("bert")[0], tmp_path / "source", modules=modules("Transformer", "LSTM")
    )
    with pytest.raises(gb.SourceError, match="module 'LSTM'"):
        gb.build(folder, tmp_path / "out")


@pytest.mark.slow
def test_run_embeds_and_reranks(checkpoint, built, tmp_path):
    source, oracle = checkpoint("bert-reranker")
    folder = tmp_path / "out"
    assert "--query" in succeeds(
        "build", with_text_files(source, tmp_path / "source"), "-o", folder, "--tp", 2
    )
    states, logits = tiny.encoded(oracle, input_ids=[[2, 5, 3, 8, 9, 3]], token_type_ids=[[0, 0, 0, 1, 1, 1]])
    assert float(succeeds("run", folder, "--query", "w5", "--prompt", "w8 w9")) == pytest.approx(
        logits[0, 0], abs=1e-4
    )
    states = tiny.encoded(oracle, input_ids=[[2, 5, 3]])[0][0]
    assert (
        tiny.relative_error(np.array(json.loads(succeeds("run", folder, "--prompt", "w5"))), states.mean(0))
        < 1e-4
    )
    refuses("run", built("llama"), "--query", "a", "--prompt", "b", saying="only an encoder")


@pytest.mark.download
@pytest.mark.full
def test_modernbert_matches_transformers(tmp_path):
    from transformers import AutoModel, AutoTokenizer

    name = "answerdotai/ModernBERT-base"
    ids = AutoTokenizer.from_pretrained(download(name))(REAL_TEXTS[0] * 20)["input_ids"]
    expected = tiny.encoded(AutoModel.from_pretrained(download(name)), input_ids=[ids])[0]
    with gb.load(gb.build(name, tmp_path)) as model:
        assert model.tokenizer.encode(REAL_TEXTS[0] * 20) == ids
        assert tiny.relative_error(model.start().feed([ids]), expected) < 1e-4


@pytest.mark.download
def test_named_entities_are_those_of_transformers(tmp_path):
    from transformers import pipeline

    name, text = "dslim/bert-base-NER", "Zoë Wolfgangsdottir works for Siemens in Berlin."
    theirs = pipeline("token-classification", str(download(name)), ignore_labels=[])(text)
    ours = json.loads(succeeds("run", gb.build(name, tmp_path), "--prompt", text))
    assert {"B-PER", "B-ORG", "B-LOC"} <= {tag["label"] for tag in ours}
    assert ours == [
        {
            "label": tag["entity"],
            "score": pytest.approx(tag["score"], abs=1e-4),
            "start": tag["start"],
            "end": tag["end"],
        }
        for tag in theirs
    ]


@pytest.mark.download
@pytest.mark.parametrize(("name", "length"), [("all-MiniLM-L6-v2", 256), ("all-mpnet-base-v2", 384)])
def test_a_real_embedder_embeds_as_transformers_does(tmp_path, name, length):
    from transformers import AutoModel, AutoTokenizer

    name = f"sentence-transformers/{name}"
    inputs = AutoTokenizer.from_pretrained(download(name))(
        REAL_TEXTS, padding=True, truncation=True, max_length=length
    )
    states, mask = (
        tiny.encoded(AutoModel.from_pretrained(download(name)), **inputs)[0],
        np.array(inputs["attention_mask"]),
    )
    summed = (states * mask[..., None]).sum(1)
    with gb.load(gb.build(name, tmp_path)) as model:
        assert (
            tiny.relative_error(model.embed(REAL_TEXTS), summed / np.linalg.norm(summed, axis=1)[:, None])
            < 1e-4
        )


@pytest.mark.download
def test_minilm_reranks_as_transformers_does(tmp_path):
    from transformers import AutoModelForSequenceClassification, AutoTokenizer

    name, query = "cross-encoder/ms-marco-MiniLM-L6-v2", "How many people live in Berlin?"
    tokenizer = AutoTokenizer.from_pretrained(download(name))
    inputs = tokenizer([query] * len(REAL_TEXTS), REAL_TEXTS, padding=True, truncation=True)
    logits = tiny.encoded(AutoModelForSequenceClassification.from_pretrained(download(name)), **inputs)[1]
    with gb.load(gb.build(name, tmp_path)) as model:
        assert np.abs(model.rerank(query, REAL_TEXTS) - logits[:, 0]).max() < 1e-4


@pytest.mark.download
@pytest.mark.full
def test_xenovas_graph_passes():
    from huggingface_hub import snapshot_download

    folder = snapshot_download("Xenova/all-MiniLM-L6-v2", allow_patterns=["*.json", "onnx/model.onnx"])
    report = gb.verify(folder, source="sentence-transformers/all-MiniLM-L6-v2")
    assert report.ok and report["weights"].status == report["prefill"].status == "passed", report.checks
