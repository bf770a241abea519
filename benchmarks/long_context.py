"""Decode at 8,192 tokens with two layers of a large model's shape in int4, beside onnxruntime-genai.

Each checkpoint is a Llama of that shape with random weights, which both builders read.
"""

import shutil
import tempfile
from pathlib import Path

import numpy as np

import graphbuilder as gb
from benchmarks import peers
from benchmarks.checkpoints import write_random_llama
from benchmarks.common import SMOLLM, print_machine, print_table, run_process
from tests.support.files import download
from tests.support.peers import genai_command

# The MLP's width and the KV heads. Both have 32 query heads of 128.
SHAPES = {"Llama-3-8B": (14336, 8), "ChatGLM2-6B": (13696, 2)}
LAYERS, VOCABULARY, CACHED, STEPS, ROUNDS = 2, 2048, 8192, 8, 15


def write_checkpoint(folder: Path, inner_size: int, kv_heads: int) -> Path:
    checkpoint = write_random_llama(
        folder,
        hidden_size=4096,
        intermediate_size=inner_size,
        num_attention_heads=32,
        num_key_value_heads=kv_heads,
        num_hidden_layers=LAYERS,
        vocab_size=VOCABULARY,
        max_position_embeddings=2 * CACHED,
    )
    # Its builder insists on a tokenizer.
    for path in download(SMOLLM).glob("tokenizer*.json"):
        shutil.copyfile(path, checkpoint / path.name)
    return checkpoint


def measure(work: Path, inner_size: int, kv_heads: int) -> tuple[object, ...]:
    checkpoint = write_checkpoint(work / "checkpoint", inner_size, kv_heads)
    run_process(genai_command(checkpoint, work / "genai", "int4"))
    starts = {
        "ours": peers.ours(gb.build(checkpoint, work / "ours", quantize="int4")),
        "genai": peers.genai(work / "genai"),
    }
    mine, theirs = peers.race(
        starts, np.random.default_rng(0).integers(3, VOCABULARY, CACHED), 1, STEPS, ROUNDS
    )[1].values()
    return mine, theirs, mine.over(theirs)


if __name__ == "__main__":
    print_machine()
    for name, shape in SHAPES.items():
        with tempfile.TemporaryDirectory() as scratch:
            row = (name, *measure(Path(scratch), *shape))
        print_table("Decode tokens a second", ("shape", "graphbuilder", "genai", "ratio"), [row])
