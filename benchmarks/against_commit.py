"""This checkout beside an earlier commit, each in a process of its own, on the earlier one's builds."""

import argparse
import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from benchmarks.common import LARGER_SMOLLM, SMOLLM, THREADS, Timer, in_turns, print_machine, print_table

ROOT = Path(__file__).parents[1]
LAYER = {"hidden_size": 64, "heads": 8, "head_dim": 64, "causal": False, "max_length": 8192}
# What is built, how it is quantized, the tokens of the prompt, and the rounds.
WORK = {
    "layer-fp32": (LAYER, None, 8192, 7),
    "layer-int8": (LAYER, "int8", 8192, 7),
    "135M-int4": (SMOLLM, "int4", 4096, 5),
    "1.7B-int4": (LARGER_SMOLLM, "int4", 2048, 2),
}
# It uses only names that every release has. Each line of input asks for one round.
WORKER = """
import json, os, resource, sys, time
import numpy as np
import graphbuilder as gb

folder, threads, source, quantize, tokens = json.loads(sys.argv[1])
is_layer, random = isinstance(source, dict), np.random.default_rng(0)
if not os.path.exists(folder):
    gb.build(gb.AttentionSpec(**source) if is_layer else source, folder, quantize=quantize)
state = gb.load(folder, threads=threads).start()
prompt = random.standard_normal((1, tokens, 64), "f") if is_layer else random.integers(0, 9999, (1, tokens))

def rate(count, work):
    start = time.perf_counter()
    work()
    return count / (time.perf_counter() - start)

for _ in sys.stdin:
    if is_layer:
        rates = [rate(tokens, lambda: state.feed(prompt))]
    else:
        state.rewind(0)
        rates = [rate(tokens, lambda: state.feed(prompt))]
        rates += [rate(32, lambda: [state.feed([[7]]) for _ in range(32)])]
    print(json.dumps([*rates, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e3]), flush=True)
"""


@contextmanager
def worker(package: Path, task: list[Any]) -> Iterator[Timer]:
    command = [sys.executable, "-P", "-c", WORKER, json.dumps(task)]
    environment = os.environ | {"PYTHONPATH": str(package)}
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, env=environment) as process:

        def measure() -> list[float]:
            process.stdin.write(b"\n")
            process.stdin.flush()
            return json.loads(process.stdout.readline())

        yield measure


def compare(name: str, earlier: Path, builds: Path) -> list[list[object]]:
    *work, rounds = WORK[name]
    task = [str(builds / name), THREADS, *work]
    # With no input it only builds, so that building does not count as memory.
    with worker(earlier, task):
        pass
    with worker(earlier, task) as theirs, worker(ROOT, task) as ours:
        now, before = in_turns({"now": ours, "before": theirs}, rounds).values()
    labels = [*("prefill, tokens a second", "decode")[: len(now) - 1], "peak MB"]
    return [[name, label, a, b, a.over(b)] for label, a, b in zip(labels, now, before, strict=True)]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("commit")
    parser.add_argument("--only", nargs="+", choices=WORK, default=WORK)
    parser.add_argument("--builds", type=Path, help="a folder that keeps the builds for another run")
    given = parser.parse_args()
    print_machine()
    with tempfile.TemporaryDirectory() as scratch:
        archive = subprocess.check_output(["git", "archive", given.commit, "graphbuilder"], cwd=ROOT)
        subprocess.run(["tar", "-x", "-C", scratch], input=archive, check=True)
        rows = [
            row for name in given.only for row in compare(name, Path(scratch), given.builds or Path(scratch))
        ]
    print_table(f"Beside {given.commit}", ("build", "figure", "now", given.commit, "ratio"), rows)
