"""Times prefill and decode on prompts that are new each round."""

from collections.abc import Iterator, Mapping

import numpy as np
from numpy.typing import NDArray

from benchmarks.common import Figure, print_table, seconds
from benchmarks.peers import Start

STEPS = 32
Prompts = Iterator[NDArray[np.int64]]
_random = np.random.default_rng(0)


def prompts(length: int) -> Prompts:
    """A short prompt to warm up, and then new ones, of which no contender can have cached a part."""
    yield _random.integers(100, 40000, 64)
    while True:
        yield _random.integers(100, 40000, length)


def stepped(start: Start, given: Prompts) -> list[float]:
    prompt, decoders = next(given), []
    prefill = seconds(lambda: decoders.append(start(prompt, STEPS)))
    return [len(prompt) / prefill, 1 / seconds(decoders[0], STEPS)]


def print_rates(title: str, figures: Mapping[str, list[Figure]]) -> None:
    """Each contender's rates, and those of "graphbuilder" over them."""
    (our_prefill, our_decode), columns = (
        figures["graphbuilder"],
        ("prefill", "ours over it", "decode", "ours over it"),
    )
    rows = [
        (name, prefill, our_prefill.over(prefill), decode, our_decode.over(decode))
        for name, (prefill, decode) in figures.items()
    ]
    print_table(title, ("", *columns), rows)
