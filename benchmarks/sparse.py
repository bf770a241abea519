"""Attention that chooses its keys, beside the same attention over all of them.

python -m benchmarks.sparse index [PLOT.svg]   # a latent layer, by length. The plot needs matplotlib
python -m benchmarks.sparse wide               # the same, with DeepSeek's own sizes of heads and latent
python -m benchmarks.sparse quest              # examples/quest_on_smollm.py, by budget
"""

import sys
import tempfile
from functools import partial
from pathlib import Path
from pydoc_data.topics import topics

import numpy as np
import torch
from transformers import AutoTokenizer

import graphbuilder as gb
from benchmarks.common import SMOLLM, THREADS, Figure, in_turns, print_machine, print_table, seconds
from examples import quest_on_smollm

LAYER = gb.AttentionSpec(
    hidden_size=512,
    heads=32,
    head_dim=96,
    v_head_dim=64,
    max_length=32768,
    rotary={},
    latent={"kv_rank": 128, "rotary_dim": 32, "q_rank": 192},
)
INDEXER = {
    "heads": 4,
    "head_dim": 64,
    "top_k": 256,
    "rotary": {"fraction": 0.5},
    "relu": True,
    "weighted": True,
}
WIDE = LAYER.replace(head_dim=192, v_head_dim=128, latent={"kv_rank": 512, "rotary_dim": 64, "q_rank": 192})
STRIDE, STEPS = 2000, 8
BUDGETS, TOKENS, COMPARED = (256, 512, 1024), 8192, 256


def decode_milliseconds(states: dict[str, gb.State], token: np.ndarray) -> dict[str, Figure]:
    def step(state: gb.State) -> list[float]:
        length = state.lengths[0]
        taken = seconds(lambda: state.feed(token), STEPS)
        state.rewind(length)
        return [1e3 * taken]

    timers = {name: partial(step, state) for name, state in states.items()}
    return {name: figure for name, (figure,) in in_turns(timers, 3).items()}


def by_length(
    work: Path, plot: str | None = None, layer: gb.AttentionSpec = LAYER, longest: int = 32000
) -> None:
    specs = {"dense": layer, "256 keys": layer.replace(indexer=INDEXER)}
    states = {
        name: gb.load(gb.build(spec, work / name), threads=THREADS).start() for name, spec in specs.items()
    }
    random, prefill, decode = np.random.default_rng(0), dict.fromkeys(specs, 0.0), {}
    rows, curves = [], []
    for length in range(STRIDE, longest + 1, STRIDE):
        x = random.standard_normal((1, STRIDE, LAYER.hidden_size), np.float32)
        for name, state in states.items():
            prefill[name] += seconds(partial(state.feed, x))
        (dense, sparse), decode = prefill.values(), decode_milliseconds(states, x[:, :1])
        curves.append([length, dense, sparse, *(np.median(each.samples) for each in decode.values())])
        if (length // STRIDE).bit_count() == 1:
            ratios = f"{dense / sparse:.2f}x", decode["dense"].over(decode["256 keys"])
            rows.append((length, f"{dense:.2f}", f"{sparse:.2f}", ratios[0], *decode.values(), ratios[1]))
    columns = ("tokens", "prefill, s: dense", "256 keys", "ratio", "decode, ms: dense", "256 keys", "ratio")
    print_table("One layer in fp32", columns, rows)
    if plot:
        draw(np.array(curves).T, list(specs), plot)


def draw(curves: np.ndarray, names: list[str], path: str) -> None:
    from matplotlib import pyplot

    pyplot.rcParams["svg.fonttype"] = "none"
    figure, panels = pyplot.subplots(1, 2, figsize=(8, 2.8), layout="constrained")
    titles = ("Seconds for the whole prompt", "Milliseconds for one more token")
    for panel, title, times in zip(panels, titles, np.split(curves[1:], 2), strict=True):
        panel.plot(curves[0], times.T, label=names)
        panel.set(title=title, xlabel="tokens", ylim=0)
    panels[0].legend()
    figure.savefig(path, metadata={"Date": None, "Creator": None})


def by_budget(work: Path) -> None:
    text = " ".join(word for topic in sorted(topics) for word in topics[topic].split())
    ids = np.array(
        [AutoTokenizer.from_pretrained(SMOLLM)(text[: 10 * TOKENS])["input_ids"][: TOKENS - STEPS]]
    )
    folders = {"dense": gb.build(SMOLLM, work / "dense", quantize="int8")}
    folders |= {str(n): quest_on_smollm.build(work / str(n), n, quantize="int8") for n in BUDGETS}
    states = {name: gb.load(folder, threads=THREADS).start() for name, folder in folders.items()}
    prefill = {name: seconds(partial(state.feed, ids[:, :-COMPARED])) for name, state in states.items()}
    logs = {
        name: torch.tensor(state.feed(ids[:, -COMPARED:], all_positions=True)[0]).log_softmax(-1)
        for name, state in states.items()
    }
    decode, truth = decode_milliseconds(states, ids[:, :1]), logs["dense"]
    rows = [
        (
            name,
            f"{prefill['dense'] / prefill[name]:.2f}x",
            decode[name],
            decode["dense"].over(decode[name]),
            f"{(truth.exp() * (truth - logs[name])).sum(-1).mean():.3f}",
        )
        for name in states
    ]
    print_table(
        f"SmolLM2-135M in int8, at {TOKENS} tokens", ("keys", "prefill", "decode, ms", "ratio", "KL"), rows
    )


if __name__ == "__main__":
    print_machine()
    with tempfile.TemporaryDirectory() as scratch:
        parts = {
            "index": by_length,
            "wide": partial(by_length, layer=WIDE, longest=16000),
            "quest": by_budget,
        }
        parts[sys.argv[1]](Path(scratch), *sys.argv[2:])
