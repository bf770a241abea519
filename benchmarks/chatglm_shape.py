"""Decode at long context with ChatGLM2-6B's layer shape in int4, beside onnxruntime-genai.

The checkpoint is a Llama of that shape, which both builders read without running a checkpoint's code.
"""

import shutil
import tempfile
from functools import partial
from pathlib import Path

import numpy as np

import graphbuilder as gb
from benchmarks import peers
from benchmarks.checkpoints import write_random_llama
from benchmarks.common import SMOLLM, in_turns, print_machine, print_table, run_process, seconds
from graphbuilder.checkpoint.hub import download
from tests.peers import genai_command

LAYERS, VOCABULARY, CACHED, STEPS, ROUNDS = 2, 2048, 8192, 8, 15


def main(work: Path) -> None:
    print_machine()
    checkpoint = write_random_llama(
        work / "checkpoint",
        hidden_size=4096,
        intermediate_size=13696,
        num_attention_heads=32,
        num_key_value_heads=2,
        num_hidden_layers=LAYERS,
        vocab_size=VOCABULARY,
        max_position_embeddings=2 * CACHED,
    )
    # Its builder insists on a tokenizer.
    for path in download(SMOLLM).glob("tokenizer*.json"):
        shutil.copyfile(path, checkpoint / path.name)
    run_process(genai_command(checkpoint, work / "genai", "int4"))
    starts = {
        "ours": peers.ours(gb.build(checkpoint, work / "ours", quantize="int4")),
        "genai": peers.genai(work / "genai"),
    }
    prompt = np.random.default_rng(0).integers(3, VOCABULARY, CACHED)
    steps = {name: start(prompt, STEPS * (ROUNDS + 1)) for name, start in starts.items()}
    timers = {name: partial(lambda step: [1 / seconds(step, STEPS)], step) for name, step in steps.items()}
    (mine,), (theirs,) = in_turns(timers, ROUNDS).values()
    title = f"Decode tokens a second: {LAYERS} layers, int4, {CACHED} tokens cached"
    print_table(title, ("graphbuilder", "genai", "ratio"), [(mine, theirs, mine.over(theirs))])


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(Path(scratch))
