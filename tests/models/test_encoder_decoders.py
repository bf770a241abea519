"""T5 and Whisper against transformers."""

import json
import shutil

import numpy as np
import pytest

import graphbuilder as gb
from graphbuilder.runtime.inputs.audio import samples_of, windows
from tests.support import tiny
from tests.support.checkpoints import edit
from tests.support.commands import in_process, refuses, succeeds
from tests.support.encoder_decoders import (
    SENTENCE,
    assert_both_halves_match,
    logits_after,
    sources_for,
    spoken,
)
from tests.support.files import download
from tests.support.parity import KERNELS, matrix
from tests.support.reports import assert_all_passed
from tests.support.servers import serving

BUILDS = [
    {},
    {"target": "portable", "cache": "growing"},
    {"tp": 4, "pp": 2},
    {"ring": 2, "ulysses": 3},
    {"patch": 2},
    {"runtime": "transformers.js", "target": "cpu"},
]
PRECISIONS = [{"tp": 2}, {"quantize": "int4", "pp": 2}, {"target": "cuda", "dtype": "fp16"}]
STEERING = {
    "lang_to_id": {"<|en|>": 92, "<|de|>": 93, "<|fr|>": 94},
    "task_to_id": {"translate": 95, "transcribe": 96},
    "no_timestamps_token_id": 100,
    "is_multilingual": True,
    "suppress_tokens": [*range(0, 90, 3), *range(91, 101)],
    "begin_suppress_tokens": [*range(1, 90, 3), 90],
    "max_length": 64,
    "_from_model_config": False,
}


@pytest.mark.parametrize(("family", "options"), matrix(tiny.ENCODER_DECODERS, BUILDS))
def test_logits_match_transformers(checkpoint, built, family, options):
    for kernels in KERNELS:
        with gb.load(built(family, **options), threads=1, kernels=kernels) as model:
            assert_both_halves_match(model, checkpoint(family)[1])


@pytest.mark.parametrize(("family", "options"), matrix(tiny.ENCODER_DECODERS, PRECISIONS, quick=1))
def test_no_false_alarm(built, family, options):
    assert_all_passed(gb.verify(built(family, **options), threads=1))


@pytest.mark.parametrize(
    ("family", "weight", "place"),
    [
        ("t5", "decoder.block.1.layer.1.EncDecAttention.v.weight", (1, "cross attention")),
        ("t5", "encoder.block.1.layer.1.layer_norm.weight", (1, "encoder MLP")),
        ("whisper", "model.encoder.conv2.bias", None),
    ],
)
def test_verify_finds_a_fault_in_either_half(checkpoint, built, tmp_path, family, weight, place):
    other = tiny.oracle(family)
    other.get_parameter(weight).data *= 1.05
    other.save_pretrained(tmp_path)
    report = gb.verify(built(family), source=tmp_path, threads=1)
    assert not report.ok
    assert place is None or (report.divergence.layer, report.divergence.step) == place


@pytest.mark.parametrize("options", [{}, {"tp": 2, "ring": 2}], ids=str)
@pytest.mark.slow
def test_a_batch_of_prompts_each_gets_its_own_answer(checkpoint, built, options):
    oracle, prompts = checkpoint("flan-t5")[1], tiny.rows(64, 1, 13, 13, 5, 30, 2, 9)
    with gb.load(built("flan-t5", **options), threads=1) as model:
        # Rows end at different times, so others are moved.
        settings = {"max_new_tokens": 20, "temperature": 1.0, "seed": 1, "stop_tokens": range(0, 101, 6)}
        assert len(set(map(len, model.generate_tokens(prompts, **settings)))) > 3
        answers = model.generate_tokens(prompts, max_new_tokens=6, stop_tokens=[], repetition_penalty=9.0)
        with pytest.raises(gb.InputError, match="row 1 would have 65 tokens"):
            model.generate_tokens([[1], [1] * 65])
    for prompt, answer in zip(prompts, answers, strict=True):
        for count, logits in enumerate(logits_after(oracle, prompt, [0, *answer[:-1]])):
            seen = [0, *answer[:count]]
            logits[seen] = np.minimum(logits[seen] * 9, logits[seen] / 9)
            assert logits.argmax() == answer[count]


@pytest.fixture(scope="module")
def listener(checkpoint, tmp_path_factory):
    """A tiny Whisper's checkpoint with languages and a tokenizer, and its build."""
    source = shutil.copytree(checkpoint("whisper")[0], tmp_path_factory.mktemp("listener") / "source")
    tiny.write_word_tokenizer(source)
    edit(source / "generation_config.json", **STEERING)
    return source, gb.build(source, source.with_name("tiny"), tp=2)


@pytest.mark.parametrize(
    "options", [{}, {"language": "de"}, {"language": "fr", "task": "translate"}], ids=str
)
def test_transcription_is_steered_as_in_transformers(listener, options):
    import torch
    from transformers import WhisperFeatureExtractor, WhisperForConditionalGeneration

    samples = np.random.default_rng(0).normal(0, 0.1, 9000).astype(np.float32)
    features = WhisperFeatureExtractor(feature_size=10)(samples, max_length=9600, sampling_rate=16000)
    expected = WhisperForConditionalGeneration.from_pretrained(listener[0]).generate(
        torch.tensor(features.input_features), **{"task": "transcribe", **options}
    )
    with gb.load(listener[1], threads=1) as model:
        assert model.transcribe(samples, **options) == tiny.words(expected[0].tolist()) != ""


def test_what_a_half_cannot_do_is_refused(listener, built, checkpoint, tmp_path):
    with gb.load(listener[1], threads=1) as model, gb.load(built("t5")) as text:
        assert model.transcribe(np.zeros(0, np.float32)) == ""
        for call, saying in (
            (lambda: model.generate("w1"), "takes audio"),
            (model.chat, "no conversation"),
            (lambda: model.transcribe(np.zeros(9), language="xx"), "not one of this model's: de, en, fr"),
            (lambda: text.transcribe(np.zeros(9)), "only a model of speech"),
            (text.start, "needs a context"),
        ):
            with pytest.raises(gb.Error, match=saying):
                call()
    with pytest.raises(gb.OptionError, match="no encoder-decoder of text"):
        gb.build(checkpoint("t5")[0], tmp_path, runtime="genai")


def test_a_lone_t5_encoder_is_an_embedder(checkpoint, tmp_path):
    from transformers import T5EncoderModel

    (oracle := T5EncoderModel.from_pretrained(checkpoint("flan-t5")[0])).save_pretrained(tmp_path / "source")
    with gb.load(gb.build(tmp_path / "source", tmp_path / "out")) as model:
        states = model.start().feed(rows := tiny.rows(20))
    assert tiny.relative_error(states, tiny.encoded(oracle, input_ids=rows)[0]) < 1e-4


def test_bench_times_the_decoder(built):
    figures = json.loads(in_process("bench", built("t5"), "--new-tokens", 2, "--repeats", 1, "--json").stdout)
    assert figures["decode_tokens_per_s"] > 0


@pytest.mark.parametrize("family", ["t5", "whisper"])
def test_encode_gives_the_context_that_start_takes(checkpoint, built, family):
    inputs = sources_for(checkpoint(family)[1])[1]
    with gb.load(built(family), threads=1) as model:
        ids = [[1, 2]] * 3
        state = model.start(context=model.encode(inputs), context_lengths=inputs.get("lengths"))
        assert np.array_equal(state.feed(ids), model.run({**inputs, "decoder_input_ids": ids})["logits"])
    with gb.load(built("llama"), threads=1) as model, pytest.raises(gb.InputError, match="no graph"):
        model.encode({"input_ids": [[1]]})


@pytest.mark.slow
def test_one_manifest_lists_both_graphs_and_every_command_sees_them(checkpoint, built):
    folder = built("whisper", tp=2)
    assert list(folder.rglob("manifest.json")) == [folder / "manifest.json"]
    manifest = json.loads((folder / "manifest.json").read_text())
    assert list(manifest["graphs"]) == ["encoder", "main"]
    assert manifest["wires"] == [
        {"graph": "encoder", "output": "last_hidden_state", "to_graph": "main", "to_input": "context"}
    ]
    assert "encoder/rank1.onnx" in succeeds("inspect", folder, "--json")
    planned = json.loads(succeeds("plan", checkpoint("whisper")[0], "--tp", 2, "--json"))
    stored = sum((folder / name).stat().st_size for name in ("rank0.onnx.data", "encoder/rank0.onnx.data"))
    assert planned["ranks"][0]["weight_bytes"] == pytest.approx(stored, rel=0.15)


def test_a_rebuild_replaces_both_halves(checkpoint, tmp_path):
    gb.build(checkpoint("t5")[0], tmp_path, tp=2)
    gb.build(checkpoint("t5")[0], tmp_path, force=True)
    assert {path.name for path in (tmp_path / "encoder").iterdir()} == {"model.onnx", "model.onnx.data"}
    gb.build(checkpoint("llama")[0], tmp_path, force=True)
    assert not (tmp_path / "encoder").exists()


@pytest.mark.download
@pytest.mark.full
def test_t5_translates_as_transformers_does(tmp_path):
    from transformers import AutoModelForSeq2SeqLM, AutoTokenizer

    name = "google-t5/t5-small"
    prompts = [
        "translate English to German: The house is wonderful.",
        f"translate English to French: {SENTENCE}",
    ]
    tokenizer = AutoTokenizer.from_pretrained(download(name))
    inputs = tokenizer(prompts, padding=True, return_tensors="pt")
    ids = AutoModelForSeq2SeqLM.from_pretrained(download(name)).generate(**inputs, max_new_tokens=40)
    expected = tokenizer.batch_decode(ids, skip_special_tokens=True)
    assert expected[0] == "Das Haus ist wunderbar."
    with gb.load(gb.build(name, tmp_path / "one")) as model:
        assert model.generate(prompts) == expected
    with serving(gb.build(name, tmp_path / "two", tp=2)) as client:
        reply = client.completions.create(model="two", prompt=prompts, max_tokens=40, temperature=0)
    assert [choice.text for choice in reply.choices] == expected
    assert reply.usage.prompt_tokens == inputs.attention_mask.sum()


@pytest.mark.download
def test_whisper_transcribes_as_transformers_does(tmp_path):
    import openai
    from transformers import AutoModelForSpeechSeq2Seq, AutoProcessor

    name, file = "openai/whisper-tiny", spoken(tmp_path / "speech.wav")
    processor, samples = AutoProcessor.from_pretrained(download(name)), samples_of(file)
    features = processor(samples, sampling_rate=16000, return_tensors="pt").input_features
    ids = (oracle := AutoModelForSpeechSeq2Seq.from_pretrained(download(name))).generate(features)
    expected = processor.batch_decode(ids, skip_special_tokens=True)[0].strip()
    assert "walk in the park" in expected
    one, two = gb.build(name, tmp_path / "one"), gb.build(name, tmp_path / "two", tp=2)
    assert succeeds("run", two, "--audio", file).strip() == expected
    refuses("run", one, "--audio", one / "manifest.json", saying="not an audio file")
    with gb.load(one) as model:
        assert model.transcribe(file) == expected
        animals = ["cat", "dog", "horse", "mouse", "lion", "elephant", "rabbit", "monkey"]
        places = ["garden", "kitchen", "morning", "evening", "forest", "city", "summer", "winter"]
        story = " ".join(
            map(
                "There was a little {} that wanted to play with the children in the {}.".format,
                animals,
                places,
            )
        )
        long = samples_of(spoken(tmp_path / "long.wav", story))
        heard = model.transcribe(long, language="en")
    parts = processor(list(windows(long, 3000)), sampling_rate=16000, return_tensors="pt").input_features
    assert len(parts) == 2 and "winter" in heard
    assert (
        heard
        == "".join(
            processor.batch_decode(oracle.generate(parts, language="en"), skip_special_tokens=True)
        ).strip()
    )
    with serving(one) as client:
        assert client.audio.transcriptions.create(model="one", file=file).text == expected
        plain = client.audio.transcriptions.create(
            model="one", file=file, language="en", response_format="text"
        )
        assert plain.strip() == expected
        for fields in (
            {"file": b"no sound"},
            {"response_format": "srt"},
            {"prompt": "a"},
            {"language": "xx"},
        ):
            with pytest.raises(openai.BadRequestError):
                client.audio.transcriptions.create(**{"model": "one", "file": file, **fields})
