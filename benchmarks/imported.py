"""Diffusion models exported by torch, on two MPI ranks of one thread, against the file in a plain session."""

import subprocess
import sys
import sysconfig
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np
import onnxruntime as ort

import graphbuilder as gb
from benchmarks.common import in_turns, print_machine, print_table, seconds
from tests.support import exports

ROUNDS, SCHEMES = 5, ("patch", "ulysses", "ring")
_UNET_BLOCKS = {
    "block_out_channels": (160, 320, 640),
    "down_block_types": ("DownBlock2D", "CrossAttnDownBlock2D", "CrossAttnDownBlock2D"),
    "up_block_types": ("CrossAttnUpBlock2D", "CrossAttnUpBlock2D", "UpBlock2D"),
    "attention_head_dim": (2, 5, 10),
}
# Each model, and the sizes that it is run at.
MODELS = {
    "Flux, 512 wide, 4 blocks, 4,096 + 64 tokens": (
        partial(
            exports.flux,
            num_attention_heads=8,
            attention_head_dim=64,
            axes_dims_rope=(8, 28, 28),
            num_layers=2,
            num_single_layers=2,
        ),
        {"batch": 1, "tokens": 4096, "text": 64},
    ),
    "Wan, 512 wide, 4 blocks, 4,096 tokens": (
        partial(exports.wan, num_attention_heads=8, attention_head_dim=64, ffn_dim=2048, num_layers=4),
        {"batch": 1, "frames": 4, "height": 64, "width": 64, "text": 64},
    ),
    "SDXL's UNet at half its width, 64 x 64 latents": (
        partial(exports.sdxl, **_UNET_BLOCKS, norm_num_groups=32),
        {"batch": 1, "height": 64, "width": 64, "text": 77},
    ),
}


def race(work: Path, title: str) -> None:
    """Runs on both ranks. The second sleeps through the first's solo runs, so that its core is idle."""
    from mpi4py import MPI

    comm, inputs = MPI.COMM_WORLD, dict(np.load(work / "inputs.npz"))
    options = ort.SessionOptions()
    options.intra_op_num_threads = 1

    def alone(load: Callable[[], Callable[[], object]]) -> Callable[[], list[float]]:
        run = load() if comm.rank == 0 else lambda: None

        def timed() -> list[float]:
            elapsed, barrier = seconds(run), comm.Ibarrier()
            while not barrier.Test():
                time.sleep(0.01)
            return [elapsed]

        return timed

    def together(model: gb.Model) -> list[float]:
        comm.Barrier()
        return [seconds(lambda: model.run(inputs))]

    contenders = {
        "plain": alone(lambda: partial(ort.InferenceSession(work / "model.onnx", options).run, None, inputs)),
        "one rank": alone(lambda: partial(gb.load(work / "one rank", threads=1).run, inputs)),
        **{name: partial(together, gb.load(work / name, threads=1, comm=comm)) for name in SCHEMES},
    }
    figures = {name: each[0] for name, each in in_turns(contenders, ROUNDS).items()}
    if comm.rank == 0:
        rows = [(name, figure, figures["plain"].over(figure)) for name, figure in figures.items()]
        print_table(title, ("", "seconds", "times as fast"), rows)


def prepare(work: Path, title: str) -> None:
    make, sizes = MODELS[title]
    exported = make()
    np.savez(work / "inputs.npz", **exported.inputs(**sizes))
    exported.save(work / "model.onnx", free=False, sizes=sizes)
    for name, mesh in {"one rank": {}, **{scheme: {scheme: 2} for scheme in SCHEMES}}.items():
        gb.build(work / "model.onnx", work / name, **mesh)


if __name__ == "__main__":
    if sys.argv[1:]:
        sys.exit(race(Path(sys.argv[1]), sys.argv[2]))
    print_machine()
    for title in MODELS:
        with tempfile.TemporaryDirectory() as scratch:
            prepare(Path(scratch), title)
            mpiexec = Path(sysconfig.get_path("scripts"), "mpiexec")
            subprocess.run(
                [mpiexec, "-n", "2", sys.executable, "-m", __spec__.name, scratch, title], check=True
            )
