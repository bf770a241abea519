"""Attention alone: a decode step beside GroupQueryAttention and torch, and a prompt under each mask."""

import tempfile
from functools import partial
from pathlib import Path
from unittest import mock

import numpy as np
import torch
from torch.nn.functional import scaled_dot_product_attention

import graphbuilder as gb
from benchmarks.common import THREADS, Timer, in_turns, print_machine, print_table, seconds
from graphbuilder.kernels.library import Kernels
from graphbuilder.ops.lowerings import folded

# Query heads, KV heads, head size, and the numbers of tokens cached.
SHAPES = [
    (32, 2, 128, (256, 4096)),
    (48, 1, 128, (256, 4096)),
    (32, 8, 128, (256, 4096)),
    (32, 32, 64, (2048,)),
    (9, 3, 64, (256, 4096)),
]
# So narrow that the projections do not count.
HIDDEN, STEPS, ROUNDS = 64, 20, 21
PROMPT, DOCUMENT, PROMPT_ROUNDS = 8192, 256, 5
# Each is the fields of a spec, and the options of its build.
PROMPTS: dict[str, tuple[dict[str, object], dict[str, object]]] = {
    "causal": ({}, {}),
    f"documents of {DOCUMENT}": (
        {},
        {
            "token_inputs": {"document": "int64"},
            "mask_mod": lambda head, query, key, document: document[query] == document[key],
        },
    ),
    "soft cap and ALiBi": ({"softcap": 30.0, "alibi": True}, {}),
    "not causal": ({"causal": False}, {}),
    "latent": ({"latent": {"kv_rank": 128, "rotary_dim": 16}, "rotary": {}}, {}),
}


def build_plain(spec: gb.AttentionSpec, folder: Path, **options: object) -> Path:
    with mock.patch.object(folded, "declines", return_value="this is the baseline"):
        return gb.build(spec, folder, **options)


def through_feed(folder: Path, cached: int, kernels: Kernels) -> Timer:
    x = np.random.default_rng(0).standard_normal((1, cached, HIDDEN), np.float32)
    state = gb.load(folder, threads=THREADS, kernels=kernels).start()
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


def decode(work: Path) -> None:
    rows = []
    for heads, kv_heads, head_dim, lengths in SHAPES:
        spec = gb.AttentionSpec(
            hidden_size=HIDDEN, heads=heads, kv_heads=kv_heads, head_dim=head_dim, max_length=16384, rotary={}
        )
        ours, plain = gb.build(spec, work / "ours", force=True), build_plain(spec, work / "plain", force=True)
        for cached in lengths:
            timers = {
                "native": through_feed(ours, cached, "native"),
                "stock": through_feed(ours, cached, "stock"),
                "plain": through_feed(plain, cached, "stock"),
                "torch": through_torch(spec, cached),
            }
            (native,), (stock,), (baseline,), (theirs,) = in_turns(timers, ROUNDS).values()
            shape = f"{heads}/{kv_heads} x {head_dim}"
            rows.append(
                (shape, cached, native, baseline, baseline.over(native), baseline.over(stock), theirs)
            )
    columns = ("heads", "cached", "graphbuilder", "plain GQA", "speed-up", "on stock kernels", "torch SDPA")
    print_table("Milliseconds a step", columns, rows)


def prompt_time(state: gb.State, x: np.ndarray, token_inputs: dict[str, np.ndarray]) -> list[float]:
    """On a cache that is used again, since fresh pages take a virtual machine anything up to 40 ms."""
    state.rewind(0)
    return [1e3 * seconds(lambda: state.feed(x, **token_inputs))]


def prefill(work: Path) -> None:
    x, timers = np.random.default_rng(0).standard_normal((1, PROMPT, HIDDEN), np.float32), {}
    documents = np.arange(PROMPT)[None] // DOCUMENT
    for name, (fields, options) in PROMPTS.items():
        spec = gb.AttentionSpec(hidden_size=HIDDEN, heads=8, head_dim=64, max_length=PROMPT, **fields)
        folder = gb.build(spec, work / name, **options)
        for kernels in ("native", "stock"):
            model = gb.load(folder, threads=THREADS, kernels=kernels)
            given = dict.fromkeys(options.get("token_inputs", ()), documents)
            timers[f"{name}/{kernels}"] = partial(prompt_time, model.start(), x, given)
    times = {name: figure for name, (figure,) in in_turns(timers, PROMPT_ROUNDS).items()}
    rows = []
    for name in PROMPTS:
        native, stock = times[f"{name}/native"], times[f"{name}/stock"]
        rows.append((name, native, stock, stock.over(native), times["causal/native"].over(native)))
    columns = ("attention", "graphbuilder", "on stock kernels", "speed-up", "over our causal")
    print_table(f"Milliseconds for {PROMPT} tokens, in 8 heads of 64", columns, rows)


if __name__ == "__main__":
    print_machine()
    torch.set_num_threads(THREADS)
    with tempfile.TemporaryDirectory() as scratch:
        decode(Path(scratch))
        prefill(Path(scratch))
