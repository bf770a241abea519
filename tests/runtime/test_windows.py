"""A sliding window bounds its layer's cache, and no result changes."""

import numpy as np
import pytest

import graphbuilder as gb
from graphbuilder.runtime.execution.step import BoundStep
from tests.support import tiny
from tests.support.internals import cache_buffers, without_query_lengths
from tests.support.parity import feed_in_steps, label

LONG = {"max_length": 1500}
# Enough to evict in chunks, in decode, and while a row stands still.
FEEDS = [(300, 20), (1, 1), (270, 290), *[(1, 1)] * 80, (0, 150), (1, 1)]


def cache_bytes(state):
    return {name: buffer.nbytes for name, buffer in cache_buffers(state).items()}


@pytest.mark.parametrize(
    ("family", "options"),
    [
        *(
            ("mistral", options)
            for options in ({}, {"target": "portable"}, {"ring": 3}, {"patch": 2, "tp": 2})
        ),
        ("gemma3_text", {"pp": 2, "ring": 2, "ulysses": 2}),
        ("gpt_oss", {}),
    ],
    ids=lambda value: label(value) if isinstance(value, dict) else value,
)
@pytest.mark.slow
def test_long_rows_match_transformers(checkpoint, built, family, options):
    rows = tiny.rows(*np.sum(FEEDS, axis=0))
    with gb.load(built(family, **LONG, **options), threads=1) as model:
        for row, logits in zip(rows, feed_in_steps(model, rows, FEEDS), strict=True):
            assert tiny.relative_error(logits, tiny.logits(checkpoint(family)[1], row)) < 1e-4


def test_long_rows_on_the_route_of_a_gpu(checkpoint, built, monkeypatch):
    without_query_lengths(monkeypatch)
    test_long_rows_match_transformers(checkpoint, built, "gpt_oss", {})


def test_only_the_layers_without_a_window_grow(built):
    with gb.load(built("gemma3_text", **LONG), threads=1) as model:
        short, long = model.start(), model.start()
        short.feed(tiny.rows(512))
        long.feed(tiny.rows(1500))
        growth = {name: cache_bytes(long)[name] / size for name, size in cache_bytes(short).items()}
    assert growth["past_key_values.0.key"] < 1.1 and growth["past_key_values.1.key"] > 1.9


@pytest.fixture
def far_along(built):
    """A state that has evicted, its row, and the logits at each position of that row."""
    (row,) = tiny.rows(900)
    with gb.load(built("mistral", **LONG), threads=1) as model:
        state = model.start()
        state.feed([row[:384]])
        state.feed([row[384:385]])
        yield state, row, model.start().feed([row], all_positions=True)[0]


def test_rewinding(far_along):
    state, row, expected = far_along
    with pytest.raises(gb.InputError, match="can rewind only to") as refusal:
        state.rewind(100)
    earliest = int(str(refusal.value).split()[6])
    assert state.lengths == [385] and earliest <= 385 - 32
    state.rewind(earliest)
    twin = state.fork()
    assert tiny.relative_error(state.feed([[]])[0], expected[earliest - 1]) < 1e-5
    assert tiny.relative_error(twin.feed([row[earliest:]])[0], expected[-1]) < 1e-5
    state.rewind(0)
    assert tiny.relative_error(state.feed([row[:9]])[0], expected[8]) < 1e-5


def test_a_failure_after_evicting_leaves_the_state_as_it_was(far_along, monkeypatch):
    state, row, expected = far_along
    run, calls = BoundStep.run, iter([True, True, True, False])

    def failing(*given):
        if not next(calls, True):
            raise KeyboardInterrupt
        run(*given)

    monkeypatch.setattr(BoundStep, "run", failing)
    with pytest.raises(KeyboardInterrupt):
        state.feed([[7] * 500])
    assert tiny.relative_error(state.feed([row[385:387]])[0], expected[386]) < 1e-5


def test_with_an_int8_cache(built):
    assert gb.verify(built("mistral", cache_dtype="int8"), threads=1).ok
