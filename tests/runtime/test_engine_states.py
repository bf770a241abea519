"""Through arrivals, cancellations, preemption, shared prefixes and failures, a sequence keeps its tokens."""

import random
from collections import Counter

import pytest

import graphbuilder as gb
from tests.support import tiny
from tests.support.engines import Driven
from tests.support.internals import CacheMemory, failing, without_query_lengths
from tests.support.parity import KERNELS, label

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
]
CASES = [
    pytest.param(
        *build,
        seed,
        id=f"{build[0]}-{label(build[1])}-{seed}",
        marks=[pytest.mark.slow] * (index > 1 or seed > 0),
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
        scheduler, restore = driven.scheduler, driven.pool.restore_prefix

        def counting(cache, tokens):
            seen["shared"] += (count := restore(cache, tokens))
            return count

        driven.pool.restore_prefix = counting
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
