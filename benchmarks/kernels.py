"""What our kernels cost to compile and to load, and what they give another tool's graph.

    python -m benchmarks.kernels [FOLDER]

Builds in FOLDER are kept, and used again.
"""

import os
import subprocess
import sys
import tempfile
from functools import partial
from pathlib import Path

import numpy as np
import onnxruntime as ort

import graphbuilder as gb
from benchmarks import peers
from benchmarks.builds import Builds
from benchmarks.common import THREADS, in_turns, print_machine, print_table, seconds

ROUNDS, PROMPT = 5, 256
_COMPILE = """
import time
from graphbuilder.kernels.library import choose_library
start = time.perf_counter()
choose_library("native")
print(time.perf_counter() - start)
"""
_LOAD = """
import sys, time, graphbuilder as gb
from benchmarks.common import THREADS, megabytes
start = time.perf_counter()
model = gb.load(sys.argv[1], threads=THREADS, kernels=sys.argv[2])
elapsed = time.perf_counter() - start
model.start().feed([[1]])
print(elapsed, megabytes("VmRSS"), megabytes("VmHWM"))
"""


def in_new_process(script: str, *arguments: object, **environment: str) -> list[float]:
    command = [sys.executable, "-c", script, *map(str, arguments)]
    return list(map(float, subprocess.check_output(command, env=os.environ | environment).split()))


def first_compile(compiler: str) -> list[float]:
    with tempfile.TemporaryDirectory() as cache:
        return in_new_process(_COMPILE, CC=compiler, XDG_CACHE_HOME=cache)


def loading(builds: Builds, name: str) -> tuple[object, ...]:
    timers = {kind: partial(in_new_process, _LOAD, builds.get(name), kind) for kind in ("native", "stock")}
    native, stock = in_turns(timers, ROUNDS).values()
    return builds.model, name, *(f"{a} against {b}, {a.over(b)}" for a, b in zip(native, stock, strict=True))


def genais_graph(builds: Builds) -> tuple[object, ...]:
    path, ids = (
        builds.get("genai int4") / "model.onnx",
        np.random.default_rng(0).integers(100, 40000, (1, PROMPT)),
    )

    def rate(session: ort.InferenceSession) -> list[float]:
        return [PROMPT / seconds(partial(session.run, ["logits"], peers.prompt_feeds(session, ids)))]

    timers = {
        kind: partial(rate, gb.open_session(path, threads=THREADS, kernels=kind))
        for kind in ("native", "stock")
    }
    (native,), (stock,) = in_turns(timers, 3 * ROUNDS).values()
    return native, stock, native.over(stock)


def main(work: Path) -> None:
    print_machine()
    small, large = Builds("135M", work), Builds("1.7B", work)
    compiles = in_turns({"gcc": partial(first_compile, "gcc"), "ziglang": partial(first_compile, "none")}, 3)
    print_table(
        "The first compile", ("compiler", "seconds"), [(name, *each) for name, each in compiles.items()]
    )
    print_table(
        "Loading on our kernels, against stock ones",
        ("model", "build", "seconds", "MB after a token", "peak MB"),
        [loading(large, "int4"), loading(large, "int8"), loading(small, "fp32")],
    )
    columns = ("our kernels", "stock kernels", "ratio")
    print_table("genai's 135M in int4 through open_session, tokens a second", columns, [genais_graph(small)])


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(Path(sys.argv[1] if sys.argv[1:] else scratch))
