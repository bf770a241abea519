"""Holds a build to transformers, through prefill, decode and a ragged batch."""

import numpy as np
import pytest

import graphbuilder as gb
from tests.support import tiny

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


def suited(family, options):
    """Gemma 4's layers share caches, and must stay in one stage."""
    if family == "gemma4_text" and "pp" in options:
        return options | {"pp": "4" + ",0" * (options["pp"] - 1)}
    return options


def matrix(families, builds, quick=2):
    """Every pair of a family and a build. The `quick` ones of each family together cover every build."""
    families = list(families)
    assert quick * len(families) >= len(builds)
    return [
        pytest.param(
            family,
            suited(family, options),
            id=f"{family}-{label(options)}",
            marks=[pytest.mark.slow] * ((column - row * quick) % len(builds) >= quick),
        )
        for row, family in enumerate(families)
        for column, options in enumerate(builds)
    ]
