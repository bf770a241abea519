"""Drafting from earlier text changes how many steps generation takes, and never its tokens."""

from itertools import takewhile
from operator import eq

import numpy as np
import pytest

import graphbuilder as gb
from graphbuilder.runtime.engine.speculative import NgramProposer
from tests.support import tiny
from tests.support.parity import label


@pytest.mark.slow
@pytest.mark.parametrize("sampling", [{}, {"temperature": 0.15, "seed": 3}], ids=["greedy", "sampled"])
@pytest.mark.parametrize("options", [{}, {"cache": "growing"}, {"tp": 2, "ring": 2}], ids=label)
def test_the_same_tokens_in_fewer_steps(built, fed, options, sampling):
    with gb.load(built("gpt_bigcode", **options), threads=1) as model:
        # Up to the last slot of the cache.
        expected = model.generate_tokens([[5, 6] * 60], lookup=False, **sampling)
        fed.clear()
        assert model.generate_tokens([[5, 6] * 60], lookup=True, **sampling) == expected
        assert len(fed) < len(expected[0]) == 137
        stop = expected[0][-20]
        assert model.generate_tokens([[5, 6] * 60], lookup=True, stop_tokens=[stop], **sampling) == [
            expected[0][: expected[0].index(stop)]
        ]


@pytest.mark.parametrize("sampling", [{}, {"temperature": 0.15, "seed": 3}], ids=["greedy", "sampled"])
@pytest.mark.parametrize("family", ["gpt_bigcode", "mistral"])
def test_any_number_of_rows(built, fed, family, sampling):
    rows, options = [[5, 6] * 30, [7, 8, 9] * 20, [4], [5, 6] * 31], {"max_new_tokens": 150, **sampling}
    with gb.load(built(family), threads=1) as model:
        expected = model.generate_tokens(rows, lookup=False, **options)
        fed.clear()
        assert model.generate_tokens(rows, lookup=True, **options) == expected
    assert any(len(rows) < tokens < 60 for tokens in fed)


@pytest.mark.parametrize("family", [*tiny.FAMILIES, *tiny.SPARSE])
@pytest.mark.slow
@pytest.mark.full
def test_the_default_leaves_every_familys_text_the_same(built, family):
    options = {"max_new_tokens": 100, "logit_bias": dict.fromkeys((3, 4, 5), 100)}
    with gb.load(built(family), threads=1) as model:
        assert model.generate_tokens([[3, 4, 5] * 9], **options) == model.generate_tokens(
            [[3, 4, 5] * 9], lookup=False, **options
        )


@pytest.mark.parametrize(
    ("options", "settings", "rows", "drafts"),
    [
        ({}, {}, 1, True),
        ({}, {"lookup": False}, 1, False),
        ({}, {"temperature": 0.5}, 1, False),
        ({}, {}, 2, False),
        ({"quantize": "int4"}, {}, 1, False),
    ],
    ids=str,
)
def test_it_is_on_by_default_only_where_it_is_safe_and_cheap(built, fed, options, settings, rows, drafts):
    with gb.load(built("llama", **options), threads=1) as model:
        model.generate_tokens([[5] * 30] * rows, max_new_tokens=40, logit_bias={5: 100}, **settings)
    assert (len(fed) < 40) == drafts


def test_drafts_grow_with_the_match():
    text = list(range(100))
    assert NgramProposer(text + text[:3]).propose(99) == []
    assert NgramProposer(text + text[:4]).propose(99) == text[4:7]
    assert NgramProposer(text + text[:40]).propose(99) == text[40:55]


def test_it_backs_off_where_drafts_fail():
    tokens, proposer, attempts = np.random.default_rng(0).integers(0, 3, 1000).tolist(), NgramProposer([]), 0
    for place, token in enumerate(tokens):
        if draft := proposer.propose(99):
            attempts += 1
            right = takewhile(bool, map(eq, draft, tokens[place:]))
            proposer.learn(len(draft), sum(right))
        proposer.add(token)
    assert attempts < 60
