"""A simulation of 64 threads: each task of a step is timed on one, and then scheduled on paper.

The second figure counts all that lies outside a task as serial, Python included, which weighs far more on
two layers than on a whole model. The memory's bandwidth and the threads' waking are left out of both.
"""

import ctypes
import tempfile
from dataclasses import replace
from pathlib import Path
from unittest import mock

import numpy as np
import torch
from transformers import AutoConfig, AutoModelForCausalLM

import graphbuilder as gb
from benchmarks.common import print_machine, print_table, seconds
from graphbuilder.kernels import library, sources

# One layer at each model's widths.
SHAPES = {
    "Qwen2.5-32B": ("qwen2", 5120, 40, {"num_key_value_heads": 8, "intermediate_size": 27648}),
    "Qwen3-30B-A3B": (
        "qwen3_moe",
        2048,
        32,
        {"num_key_value_heads": 4, "head_dim": 128, "moe_intermediate_size": 768, "num_experts": 128},
    ),
}
LAYERS, CHUNK, CACHED, STEPS = 2, 512, 4096, 31


def timed_library() -> library.HostLibrary:
    def units(*given: object) -> list[sources.Unit]:
        usual, op = sources.library_units(*given), sources.source_files()["op.c"]
        without_start = [
            replace(unit, text="#define start_call usual_start\n" + op) if unit.text == op else unit
            for unit in usual
        ]
        return [*without_start, sources.Unit(Path(__file__).with_suffix(".c").read_text())]

    with mock.patch.object(library, "library_units", units):
        return library.HostLibrary(library.host_instruction_sets()[0])


def build(work: Path, kind: str, hidden: int, heads: int, more: dict[str, int]) -> Path:
    sizes = {
        "hidden_size": hidden,
        "num_attention_heads": heads,
        "num_hidden_layers": LAYERS,
        "vocab_size": 2048,
    }
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(
            AutoConfig.for_model(kind, **sizes, **more), dtype=torch.bfloat16
        )
    noise = torch.randn(1 << 20, dtype=torch.bfloat16) / 50
    for parameter in model.to_empty(device="cpu").parameters():
        parameter.data.view(-1).copy_(noise.repeat(parameter.numel() // len(noise) + 1)[: parameter.numel()])
    model.save_pretrained(work / "source")
    return gb.build(work / "source", work / "out", quantize="int4", max_length=2 * CACHED)


def speed_up(timed: library.HostLibrary, state: gb.State, tokens: int) -> tuple[float, float, float]:
    """A step's milliseconds on one thread, and how many times as fast 64 make its tasks, and all of it."""
    tasks, scheduled = (
        ctypes.c_double.in_dll(timed.exports, f"{name}_seconds") for name in ("task", "scheduled")
    )
    tasks.value = scheduled.value = 0
    ids = np.random.default_rng(state.lengths[0]).integers(0, 2048, (1, tokens))
    whole = seconds(lambda: state.feed(ids))
    return 1e3 * whole, tasks.value / scheduled.value, whole / (whole - tasks.value + scheduled.value)


if __name__ == "__main__":
    print_machine()
    timed, rows = timed_library(), []
    for name, shape in SHAPES.items():
        with tempfile.TemporaryDirectory() as scratch:
            state = gb.load(build(Path(scratch), *shape), threads=1, kernels=timed).start()
            state.feed(np.ones((1, CACHED), np.int64))
            for step, tokens, count in (("decode", 1, STEPS), (f"prefill of {CHUNK}", CHUNK, 3)):
                figures = np.median([speed_up(timed, state, tokens) for _ in range(count)], axis=0)
                rows.append((name, step, f"{figures[0]:.1f}", *(f"{each:.0f}x" for each in figures[1:])))
    columns = ("widths", "step", "ms", "its tasks on 64 threads", "the whole step")
    print_table(f"{LAYERS} layers in int4, after {CACHED} tokens", columns, rows)
