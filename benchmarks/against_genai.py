"""Speed and quality beside onnxruntime-genai, with its builder's defaults, and beside llama.cpp in Q4_0.

    python -m benchmarks.against_genai [135M] [1.7B] [gpt2] [--only speed,quality] [--work FOLDER]

Builds in FOLDER are kept, and used again. gguf_peer.py says how to install llama.cpp.
"""

import argparse
import tempfile
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from pydoc_data.topics import topics

import numpy as np
import onnxruntime as ort
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import graphbuilder as gb
from benchmarks import gguf_peer, peers
from benchmarks.builds import MODELS, OURS, Builds
from benchmarks.common import print_machine, print_table
from graphbuilder.kernels.library import Kernels

# Each race is a prompt's length, genai's precision, our builds, and the rounds of prefill.
RACES = {
    "135M": [
        (256, "int4", ["int4", "int8"], 9),
        (2048, "int4", ["int4", "int4, int8 cache"], 5),
        (512, "fp32", ["fp32"], 7),
    ],
    "1.7B": [(256, "int4", ["int4", "int8"], 5)],
}
STEPS, DECODE_ROUNDS = 12, 15
# Prose from Python's language reference. The quantizer was tuned on other text.
TOPICS, ROWS, TOKENS = ("objects", "naming", "exceptions", "debugger"), 2, 512
Row = tuple[object, ...]


def race(builds: Builds, length: int, precision: str, names: list[str], rounds: int) -> Iterator[Row]:
    starts = {"genai": peers.genai(builds.get(f"genai {precision}"))}
    starts |= {name: peers.ours(builds.get(name), kernels="native") for name in names}
    starts[f"{names[0]} on stock kernels"] = peers.ours(builds.get(names[0]), kernels="stock")
    if precision == "int4":
        starts["llama.cpp"] = gguf_peer.contender(builds.gguf("Q4_0"), flash_attn=False)
        starts["llama.cpp, flash attention"] = gguf_peer.contender(builds.gguf("Q4_0"), flash_attn=True)
    prompt = np.random.default_rng(0).integers(100, 40000, length)
    prefill, decode = peers.race(starts, prompt, rounds, STEPS, DECODE_ROUNDS)
    for name in starts:
        cells = [
            cell for rates in (prefill, decode) for cell in (rates[name], rates[name].over(rates["genai"]))
        ]
        yield builds.model, length, f"genai {precision}" if name == "genai" else name, *cells


def quality(builds: Builds) -> Iterator[Row]:
    text = " ".join(word for topic in TOPICS for word in topics[topic].split())
    ids = AutoTokenizer.from_pretrained(builds.checkpoint)(text)["input_ids"]
    ids = np.array(ids[: 2 * ROWS * TOKENS]).reshape(-1, TOKENS)[::2]
    with torch.no_grad():
        oracle = AutoModelForCausalLM.from_pretrained(builds.checkpoint, dtype=torch.float32)
        truth = oracle(torch.tensor(ids)).logits.log_softmax(-1)
    del oracle

    def row(name: str, files: list[Path], *runs: Callable[[np.ndarray], np.ndarray]) -> Row:
        rounded = [torch.tensor(run(ids)).log_softmax(-1) for run in runs]
        first, *others = [(truth.exp() * (truth - each)).sum(-1) for each in rounded]
        means = [f"{part.mean():.4f}" for part in (first, first[:, 1:], *others)] + [""] * (not others)
        agreement = (rounded[0].argmax(-1) == truth.argmax(-1)).float().mean()
        return (
            builds.model,
            name,
            *means,
            f"{agreement:.1%}",
            f"{sum(p.stat().st_size for p in files) / 1e6:.0f}",
        )

    if builds.model in RACES:
        folder = builds.get("genai int4")
        yield row("genai int4", [*folder.glob("model.onnx*")], partial(_genai_logits, folder))
        yield row("llama.cpp Q4_0", [builds.gguf("Q4_0")], partial(gguf_peer.logits, builds.gguf("Q4_0")))
    for name in list(OURS)[1:] if builds.model in RACES else ["int4", "int8"]:
        folder = builds.get(name)
        runs = (partial(_our_logits, folder, kernels) for kernels in ("native", "stock"))
        yield row(name, [*folder.glob("model.onnx*")], *runs)


def _our_logits(folder: Path, kernels: Kernels, ids: np.ndarray) -> np.ndarray:
    """In short steps, so that nearly all keys and values are read from the cache, as in decoding."""
    with gb.load(folder, kernels=kernels) as model:
        state = model.start()
        return np.hstack([state.feed(part, all_positions=True) for part in np.split(ids, TOKENS // 16, 1)])


def _genai_logits(folder: Path, ids: np.ndarray) -> np.ndarray:
    session = ort.InferenceSession(folder / "model.onnx")
    return np.asarray(session.run(["logits"], peers.prompt_feeds(session, ids))[0])


def main(models: list[str], parts: list[str], work: Path) -> None:
    print_machine()
    for builds in map(partial(Builds, work=work), models):
        for each in RACES.get(builds.model, []) * ("speed" in parts):
            columns = ("model", "prompt", "contender", "prefill", "ratio", "decode", "ratio")
            print_table("Tokens a second", columns, [*race(builds, *each)])
        if "quality" in parts:
            columns = (
                "model",
                "build",
                "KL",
                "without the first token",
                "KL on stock kernels",
                "top-1",
                "MB",
            )
            print_table("Against transformers in fp32", columns, [*quality(builds)])


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", default=list(MODELS))
    parser.add_argument("--only", default="speed,quality")
    parser.add_argument("--work", type=Path)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        main(arguments.models, arguments.only.split(","), arguments.work or Path(scratch))
