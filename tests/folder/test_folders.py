"""Building never loses anything."""

import os
import subprocess
import sys
import threading
import tracemalloc
from functools import partial

import numpy as np
import pytest

import graphbuilder as gb
from graphbuilder.folder.access import replacing
from graphbuilder.util import cores
from tests.support import tiny

SPEC = gb.AttentionSpec(hidden_size=16, heads=2, max_length=64)
# Dies, as if killed, at its n-th step that changes the folder.
DYING = """
import os, sys, graphbuilder as gb
def die(event, arguments):
    global left
    writes = event in ("os.rename", "os.remove", "os.rmdir") or event == "open" and arguments[2] & os.O_CREAT
    if writes and str(arguments[0]).startswith(sys.argv[1]):
        left -= 1
        if left < 0:
            os._exit(9)
spec, build = gb.AttentionSpec(hidden_size=16, heads=2, max_length=64), gb.build
for left in range(99):
    build(spec, sys.argv[1], force=True)
    if (child := os.fork()) == 0:
        sys.addaudithook(die)
        build(spec, sys.argv[1], tp=2, force=True)
        os._exit(0)
    survived = os.waitpid(child, 0)[1] == 0
    os.system(f"cp -a '{sys.argv[1]}' '{sys.argv[1]}-{left}'")
    if survived:
        break
"""


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


def test_a_folder_that_is_not_empty_needs_force_and_keeps_other_files(tmp_path):
    (tmp_path / "notes.txt").write_text("mine")
    with pytest.raises(gb.Error, match="--force"):
        gb.build(SPEC, tmp_path)
    gb.build(SPEC, tmp_path, tp=2, force=True)
    gb.build(SPEC, tmp_path, force=True)
    assert contents(tmp_path).keys() == {"notes.txt", "manifest.json", "model.onnx", "model.onnx.data"}


@pytest.mark.parametrize("name", ["model.onnx", "manifest.json"])
def test_force_never_replaces_a_file_that_we_did_not_write(tmp_path, name):
    (tmp_path / name).write_text("mine")
    with pytest.raises(gb.Error, match="not replaced"):
        gb.build(SPEC, tmp_path, force=True)
    assert contents(tmp_path) == {name: b"mine"}


def test_a_failed_build_leaves_the_last_one_and_no_trace(tmp_path):
    weights = {f"{name}_proj.weight": np.full((16, 16), np.nan if name == "o" else 1.0) for name in "qkvo"}
    np.savez(tmp_path / "bad.npz", **weights)
    before = contents(gb.build(SPEC, tmp_path / "old"))
    for folder in ("old", "new"):
        with pytest.raises(gb.Error, match=r"o_proj\.weight' holds NaN"):
            gb.build(SPEC, tmp_path / folder, weights=tmp_path / "bad.npz", force=True)
    assert contents(tmp_path / "old") == before and not (tmp_path / "new").exists()


@pytest.mark.slow
def test_a_build_killed_at_any_point_leaves_one_whole_build(tmp_path):
    subprocess.run(
        [sys.executable, "-c", DYING, tmp_path / "out"],
        check=True,
        env=os.environ | {"OPENBLAS_NUM_THREADS": "1"},
    )
    reports = [gb.verify(folder, threads=1) for folder in tmp_path.glob("out-*")]
    assert len(reports) > 10 and all(report.ok for report in reports)
    assert {any(check.name == "collectives" for check in report.checks) for report in reports} == {
        False,
        True,
    }


def test_two_builds_cannot_write_one_folder(tmp_path):
    with pytest.raises(gb.Error, match="another build"), replacing(tmp_path, force=False):
        gb.build(SPEC, tmp_path, force=True)


def test_builds_are_reproducible(checkpoint, tmp_path):
    first, second = (
        contents(gb.build(checkpoint("qwen3")[0], tmp_path / name, tp=2, quantize="int4")) for name in "ab"
    )
    assert first == second


@pytest.mark.slow
@pytest.mark.parametrize("quantize", [None, "int8"])
def test_the_memory_of_a_build_does_not_grow_with_the_layers(tmp_path, quantize, monkeypatch):
    # Whether two threads' chunks overlap is chance, and moves the peak by more than half a layer.
    monkeypatch.setattr(cores, "usable_cores", lambda: 1)

    def peak(layers):
        sizes = {"hidden_size": 512, "intermediate_size": 2048, "num_attention_heads": 4, "vocab_size": 50}
        tiny.make_model("llama", num_hidden_layers=layers, **sizes).save_pretrained(tmp_path / str(layers))
        tracemalloc.start()
        gb.build(tmp_path / str(layers), tmp_path / f"out{layers}", quantize=quantize)
        try:
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    peak(2)  # A process's first build also pays for what is loaded on first use.
    layer_bytes = 4 * (4 * 512 + 3 * 2048) * 512
    assert peak(4) - peak(1) < layer_bytes / 2


def test_jobs_on_all_cores_stay_in_order_and_only_a_few_run_ahead(monkeypatch):
    monkeypatch.setattr(cores, "usable_cores", lambda: 3)
    taken, second_ran = [], threading.Event()

    def job(index):
        if index == 0:
            assert second_ran.wait(60)
        if index == 1:
            second_ran.set()
        return index

    def jobs():
        for index in range(50):
            taken.append(index)
            yield partial(job, index)

    results = []
    for result in cores.on_all_cores(jobs()):
        results.append(result)
        assert len(taken) - len(results) <= 3
    assert results == list(range(50))
