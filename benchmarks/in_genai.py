"""Our `--runtime genai` export, packed and bare, beside genai's own, all run by stock onnxruntime-genai."""

import sys
import tempfile
from functools import partial
from pathlib import Path
from subprocess import check_output

import numpy as np

import graphbuilder as gb
from benchmarks import peers
from benchmarks.common import (
    LARGER_SMOLLM,
    SMOLLM,
    THREADS,
    in_turns,
    print_machine,
    print_table,
    run_process,
)
from tests.support.files import download
from tests.support.peers import genai_command

PROMPT, STEPS = 256, 12
ROUNDS = {SMOLLM: 9, LARGER_SMOLLM: 3}
# Seconds from opening a folder to its first token, and megabytes of private memory then.
_FIRST_TOKEN = f"""
import json, re, sys, time, onnxruntime_genai as og
sys.modules["graphbuilder"], start = None, time.perf_counter()
config = og.Config(sys.argv[1])
options = {{"session_options": {{"intra_op_num_threads": {THREADS}}}}}
config.overlay(json.dumps({{"model": {{"decoder": options}}}}))
params = og.GeneratorParams(model := og.Model(config))
params.set_search_options(max_length=16)
generator = og.Generator(model, params)
generator.append_tokens([1, 2, 3, 4])
generator.generate_next_token()
print(time.perf_counter() - start)
print(int(re.search(r"RssAnon:\\s+(\\d+)", open("/proc/self/status").read())[1]) / 1e3)
"""


def first_token(folder: Path) -> list[float]:
    return list(map(float, check_output([sys.executable, "-c", _FIRST_TOKEN, folder]).split()))


def measure(name: str, work: Path) -> None:
    """Builds whatever `work` lacks, and times it."""
    checkpoint, (theirs, bare, packed, own) = (
        download(name),
        (work / x for x in ("theirs", "bare", "packed", "own")),
    )
    if not own.exists():
        run_process(genai_command(checkpoint, theirs, "int4"))
        gb.pack(gb.build(checkpoint, bare, runtime="genai", quantize="int4"), packed)
        gb.build(checkpoint, own, quantize="int4")
    if not (pruned := work / "pruned").exists():
        run_process(genai_command(checkpoint, work / "theirs pruned", "int4", "prune_lm_head=true"))
        options = {"runtime": "genai", "quantize": "int4", "prune_lm_head": True}
        gb.pack(gb.build(checkpoint, work / "bare pruned", **options), pruned)
    folders = {"genai's export": theirs, "genai's, pruned": work / "theirs pruned"}
    folders |= {"ours, bare": bare, "ours, packed": packed, "ours, pruned and packed": pruned}
    starts = {who: peers.genai(folder) for who, folder in folders.items()} | {"gb.load": peers.ours(own)}
    prompt = np.random.default_rng(0).integers(100, 40000, PROMPT)
    phases = peers.race(starts, prompt, ROUNDS[name], STEPS, 3 * ROUNDS[name])
    rows = [
        (who, *(x for each in phases for x in (each[who], each[who].over(each["genai's export"]))))
        for who in starts
    ]
    print_table(f"{name}: tokens a second", ("int4", "prefill", "ratio", "decode", "ratio"), rows)
    opened = in_turns({folder.name: partial(first_token, folder) for folder in (theirs, packed)}, 3)
    rows = [
        (what, a, b, a.over(b))
        for what, a, b in zip(("seconds", "private MB"), *opened.values(), strict=True)
    ]
    print_table("From opening to the first token", ("", "genai's export", "packed", "ratio"), rows)


if __name__ == "__main__":
    print_machine()
    for model in ROUNDS:
        with tempfile.TemporaryDirectory() as scratch:
            measure(model, Path(scratch))
