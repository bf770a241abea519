"""Through arrivals, cancellations, preemption, shared prefixes and failures, a sequence keeps its tokens."""

import random
import sys
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import graphbuilder as gb
from graphbuilder.runtime.cache.pool import CachePool
from graphbuilder.runtime.engine.sampling_params import SamplingParams
from graphbuilder.runtime.tasks import vision_language
from graphbuilder.runtime.tasks.conditioned import ConditionedSequence
from graphbuilder.text.prompts import Prompt
from tests.support import tiny
from tests.support.engines import Driven
from tests.support.internals import CacheMemory, failing, without_query_lengths
from tests.support.parity import KERNELS, label
from tests.support.pictures import picture, turn

BUILDS = [
    ("llama", {}),
    ("gemma3_text", {}),
    ("gpt_bigcode", {"tp": 2}),
    ("mistral", {"ring": 2}),
    ("gpt_oss", {"pp": 2}),
    ("deepseek_v3", {}),
    ("mistral", {"target": "portable"}),
    ("qwen2", {"cache": "growing"}),
    ("llama", {"runtime": "onnxruntime-1.22"}),
    ("gemma3_text", {"ring": 2, "ulysses": 2}),
    ("gpt2", {"patch": 2}),
    ("qwen3_5_text", {}),
    ("granitemoehybrid", {"tp": 2, "ring": 2}),
    ("lfm2", {"runtime": "onnxruntime-1.22"}),
    ("gemma4_text", {}),
    ("qwen4_text", {}),
    ("minimax_m3_vl_text", {"ring": 2, "tp": 2}),
]
CASES = [
    pytest.param(
        *build,
        seed,
        id=f"{build[0]}-{label(build[1])}-{seed}",
        marks=[pytest.mark.slow] * (index > 1 or seed > 0) + [pytest.mark.full] * (len(build[1]) > 1),
    )
    for index, build in enumerate(BUILDS)
    for seed in range(2)
]


@pytest.mark.parametrize("kernels", KERNELS)
@pytest.mark.parametrize(("family", "options", "seed"), CASES)
def test_state_machine(built, monkeypatch, family, options, seed, kernels):
    monkeypatch.setattr("graphbuilder.runtime.engine.runner.CHUNK", 16)
    monkeypatch.setattr("graphbuilder.runtime.backends.cpu.SPARE_SLOTS", 4)
    if seed % 2 and "runtime" not in options:
        without_query_lengths(monkeypatch)
    chance, memory, seen = random.Random(f"{family} {options} {seed}"), CacheMemory(monkeypatch), Counter()
    systems, requests, may_fail = [[], *tiny.rows(30, 110)], {}, set()

    def arrive(name):
        own = [chance.randrange(tiny.VOCAB) for _ in range(chance.choice([1, 3, 25]))] * chance.choice([1, 3])
        sampling = chance.choice([{}, {"lookup": True}, {"temperature": 0.7, "seed": name}])
        request = chance.choice(systems) + own, chance.choice([1, 5, 70]), sampling
        requests[name] = *request, driven.add(name, *request[:2], **sampling)

    with gb.load(built(family, **options), threads=1, kernels=kernels) as model:
        # There is room for two of the longest sequences.
        pool = Driven(model).pool
        limit = int(2 * pool._empty.nbytes(pool._fitted(tiny.LENGTH, 1)))
        driven = Driven(model, cache_bytes=limit, batch=6)
        # These all fit at first, and then outgrow the memory.
        for name in range(-5, 0):
            requests[name] = [-name], 120, {}, driven.add(name, [-name], 120)
        scheduler, restore = driven.scheduler, CachePool.restore_prefix

        def counting(*arguments):
            seen["shared"] += (count := restore(*arguments))
            return count

        monkeypatch.setattr(CachePool, "restore_prefix", counting)
        for name, action in enumerate(
            chance.choices(["step", "arrive", "cancel", "fail"], [100, 20, 2, 2], k=450)
        ):
            if action == "arrive":
                arrive(name)
            elif name < 100:
                driven.step()
            elif action == "cancel" and scheduler.running:
                cancelled = chance.choice([*scheduler.running, *scheduler.preempted]).request_id
                scheduler.abort(cancelled)
                may_fail.add(cancelled)
            elif action == "fail":
                with failing(monkeypatch, chance, [RuntimeError]):
                    may_fail |= driven.step()
            else:
                driven.step()
            seen["preempted"] += bool(scheduler.preempted)
        driven.finish()

        assert memory.peak <= 1.1 * limit
        assert driven.pool.running_bytes == 0
        driven.pool.prefix_cache.evict(0)
        assert memory.held == 0
        finished = {name for name, own in driven.results.items() if isinstance(own[0], gb.Completion)}
        assert seen["shared"] and seen["preempted"] and len(finished) > 20
        for name, (prompt, count, sampling, sequence) in requests.items():
            (alone,) = model.generate_tokens([prompt], max_new_tokens=count, stop_tokens=[], **sampling)
            tokens = sequence.tokens[len(prompt) :]
            assert (
                tokens == alone if name in finished else name in may_fail and tokens == alone[: len(tokens)]
            )


@pytest.mark.parametrize(
    ("family", "options"),
    [
        ("gemma3", {}),
        pytest.param("qwen3_5", {}, marks=pytest.mark.slow),
        pytest.param("idefics3", {"tp": 2}, marks=pytest.mark.slow),
        pytest.param("gemma3", {"ring": 2}, marks=pytest.mark.slow),
    ],
)
def test_state_machine_with_pictures(built, monkeypatch, family, options):
    """Prompts that have the same tokens differ in their pictures, and few of the tower's results are kept."""
    monkeypatch.setattr("graphbuilder.runtime.engine.runner.CHUNK", 16)
    monkeypatch.setattr("graphbuilder.runtime.backends.cpu.SPARE_SLOTS", 4)
    monkeypatch.setattr("graphbuilder.runtime.tasks.vision_language._KEPT_BYTES", 4000)
    chance, requests, may_fail, seen = random.Random(family), {}, set(), Counter()
    parts = [picture(40, 25), picture(40, 25, seed=1), picture(10, 30), "w7", tiny.words(range(30))]
    with gb.load(built(family, **options), threads=1) as model:
        pool = Driven(model).pool
        driven = Driven(
            model, cache_bytes=int(1.5 * pool._empty.nbytes(pool._fitted(tiny.LENGTH, 1))), batch=5
        )

        def arrive(name, shown, count):
            params = SamplingParams.of({"max_new_tokens": count, "stop_tokens": []})
            requests[name] = driven.task.encode([turn(*shown)], params), params
            driven.scheduler.add(name, [driven.task.sequence(*requests[name])])

        # These all fit at first, and then outgrow the memory.
        for name in range(-4, 0):
            arrive(name, [parts[2], f"w{-name}"], 120)
        actions = chance.choices(["step", "arrive", "cancel", "fail"], [70, 25, 2, 2], k=200)
        for name, action in enumerate(["step"] * 100 + actions):
            if action == "arrive":
                arrive(name, chance.choices(parts, k=3), chance.choice([1, 5, 20]))
            elif action == "cancel" and driven.scheduler.running:
                may_fail.add(cancelled := chance.choice(driven.scheduler.running).request_id)
                driven.scheduler.abort(cancelled)
            elif action == "fail":
                with failing(monkeypatch, chance, [RuntimeError]):
                    may_fail |= driven.step()
            else:
                driven.step()
            seen["preempted"] += bool(driven.scheduler.preempted)
        driven.finish()
        assert driven.pool.running_bytes == 0 and len(requests.keys() - may_fail) > 25 and seen["preempted"]
        for name in requests.keys() - may_fail:
            (alone,) = Driven(model).engine.results([driven.task.sequence(*requests[name])])
            assert driven.tokens(name) == alone.tokens


def test_the_tower_runs_once_for_each_tile_and_takes_requests_together(built, monkeypatch):
    batches, run = [], vision_language.run_step
    monkeypatch.setattr(
        vision_language,
        "run_step",
        lambda *given: batches.append(len(given[1]["pixel_values"])) or run(*given),
    )
    with gb.load(built("gemma3"), threads=1) as model:
        driven, params = Driven(model), SamplingParams.of({"max_new_tokens": 1})
        for questions in (["w5", "w6"], ["w7", "w8"]):
            for seed, text in enumerate(questions):
                prompt = driven.task.encode([turn(text, picture(9, 9, seed))], params)
                driven.scheduler.add(text, [driven.task.sequence(prompt, params)])
            driven.finish()
    assert batches == [2] and len(driven.results) == 4


def new_request(model, task, chance):
    """A function that makes a request's sequence, for whatever task the model has."""
    signature, ids = (
        task.executor.signature,
        tiny.rows(chance.choice([1, 7, 30]), seed=chance.randrange(999))[0],
    )
    params = SamplingParams.of({"max_new_tokens": chance.choice([1, 4, 12]), "stop_tokens": []})
    if not signature.speech:
        return lambda: task.sequence(Prompt(ids), params, with_text=False)
    features = np.random.default_rng(ids).standard_normal((10, 60), np.float32)
    return lambda: ConditionedSequence(
        features, 30, task.executor.manifest, Prompt([signature.start_token]), params, 0
    )


@pytest.mark.parametrize(
    ("family", "options"), [("t5", {}), ("whisper", {}), ("t5", {"tp": 2}), ("whisper", {"pp": 2})]
)
def test_state_machine_of_an_encoder_decoder(built, monkeypatch, family, options):
    monkeypatch.setattr("graphbuilder.runtime.backends.cpu.SPARE_SLOTS", 4)
    chance, requests, may_fail = random.Random(family), {}, set()
    with gb.load(built(family, **options), threads=1) as model:
        driven = Driven(model, batch=5)
        for name, action in enumerate(
            chance.choices(["step", "arrive", "cancel", "fail"], [50, 20, 2, 2], k=300)
        ):
            if action == "arrive":
                requests[name] = new_request(model, driven.task, chance)
                driven.scheduler.add(name, [requests[name]()])
            elif action == "cancel" and driven.scheduler.running:
                may_fail.add(cancelled := chance.choice(driven.scheduler.running).request_id)
                driven.scheduler.abort(cancelled)
            elif action == "fail":
                with failing(monkeypatch, chance, [RuntimeError]):
                    may_fail |= driven.step()
            else:
                driven.step()
        driven.finish()
        assert driven.pool.running_bytes == 0 and len(requests.keys() - may_fail) > 40
        for name in requests.keys() - may_fail:
            assert driven.tokens(name) == Driven(model).engine.results([requests[name]()])[0].tokens


def interrupted(call, line):
    """Raises KeyboardInterrupt in `call` at that many lines into the runtime's caches, engine and chat."""
    lines = iter(range(line))

    def on_line(frame, event, _):
        if event == "line" and next(lines, None) is None:
            raise KeyboardInterrupt
        return on_line

    def on_call(frame, *_):
        is_ours = any(
            f"graphbuilder/runtime/{part}" in frame.f_code.co_filename
            for part in ("cache", "engine", "chat", "tasks")
        )
        return on_line if is_ours else None

    sys.settrace(on_call)
    try:
        call()
    except KeyboardInterrupt:
        return True
    finally:
        sys.settrace(None)
    return False


@pytest.mark.parametrize(
    "family",
    [
        "lfm2",
        "mistral",
        pytest.param("qwen3_5_text", marks=pytest.mark.slow),
        pytest.param("llama", marks=pytest.mark.slow),
    ],
)
def test_ctrl_c_anywhere_leaves_a_chat_as_it_was(talker, monkeypatch, family):
    monkeypatch.setattr("graphbuilder.runtime.engine.runner.CHUNK", 16)
    with gb.load(talker(family), threads=1) as model:

        def next_turn(line=None):
            chat = model.chat(max_new_tokens=2, logprobs=0, stop_tokens=[])
            chat.send("w7 w8")
            if line and not (
                interrupted(lambda: chat.send(tiny.words(range(3, 70))), line) and len(chat.messages) == 2
            ):
                return None
            chat.send("w9")
            return chat.last.logprobs[0].logprob

        expected, line = next_turn(), 1
        while (found := next_turn(line)) is not None:
            assert found == pytest.approx(expected, abs=1e-4), line
            line += 37
        assert line > 500


def test_threads_that_share_a_model_take_turns(built):
    with gb.load(built("llama", tp=2), threads=1, timeout=20) as model, ThreadPoolExecutor(4) as threads:

        def answer(token):
            return model.generate_tokens([[token]], max_new_tokens=9), model.start().feed(
                [[token, 3]]
            ).tolist()

        assert list(threads.map(answer, range(24))) == list(map(answer, range(24)))
