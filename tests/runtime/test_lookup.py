"""Guessing from earlier text changes how many steps generation takes, and never its tokens."""

import pytest

import graphbuilder as gb
from graphbuilder.runtime.batch import Batch
from graphbuilder.runtime.text.lookup import Guesser
from tests.support.parity import label


@pytest.mark.parametrize("sampling", [{}, {"temperature": 0.15, "seed": 3}], ids=["greedy", "sampled"])
@pytest.mark.parametrize("options", [{}, {"cache": "growing"}, {"tp": 2, "ring": 2}], ids=label)
def test_the_same_tokens_in_fewer_steps(built, monkeypatch, options, sampling):
    steps, step = [], Batch.step
    with gb.load(built("gpt_bigcode", **options), threads=1) as model:
        # Up to the last slot of the cache.
        expected = model.generate_tokens([[5, 6] * 60], **sampling)
        monkeypatch.setattr(Batch, "step", lambda *arguments: steps.append(1) or step(*arguments))
        assert model.generate_tokens([[5, 6] * 60], lookup=True, **sampling) == expected
        assert len(steps) < len(expected[0]) == 137
        stop = expected[0][-20]
        assert model.generate_tokens([[5, 6] * 60], lookup=True, stop_tokens=[stop], **sampling) == [
            expected[0][: expected[0].index(stop)]
        ]
        with pytest.raises(gb.OptionError, match="one prompt"):
            model.generate_tokens([[1], [2]], lookup=True)


def test_it_backs_off_where_guesses_fail():
    guesser, attempts = Guesser([1, 2, 3, 4, 5, 6, 1, 2, 3]), 0
    assert guesser.guess(2) == [4, 5]
    for _ in range(200):
        if guesses := guesser.guess(99):
            attempts += 1
            guesser.learn(len(guesses), 0)
    assert attempts < 12
