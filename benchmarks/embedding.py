"""MiniLM on texts of mixed lengths, beside Xenova's graph in a plain session on the padded batch."""

import tempfile
from functools import partial
from pathlib import Path
from pydoc_data.topics import topics

import numpy as np
import onnxruntime as ort
from huggingface_hub import snapshot_download
from transformers import AutoTokenizer

import graphbuilder as gb
from benchmarks.common import THREADS, in_turns, print_machine, print_table, seconds

MODEL, THEIRS = "sentence-transformers/all-MiniLM-L6-v2", "Xenova/all-MiniLM-L6-v2"
TEXTS, ROUNDS = 32, 7
# The fewest and most words of a text.
BATCHES = {"mixed": (5, 120), "even": (60, 60)}


def main(work: Path) -> None:
    print_machine()
    options = ort.SessionOptions()
    options.intra_op_num_threads = THREADS
    folder = Path(snapshot_download(THEIRS, allow_patterns=["*.json", "onnx/model.onnx"]))
    session, tokenizer = (
        ort.InferenceSession(folder / "onnx/model.onnx", options),
        AutoTokenizer.from_pretrained(folder),
    )
    model, words, rows = gb.load(gb.build(MODEL, work), threads=THREADS), topics["naming"].split(), []
    for name, (fewest, most) in BATCHES.items():
        texts = [
            " ".join(words[:count]) for count in np.random.default_rng(0).integers(fewest, most + 1, TEXTS)
        ]
        # Our time takes in tokenizing and pooling, and theirs does not.
        contenders = {
            "ours": partial(model.embed, texts),
            "theirs": partial(session.run, None, dict(tokenizer(texts, padding=True, return_tensors="np"))),
        }
        rates = {key: partial(lambda work: [TEXTS / seconds(work)], work) for key, work in contenders.items()}
        (ours,), (theirs,) = in_turns(rates, ROUNDS).values()
        rows.append((f"{name}, {fewest} to {most} words", ours, theirs, ours.over(theirs)))
    print_table("Texts a second", ("lengths", "graphbuilder", "Xenova's graph", "ratio"), rows)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(Path(scratch))
