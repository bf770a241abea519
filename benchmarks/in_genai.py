"""Our `--runtime genai` export beside its own builder's, both run by onnxruntime-genai."""

import tempfile
from pathlib import Path

import numpy as np

import graphbuilder as gb
from benchmarks import peers
from benchmarks.common import SMOLLM, print_machine, print_table, run_process
from graphbuilder.checkpoint.hub import download
from tests.support.peers import genai_command

PROMPT, STEPS, ROUNDS = 256, 12, 9


def main(work: Path) -> None:
    print_machine()
    checkpoint, rows = download(SMOLLM), []
    prompt = np.random.default_rng(0).integers(100, 40000, PROMPT)
    for precision, mode in (("fp32", None), ("int4", "int4")):
        ours, theirs = work / f"ours-{precision}", work / f"genai-{precision}"
        gb.build(checkpoint, ours, runtime="genai", quantize=mode)
        run_process(genai_command(checkpoint, theirs, precision))
        starts = {folder.name: peers.genai(folder) for folder in (ours, theirs)}
        figures = [rates.values() for rates in peers.race(starts, prompt, ROUNDS, STEPS, 3 * ROUNDS)]
        rows.append((precision, *(cell for a, b in figures for cell in (a, b, a.over(b)))))
    columns = ("weights", "prefill", "its builder", "ratio", "decode", "its builder", "ratio")
    print_table(f"Tokens a second in onnxruntime-genai, after a prompt of {PROMPT}", columns, rows)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(Path(scratch))
