"""SmolLM2-135M answers a chat prompt in each runtime that generates text."""

import functools
import json
import shutil
import subprocess

import numpy as np
import pytest

import graphbuilder as gb
from tests.runtimes.consumers import HERE, INSTALLED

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


def test_an_encoder_in_transformers_js_gives_our_embeddings(tmp_path):
    folder = gb.build("sentence-transformers/all-MiniLM-L6-v2", tmp_path, runtime="transformers.js")
    with gb.load(folder) as model:
        assert np.abs(in_node("embeddings", folder, PROMPTS) - model.embed(PROMPTS)).max() < 1e-5


def test_int4_in_genai(exported):
    assert in_genai(exported("genai", "int4"), [CAPITAL])[0].startswith("The capital of France is Paris")


def test_genai_gives_our_text(exported):
    assert in_genai(exported("genai", None), PROMPTS) == our_answers(exported("genai", None))
