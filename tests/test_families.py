"""Every family against transformers, through prefill, decode and a ragged batch."""

import numpy as np
import pytest

import graphbuilder as gb
from tests import tiny

BUILDS = [
    {"target": target, "cache": cache, **mesh}
    for target in ("cpu", "portable")
    for cache in ("static", "growing")
    for mesh in ({}, {"tp": 4, "pp": 2})
] + [
    {"tp": 2},
    {"pp": 2},
    {"ulysses": 3},
    {"ring": 2},
    {"patch": 2},
    {"ring": 2, "ulysses": 2, "tp": 2, "target": "portable"},
]
KERNELS = ("native", "stock")
# How many tokens each of three rows gets in each call: prefill, decode, a second chunk, and idle rows.
FEEDS = [(13, 4, 1), (1, 1, 1), (1, 1, 1), (2, 9, 0), (1, 0, 1), (1, 1, 1)]


def label(options):
    return "-".join(f"{key}={value}" for key, value in options.items())


def feed_in_steps(model, rows, feeds=FEEDS):
    """Each row's logits at every position."""
    state, done = model.start(), np.zeros(len(rows), int)
    collected = [[] for _ in rows]
    for counts in feeds:
        logits = state.feed(
            [row[at : at + n] for row, at, n in zip(rows, done, counts, strict=True)], all_positions=True
        )
        for row, count in enumerate(counts):
            collected[row].append(logits[row, :count])
            assert not logits[row, count:].any()
        done += counts
    return [np.concatenate(parts) for parts in collected]


@pytest.mark.parametrize("options", BUILDS, ids=label)
@pytest.mark.parametrize("family", tiny.FAMILIES)
def test_matches_transformers(checkpoint, built, family, options):
    assert_matches(built(family, **options), checkpoint(family)[1])


@pytest.mark.parametrize("options", [{}, {"target": "portable", "tp": 3, "pp": 2, "patch": 2}], ids=label)
@pytest.mark.parametrize("variant", tiny.VARIANTS)
def test_other_settings_match_transformers(checkpoint, built, variant, options):
    assert_matches(built(variant, **options), checkpoint(variant)[1])


@pytest.mark.parametrize("options", [{}, {"cache": "growing"}, {"tp": 2, "ulysses": 2}, {"pp": 2}], ids=label)
@pytest.mark.parametrize("family", ["llama", "mistral", "gpt_oss"])
def test_the_route_of_a_gpu_without_query_lengths(checkpoint, built, family, options, monkeypatch):
    monkeypatch.setattr("graphbuilder.runtime.engine.gains_without_query_lengths", lambda *_: True)
    monkeypatch.setattr("graphbuilder.runtime.batch.CHUNK", 5)
    assert_matches(built(family, **options), checkpoint(family)[1])


def assert_matches(folder, oracle, kinds=KERNELS):
    rows = tiny.rows(*np.sum(FEEDS, axis=0))
    logits = [tiny.logits(oracle, row) for row in rows]
    for kernels in kinds:
        with gb.load(folder, threads=1, kernels=kernels) as model:
            stepwise = feed_in_steps(model, rows)
            last = model.start().feed(rows)
        for index, expected in enumerate(logits):
            assert tiny.relative_error(stepwise[index], expected) < 1e-4, kernels
            assert tiny.relative_error(last[index], expected[-1]) < 1e-4, kernels
