"""Runs builds in the runtimes that `make test-runtimes` installs."""

import os
import pickle
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import onnxruntime

from graphbuilder.core.target import Version
from graphbuilder.folder.reading import read_manifest
from tests.support import tiny

HERE = Path(__file__).parent
INSTALLED = Path(sys.prefix, "runtimes")
CURRENT = f"onnxruntime-{Version.parse(onnxruntime.__version__)}"
# Each step's mask, row by row.
SCENARIOS = {
    "a prompt, a token and a chunk": [["111111111"], ["1"], ["1111111"], ["1"]],
    "a batch padded on the right": [["11111111", "11100000"], ["1", "1"], ["1", "0"], ["1", "1"]],
    "a batch padded on the left": [["11111111", "00000111"], ["1", "1"], ["1", "1"]],
    "a mask with holes": [["11011011"], ["1"], ["0110"], ["1"]],
    "a batch of chunks": [["111111", "110000"], ["1100", "1111"], ["1", "1"]],
}
# For a build of one row of four tokens. The last step's padding reaches past a cache of 32.
FIXED_SCENARIO = "steps of four"
_FIXED_STEPS = [["1111"], ["1000"], *[["1111"]] * 6, ["1100"], ["1000"]]
NEED_A_MASK = ("a batch padded on the left", "a mask with holes")


def steps_of(scenario):
    random = np.random.default_rng(0)
    masks = [
        np.array([list(map(int, row)) for row in step]) for step in SCENARIOS.get(scenario, _FIXED_STEPS)
    ]
    return [(random.integers(0, tiny.VOCAB, mask.shape), mask) for mask in masks]


def environment(name):
    assert name == CURRENT or (INSTALLED / name).is_dir(), "run `make test-runtimes`"
    return os.environ | {"PYTHONPATH": str(INSTALLED / name)}


def drive(runtime, folders):
    """For each build, its logits by scenario or why it did not load; and what the runtime printed."""
    jobs = []
    for folder in folders:
        manifest = read_manifest(folder)
        names = [s for s in SCENARIOS if manifest.options.cache == "growing" or s not in NEED_A_MASK]
        names = [FIXED_SCENARIO] if manifest.options.shapes else names
        jobs.append((str(folder / manifest.main.ranks[0].graph), {name: steps_of(name) for name in names}))
    with tempfile.TemporaryDirectory() as scratch:
        (file := Path(scratch, "jobs")).write_bytes(pickle.dumps(jobs))
        command = [sys.executable, HERE / "drive.py", runtime, file]
        done = subprocess.run(command, env=environment(runtime), capture_output=True, text=True)
        assert done.returncode == 0, done.stderr[-2000:]
        return pickle.loads(file.read_bytes()), done.stderr


def error_of(logits, scenario, oracle):
    """Against `oracle(row)`, over the real tokens of each row."""
    ids, masks = (np.concatenate(parts, 1) for parts in zip(*steps_of(scenario), strict=True))
    rows = zip(logits, ids, masks.astype(bool), strict=True)
    return max(tiny.relative_error(actual[real], oracle(row[real].tolist())) for actual, row, real in rows)
