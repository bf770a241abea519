"""Granite 3.1's mixture of experts beside transformers in fp32: its greedy tokens, and decode in int4."""

import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import graphbuilder as gb
from benchmarks import peers
from benchmarks.common import THREADS, print_machine, print_table
from tests.support.files import download

MODEL = "ibm-granite/granite-3.1-1b-a400m-instruct"
TOKENS, PROMPT, STEPS, ROUNDS = 32, 128, 6, 9


def in_transformers(oracle: torch.nn.Module, prompt: np.ndarray, steps: int) -> Callable[[], None]:
    def step() -> None:
        nonlocal result
        result = oracle(result.logits.argmax(-1), past_key_values=result.past_key_values)

    result = oracle(torch.tensor(prompt)[None], logits_to_keep=1)
    return step


def main(work: Path) -> None:
    print_machine()
    torch.set_num_threads(THREADS)
    torch.set_grad_enabled(False)
    checkpoint = download(MODEL)
    oracle = AutoModelForCausalLM.from_pretrained(checkpoint, dtype=torch.float32)
    turn = [{"role": "user", "content": "Why is the sky blue?"}]
    prompt = AutoTokenizer.from_pretrained(checkpoint).apply_chat_template(turn, add_generation_prompt=True)[
        "input_ids"
    ]
    expected = oracle.generate(torch.tensor([prompt]), max_new_tokens=TOKENS, do_sample=False)[
        0, len(prompt) :
    ].tolist()
    rows = []
    for ranks in (1, 2):
        with gb.load(gb.build(checkpoint, work / "fp32", tp=ranks, force=True)) as model:
            (tokens,) = model.generate_tokens([prompt], max_new_tokens=TOKENS, stop_tokens=())
        rows.append(
            (ranks, f"{sum(a == b for a, b in zip(tokens, expected, strict=False))} of {len(expected)}")
        )
    print_table("Greedy tokens in fp32", ("ranks", "the same as transformers'"), rows)

    starts = {
        "ours": peers.ours(gb.build(checkpoint, work / "int4", quantize="int4")),
        "theirs": partial(in_transformers, oracle),
    }
    figures = peers.race(starts, np.random.default_rng(0).integers(100, 40000, PROMPT), 2, STEPS, ROUNDS)
    rows = [
        (name, *rates.values(), rates["ours"].over(rates["theirs"]))
        for name, rates in zip(("prefill", "decode"), figures, strict=True)
    ]
    print_table("Tokens a second", ("", "int4", "transformers in fp32", "ratio"), rows)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(Path(scratch))
