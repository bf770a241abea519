"""SmolLM2-135M beside onnxruntime-genai: building, speed, and the quality and size of quantized weights."""

import shutil
import sys
import tempfile
from functools import partial
from pathlib import Path
from pydoc_data.topics import topics

import numpy as np
import onnxruntime as ort
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import graphbuilder as gb
from benchmarks import peers
from benchmarks.common import GRAPHBUILDER, SMOLLM, in_turns, print_machine, print_table, run_process
from graphbuilder.checkpoint.hub import download
from tests.peers import genai_command

PROMPTS, STEPS, ROUNDS = (128, 512, 2048), 64, 15
# Prose from Python's language reference. The quantizer was tuned on verification/sample.txt, never on this.
TOPICS, ROWS, TOKENS = ("objects", "naming", "exceptions", "debugger"), 4, 512


def building(checkpoint: Path, work: Path) -> None:
    def fresh(command: list[object], folder: Path) -> tuple[float, float]:
        shutil.rmtree(folder, ignore_errors=True)
        return run_process(command)

    mine, theirs = work / "ours-fp32", work / "genai-fp32"
    results = in_turns(
        {
            "ours": partial(fresh, [*GRAPHBUILDER, "build", checkpoint, "-o", mine], mine),
            "genai": partial(fresh, genai_command(checkpoint, theirs, "fp32"), theirs),
        },
        rounds=3,
    )
    (our_time, our_peak), (their_time, their_peak) = results.values()
    rows = [
        ("seconds", our_time, their_time, f"{their_time.over(our_time)} as fast"),
        ("peak MB", our_peak, their_peak, our_peak.over(their_peak)),
    ]
    print_table("Building in fp32", ("", "graphbuilder", "genai", "ratio"), rows)


def speed(work: Path) -> None:
    rows = []
    for precision in ("fp32", "int4"):
        starts = {
            "ours": peers.ours(work / f"ours-{precision}"),
            "genai": peers.genai(work / f"genai-{precision}"),
        }
        for length in PROMPTS:
            prompt = np.random.default_rng(0).integers(100, 40000, length)
            mine, theirs = in_turns(
                {n: partial(peers.rates, s, prompt, STEPS) for n, s in starts.items()}, ROUNDS
            ).values()
            cells = [cell for a, b in zip(mine, theirs, strict=True) for cell in (a, b, a.over(b))]
            rows.append((precision, length, *cells))
    columns = ("weights", "prompt", "prefill", "genai", "ratio", "decode", "genai", "ratio")
    print_table("Tokens a second", columns, rows)


def quality(checkpoint: Path, work: Path) -> None:
    tokenizer = AutoTokenizer.from_pretrained(checkpoint)
    text = " ".join(word for topic in TOPICS for word in topics[topic].split())
    ids = np.array(tokenizer(text)["input_ids"][: ROWS * TOKENS]).reshape(ROWS, TOKENS)
    with torch.no_grad():
        exact = AutoModelForCausalLM.from_pretrained(checkpoint, dtype=torch.float32)(
            torch.tensor(ids)
        ).logits
    logits = {"genai-int4": np.concatenate([_genai_logits(work / "genai-int4", row) for row in ids])}
    for name in ("ours-int4", "ours-int8"):
        with gb.load(work / name) as model:
            logits[name] = model.start().feed(ids, all_positions=True)
    rows = []
    for name, values in logits.items():
        rounded, truth = torch.tensor(values).log_softmax(-1), exact.log_softmax(-1)
        divergence = float((truth.exp() * (truth - rounded)).sum(-1).mean())
        agreement = float((rounded.argmax(-1) == truth.argmax(-1)).float().mean())
        size = sum(path.stat().st_size for path in (work / name).glob("model.onnx*"))
        rows.append((name, f"{divergence:.4f}", f"{agreement:.1%}", f"{size / 1e6:.1f}"))
    print_table(
        f"Against transformers in fp32, on {ids.size} tokens", ("", "KL divergence", "top-1", "MB"), rows
    )


def _genai_logits(folder: Path, row: np.ndarray) -> np.ndarray:
    session = ort.InferenceSession(folder / "model.onnx")
    feeds = {value.name: np.zeros((1, 3, 0, 64), np.float32) for value in session.get_inputs()}
    feeds |= {"input_ids": row[None], "attention_mask": np.ones_like(row)[None]}
    return np.asarray(session.run(["logits"], feeds)[0])


def main(work: Path) -> None:
    print_machine()
    checkpoint = download(SMOLLM)
    building(checkpoint, work)
    run_process(genai_command(checkpoint, work / "genai-int4", "int4"))
    for mode in ("int4", "int8"):
        gb.build(checkpoint, work / f"ours-{mode}", quantize=mode, force=True)
    speed(work)
    quality(checkpoint, work)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(Path(sys.argv[1] if sys.argv[1:] else scratch))
