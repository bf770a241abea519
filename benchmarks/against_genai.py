"""Speed and quality beside onnxruntime-genai, with its builder's defaults.

    python -m benchmarks.against_genai [135M] [1.7B] [gpt2] [--only speed,quality,cache] [--work FOLDER]

Builds in FOLDER are kept, and used again.
"""

import argparse
import json
import tempfile
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from pydoc_data.topics import topics

import numpy as np
import onnxruntime as ort
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import graphbuilder as gb
from benchmarks import peers
from benchmarks.common import GRAPHBUILDER, LARGER_SMOLLM, SMOLLM, print_machine, print_table, run_process
from graphbuilder.checkpoint.hub import download
from tests.peers import genai_command

MODELS = {"135M": SMOLLM, "1.7B": LARGER_SMOLLM, "gpt2": "openai-community/gpt2"}
BUILDS = {
    "fp32": [],
    "int4": ["--quantize", "int4"],
    "int4 calibrated": ["--quantize", "int4", "--calibrate"],
    "int8": ["--quantize", "int8"],
    "int4, int8 cache": ["--quantize", "int4", "--cache-dtype", "int8"],
}
# Each race is a prompt's length, genai's precision, our builds, and the rounds of prefill.
RACES = {
    "135M": [(256, "fp32", ["fp32"], 7), (256, "int4", ["int4", "int8"], 9), (2048, "int4", ["int4"], 5)],
    "1.7B": [(256, "int4", ["int4", "int8"], 3), (2048, "int4", ["int4"], 1)],
}
GENAI_INT8_CACHE = "genai int4, int8 cache"
CACHE_RACE = (4096, "int4", ["int4, int8 cache", GENAI_INT8_CACHE], 1)
STEPS, DECODE_ROUNDS = 12, 15
# Prose from Python's language reference. The quantizer was tuned on other text.
TOPICS, ROWS, TOKENS = ("objects", "naming", "exceptions", "debugger"), 2, 512


class Builds:
    def __init__(self, model: str, work: Path) -> None:
        self.model, self.checkpoint, self._work = model, download(MODELS[model]), work

    def get(self, name: str) -> Path:
        folder = self._work / f"{self.model} {name}"
        if not (folder / "model.onnx").exists():
            seconds, peak = run_process(self._command(name, folder))
            print(f"Built {folder.name} in {seconds:.1f} s and {peak:.0f} MB", flush=True)
        return folder

    def _command(self, name: str, folder: Path) -> Sequence[object]:
        if name in BUILDS:
            return [*GRAPHBUILDER, "build", self.checkpoint, "-o", folder, *BUILDS[name]]
        if name != GENAI_INT8_CACHE:
            return genai_command(self.checkpoint, folder, name.removeprefix("genai "))
        # Its builder does not find the scales itself. Any will do for timing.
        scales = [0.1] * json.loads((self.checkpoint / "config.json").read_text())["num_hidden_layers"]
        path = self._work / "scales.json"
        path.write_text(json.dumps({"scales": {"k_scales": scales, "v_scales": scales}}))
        options = ("kv_cache_quant_scheme=int8_per_tensor", f"kv_cache_scale_file={path}")
        return genai_command(self.checkpoint, folder, "int4", *options)


def race(
    builds: Builds, length: int, precision: str, names: list[str], rounds: int
) -> list[tuple[object, ...]]:
    starts = {
        "genai": peers.genai(builds.get(f"genai {precision}")),
        **{name: (peers.ours if name in BUILDS else peers.genai)(builds.get(name)) for name in names},
    }
    prompt = np.random.default_rng(0).integers(100, 40000, length)
    prefill, decode = peers.race(starts, prompt, rounds, STEPS, DECODE_ROUNDS)
    return [
        (
            builds.model,
            name,
            length,
            *(
                cell
                for rates in (prefill, decode)
                for cell in (rates[name], rates["genai"], rates[name].over(rates["genai"]))
            ),
        )
        for name in names
    ]


def quality(builds: Builds, names: list[str]) -> list[tuple[object, ...]]:
    text = " ".join(word for topic in TOPICS for word in topics[topic].split())
    ids = AutoTokenizer.from_pretrained(builds.checkpoint)(text)["input_ids"]
    ids = np.array(ids[: 2 * ROWS * TOKENS]).reshape(-1, TOKENS)[::2]
    with torch.no_grad():
        oracle = AutoModelForCausalLM.from_pretrained(builds.checkpoint, dtype=torch.float32)
        truth = oracle(torch.tensor(ids)).logits.log_softmax(-1)
    del oracle
    rows = []
    for name in names:
        folder = builds.get(name)
        rounded = torch.tensor((_our_logits if name in BUILDS else _genai_logits)(folder, ids)).log_softmax(
            -1
        )
        divergences = (truth.exp() * (truth - rounded)).sum(-1)
        means = [f"{float(part.mean()):.4f}" for part in (divergences, divergences[:, 1:])]
        agreement = float((rounded.argmax(-1) == truth.argmax(-1)).float().mean())
        size = sum(path.stat().st_size for path in folder.glob("model.onnx*"))
        rows.append((builds.model, name, *means, f"{agreement:.1%}", f"{size / 1e6:.1f}"))
    return rows


def _our_logits(folder: Path, ids: np.ndarray) -> np.ndarray:
    """In short steps, so that nearly all keys and values are read from the cache, as in decoding."""
    with gb.load(folder) as model:
        state = model.start()
        return np.concatenate(
            [state.feed(part, all_positions=True) for part in np.split(ids, TOKENS // 16, 1)], 1
        )


def _genai_logits(folder: Path, ids: np.ndarray) -> np.ndarray:
    session = ort.InferenceSession(folder / "model.onnx")
    feeds = {
        past.name: np.zeros((len(ids), past.shape[1], 0, 64), np.float32) for past in session.get_inputs()[2:]
    }
    return np.asarray(
        session.run(["logits"], feeds | {"input_ids": ids, "attention_mask": np.ones_like(ids)})[0]
    )


def main(models: list[str], parts: list[str], work: Path) -> None:
    print_machine()
    columns = ("model", "build", "prompt", "prefill", "genai", "ratio", "decode", "genai", "ratio")
    for builds in map(partial(Builds, work=work), models):
        races = RACES.get(builds.model, []) * ("speed" in parts) + [CACHE_RACE] * (
            "cache" in parts and builds.model in RACES
        )
        for each in races:
            print_table("Tokens a second", columns, race(builds, *each))
        if "quality" in parts:
            names = ["genai int4", *list(BUILDS)[1:]] if builds.model in RACES else ["int4", "int8"]
            print_table(
                "Against transformers in fp32",
                ("model", "build", "KL divergence", "without the first token", "top-1", "MB"),
                quality(builds, names),
            )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", default=list(MODELS))
    parser.add_argument("--only", default="speed,cache,quality")
    parser.add_argument("--work", type=Path)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        main(arguments.models, arguments.only.split(","), arguments.work or Path(scratch))
