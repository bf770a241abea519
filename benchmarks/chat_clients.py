"""Eight chat clients of SmolLM2-135M's default build, all at once beside one after another."""

import tempfile
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from itertools import count
from pathlib import Path

from openai import OpenAI

import graphbuilder as gb
from benchmarks.common import SMOLLM, in_turns, print_machine, print_table, seconds
from benchmarks.serving import serving

CLIENTS, TOKENS, ROUNDS = 8, 48, 5
_numbers = count(100)


def ask(client: OpenAI, _: int) -> None:
    turn = {"role": "user", "content": f"Write a long story about sailor number {next(_numbers)}."}
    client.chat.completions.create(
        model="", messages=[turn], max_tokens=TOKENS, extra_body={"ignore_eos": True}
    )


def rate(client: OpenAI, at_once: int) -> list[float]:
    with ThreadPoolExecutor(at_once) as pool:
        return [CLIENTS * TOKENS / seconds(lambda: list(pool.map(partial(ask, client), range(CLIENTS))))]


if __name__ == "__main__":
    print_machine()
    with tempfile.TemporaryDirectory() as scratch, serving(gb.build(SMOLLM, Path(scratch))) as (opened, _):
        (together,), (alone,) = in_turns(
            {str(n): partial(rate, opened, n) for n in (CLIENTS, 1)}, ROUNDS
        ).values()
    print_table(
        "Tokens a second",
        ("at once", "one after another", "ratio"),
        [(together, alone, together.over(alone))],
    )
