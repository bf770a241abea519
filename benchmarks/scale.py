"""Builds, loads and runs a tiny model at 8 and at 64 ranks under each scheme, as threads."""

import json
import subprocess
import sys
import tempfile
import time
from functools import partial
from pathlib import Path

import numpy as np

import graphbuilder as gb
from benchmarks.common import in_turns, megabytes, print_machine, print_table, reset_peak

SCHEMES, FEW, MANY = ("tp", "pp", "ulysses", "ring", "patch"), 8, 64
PROMPT, NEW_TOKENS, ROUNDS = 128, 4, 3


def write_checkpoint(folder: Path, layers: int) -> Path:
    from benchmarks.checkpoints import write_random_llama

    heads = {"num_attention_heads": MANY, "num_key_value_heads": 8, "head_dim": 16}
    sizes = {"hidden_size": 128, "intermediate_size": 256, "vocab_size": 512, "max_position_embeddings": 256}
    return write_random_llama(folder, **heads, **sizes, num_hidden_layers=layers)


def measure(checkpoint: str, scheme: str, ranks: str) -> list[float]:
    """Seconds to build, to load, to run and in all, and the peak megabytes. Python's imports are left out."""
    with tempfile.TemporaryDirectory() as scratch:
        gb.load(gb.build(gb.AttentionSpec(hidden_size=16, heads=2), Path(scratch, "warm-up"))).close()
        idle, times = reset_peak(), [time.perf_counter()]
        folder = gb.build(checkpoint, Path(scratch, "out"), **{scheme: int(ranks)})
        times.append(time.perf_counter())
        with gb.load(folder, threads=1) as model:
            times.append(time.perf_counter())
            model.generate_tokens([range(PROMPT)], max_new_tokens=NEW_TOKENS, stop_tokens=[])
            times.append(time.perf_counter())
    return [*np.diff(times), times[-1] - times[0], megabytes("VmHWM") - idle]


def in_a_process(*arguments: object) -> list[float]:
    command = [sys.executable, "-m", "benchmarks.scale", *map(str, arguments)]
    return list(json.loads(subprocess.check_output(command)))


def main(work: Path) -> None:
    print_machine()
    # A pipeline needs a layer for each stage.
    shallow, deep = (write_checkpoint(work / str(layers), layers) for layers in (2, MANY))
    rows = []
    for scheme in SCHEMES:
        run = partial(in_a_process, deep if scheme == "pp" else shallow, scheme)
        few, many = in_turns({str(ranks): partial(run, ranks) for ranks in (FEW, MANY)}, ROUNDS).values()
        cells = [
            f"{np.median(a.samples):.3g} to {np.median(b.samples):.3g} ({b.over(a)})"
            for a, b in zip(few, many, strict=True)
        ]
        rows.append((scheme, *cells))
    columns = ("scheme", "build, s", "load, s", "run, s", "in all, s", "peak MB")
    print_table(f"From {FEW} ranks to {MANY}", columns, rows)


if __name__ == "__main__":
    if sys.argv[1:]:
        print(json.dumps(measure(*sys.argv[1:])))
    else:
        with tempfile.TemporaryDirectory() as scratch:
            main(Path(scratch))
