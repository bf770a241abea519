"""What released versions promised: their builds still run and verify, and their programs still work.

Everything in tests/released was made by a released commit, and is never rebuilt or edited.
"""

import inspect
import json
import subprocess
import sys
from functools import reduce
from typing import get_args

import numpy as np
import pytest
import typer

import graphbuilder as gb
from graphbuilder.folder.manifest import Manifest, nested
from graphbuilder.folder.migrations import format_2
from graphbuilder.folder.protos import dtype_of, read_model, shape_of
from graphbuilder.folder.reading import read_manifest
from graphbuilder.tools.commands.app import app
from tests.support import ROOT, tiny
from tests.support.commands import in_process

RELEASED = ROOT / "tests/released"
BUILDS = sorted(RELEASED.glob("format-*"))
# Each name that a release's user docs and examples show, with the keywords that they pass to it.
DOCUMENTED = [
    pytest.param(name, keywords, id=f"{path.stem}-{name}")
    for path in sorted(RELEASED.glob("documented-*.json"))
    for name, keywords in json.loads(path.read_text()).items()
]
FLAGS = [
    pair for path in sorted(RELEASED.glob("flags-*.json")) for pair in json.loads(path.read_text()).items()
]
SOURCES = {
    "format-2-encoder": "checkpoint-bert",
    "format-2-experts": "checkpoint-gpt_oss",
    "format-2-latent": "checkpoint-deepseek_v3",
    "format-3-hybrid": "checkpoint-qwen3_5_text",
    "format-3-onnx-file": "source.onnx",
    "format-3-onnx-unshaped": "source-unshaped.onnx",
    "format-3-t5": "checkpoint-t5",
    "format-3-whisper": "checkpoint-whisper",
}
DOWNLOADING = ("readme_page", "own_decoder", "attention_variants")
PROGRAMS = [
    pytest.param(
        path, id=path.stem, marks=[pytest.mark.download, pytest.mark.full] * (path.stem in DOWNLOADING)
    )
    for path in sorted(RELEASED.glob("programs/*.py"))
]


def is_quantized(folder):
    return bool(json.loads((folder / "manifest.json").read_text())["options"]["quantize"])


def error_from_release(folder, kernels):
    with np.load(folder / "expected.npz") as saved, gb.load(folder, kernels=kernels) as model:
        if "input" not in saved:
            named = {name.removeprefix("input."): saved[name] for name in saved if name.startswith("input.")}
            outputs = model.run(named, all_positions=True)
            return max(tiny.relative_error(y, saved[f"output.{name}"]) for name, y in outputs.items())
        inputs, expected = saved["input"], saved["output"]
        state, options = model.start(), {"all_positions": True} if model.is_decoder else {}
        steps = [state.feed(step, **options) for step in np.split(inputs, [4, 5], 1)]
    return tiny.relative_error(np.concatenate(steps, 1), expected)


@pytest.mark.parametrize("folder", BUILDS, ids=lambda folder: folder.name)
def test_a_released_build_gives_what_it_gave(folder):
    assert error_from_release(folder, "stock") < 1e-4
    assert json.loads(in_process("inspect", folder, "--json").stdout)["ranks"]


# Our kernels round a quantized build's activations in another way, so `verify` judges those, below.
@pytest.mark.parametrize("folder", [b for b in BUILDS if not is_quantized(b)], ids=lambda b: b.name)
def test_a_released_float_build_gives_the_same_on_our_kernels(folder):
    assert error_from_release(folder, "native") < 1e-4


@pytest.mark.slow
# The checkpoint of format-1-decoder was not kept.
@pytest.mark.parametrize("folder", [b for b in BUILDS if b.name != "format-1-decoder"], ids=lambda b: b.name)
def test_a_released_build_verifies(folder):
    manifest = read_manifest(folder)
    has_source = manifest.source.kind in ("folder", "onnx")
    source = RELEASED / SOURCES.get(folder.name, "checkpoint") if has_source else None
    report = gb.verify(folder, source=source, threads=1)
    assert report.ok, report.checks
    assert report["kernels"].status == "passed"
    telling = {"embed": "batching", "function": "outputs"}.get(manifest.signature.task, "chunking")
    assert report[telling].status == "passed"


def keywords_of(function):
    """The keywords that a function takes, or None if it takes any."""
    if hasattr(function, "model_fields"):
        return set(function.model_fields)
    parameters = inspect.signature(function).parameters.values()
    rest = next((each for each in parameters if each.kind is each.VAR_KEYWORD), None)
    if rest and not (unpacked := get_args(rest.annotation)):
        return None
    return {each.name for each in parameters} | set(unpacked[0].__annotations__ if rest else ())


@pytest.mark.parametrize(("name", "keywords"), DOCUMENTED)
def test_what_a_releases_docs_show_still_resolves(name, keywords):
    found = reduce(getattr, name.split("."), gb)
    if keywords and (taken := keywords_of(found)) is not None:
        assert set(keywords) <= taken


@pytest.mark.parametrize(("command", "flags"), FLAGS)
def test_a_released_command_keeps_its_flags(command, flags):
    parameters = typer.main.get_command(app).commands[command].params
    assert set(flags) <= {flag for each in parameters for flag in (*each.opts, *each.secondary_opts)}


@pytest.mark.parametrize("program", PROGRAMS)
@pytest.mark.slow
def test_a_released_program_still_runs(program, tmp_path):
    done = subprocess.run([sys.executable, program], cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


def test_a_released_spec_still_builds(tmp_path):
    assert gb.verify(gb.build(RELEASED / "programs/mqa.toml", tmp_path)).ok


def declared_ports(folder):
    """The inputs and outputs of a build's graphs as the ONNX files have them, and as its manifest does."""
    manifest = read_manifest(folder)
    graphs = [read_model(folder / rank.graph).graph for rank in manifest.main.ranks]
    files = {
        v.name: (str(dtype_of(v)), shape_of(v)) for graph in graphs for v in (*graph.input, *graph.output)
    }
    ports = [*manifest.main.inputs.values(), *manifest.main.outputs.values()]
    return {port.name: files[port.name] for port in ports}, {
        port.name: (port.dtype, port.shape) for port in ports
    }


@pytest.mark.parametrize("folder", [b for b in BUILDS if b.name < "format-3"], ids=lambda b: b.name)
def test_a_released_manifest_gains_its_task_and_its_graphs_types(folder):
    in_files, in_manifest = declared_ports(folder)
    assert in_manifest == in_files
    task = (
        "embed" if "last_hidden_state" in in_files else "generate" if "input_ids" in in_files else "tensors"
    )
    assert read_manifest(folder).signature.task == task


@pytest.mark.parametrize(
    ("source", "options"),
    [
        ("mistral", {"pp": 2}),
        ("llama", {"target": "cuda"}),
        ("llama", {"runtime": "genai"}),
        ("bert-reranker", {"runtime": "transformers.js"}),
        ({"mask": "boolean", "head_mask": True, "probabilities": True}, {"dtype": "fp16"}),
        ({"probabilities": True}, {"cache": "growing"}),
        ({"probabilities": True, "causal": False, "mask": "additive"}, {}),
        ({"probabilities": True, "context_size": 8, "mask": "additive"}, {}),
    ],
    ids=str,
)
def test_migration_gives_what_a_new_build_records(talker, tmp_path, source, options):
    if isinstance(source, str):
        folder = talker(source, **options)
    else:
        folder = gb.build(gb.AttentionSpec(hidden_size=16, heads=2, **source), tmp_path, **options)
    in_files, in_manifest = declared_ports(folder)
    assert in_manifest == in_files
    old = json.loads((folder / "manifest.json").read_text())
    graph = old.pop("graphs")["main"]
    old |= {side: {role: role for role in graph[side]} for side in ("inputs", "outputs")}
    old["batched_chunks"] = graph["batched_chunks"]
    del old["signature"]["task"]
    assert Manifest(**nested(format_2.upgraded_manifest(old))) == read_manifest(folder)
