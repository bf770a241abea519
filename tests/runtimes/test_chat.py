"""Real models, and tiny hybrids, in each runtime that generates text."""

import functools
import json
import shutil
import subprocess

import numpy as np
import pytest

import graphbuilder as gb
from graphbuilder.runtime.inputs.audio import samples_of
from tests.runtimes.consumers import HERE, INSTALLED
from tests.support import tiny
from tests.support.encoder_decoders import spoken
from tests.support.pictures import sign, smolvlm_with_few_tiles, turn

pytestmark = [pytest.mark.runtimes, pytest.mark.download]
SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"
CAPITAL = "What is the capital of France?"
# Neither answer ends early: in a batch, transformers.js lets a finished row run on.
PROMPTS = ["What is gravity, in a few simple words?", "Explain rain."]
NEW_TOKENS = 12


@pytest.fixture(scope="module")
def exported(tmp_path_factory):
    root = tmp_path_factory.mktemp("exports")
    yield functools.cache(
        lambda runtime, mode: gb.build(SMOLLM, root / f"{runtime}-{mode}", runtime=runtime, quantize=mode)
    )
    shutil.rmtree(root)


def our_answers(folder):
    with gb.load(folder) as model:
        return model.generate(PROMPTS, max_new_tokens=NEW_TOKENS)


def in_node(runtime, folder, prompts):
    # Node finds packages beside the script.
    script = shutil.copy(HERE / "chat.mjs", INSTALLED / "node" / f"{runtime}-{folder.name}.mjs")
    done = subprocess.run(["node", script, runtime, folder, *prompts], capture_output=True, text=True)
    assert done.returncode == 0 and not done.stderr, done.stderr[-2000:]
    return json.loads(done.stdout)


def in_genai(folder, prompts):
    import onnxruntime_genai as og

    model = og.Model(str(folder))
    tokenizer, answers = og.Tokenizer(model), []
    for prompt in prompts:
        messages = json.dumps([{"role": "user", "content": prompt}])
        ids = tokenizer.encode(tokenizer.apply_chat_template(messages, add_generation_prompt=True))
        options = og.GeneratorParams(model)
        options.set_search_options(max_length=len(ids) + NEW_TOKENS)
        generator = og.Generator(model, options)
        generator.append_tokens(ids)
        while not generator.is_done():
            generator.generate_next_token()
        answers.append(tokenizer.decode(generator.get_sequence(0)[len(ids) :]))
    return answers


@pytest.mark.parametrize("runtime", ["transformers.js", "onnxruntime-web"])
def test_int4_in_javascript(exported, runtime):
    (answer,) = in_node(runtime, exported("transformers.js", "int4"), [CAPITAL])
    assert answer.startswith("The capital of France is Paris")


def test_a_padded_batch_in_transformers_js_gives_our_text(exported):
    folder = exported("transformers.js", None)
    assert in_node("transformers.js", folder, PROMPTS) == our_answers(folder)


@pytest.mark.full
def test_a_pruned_head_in_transformers_js(exported, tmp_path):
    folder = gb.build(SMOLLM, tmp_path, runtime="transformers.js", prune_lm_head=True)
    assert in_node("transformers.js", folder, PROMPTS) == our_answers(exported("transformers.js", None))


def test_an_encoder_in_transformers_js_gives_our_embeddings(tmp_path):
    folder = gb.build("sentence-transformers/all-MiniLM-L6-v2", tmp_path, runtime="transformers.js")
    with gb.load(folder) as model:
        assert np.abs(in_node("embeddings", folder, PROMPTS) - model.embed(PROMPTS)).max() < 1e-5


def test_int4_in_genai(exported):
    assert in_genai(exported("genai", "int4"), [CAPITAL])[0].startswith("The capital of France is Paris")


def test_genai_gives_our_text(exported):
    assert in_genai(exported("genai", None), PROMPTS) == our_answers(exported("genai", None))


@pytest.mark.parametrize("family", ["qwen3_5_text", "lfm2", "granitemoehybrid"])
def test_a_hybrid_gives_transformers_tokens_in_genai_and_transformers_js(built, checkpoint, family):
    import onnxruntime_genai as og

    def continued(row):
        for _ in range(NEW_TOKENS):
            row = [*row, int(tiny.logits(checkpoint(family)[1], row)[-1].argmax())]
        return row

    # genai insists on a stop token, so a model that has none stops at its last.
    expected = next(row for row in map(continued, tiny.rows(*[9] * 8)) if tiny.VOCAB - 1 not in row)
    prompt = expected[:-NEW_TOKENS]
    options = og.GeneratorParams(model := og.Model(str(built(family, runtime="genai"))))
    options.set_search_options(max_length=len(expected))
    (generator := og.Generator(model, options)).append_tokens(prompt)
    while not generator.is_done():
        generator.generate_next_token()
    assert generator.get_sequence(0).tolist() == expected
    assert in_node("continued", built(family, runtime="transformers.js"), [json.dumps(prompt)]) == expected


@pytest.mark.parametrize("quantize", [None, "int8"])
@pytest.mark.full
def test_whisper_in_genai_and_transformers_js(tmp_path, quantize):
    import onnxruntime_genai as og

    name, file = "openai/whisper-tiny", spoken(tmp_path / "speech.wav")
    with gb.load(
        folder := gb.build(name, tmp_path / "js", runtime="transformers.js", quantize=quantize)
    ) as ours:
        expected = ours.transcribe(file, language="en")
    assert "walk in the park" in expected
    samples_of(file).tofile(tmp_path / "samples")
    assert in_node("transcribed", folder, [tmp_path / "samples"]).strip() == expected

    model = og.Model(str(gb.build(name, tmp_path / "genai", runtime="genai", quantize=quantize)))
    processor, prompt = (
        model.create_multimodal_processor(),
        "<|startoftranscript|><|en|><|transcribe|><|notimestamps|>",
    )
    generator = og.Generator(model, og.GeneratorParams(model))
    generator.set_inputs(processor([prompt], audios=og.Audios.open(str(file))))
    while not generator.is_done():
        generator.generate_next_token()
    assert processor.decode(generator.get_sequence(0)).strip() == expected


def test_t5_in_transformers_js(tmp_path):
    prompts = [
        f"translate English to German: {each}"
        for each in (PROMPTS[0], "Explain rain, and the clouds from which it falls on us.")
    ]
    with gb.load(folder := gb.build("google-t5/t5-small", tmp_path, runtime="transformers.js")) as ours:
        assert in_node("translated", folder, prompts) == ours.generate(prompts, max_new_tokens=NEW_TOKENS)


@pytest.mark.full
def test_smolvlm_in_transformers_js(tmp_path):
    source = smolvlm_with_few_tiles(tmp_path / "source")
    sign("STOP", 600, 400).save(file := tmp_path / "sign.png")
    folder, question = (
        gb.build(source, tmp_path / "js", runtime="transformers.js"),
        "What colour is the background?",
    )
    with gb.load(folder) as ours:
        expected = ours.generate([turn(file, question)], max_new_tokens=NEW_TOKENS)
    assert "red" in expected.lower()
    assert in_node("described", folder, [file, question]).strip() == expected.strip()
