"""A recurrent state cannot be trimmed, so everything that goes back must go through a checkpoint."""

import numpy as np
import pytest

import graphbuilder as gb
from graphbuilder import layers
from graphbuilder.runtime.engine.engine import Engine
from graphbuilder.runtime.engine.sampling_params import SamplingParams
from graphbuilder.runtime.engine.scheduler import SchedulerConfig
from graphbuilder.runtime.execution.step import BoundStep
from graphbuilder.text.prompts import Prompt
from tests.support import tiny
from tests.support.internals import cache_buffers
from tests.support.parity import label

MODELS = [
    ("qwen3_5_text", {}),
    ("granitemoehybrid", {"tp": 2}),
    ("lfm2", {"target": "portable", "cache": "growing"}),
]


@pytest.fixture(params=MODELS, ids=lambda each: f"{each[0]}-{label(each[1])}")
def hybrid(request, built, checkpoint):
    family, options = request.param
    with gb.load(built(family, **options), threads=1) as model:
        yield model, checkpoint(family)[1]


def assert_continues(state, oracle, rows):
    """Each row of the state holds all but the last of these tokens."""
    for logits, row in zip(state.feed([row[-1:] for row in rows]), rows, strict=True):
        assert tiny.relative_error(logits, tiny.logits(oracle, row)[-1]) < 1e-4


def test_fork_and_rewind_to_anywhere(hybrid):
    (model, oracle), (a, b) = hybrid, tiny.rows(30, 30)
    (state := model.start()).feed([a[:11], b[:4]])
    state.feed([a[11:20], b[4:9]])
    for index in (20, 21, 22):
        state.feed([[a[index]], []])
    fork = state.fork()
    for lengths in ([22, 9], [21, 8], [11, 5], [3, 1]):
        state.rewind(lengths)
        assert state.lengths == lengths
        idle = state.fork().feed([[], []])
        assert tiny.relative_error(idle[0], tiny.logits(oracle, a[: lengths[0]])[-1]) < 1e-4
        assert_continues(state.fork(), oracle, [[*a[: lengths[0]], 7], [*b[: lengths[1]], 8]])
    state.rewind(0)
    assert_continues(state, oracle, [[5], [6]])
    assert_continues(fork, oracle, [a[:24], b[:10]])


def test_a_feed_that_fails_after_it_has_run_leaves_the_state(hybrid, monkeypatch):
    (model, oracle), (row,), run = hybrid, tiny.rows(12), BoundStep.run
    (state := model.start()).feed([row[:11]])

    def interrupted(*arguments):
        run(*arguments)
        raise KeyboardInterrupt

    for call in (lambda: state.feed([[1]]), lambda: state.feed([[1, 2, 3]]), lambda: state.rewind(5)):
        with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
            patch.setattr(BoundStep, "run", interrupted)
            call()
    assert_continues(state, oracle, [row])


def test_lookup_gives_the_same_tokens(hybrid, fed):
    model, prompts = hybrid[0], [[*range(tiny.VOCAB - 1), *range(20)], [3, 4, 5] * 9]
    # Among so few tokens, runs come again and go on differently.
    options = {"max_new_tokens": 90, "logit_bias": dict.fromkeys((3, 4, 5), 100)}
    plain = model.generate_tokens(prompts, **options)
    steps = sum(fed)
    assert model.generate_tokens(prompts, lookup=True, **options) == plain
    # Some drafts were rejected.
    assert sum(fed) > 2 * steps


def test_a_shared_prefix_is_reused_up_to_a_checkpoint(hybrid, fed):
    model, (start,) = hybrid[0], tiny.rows(100)
    task, params = model._generation, SamplingParams(max_new_tokens=3)
    engine = Engine(task, SchedulerConfig(prefixes=4, prefill_tokens=32))
    for prompt, computed in ((start, 100), ([*start[:95], 1, 2], 97 - 64), ([*start[:50], 1], 51 - 32)):
        fed.clear()
        (result,) = engine.results([task.sequence(Prompt(prompt), params, with_text=False)])
        assert sum(fed) == computed + 2
        assert [result.tokens] == model.generate_tokens([prompt], max_new_tokens=3)


def test_a_chat_feeds_little_more_than_its_new_turn(talker, fed):
    with gb.load(talker("qwen3_5_text")) as model:
        # This template ends a prompt with a token that the history lacks.
        chat = model.chat(max_new_tokens=4, enable_thinking=False)
        chat.send(tiny.words(range(10, 90)))
        fed.clear()
        answer, new_tokens = chat.send("w7 w8"), sum(fed)
        assert answer == model.generate(chat.messages[:-1], max_new_tokens=4, enable_thinking=False)
    assert new_tokens < 30


def test_a_block_says_how_far_it_can_rewind_and_keeps_a_state_of_one_size(tmp_path):
    spec, random = gb.ShortConvSpec(hidden_size=8), np.random.default_rng(0)
    weights = {f"{name}_proj.weight": random.normal(size=(8, 8)) for name in "bcxo"}
    weights["conv.weight"] = random.normal(size=(8, 3))
    block = gb.Block(lambda weights, x, *_: layers.ShortConv(spec, weights)(x), 8, weights, causal=True)
    x = random.normal(size=(1, 900, 8))
    with gb.load(gb.build(block, tmp_path)) as model:
        (state := model.start()).feed(x[:, :5])
        y = state.feed(x[:, 5:])
        assert {buffer.nbytes for buffer in cache_buffers(state).values()} == {2 * 8 * 4}
        with pytest.raises(gb.InputError, match="row 0 can rewind to 5 tokens, and not to 7"):
            state.rewind(7)
        state.rewind(5)
        assert np.array_equal(state.feed(x[:, 5:]), y)


def test_a_pipeline_cannot_part_layers_that_share_a_cache(checkpoint, tmp_path):
    with pytest.raises(gb.OptionError, match="layer 2 reads layer 0's cache"):
        gb.build(checkpoint("gemma4_text")[0], tmp_path, pp=2)
