"""One-token decode of attention on a GPU: ours, GroupQueryAttention without graph capture, and torch."""

import sys
import tempfile
from pathlib import Path
from unittest import mock

import torch

import graphbuilder as gb
from benchmarks.attention import HIDDEN, SHAPES, through_feed, through_torch
from benchmarks.common import in_turns, print_table
from graphbuilder.runtime import engine
from graphbuilder.runtime.execution.devices import choose_device
from graphbuilder.runtime.execution.sessions import Settings

ROUNDS = 7


def main(work: Path) -> None:
    rows = []
    for heads, kv_heads, head_dim, lengths in SHAPES:
        spec = gb.AttentionSpec(
            hidden_size=HIDDEN, heads=heads, kv_heads=kv_heads, head_dim=head_dim, max_length=16384, rotary={}
        )
        folder = gb.build(spec, work, target="cuda", force=True)
        for cached in lengths:
            timers = {"ours": through_feed(folder, cached, "cuda")}
            with mock.patch.object(engine, "Settings", lambda device, threads, *_: Settings(device, threads)):
                timers["plain"] = through_feed(folder, cached, "cuda")
            if torch.cuda.is_available():
                timers["torch"] = through_torch(spec, cached, "cuda", torch.float16)
            (mine,), (plain,), *theirs = in_turns(timers, ROUNDS).values()
            torch_cell = theirs[0][0] if theirs else "torch has no CUDA"
            rows.append(
                (f"{heads}/{kv_heads} x {head_dim}", cached, mine, plain, plain.over(mine), torch_cell)
            )
    card = torch.cuda.get_device_name() if torch.cuda.is_available() else "cuda:0"
    print_table(
        f"Milliseconds a step in fp16, on {card}",
        ("heads", "cached", "graphbuilder", "plain GQA", "speed-up", "torch SDPA"),
        rows,
    )


if __name__ == "__main__":
    try:
        choose_device("cuda")
    except gb.Error as error:
        print(f"Skipped, since it needs a GPU: {error}")
        sys.exit()
    with tempfile.TemporaryDirectory() as scratch:
        main(Path(scratch))
