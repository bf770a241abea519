"""Decode beside an earlier commit, each in a process of its own.

python -m benchmarks.against_release COMMIT [CHECKPOINT] [int4|int8]
"""

import os
import subprocess
import sys
import tempfile
from functools import partial
from pathlib import Path

from benchmarks.common import SMOLLM, THREADS, in_turns, print_machine, print_table

STEPS, ROUNDS = 8, 21
# Prints the tokens a second of a few more steps for each line that it reads.
_WORKER = f"""
import sys, time, graphbuilder as gb
if sys.argv[2:]:
    gb.build(sys.argv[2], sys.argv[1], quantize=sys.argv[3])
model = gb.load(sys.argv[1], threads={THREADS})
tokens = model._generate([range(256)], {{"max_new_tokens": {STEPS * (ROUNDS + 1) + 1}, "stop_tokens": ()}})
print(next(tokens), flush=True)
for _ in sys.stdin:
    start = time.perf_counter()
    for _ in range({STEPS}):
        next(tokens)
    print({STEPS} / (time.perf_counter() - start), flush=True)
"""


def start(code: Path, *arguments: object) -> "subprocess.Popen[str]":
    command = [sys.executable, "-c", _WORKER, *map(str, arguments)]
    options = {"cwd": code, "env": os.environ | {"PYTHONPATH": str(code)}, "text": True}
    worker = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, **options)
    worker.stdout.readline()
    return worker


def turn(worker: "subprocess.Popen[str]") -> list[float]:
    print(file=worker.stdin, flush=True)
    return [float(worker.stdout.readline())]


def main(work: Path, commit: str, checkpoint: str = SMOLLM, precision: str = "int4") -> None:
    print_machine()
    archive = subprocess.check_output(["git", "archive", commit])
    subprocess.run(["tar", "-x", "-C", work], input=archive, check=True)
    workers = {
        "earlier": start(work, work / "earlier", checkpoint, precision),
        "this runtime, on the earlier build": start(Path.cwd(), work / "earlier"),
        "this runtime, on its own build": start(Path.cwd(), work / "own", checkpoint, precision),
    }
    results = in_turns({name: partial(turn, worker) for name, worker in workers.items()}, ROUNDS)
    (earlier,) = results.pop("earlier")
    rows = [(name, rate, earlier, rate.over(earlier)) for name, (rate,) in results.items()]
    print_table(f"Decode tokens a second in {precision}", ("", "now", commit, "ratio"), rows)
    for worker in workers.values():
        worker.communicate()


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(Path(scratch), *sys.argv[1:])
