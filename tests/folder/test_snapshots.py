"""A loaded model does not depend on its folder, and a command harms neither a build nor the terminal."""

import json
import os
import shutil
import signal
import subprocess
import sys
import time

import numpy as np
import pytest

import graphbuilder as gb
from graphbuilder.runtime.execution import executor
from tests.support import tiny
from tests.support.commands import GRAPHBUILDER, command, refuses, succeeds, take_ctrl_c

FORKING = """
import os, sys, graphbuilder as gb
model = gb.load(sys.argv[1], threads=1)
if not os.fork():
    try:
        model.start().feed([[1, 2]])
    except gb.RankError as error:
        print(error, flush=True)
    model.close()
    os._exit(0)
os.wait()
print(model.start().feed([[1, 2]]).shape)
"""


@pytest.fixture
def sources(checkpoint, tmp_path):
    """Two checkpoints of one size, with different weights and tokenizers."""
    folders = [shutil.copytree(checkpoint(name)[0], tmp_path / name) for name in ("mistral", "llama3")]
    for shift, folder in enumerate(folders):
        tiny.write_word_tokenizer(folder, shift)
    return folders


@pytest.mark.parametrize("change", ["rebuild", "move", "delete", "chdir"])
def test_a_loaded_model_outlives_its_folder(sources, tmp_path, monkeypatch, change):
    monkeypatch.chdir(tmp_path)
    gb.build(sources[0], "out", tp=2)
    expected, model = gb.load("out").generate("w5 w6", max_new_tokens=6), gb.load("out")
    {
        "rebuild": lambda: gb.build(sources[1], "out", tp=2, force=True),
        "move": lambda: shutil.move("out", "elsewhere"),
        "delete": lambda: shutil.rmtree("out"),
        "chdir": lambda: monkeypatch.chdir(sources[1]),
    }[change]()
    assert model.generate("w5 w6", max_new_tokens=6) == expected


def test_a_load_never_mixes_two_builds(sources, tmp_path, monkeypatch):
    out, read_model = gb.build(sources[0], tmp_path / "out", tp=2), executor.read_model

    def rebuilding(path):
        if path.name == "rank1.onnx":
            gb.build(sources[1], out, tp=2, force=True)
        return read_model(path)

    monkeypatch.setattr(executor, "read_model", rebuilding)
    with pytest.raises(gb.FolderError, match="rebuilt while"):
        gb.load(out)


@pytest.mark.slow
def test_names_that_are_not_utf_8(sources, tmp_path):
    source, out = (tmp_path / os.fsdecode(name) for name in (b"source\xff", b"out\xfe"))
    sources[0].rename(source)
    succeeds("build", source, "-o", out, "--tp", 2)
    assert succeeds("run", out, "--prompt", "w1", "--max-new-tokens", 2).startswith(" w")
    assert "OK" in succeeds("verify", out, "--html", tmp_path / "page.html")
    assert "out\\udcfe" in succeeds("inspect", out, "--json")


def test_a_length_is_checked_before_its_result_is_allocated(built, monkeypatch):
    with gb.load(built("llama")) as model:
        state = model.start()
        state.feed([[1]])
        monkeypatch.setattr(np, "zeros", None)
        with pytest.raises(gb.InputError, match="cache is full"):
            state.feed([[1] * 1000], all_positions=True)


@pytest.mark.parametrize("stop", [["."], ".", b"ab", [1.5], [[1]], [True], 7])
def test_stop_tokens_are_ids(built, stop):
    with gb.load(built("llama")) as model, pytest.raises(gb.OptionError, match="token ids"):
        model.generate_tokens([[1]], stop_tokens=stop)


def test_a_result_never_overwrites_a_model(sources, tmp_path):
    out = gb.build(sources[0], tmp_path / "out")
    (tmp_path / "link.html").symlink_to(out / "manifest.json")
    np.savez(tmp_path / "in.npz", input_ids=[[1]])
    for target in (out / "model.onnx", tmp_path / "link.html", sources[0] / "config.json"):
        refuses("inspect", out, "--html", target, saying="part of a model")
    refuses("verify", out, "--html", out / "tokenizer.json", saying="part of a model")
    refuses(
        "run",
        out,
        "--input",
        tmp_path / "in.npz",
        "--output",
        out / "model.onnx.data",
        saying="part of a model",
    )
    assert gb.verify(out).ok


@pytest.mark.slow
@pytest.mark.parametrize("verb", ["verify", "inspect"])
def test_a_closed_stdout_is_not_a_fault_of_the_graph(built, verb):
    reader, writer = os.pipe()
    os.close(reader)
    done = subprocess.run([*GRAPHBUILDER, verb, built("llama")], stdout=writer, stderr=subprocess.PIPE)
    assert done.returncode == 2 and b"Traceback" not in done.stderr


@pytest.mark.slow
def test_control_codes_never_reach_the_terminal(sources, tmp_path):
    out = tmp_path / "out\x1b[31m"
    said = succeeds("build", sources[0], "-o", out) + succeeds("inspect", out)
    config = json.loads((sources[0] / "config.json").read_text())
    (sources[0] / "config.json").write_text(json.dumps(config | {"model_type": "\x1b[31m\x9b"}))
    said += command("build", sources[0], "-o", tmp_path / "other").stderr
    assert "\x1b" not in said and "\x9b" not in said and "\\x1b[31m\\x9b" in said


@pytest.mark.slow
def test_ctrl_c_on_threads_exits_with_130(sources, tmp_path):
    out = gb.build(sources[0], tmp_path / "out", tp=2, max_length=100000)
    for delay in (0.01, 0.1, 0.2):
        words = [*GRAPHBUILDER, "run", out, "--prompt", "w5", "--max-new-tokens", "90000"]
        with subprocess.Popen(words, stdout=subprocess.PIPE, preexec_fn=take_ctrl_c) as job:
            assert job.stdout.read(5)
            time.sleep(delay)
            job.send_signal(signal.SIGINT)
            job.communicate(timeout=60)
        assert job.returncode == 130


@pytest.mark.slow
def test_a_forked_child_gets_an_error_and_the_parent_goes_on(built):
    said = subprocess.check_output(
        [sys.executable, "-c", FORKING, built("llama", tp=2)], text=True, timeout=60
    )
    assert "do not survive a fork" in said and "(1, 101)" in said
