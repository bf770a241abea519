"""The scheduler: nobody stalls, nothing is computed twice, and memory is charged as it is used."""

import numpy as np
import pytest

import graphbuilder as gb
from graphbuilder.runtime.backends.cpu import HostBuffer
from graphbuilder.runtime.cache.prefix import BLOCK_TOKENS
from graphbuilder.runtime.engine.runner import ModelRunner
from tests.support import tiny
from tests.support.checkpoints import with_text_files
from tests.support.engines import Driven
from tests.support.internals import CacheMemory
from tests.support.parity import KERNELS, label

LONG = {"max_length": 100_000}
# Three layers of keys and values, with two heads of 16 floats.
TOKEN_BYTES = 3 * 2 * 2 * 16 * 4


@pytest.fixture
def model(built):
    with gb.load(built("llama", **LONG), threads=1) as loaded:
        yield loaded


def alone(model, prompt, count, **options):
    return model.generate_tokens([prompt], max_new_tokens=count, stop_tokens=[], **options)[0]


def test_a_long_prompt_stalls_nobody_and_a_prefix_is_read_once(model, fed):
    (prefix,), driven = tiny.rows(1000), Driven(model)
    driven.step(running=([5], 500))
    assert driven.step(long=([*prefix, 1], 1), twin=([*prefix, 2], 1)) == {"running"}
    assert "short" in driven.step(short=([6], 1)) | driven.step()
    assert all("running" in driven.step() for _ in range(30))
    driven.scheduler.abort("running")
    assert not driven.scheduler.has_unfinished and sum(count for count in fed if count > 1) < 1100
    fed.clear()
    assert driven.step(again=([*prefix, 3, 4], 1)) == {"again"} and fed == [1000 % BLOCK_TOKENS + 2]
    assert driven.tokens("again") == alone(model, [*prefix, 3, 4], 1)


@pytest.mark.parametrize("mesh", [{}, {"ring": 3}], ids=label)
@pytest.mark.parametrize("family", ["mistral", "gemma3_text"])
@pytest.mark.slow
def test_a_prefix_is_shared_under_a_window(built, checkpoint, fed, family, mesh):
    system, *questions = tiny.rows(1001, 300, 301, 302)
    with gb.load(built(family, max_length=1500, **mesh), threads=1) as model:
        driven = Driven(model)
        for index, question in enumerate(questions):
            fed.clear()
            driven.add(index, system + question, 1, logprobs=0)
            driven.finish()
    assert sum(fed) < len(question) + BLOCK_TOKENS
    logits = tiny.logits(checkpoint(family)[1], system + question)[-1]
    (found,) = driven.results[index][0].logprobs
    assert found.logprob == pytest.approx(logits.max() - np.logaddexp.reduce(logits), abs=1e-4)


def test_generate_computes_a_shared_start_once(model, fed):
    system, *questions = tiny.rows(700, 5, 6, 7, 8)
    prompts = [system + question for question in questions]
    together = model.generate_tokens(prompts, max_new_tokens=3, stop_tokens=[])
    assert sum(fed) < 800
    assert together == [alone(model, prompt, 3) for prompt in prompts]


@pytest.mark.parametrize("kernels", KERNELS)
@pytest.mark.parametrize("mesh", [{}, pytest.param({"tp": 2, "ring": 2}, marks=pytest.mark.slow)], ids=label)
def test_sequences_join_and_leave_without_a_copy_of_the_others(built, monkeypatch, mesh, kernels):
    copied, copy_slots = [0], HostBuffer.copy_slots
    with gb.load(built("llama", max_length=2000, **mesh), threads=1, kernels=kernels) as model:
        driven, prompts = Driven(model), tiny.rows(800, 801, 802, 803)
        long = [driven.add(f"long {index}", prompt, 1000) for index, prompt in enumerate(prompts)]
        while not all(sequence.is_decoding for sequence in long):
            driven.step()
        monkeypatch.setattr(HostBuffer, "copy_slots", lambda *a: copied.append(len(a[-1])) or copy_slots(*a))
        for index in range(20):
            driven.step(**{f"short {index}": ([index, 2, 3], 3)})
    assert len(driven.results) >= 17 and max(copied) < 10


def test_a_finished_row_is_not_computed_and_a_long_prompt_shortens_no_other(built, fed):
    with gb.load(built("llama"), threads=1) as model:
        (expected,) = model.generate_tokens([[1, 2]], stop_tokens=[])
        fed.clear()
        short, long = model.generate_tokens([[1, 2], [3] * 249], stop_tokens=[], lookup=False)
    assert (short, len(short), len(long)) == (expected, 255, 8)
    assert sum(fed) == 2 + 254 + 249 + 7


def test_one_large_limit_keeps_nobody_waiting(model):
    driven = Driven(model, cache_bytes=25_000 * TOKEN_BYTES)
    driven.step(large=([1, 2], 20_000))
    assert driven.step(short=([3, 4], 4)) == {"large", "short"}
    assert driven.pool.running_bytes < 200 * TOKEN_BYTES


@pytest.mark.parametrize("family", ["llama", "gemma3_text"])
def test_the_latest_is_preempted_and_resumed_within_the_limit(built, monkeypatch, family):
    memory, prompts, limit = CacheMemory(monkeypatch), tiny.rows(*range(100, 112)), 1200 * TOKEN_BYTES
    sampling = {"temperature": 0.8, "seed": 5}
    with gb.load(built(family, **LONG), threads=1) as model:
        driven, preempted = Driven(model, cache_bytes=limit), set()
        for index, prompt in enumerate(prompts):
            driven.add(index, prompt, 200, **sampling)
        while driven.scheduler.has_unfinished:
            driven.step()
            preempted |= {sequence.request_id for sequence in driven.scheduler.preempted}
        assert preempted and 0 not in preempted
        assert 0.7 * limit < memory.peak <= 1.1 * limit
        for index, prompt in enumerate(prompts):
            assert driven.tokens(index) == alone(model, prompt, 200, **sampling)


def test_the_longest_sequence_that_is_taken_fits(built, monkeypatch):
    memory, limit = CacheMemory(monkeypatch), 900 * TOKEN_BYTES
    with gb.load(built("llama", **LONG), threads=1) as model:
        driven = Driven(model, cache_bytes=limit)
        driven.add("all", [1], most := driven.pool.most_tokens)
        driven.finish()
    assert len(driven.tokens("all")) == most > 700 and memory.peak <= 1.1 * limit


def test_a_sequence_that_gives_nan_harms_neither_the_others_nor_its_rows_next_owner(built, monkeypatch):
    with gb.load(built("llama", target="portable"), threads=1, kernels="stock") as model:
        driven = Driven(model, batch=2)
        first, _, _ = (driven.add(name, [5 + index] * 9, 20) for index, name in enumerate("abc"))
        driven.step()
        for tensor in first.cache.batch.kinds[0].tensors:
            tensor.buffer.read()[first.cache.row] = np.nan
        driven.finish()
        assert isinstance(driven.results["a"][0], gb.NumericError)
        driven.add("again", [5] * 9, 20)
        driven.finish()
        for name, token in (("b", 6), ("c", 7), ("again", 5)):
            assert driven.tokens(name) == alone(model, [token] * 9, 20)


def test_a_short_embedding_passes_a_long_one_whose_client_may_leave(checkpoint, tmp_path, fed):
    with gb.load(
        gb.build(with_text_files(checkpoint("bert")[0], tmp_path / "in"), tmp_path / "out")
    ) as model:
        driven = Driven(model)
        driven.scheduler.add("long", driven.task.texts(["w5 " * 60] * 300))
        driven.step()
        driven.scheduler.add("short", driven.task.texts(["w6"]))
        assert "short" in driven.step() | driven.step() | driven.step()
        driven.scheduler.abort("long")
        assert not driven.scheduler.has_unfinished and sum(fed) < 30 * 62
        assert np.allclose(driven.results["short"][0], model.embed(["w6"])[0], atol=1e-5)
        assert model.embed([]).shape == (0, len(driven.results["short"][0]))


def test_rows_that_run_one_at_a_time_prepare_only_themselves(built, monkeypatch):
    rows, run = [], ModelRunner.run
    with gb.load(built("llama", runtime="genai"), threads=1) as model:
        (state := model.start()).feed([[1]] * 50)
        monkeypatch.setattr(ModelRunner, "run", lambda *a: rows.append(len(a[3]["input_ids"])) or run(*a))
        logits = state.feed([[2] * 8] * 50)
        assert rows == [1] * 50
        assert tiny.relative_error(logits[-1], model.start().feed([[1] + [2] * 8])[0]) < 1e-5


def test_options_of_the_wrong_type_are_refused(talker):
    with gb.load(talker("llama"), threads=1) as model:
        for options in ({"lookup": "no"}, {"chat": "no"}):
            with pytest.raises(gb.OptionError, match="must be True or False, not 'no'"):
                model.generate("w8", **options)
        assert model.complete("w8", max_new_tokens=0) == gb.Completion("", [], "length", 3, None)
