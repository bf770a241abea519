"""Prefill and decode on a GPU in fp16, beside onnxruntime-genai's own graph and runtime.

Each checkpoint is a few layers of a large model's shape, with random weights. The argument is the device:
cuda, webgpu, or cpu, which rehearses the same steps in fp32 without a card.
"""

import sys
import tempfile
from pathlib import Path

import numpy as np
import onnxruntime_genai as og

import graphbuilder as gb
from benchmarks import peers
from benchmarks.common import print_table, run_process
from benchmarks.long_context import SHAPES, VOCABULARY, write_checkpoint
from graphbuilder.runtime.backends import choose_device
from tests.support.peers import genai_command

# For each device: the precision, the prompts' lengths, and the rounds.
SETTINGS = {"cuda": ("fp16", (256, 4096), 7), "webgpu": ("fp16", (256, 2048), 7), "cpu": ("fp32", (16,), 1)}
STEPS = 32


def measure(work: Path, device: str, shape: str) -> list[tuple[object, ...]]:
    precision, lengths, rounds = SETTINGS[device]
    checkpoint = write_checkpoint(work / "checkpoint", *SHAPES[shape])
    graph_capture = [f"enable_{device}_graph=true"] * (device != "cpu")
    run_process(genai_command(checkpoint, work / "genai", precision, *graph_capture, provider=device))
    starts = {
        "ours": peers.ours(gb.build(checkpoint, work / "ours", target=device, dtype=precision), device),
        "genai": peers.genai(work / "genai"),
    }
    rows = []
    for length in lengths:
        prompt = np.random.default_rng(0).integers(3, VOCABULARY, length)
        phases = [rates.values() for rates in peers.race(starts, prompt, rounds, STEPS, rounds)]
        rows.append(
            (shape, length, *(cell for mine, theirs in phases for cell in (mine, theirs, mine.over(theirs))))
        )
    return rows


def main(device: str) -> None:
    try:
        choose_device(device)
    except gb.Error as error:
        print(f"Skipped, since it needs a GPU: {error}")
        return
    if device == "webgpu":
        import onnxruntime_ep_webgpu as plugin

        # genai loads an onnxruntime of its own.
        og.register_execution_provider_library(plugin.get_ep_name(), plugin.get_library_path())
    columns = ("shape", "prompt", "prefill", "genai", "ratio", "decode", "genai", "ratio")
    for shape in SHAPES:
        with tempfile.TemporaryDirectory() as scratch:
            print_table(f"Tokens a second on {device}", columns, measure(Path(scratch), device, shape))


if __name__ == "__main__":
    main(*sys.argv[1:] or ["cuda"])
