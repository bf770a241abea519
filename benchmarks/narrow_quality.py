"""What 16-bit attention and the 16-bit cache add to the KL divergence of SmolLM2's int8 build.

Its twin computes the same function, with keys of which a few channels are huge and queries to match.
"""

import tempfile
from itertools import pairwise
from pathlib import Path
from pydoc_data.topics import topics
from unittest import mock

import numpy as np
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import graphbuilder as gb
from benchmarks.common import SMOLLM, THREADS, print_machine, print_table
from graphbuilder.kernels.swap import narrowing

TOKENS, DECODED, STEP = 4096, 256, 480
# Two rotary pairs of each head, and how much larger they become.
HUGE_CHANNELS, GROWTH = [5, 37, 30, 62], 64


def with_huge_channels(model: torch.nn.Module) -> None:
    for layer in model.model.layers:
        for projection, factor in ((layer.self_attn.k_proj, GROWTH), (layer.self_attn.q_proj, 1 / GROWTH)):
            projection.weight.data.view(-1, 64, model.config.hidden_size)[:, HUGE_CHANNELS] *= factor


def divergences(folder: Path, ids: list[int], truth: torch.Tensor) -> torch.Tensor:
    """Each token's, in a prompt and then one at a time."""
    cuts, found = [*range(0, TOKENS - DECODED, STEP), *range(TOKENS - DECODED, TOKENS + 1)], []
    with gb.load(folder, threads=THREADS, kernels="native") as model:
        state = model.start()
        for start, stop in pairwise(cuts):
            ours = torch.tensor(state.feed([ids[start:stop]], all_positions=True)[0]).log_softmax(-1)
            found.append((truth[start:stop].exp() * (truth[start:stop] - ours)).sum(-1))
    return torch.cat(found)


def main(work: Path) -> None:
    print_machine()
    text = " ".join(
        word for topic in ("objects", "naming", "exceptions", "debugger") for word in topics[topic].split()
    )
    ids = AutoTokenizer.from_pretrained(SMOLLM)(text)["input_ids"][:TOKENS]
    model, rows = AutoModelForCausalLM.from_pretrained(SMOLLM, dtype=torch.float32), []
    with torch.no_grad():
        truth = model(torch.tensor([ids])).logits[0].log_softmax(-1)
    for name, change in (("SmolLM2-135M", lambda _: None), ("with huge key channels", with_huge_channels)):
        change(model)
        model.save_pretrained(work / "source")
        folder = gb.build(work / "source", work / name, quantize="int8")
        narrow = divergences(folder, ids, truth)
        with mock.patch.object(narrowing, "is_narrow", return_value=False):
            exact = divergences(folder, ids, truth)
        for part, tokens in (("first 512", np.s_[:512]), ("all", np.s_[:]), ("decoded", np.s_[-DECODED:])):
            a, b = narrow[tokens].mean(), exact[tokens].mean()
            rows.append((name, part, f"{a:.4f}", f"{b:.4f}", f"{a - b:+.4f}"))
    columns = ("int8 build of", "tokens", "narrow", "attention in fp32", "added")
    print_table(f"KL divergence from transformers in fp32, over {TOKENS} tokens", columns, rows)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(Path(scratch))
