"""SmolLM2-1.7B in int4 beside OpenVINO GenAI and a native llama.cpp, after a prompt of 2,048 tokens.

    python -m benchmarks.fastest_peers WORK

It needs `pip install openvino-genai`, llama.cpp as gguf_peer.py says, and this in an environment of its own:

    optimum-cli export openvino --weight-format int4 -m HuggingFaceTB/SmolLM2-1.7B-Instruct WORK/openvino
"""

import sys
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import numpy as np
import openvino
import openvino_genai
from numpy.typing import NDArray

from benchmarks import gguf_peer, peers
from benchmarks.builds import Builds
from benchmarks.common import THREADS, Timer, in_turns, print_machine, print_table, seconds

PROMPT, STEPS, ROUNDS = 2048, 32, 2
_random = np.random.default_rng(0)
Prompts = Iterator[NDArray[np.int64]]


def prompts() -> Prompts:
    """A short prompt to warm up, and then new ones, of which no contender can have cached a part."""
    yield _random.integers(100, 40000, 64)
    while True:
        yield _random.integers(100, 40000, PROMPT)


def stepped(start: peers.Start, given: Prompts) -> list[float]:
    prompt, decoders = next(given), []
    prefill = seconds(lambda: decoders.append(start(prompt, STEPS)))
    return [len(prompt) / prefill, 1 / seconds(decoders[0], STEPS)]


def in_openvino(pipeline: openvino_genai.LLMPipeline, given: Prompts) -> list[float]:
    prompt = next(given)
    answer = pipeline.generate(openvino.Tensor(prompt[None]), max_new_tokens=STEPS + 1, ignore_eos=True)
    return [
        1e3 * len(prompt) / answer.perf_metrics.get_ttft().mean,
        1e3 / answer.perf_metrics.get_tpot().mean,
    ]


def main(work: Path) -> None:
    print_machine()
    builds = Builds("1.7B", work)
    starts = {
        "graphbuilder": peers.ours(builds.get("int4")),
        "llama.cpp": gguf_peer.contender(builds.q4_0(), flash_attn=False),
        "llama.cpp, flash attention": gguf_peer.contender(builds.q4_0(), flash_attn=True),
    }
    timers: dict[str, Timer] = {name: partial(stepped, start, prompts()) for name, start in starts.items()}
    pipeline = openvino_genai.LLMPipeline(work / "openvino", "CPU", INFERENCE_NUM_THREADS=THREADS)
    figures = in_turns(timers | {"OpenVINO GenAI": partial(in_openvino, pipeline, prompts())}, ROUNDS)
    rows = [
        (
            name,
            *(
                cell
                for ours, own in zip(figures["graphbuilder"], each, strict=True)
                for cell in (own, ours.over(own))
            ),
        )
        for name, each in figures.items()
    ]
    print_table("Tokens a second", ("", "prefill", "ours over it", "decode", "ours over it"), rows)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
