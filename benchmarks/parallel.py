"""Two MPI ranks beside one, and how a ring rank's memory grows. It starts mpiexec itself."""

import os
import subprocess
import sys
import sysconfig
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np

import graphbuilder as gb
from benchmarks.common import (
    LARGER_SMOLLM,
    SMOLLM,
    in_turns,
    peak_above_idle,
    print_machine,
    print_table,
    seconds,
)

TOKENS, HIDDEN, PROMPT, STEPS, ROUNDS = 4096, 1152, 128, 32, 15
MEMORY_TOKENS = (2048, 20480)
DECODERS = {"135M in fp32": (SMOLLM, None), "1.7B in int4": (LARGER_SMOLLM, "int4")}


def mpiexec(*arguments: object) -> str:
    command = [
        Path(sysconfig.get_path("scripts"), "mpiexec"),
        "-n",
        2,
        sys.executable,
        "-m",
        __spec__.name,
        *arguments,
    ]
    return subprocess.check_output(list(map(str, command)), text=True, stdin=subprocess.DEVNULL)


def decode(model: gb.Model) -> float:
    state = model.start()
    state.feed([range(PROMPT)])
    state.feed([[1]])
    return 1 / seconds(lambda: state.feed([[1]]).argmax(), STEPS)


def speed(work: Path) -> None:
    from mpi4py import MPI

    comm, first = MPI.COMM_WORLD, MPI.COMM_WORLD.Get_rank() == 0

    def turn(measure: Callable[[], float] | None) -> list[float]:
        comm.Barrier()
        result = measure() if measure else 1.0
        # A blocking barrier spins, and would take a core from the rank that is working alone.
        everyone = comm.Ibarrier()
        while not everyone.Test():
            time.sleep(0.02)
        return [result]

    def race(
        measure: Callable[..., float], alone: str, threads: int, schemes: list[str]
    ) -> list[tuple[object, ...]]:
        timers = {"alone": partial(measure, gb.load(work / alone, threads=threads)) if first else None}
        timers |= {name: partial(measure, gb.load(work / name, threads=1, comm=comm)) for name in schemes}
        results = in_turns({name: partial(turn, timer) for name, timer in timers.items()}, ROUNDS)
        (one,) = results.pop("alone")
        return [
            (name, two, one, f"{threads} thread{'s' * (threads > 1)}", two.over(one))
            for name, (two,) in results.items()
        ]

    x = np.random.default_rng(0).standard_normal((1, TOKENS, HIDDEN), np.float32)
    decoder_rows = [row for name in DECODERS for row in race(decode, name, 2, [f"tp, {name}"])]
    layer_rows = race(
        lambda model: TOKENS / seconds(lambda: model.start().feed(x)),
        "opensora",
        1,
        ["ulysses", "patch", "ring"],
    )
    if first:
        columns = ("scheme", "2 ranks of 1 thread", "1 rank", "of", "ratio")
        print_table("SmolLM2's decode, tokens a second", columns, decoder_rows)
        print_table(f"The opensora layer at {TOKENS} tokens, tokens a second", columns, layer_rows)


def memory(folder: Path, tokens: int) -> None:
    """Prints the largest peak of any rank above its idle memory."""
    from mpi4py import MPI

    with gb.load(folder, threads=1, comm=MPI.COMM_WORLD, timeout=600) as model:
        worst = MPI.COMM_WORLD.allreduce(peak_above_idle(model, tokens, HIDDEN), MPI.MAX)
    if MPI.COMM_WORLD.Get_rank() == 0:
        print(worst)


def main(work: Path) -> None:
    print_machine()
    for name, (source, quantize) in DECODERS.items():
        gb.build(source, work / name, quantize=quantize)
        gb.build(source, work / f"tp, {name}", quantize=quantize, tp=2)
    gb.build("opensora", work / "opensora")
    for scheme in ("ulysses", "patch", "ring"):
        gb.build("opensora", work / scheme, **{scheme: 2})
    contenders = {
        name: partial(lambda model: [decode(model)], gb.load(work / name, threads=threads))
        for name, threads in (("tp, 135M in fp32", 1), ("135M in fp32", 2))
    }
    (two,), (one,) = in_turns(contenders, ROUNDS).values()
    print_table(
        "SmolLM2-135M decode, as threads",
        ("2 ranks of 1 thread", "1 rank of 2", "ratio"),
        [(two, one, two.over(one))],
    )
    print(mpiexec(work), end="")
    short, long = (float(mpiexec(work / "ring", tokens)) for tokens in MEMORY_TOKENS)
    columns = (*(f"{tokens} tokens" for tokens in MEMORY_TOKENS), "growth")
    print_table(
        "A ring rank's peak MB above idle", columns, [(round(short), round(long), f"{long / short:.1f}x")]
    )


if __name__ == "__main__":
    if "PMI_RANK" not in os.environ:
        with tempfile.TemporaryDirectory() as scratch:
            main(Path(scratch))
    elif len(sys.argv) == 2:
        speed(Path(sys.argv[1]))
    else:
        memory(Path(sys.argv[1]), int(sys.argv[2]))
