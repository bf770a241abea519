"""MiniLM in fp32 and int8, beside its published ONNX file in a plain session, and that file quantized."""

import tempfile
from functools import partial
from itertools import cycle, islice
from pathlib import Path
from pydoc_data.topics import topics

import numpy as np
import onnxruntime as ort
from huggingface_hub import snapshot_download
from onnxruntime.quantization import quantize_dynamic
from transformers import AutoTokenizer

import graphbuilder as gb
from benchmarks.common import THREADS, in_turns, print_machine, print_table, seconds

MODEL, THEIRS = "sentence-transformers/all-MiniLM-L6-v2", "Xenova/all-MiniLM-L6-v2"
MOST_TOKENS, ROUNDS = 256, 5
# How many texts there are, and their fewest and most words.
BATCHES = {"64 texts of 256 tokens": (64, 300, 300), "32 texts of 5 to 120 words": (32, 5, 120)}


def main(work: Path) -> None:
    print_machine()
    options = ort.SessionOptions()
    options.intra_op_num_threads = THREADS
    folder = Path(snapshot_download(THEIRS, allow_patterns=["*.json", "onnx/model.onnx"]))
    files = {None: folder / "onnx/model.onnx", "int8": work / "quantized.onnx"}
    quantize_dynamic(*files.values())
    tokenize = partial(AutoTokenizer.from_pretrained(folder), truncation=True, max_length=MOST_TOKENS)
    words, rows = topics["naming"].split(), []
    for quantize, file in files.items():
        session = ort.InferenceSession(file, options)
        model = gb.load(gb.build(MODEL, work / str(quantize), quantize=quantize), threads=THREADS)
        for name, (count, fewest, most) in BATCHES.items():
            lengths = np.random.default_rng(0).integers(fewest, most + 1, count)
            texts = [" ".join(islice(cycle(words), first, first + n)) for first, n in enumerate(lengths)]
            # Our time takes in tokenizing and pooling, and theirs does not.
            contenders = {
                "ours": partial(model.embed, texts),
                "theirs": partial(
                    session.run, None, dict(tokenize(texts, padding=True, return_tensors="np"))
                ),
            }
            rates = {key: lambda run=run, n=count: [n / seconds(run)] for key, run in contenders.items()}
            (ours,), (theirs,) = in_turns(rates, ROUNDS).values()
            rows.append((quantize or "fp32", name, ours, theirs, ours.over(theirs)))
    print_table("Texts a second", ("weights", "batch", "graphbuilder", "their file", "ratio"), rows)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(Path(scratch))
