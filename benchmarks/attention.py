"""One-token decode of attention alone, cache write included: ours, plain GroupQueryAttention, and torch."""

import tempfile
from collections.abc import Callable
from pathlib import Path
from unittest import mock

import numpy as np
import torch
from torch.nn.functional import scaled_dot_product_attention

import graphbuilder as gb
from benchmarks.common import THREADS, in_turns, print_machine, print_table, seconds
from graphbuilder.folder.reading import read_manifest
from graphbuilder.ops.lowerings import folded

# Query heads, KV heads, head size, and the numbers of tokens cached.
SHAPES = [
    (32, 2, 128, (256, 4096)),
    (48, 1, 128, (256, 4096)),
    (14, 2, 64, (256, 4096)),
    (32, 8, 128, (256, 2048, 8192)),
    (9, 3, 64, (256, 2048, 8192)),
]
# So narrow that the projections do not count.
HIDDEN, STEPS, ROUNDS = 64, 20, 21
Timer = Callable[[], list[float]]


def build_plain(spec: gb.AttentionSpec, folder: Path, **options: object) -> Path:
    with mock.patch.object(folded, "declines", return_value="this is the baseline"):
        return gb.build(spec, folder, **options)


def through_feed(folder: Path, cached: int) -> Timer:
    x = np.random.default_rng(0).standard_normal((1, cached, HIDDEN), np.float32)
    state = gb.load(folder, threads=THREADS).start()
    state.feed(x)

    def measure() -> list[float]:
        # Back to the same length, so that every round does the same work.
        state.rewind(cached)
        state.feed(x[:, :1])
        return [1e3 * seconds(lambda: state.feed(x[:, :1]), STEPS)]

    return measure


def through_torch(spec: gb.AttentionSpec, cached: int) -> Timer:
    """Only the cache's write and the attention: it is spared the projections and the rotary."""
    keys, values = torch.randn(2, 1, spec.kv_heads, cached + 1, spec.head_dim)
    q, new = torch.randn(1, spec.heads, 1, spec.head_dim), keys[:, :, 0].clone()

    def step() -> None:
        keys[:, :, -1] = values[:, :, -1] = new
        scaled_dot_product_attention(q, keys, values, enable_gqa=True)

    return lambda: [1e3 * seconds(step, STEPS)]


def main(work: Path) -> None:
    print_machine()
    torch.set_num_threads(THREADS)
    rows = []
    for heads, kv_heads, head_dim, lengths in SHAPES:
        spec = gb.AttentionSpec(
            hidden_size=HIDDEN, heads=heads, kv_heads=kv_heads, head_dim=head_dim, max_length=16384, rotary={}
        )
        ours, plain = gb.build(spec, work / "ours", force=True), build_plain(spec, work / "plain", force=True)
        chosen = read_manifest(ours).ranks[0].lowerings[0].chosen
        for cached in lengths:
            timers = {
                "ours": through_feed(ours, cached),
                "plain": through_feed(plain, cached),
                "torch": through_torch(spec, cached),
            }
            (mine,), (baseline,), (theirs,) = in_turns(timers, ROUNDS).values()
            rows.append(
                (
                    f"{heads}/{kv_heads} x {head_dim}",
                    cached,
                    chosen,
                    mine,
                    baseline,
                    baseline.over(mine),
                    theirs,
                )
            )
    columns = ("heads", "cached", "chosen", "graphbuilder", "plain GQA", "speed-up", "torch SDPA")
    print_table("Milliseconds a step", columns, rows)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(Path(scratch))
