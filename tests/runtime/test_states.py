"""Any mix of feed, rewind, fork and failure agrees with a fresh pass over the same tokens."""

import random

import numpy as np
import pytest

import graphbuilder as gb
from tests.support import tiny
from tests.support.internals import failing
from tests.support.parity import label

BUILDS = [
    ("llama", {}),
    ("gpt_bigcode", {}),
    ("qwen2", {"cache": "growing"}),
    ("llama", {"runtime": "onnxruntime-1.22"}),
    ("mistral", {"target": "portable"}),
    ("llama", {"tp": 2, "pp": 2}),
    ("qwen2", {"ring": 3}),
    ("llama", {"ring": 2, "ulysses": 2}),
    ("gpt2", {"patch": 2, "cache": "growing"}),
]


@pytest.mark.parametrize("seed", [0, pytest.param(1, marks=pytest.mark.slow)])
@pytest.mark.parametrize(
    ("family", "options"), BUILDS, ids=lambda value: value if isinstance(value, str) else label(value)
)
def test_state_machine(built, checkpoint, monkeypatch, family, options, seed):
    monkeypatch.setattr("graphbuilder.runtime.engine.runner.CHUNK", 4)
    monkeypatch.setattr("graphbuilder.runtime.backends.cpu.SPARE_SLOTS", 2)
    chance, oracle, done = random.Random(seed), checkpoint(family)[1], set()

    def new_tokens(rows):
        lengths = chance.choice([[1], [1], [0, 1], [0, 1, 3, 11]])
        return [
            [chance.randrange(tiny.VOCAB) for _ in range(max(chance.choice(lengths), not row))]
            for row in rows
        ]

    def feed(state, rows):
        new = new_tokens(rows)
        logits = state.feed(new)
        for row, tokens, actual in zip(rows, new, logits, strict=True):
            row += tokens
            assert tiny.relative_error(actual, tiny.logits(oracle, row)[-1]) < 1e-4

    with gb.load(built(family, **options), threads=1) as model:
        states = [(model.start(), [[], []])]
        feed(*states[0])
        for action in chance.choices(["feed", "fail", "rewind", "fork"], [6, 4, 2, 2], k=70):
            state, rows = chance.choice(states[-3:])
            if action == "feed":
                feed(state, rows)
            elif action == "fail":
                try:
                    with failing(monkeypatch, chance):
                        feed(state, rows)
                    continue
                except (gb.Error, MemoryError, KeyboardInterrupt):
                    pass
            elif action == "rewind":
                rows[:] = [row[: chance.randint(0, len(row))] for row in rows]
                state.rewind(list(map(len, rows)))
            else:
                states.append((state.fork(), [list(row) for row in rows]))
            done.add(action)
            assert state.lengths == (list(map(len, rows)) if any(rows) else [])
    assert len(done) == 4


@pytest.mark.parametrize("options", [{}, {"ring": 2}, {"target": "portable"}], ids=label)
def test_a_step_that_gives_nan_leaves_no_trace_in_the_cache(tmp_path, options):
    spec = gb.AttentionSpec(hidden_size=16, heads=8, kv_heads=1, head_dim=8)
    x = np.random.default_rng(0).normal(size=(1, 6, 16))
    with gb.load(gb.build(spec, tmp_path, **options)) as model:
        state = model.start()
        state.feed(x[:, :5])
        with pytest.raises(gb.NumericError):
            state.feed(np.full((1, 4, 16), 3e38))
        assert tiny.relative_error(state.feed(x[:, 5:]), model.start().feed(x)[:, 5:]) < 1e-4


def test_a_layer_with_a_context_forks_and_rewinds(tmp_path):
    generator = np.random.default_rng(0)
    x, context = generator.normal(size=(2, 3, 16)), generator.normal(size=(2, 5, 8))
    with gb.load(
        gb.build(gb.AttentionSpec(hidden_size=16, heads=2, context_size=8), tmp_path, tp=2)
    ) as model:
        state = model.start(context=context, context_lengths=[5, 2])
        early, expected = state.fork(), state.feed(x)
        state.rewind(0)
        for twin in (early, state.fork(), state):
            assert tiny.relative_error(twin.feed(x), expected) < 1e-5


@pytest.mark.parametrize(
    ("lengths", "message"),
    [
        ([3, 2], "row 1 has 1 tokens"),
        ([-1, 0], "cannot rewind to -1"),
        ([1], "has 2 rows"),
        ([1.0, 1.0], "whole numbers"),
    ],
)
def test_a_bad_rewind_changes_nothing(built, lengths, message):
    with gb.load(built("llama")) as model:
        state = model.start()
        state.feed([[1, 2, 3], [4]])
        with pytest.raises(gb.InputError, match=message):
            state.rewind(lengths)
        assert state.lengths == [3, 1]
