"""Messages, stop strings, log-probabilities, and a conversation that keeps its cache."""

import json
import shutil
import subprocess
from pathlib import Path

import numpy as np
import pytest
import torch

import graphbuilder as gb
from graphbuilder.text.stops import StopStrings
from tests.support import tiny
from tests.support.commands import GRAPHBUILDER, succeeds
from tests.support.files import download
from tests.support.tiny import words
from tests.support.tokenizer_files import write_sentencepiece


@pytest.fixture(scope="module")
def model(talker):
    with gb.load(talker("llama"), threads=1) as loaded:
        yield loaded


def test_messages_and_template_options(model):
    def after(*tokens):
        return words(model.generate_tokens([tokens], max_new_tokens=5)[0])

    turns = [{"role": "system", "content": "w7"}, {"role": "user", "content": "w8"}]
    assert (
        model.generate(turns, max_new_tokens=5)
        == model.generate("w8", system="w7", max_new_tokens=5)
        == after(1, 7, 2, 8, 3)
    )
    assert model.generate([turns, "w9"], max_new_tokens=5) == [after(1, 7, 2, 8, 3), after(2, 9, 3)]
    options = {"tools": [{"name": "w6"}], "enable_thinking": False, "max_new_tokens": 5}
    assert "".join(model.stream("w8", **options)) == after(5, 6, 2, 8, 3, 4)
    assert model.tokenizer.decode(model.tokenizer.encode("w8 w9")) == "w8 w9"


@pytest.mark.parametrize(
    ("prompt", "options", "message"),
    [
        ([{"role": "user"}], {}, 'has a "role" and a "content"'),
        ("w8", {"system": "w7", "chat": False}, "switched off"),
        ("w8", {"template_options": {"when": object()}}, "plain data"),
        ("w8", {"stop": [""]}, "stop must be"),
        ("w8", {"repetition_penalty": 0}, "repetition_penalty"),
        ("w8", {"logprobs": 21}, "from 0 to 20"),
    ],
)
def test_mistakes(model, prompt, options, message):
    with pytest.raises((gb.InputError, gb.OptionError), match=message):
        model.generate(prompt, **options)


def test_stop_strings_logprobs_and_the_reason_for_finishing(model, checkpoint):
    whole = model.complete("w8", max_new_tokens=9, logprobs=3)
    assert (whole.finish_reason, whole.prompt_tokens) == ("length", 3)
    expected = torch.tensor(tiny.logits(checkpoint("llama")[1], [2, 8, 3, *whole.tokens])[2:]).log_softmax(-1)
    for entry, row in zip(whole.logprobs, expected, strict=False):
        assert list(entry.top) == row.topk(3).indices.tolist()
        assert np.allclose([entry.logprob, *entry.top.values()], row[[entry.token, *entry.top]], atol=1e-4)
    stop = words(whole.tokens[4:6])[1:]
    cut = model.complete("w8", max_new_tokens=9, stop=["never", stop])
    assert (cut.text, cut.finish_reason) == (whole.text.partition(stop)[0], "stop")
    assert "".join(model.stream("w8", max_new_tokens=9, stop=stop)) == cut.text


def test_text_is_held_back_only_while_it_may_be_a_stop():
    stops = StopStrings(["aab", "\n\n"])
    assert [stops.push(piece) for piece in ("xa", "a", "a", "c\n")] == ["x", "", "a", "aac"]
    assert (stops.flush(), stops.found) == ("\n", False)


def test_a_continuation_keeps_its_leading_space(tmp_path):
    tiny.make_model("llama", **tiny.CONFIGS["llama"][1] | {"vocab_size": 330}).save_pretrained(
        tmp_path / "source"
    )
    pieces = write_sentencepiece(tmp_path / "source")
    with gb.load(gb.build(tmp_path / "source", tmp_path / "out"), threads=1) as model:
        spaced = 0
        for seed in range(60):
            answer = model.complete("the people", chat=False, max_new_tokens=1, temperature=9, seed=seed)
            if answer.tokens and pieces.id_to_piece(answer.tokens[0]).startswith("▁"):
                assert "the people" + answer.text == pieces.decode(
                    pieces.encode("the people") + answer.tokens
                )
                spaced += 1
    assert spaced


@pytest.mark.parametrize("family", ["llama", "mistral"])
def test_a_chat_survives_edits_failures_and_dropped_turns(talker, family):
    with gb.load(talker(family, max_length=600), threads=1) as model:
        chat = model.chat(system="w7", max_new_tokens=6)

        def assert_answers_as_afresh(text):
            expected = model.generate(
                [*chat.messages, {"role": "user", "content": text}], system="w7", max_new_tokens=6
            )
            assert chat.send(text) == expected == chat.messages[-1]["content"]

        assert_answers_as_afresh(words(tiny.rows(400)[0]))
        next(dropped := chat.stream("w9"))
        with pytest.raises(gb.InputError, match="cache is full"):
            chat.send("w9 " * 300)
        with pytest.raises(gb.InputError, match="a later turn"):
            next(dropped)
        assert len(chat.messages) == 2
        assert_answers_as_afresh("w10")
        chat.messages[0]["content"] = "w11"
        assert_answers_as_afresh("w12")


@pytest.mark.slow
def test_the_commands(model, talker):
    chat = model.chat(system="w7", max_new_tokens=4, repetition_penalty=1.5)
    first, second = chat.send("w8"), chat.send("w9")
    flags = [talker("llama"), "--system", "w7", "--max-new-tokens", "4", "--repetition-penalty", "1.5"]
    done = subprocess.run(
        [*GRAPHBUILDER, "chat", *flags], input="w8\n\nw9\n/reset\nw8\n", capture_output=True, text=True
    )
    assert done.stdout.splitlines() == [first, second, first]
    assert succeeds("run", *flags, "--prompt", "w8", "--stop", " ") == first.split()[0] + "\n"


@pytest.mark.download
@pytest.mark.full
def test_three_turns_with_smollm2(tmp_path, fed):
    """Only the tokenizer names the end of a turn here, as in many fine-tunes."""
    from transformers import AutoModelForCausalLM, AutoTokenizer

    original = download("HuggingFaceTB/SmolLM2-135M-Instruct")
    source = shutil.copytree(original, tmp_path / "source", copy_function=lambda a, b: Path(b).symlink_to(a))
    (source / "generation_config.json").unlink()
    (source / "config.json").unlink()
    (source / "config.json").write_text(
        json.dumps(json.loads((original / "config.json").read_text()) | {"eos_token_id": 0})
    )
    tokenizer, oracle = (
        AutoTokenizer.from_pretrained(original),
        AutoModelForCausalLM.from_pretrained(original, dtype=torch.float32),
    )
    messages, cached = [{"role": "system", "content": "Answer in one short sentence."}], 0
    with gb.load(gb.build(source, tmp_path / "out")) as model:
        chat = model.chat(system=messages[0]["content"], max_new_tokens=24)
        for turn in ("What is the capital of France?", "And of Italy?", "Which did I ask about first?"):
            messages.append({"role": "user", "content": turn})
            prompt = tokenizer.apply_chat_template(messages, add_generation_prompt=True)["input_ids"]
            tokens = oracle.generate(torch.tensor([prompt]), max_new_tokens=24, do_sample=False)[0].tolist()
            messages.append(
                {
                    "role": "assistant",
                    "content": tokenizer.decode(tokens[len(prompt) :], skip_special_tokens=True),
                }
            )
            fed.clear()
            assert chat.send(turn) == messages[-1]["content"]
            assert fed[0] == len(prompt) - cached
            cached = len(tokens) - 1
