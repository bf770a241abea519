"""SmolLM2-1.7B in int4 beside OpenVINO GenAI and a native llama.cpp, after a prompt of 2,048 tokens.

    python -m benchmarks.fastest_peers WORK

It needs `pip install openvino-genai`, llama.cpp as gguf_peer.py says, and this in an environment of its own:

    optimum-cli export openvino --weight-format int4 -m HuggingFaceTB/SmolLM2-1.7B-Instruct WORK/openvino
"""

import sys
from functools import partial
from pathlib import Path

import openvino
import openvino_genai

from benchmarks import gguf_peer, peers
from benchmarks.builds import Builds
from benchmarks.common import THREADS, Timer, in_turns, print_machine
from benchmarks.stepping import STEPS, Prompts, print_rates, prompts, stepped

PROMPT, ROUNDS = 2048, 2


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
        "llama.cpp": gguf_peer.contender(builds.gguf("Q4_0"), flash_attn=False),
        "llama.cpp, flash attention": gguf_peer.contender(builds.gguf("Q4_0"), flash_attn=True),
    }
    timers: dict[str, Timer] = {
        name: partial(stepped, start, prompts(PROMPT)) for name, start in starts.items()
    }
    pipeline = openvino_genai.LLMPipeline(work / "openvino", "CPU", INFERENCE_NUM_THREADS=THREADS)
    figures = in_turns(timers | {"OpenVINO GenAI": partial(in_openvino, pipeline, prompts(PROMPT))}, ROUNDS)
    print_rates("Tokens a second", figures)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
