"""The sampler's distributions, its streams and its refusals."""

from functools import cache, partial

import numpy as np
import pytest

from graphbuilder.runtime.engine import sampler as sampling
from graphbuilder.runtime.engine.sampling_params import GenerationOptions, SamplingParams
from graphbuilder.util.errors import NumericError, OptionError

CHANCES = np.array([0.1, 0.4, 0.05, 0.3, 0.15])
LOGITS = np.log(CHANCES).astype(np.float32) + 7


class Sampler:
    """A sampler for each row of a batch."""

    def __init__(self, **options):
        self._of_row = cache(partial(sampling.Sampler, SamplingParams.of(options)))
        self.greedy = self._of_row(0).greedy

    def pick(self, logits):
        return np.array([self._of_row(index).pick(row) for index, row in enumerate(logits)])


def picks(sampler, logits, steps):
    return np.stack([sampler.pick(logits) for _ in range(steps)])


@pytest.mark.parametrize("options", [{}, {"seed": 1}, {"temperature": 0}, {"temperature": 0, "top_k": 3}])
def test_greedy_takes_the_largest_logit(options):
    sampler = Sampler(**options)
    tokens = sampler.pick(np.stack([LOGITS, -LOGITS]))
    assert sampler.greedy
    assert tokens.dtype == np.int64
    assert tokens.tolist() == [1, 2]


@pytest.mark.parametrize(
    ("options", "odds"),
    [
        ({"temperature": 1}, CHANCES),
        ({"temperature": 0.5}, CHANCES**2),
        ({"temperature": 1e-320}, [0, 1, 0, 0, 0]),
        ({"top_k": 2}, [0, 0.4, 0, 0.3, 0]),
        ({"top_k": 99, "top_p": 1}, CHANCES),
        ({"top_p": 0.75}, [0, 0.4, 0, 0.3, 0.15]),
        ({"min_p": 0.5}, [0, 0.4, 0, 0.3, 0]),
        ({"top_p": 1e-9}, [0, 1, 0, 0, 0]),
        # Top-p sees what temperature and top-k have left: alone, 0.75 keeps three tokens.
        ({"top_k": 3, "top_p": 0.75}, [0, 0.4, 0, 0.3, 0]),
        ({"temperature": 0.5, "top_p": 0.75}, [0, 0.16, 0, 0.09, 0]),
    ],
)
def test_tokens_follow_the_distribution(options, odds):
    sampler = Sampler(**options, seed=0)
    tokens = picks(sampler, np.tile(LOGITS, (30, 1)), steps=100)
    seen, expected = np.bincount(tokens.ravel(), minlength=5) / tokens.size, odds / np.sum(odds)
    assert not sampler.greedy
    assert (abs(seen - expected) <= 4 * np.sqrt(expected * (1 - expected) / tokens.size)).all()


def test_the_nucleus_of_a_large_vocabulary_is_that_of_a_full_sort():
    logits = np.random.default_rng(0).normal(size=(1, 150_000)).astype(np.float32)
    logits[0, 1000:1020] = np.linspace(11, 12, 20)
    odds = np.exp(logits[0].astype(np.float64))
    order = np.argsort(-odds)
    before = odds[order].cumsum() - odds[order]
    nucleus = order[before < 0.4 * odds.sum()]
    assert 5 < len(nucleus) < 20
    assert set(picks(Sampler(top_p=0.4, seed=0), logits, steps=100).ravel()) == set(nucleus)


def test_ties_go_to_the_first_tokens():
    flat = np.zeros((40, 100), np.float32)
    assert set(Sampler(top_k=1).pick(flat)) == {0}
    assert set(Sampler(top_k=2, seed=0).pick(flat)) == {0, 1}


def test_a_logit_of_minus_infinity_is_never_picked():
    logits = np.tile(np.float32([-np.inf, 0, -np.inf, 0, -np.inf]), (100, 1))
    assert set(Sampler(temperature=5, top_k=4, seed=0).pick(logits)) == {1, 3}


def test_a_seed_repeats_and_no_seed_does_not():
    def run(seed):
        return picks(Sampler(temperature=1, seed=seed), LOGITS[None], steps=60).tolist()

    assert run(3) == run(3)
    assert run(3) != run(4)
    assert run(None) != run(None)


def test_a_row_does_not_depend_on_the_others():
    def run(*rows):
        return picks(Sampler(top_p=0.9, seed=5), np.stack(rows), steps=40).T.tolist()

    first, second = run(LOGITS, LOGITS)
    assert first != second
    assert run(LOGITS) == [first]
    assert run(-9 * LOGITS, LOGITS, -LOGITS)[1] == second


@pytest.mark.parametrize(
    ("name", "values"),
    [
        ("temperature", [-0.1, float("nan"), float("inf"), "1", True]),
        ("top_k", [0, -1, 2.5, True]),
        ("top_p", [0, 1.01, float("nan"), "0.9"]),
        ("seed", [-1, 1.5]),
        ("lookup", ["no", 2, [True]]),
        ("enable_thinking", ["false"]),
        ("max_new_tokens", ["5", 5.0, True]),
        ("stop_tokens", [5, "5", [1.0], [True]]),
        ("stop", [5, [5], b"a", ["a"] * 65]),
        ("presence_penalty", ["1", float("inf")]),
        ("system", [["a"]]),
        ("tools", ["a", {"name": "a"}]),
        ("template_options", [["a"]]),
        ("temprature", [1]),
    ],
)
def test_bad_options_are_refused_by_name(name, values):
    for value in values:
        with pytest.raises(OptionError, match=name):
            Sampler(**{name: value})


@pytest.mark.parametrize("temperature", [0, 1])
@pytest.mark.parametrize("row", [[1, np.nan], [np.inf, 0], [-np.inf, -np.inf]])
def test_logits_that_are_not_numbers_are_an_error(temperature, row):
    with pytest.raises(NumericError, match="NaN or infinity"):
        Sampler(temperature=temperature).pick(np.float32([[0, 1], row]))


def test_numpy_values_and_any_collection_are_taken():
    options = {"top_k": np.int32(3), "temperature": np.float32(0.5), "lookup": np.True_, "stop": ("a", "b")}
    for tokens in ({7}, (np.int64(7),), np.array([7]), range(7, 8)):
        params = SamplingParams.of(options | {"stop_tokens": tokens})
        assert params.model_dump(exclude_none=True) == {
            "top_k": 3,
            "temperature": 0.5,
            "lookup": True,
            "stop": ["a", "b"],
            "stop_tokens": [7],
        }


def test_the_typed_keywords_are_the_checked_ones():
    assert GenerationOptions.__annotations__.keys() == SamplingParams.model_fields.keys()
