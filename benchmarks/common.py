"""Measures contenders in turns, so that the machine's moods fall on all alike."""

import os
import re
import subprocess
import sys
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

import graphbuilder as gb
from graphbuilder.kernels.library import choose_library

SMOLLM, LARGER_SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct", "HuggingFaceTB/SmolLM2-1.7B-Instruct"
THREADS = 2
GRAPHBUILDER = [sys.executable, "-m", "graphbuilder"]
# Runs one round, and gives its numbers.
Timer = Callable[[], Sequence[float]]
# onnxruntime's threads spin for a while after a run, and would take a core from the next contender.
_SETTLE_SECONDS = 0.15
_WATCH = """
import os, subprocess, sys, time
start = time.perf_counter()
_, status, usage = os.wait4(subprocess.Popen(sys.argv[1:], stdout=sys.stderr).pid, 0)
print(time.perf_counter() - start, usage.ru_maxrss * 1024)
sys.exit(bool(status))
"""


@dataclass(frozen=True)
class Figure:
    """One number from each round."""

    samples: NDArray[np.float64]

    def __str__(self) -> str:
        """The median, and half the range between the quartiles."""
        low, median, high = np.percentile(self.samples, [25, 50, 75])
        return (
            f"{median:.{0 if median >= 100 else 1 if median >= 10 else 2}f} ±{(high - low) / 2 / median:.0%}"
        )

    def over(self, other: "Figure") -> str:
        """The median of each round's own ratio, which a slow drift of the machine does not move."""
        return f"{np.median(self.samples / other.samples):.2f}x"


def in_turns(contenders: Mapping[str, Timer], rounds: int) -> dict[str, list[Figure]]:
    """Each call gives one or more numbers. The order flips each round, and a first round only warms up."""
    samples: dict[str, list[Sequence[float]]] = {name: [] for name in contenders}
    for turn in range(rounds + 1):
        for name in list(contenders)[:: -1 if turn % 2 else 1]:
            time.sleep(_SETTLE_SECONDS)
            samples[name].append(contenders[name]())
    return {name: list(map(Figure, np.array(rows[1:]).T)) for name, rows in samples.items()}


def seconds(work: Callable[[], object], times: int = 1) -> float:
    start = time.perf_counter()
    for _ in range(times):
        work()
    return (time.perf_counter() - start) / times


def megabytes(field: str) -> float:
    return int(re.search(rf"{field}:\s+(\d+)", Path("/proc/self/status").read_text())[1]) / 1e3


def reset_peak() -> float:
    """Returns the megabytes in use now, from which the peak starts again."""
    Path("/proc/self/clear_refs").write_text("5")
    return megabytes("VmRSS")


def peak_above_idle(model: gb.Model, tokens: int, width: int) -> float:
    """The megabytes that feeding a layer takes, in a fresh process. The input and the result count."""
    model.start().feed(np.zeros((1, 4, width), np.float32))
    idle = reset_peak()
    model.start().feed(np.random.default_rng(0).standard_normal((1, tokens, width), np.float32))
    return megabytes("VmHWM") - idle


def run_process(command: Sequence[object]) -> tuple[float, float]:
    """Seconds and peak megabytes. A small parent starts it, since a child inherits its parent's peak."""
    done = subprocess.run([sys.executable, "-c", _WATCH, *map(str, command)], capture_output=True, text=True)
    if done.returncode:
        raise RuntimeError(f"{command} failed:\n{done.stderr[-2000:]}")
    elapsed, peak = map(float, done.stdout.split())
    return elapsed, peak / 1e6


def print_table(title: str, columns: Sequence[str], rows: Sequence[Sequence[object]]) -> None:
    print(f"\n{title}\n")
    for row in (columns, ["---"] * len(columns), *rows):
        print("| " + " | ".join(map(str, row)) + " |", flush=True)


def print_machine() -> None:
    import onnxruntime

    lines = Path("/proc/cpuinfo").read_text().splitlines()
    name = next((line.split(":")[1].strip() for line in lines if line.startswith("model name")), "unknown")
    flags = next((line.split() for line in lines if line.startswith("flags")), [])
    vector = [flag for flag in ("avx2", "avx512f", "avx_vnni", "avx512_vnni", "amx_int8") if flag in flags]
    cores = len(os.sched_getaffinity(0))
    print(f"{name} ({', '.join(vector)}), {cores} cores, onnxruntime {onnxruntime.__version__}")
    print(f"graphbuilder's kernels: {choose_library('native').isa.name}")
