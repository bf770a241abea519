"""Vision-language models against transformers and its processors."""

import json
import shutil

import pytest

import graphbuilder as gb
from graphbuilder.runtime.engine.engine import Engine
from graphbuilder.runtime.engine.sampling_params import SamplingParams
from graphbuilder.runtime.engine.scheduler import SchedulerConfig
from tests.support import pictures, tiny
from tests.support.commands import in_process, refuses
from tests.support.parity import KERNELS, label
from tests.support.pictures import picture, turn
from tests.support.reports import assert_all_passed

WIDE, TALL, SMALL = picture(70, 30), picture(17, 90), picture(9, 12)
CONVERSATIONS = [
    [turn("w5", WIDE, "w6 w7", TALL, "w8")],
    [turn("w9 w10 w11")],
    [turn(SMALL, "w12"), turn("w13 w14", role="assistant"), turn("w15")],
]
MESHES = [{"tp": 2}, {"pp": 2}, {"ring": 2}, {"ulysses": 2}, {"patch": 2}, {"tp": 2, "ring": 2, "pp": 2}]
BUILDS = [*MESHES, {"target": "portable"}, {"cache": "growing"}, {"runtime": "onnxruntime-1.22"}]
GREEDY = {"max_new_tokens": 4, "logprobs": 20, "stop_tokens": []}


def assert_same_answer(completion, name, oracle, messages):
    _, tokens, logprobs = pictures.answer(oracle, pictures.processor(name), messages, 4)
    assert completion.tokens == tokens
    for ours, theirs in zip(completion.logprobs, logprobs, strict=True):
        assert list(ours.top.values()) == pytest.approx(theirs[list(ours.top)], abs=3e-4)


@pytest.mark.parametrize(
    ("name", "options"),
    [
        *((name, {}) for name in pictures.VISION_LANGUAGE),
        *(
            pytest.param(name, options, id=f"{name}-{label(options)}", marks=pytest.mark.slow)
            for name in pictures.VISION_LANGUAGE
            for options in BUILDS
        ),
    ],
)
def test_two_pictures_in_a_ragged_batch(checkpoint, built, name, options):
    for kernels in KERNELS:
        with gb.load(built(name, **options), threads=1, kernels=kernels) as model:
            completions = model._complete(model._sequences(CONVERSATIONS, True, GREEDY))
            for messages, completion in zip(CONVERSATIONS, completions, strict=True):
                assert_same_answer(completion, name, checkpoint(name)[1], messages)


@pytest.mark.parametrize("name", pictures.VISION_LANGUAGE)
def test_a_step_may_be_due_to_end_anywhere_in_a_picture(checkpoint, built, name):
    with gb.load(built(name), threads=1) as model:
        task, params = model._generation, SamplingParams.of(GREEDY)
        prompt = task.encode(CONVERSATIONS[0], params)
        for tokens in (1, 3, 7):
            engine = Engine(task, SchedulerConfig(prefill_tokens=tokens))
            (completion,) = engine.results(task.sequences([prompt], params))
            assert_same_answer(completion, name, checkpoint(name)[1], CONVERSATIONS[0])


@pytest.mark.parametrize("name", pictures.VISION_LANGUAGE)
def test_a_chat_goes_on_after_a_picture(checkpoint, built, name):
    with gb.load(built(name), threads=1) as model:
        chat = model.chat(**GREEDY)
        for parts in ((WIDE, "w5"), ("w6 w7",), ("w8", SMALL)):
            chat.send(turn(*parts)["content"])
            asked = [
                turn(m["content"], role=m["role"]) if isinstance(m["content"], str) else m
                for m in chat.messages
            ]
            assert_same_answer(chat.last, name, checkpoint(name)[1], asked[:-1])


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("gemma3", {}),
        *(
            pytest.param(name, options, id=f"{name}-{label(options)}", marks=pytest.mark.slow)
            for name in pictures.VISION_LANGUAGE
            for options in ({"tp": 2}, {"quantize": "int8"}, {"ring": 2, "quantize": "int4"})
        ),
    ],
)
def test_verify_and_pack(built, tmp_path, name, options):
    assert_all_passed(gb.verify(folder := built(name, **options)))
    assert in_process("pack", folder, "-o", tmp_path / "packed").returncode == 0
    assert gb.verify(tmp_path / "packed", trust_library=True).ok


def test_the_command_line(checkpoint, built, tmp_path):
    for name, image in (("wide.png", WIDE), ("tall.png", TALL)):
        image.save(tmp_path / name)
    flags = ["--image", "wide.png", "--image", "tall.png", "--max-new-tokens", 5]
    done = in_process("run", built("idefics3"), *flags, "--prompt", "w5", cwd=tmp_path)
    processor = pictures.processor("idefics3")
    _, tokens, _ = pictures.answer(checkpoint("idefics3")[1], processor, [turn(WIDE, TALL, "w5")], 5)
    assert done.stdout.split() == processor.decode(tokens, skip_special_tokens=True).split()
    refuses("run", built("idefics3"), *flags, saying="needs a --prompt", cwd=tmp_path)
    plans = (in_process("plan", checkpoint("idefics3")[0], "--json", *flag) for flag in ([], ["--text-only"]))
    whole, text = (json.loads(done.stdout)["ranks"][0]["weight_bytes"] for done in plans)
    assert whole > text


def test_text_only_leaves_the_tower_out(built):
    with gb.load(built("gemma3", text_only=True), threads=1) as model, gb.load(built("gemma3")) as whole:
        assert not list(built("gemma3", text_only=True).glob("*vision*")) and list(
            built("gemma3").glob("*vision*")
        )
        assert model.generate_tokens(rows := tiny.rows(9)) == whole.generate_tokens(rows)
        with pytest.raises(gb.Error, match="takes no images"):
            model.generate(CONVERSATIONS[0])


def test_a_tower_that_cannot_be_built_is_named(checkpoint, tmp_path, caplog):
    source = shutil.copytree(checkpoint("llava")[0], tmp_path / "source")
    (source / "processor_config.json").unlink()
    gb.build(source, tmp_path / "out")
    assert "takes only text, since the checkpoint has no preprocessor_config.json" in caplog.text


def test_a_users_text_makes_no_image_token(built):
    with gb.load(built("llava"), threads=1) as model:
        prompt = model._generation.encode([turn("w5 <image> w6", SMALL)], SamplingParams.of({}))
        assert prompt.tokens.count(pictures.IMAGE) == 36


def test_pictures_that_outgrow_the_context_are_refused(built):
    with gb.load(built("llava"), threads=1) as model:
        for count, saying in ((8, "see --max-length"), (65, "up to 64 images")):
            with pytest.raises(gb.Error, match=saying):
                model.generate([turn(*[SMALL] * count)])
