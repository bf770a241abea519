"""Drafting from earlier text changes how many steps generation takes, and never its tokens."""

import pytest

import graphbuilder as gb
from graphbuilder.runtime.engine.speculative import NgramProposer
from tests.support.parity import label


@pytest.mark.slow
@pytest.mark.parametrize("sampling", [{}, {"temperature": 0.15, "seed": 3}], ids=["greedy", "sampled"])
@pytest.mark.parametrize("options", [{}, {"cache": "growing"}, {"tp": 2, "ring": 2}], ids=label)
def test_the_same_tokens_in_fewer_steps(built, fed, options, sampling):
    with gb.load(built("gpt_bigcode", **options), threads=1) as model:
        # Up to the last slot of the cache.
        expected = model.generate_tokens([[5, 6] * 60], **sampling)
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
        expected = model.generate_tokens(rows, **options)
        fed.clear()
        assert model.generate_tokens(rows, lookup=True, **options) == expected
    assert any(len(rows) < tokens < 60 for tokens in fed)


def test_it_backs_off_where_drafts_fail():
    proposer, attempts = NgramProposer([1, 2, 3, 4, 5, 6, 1, 2, 3]), 0
    assert proposer.propose(2) == [4, 5]
    for _ in range(200):
        if drafts := proposer.propose(99):
            attempts += 1
            proposer.learn(len(drafts), 0)
    assert attempts < 12
