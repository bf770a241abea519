"""The command line, the page that it writes, and the code in the README and examples."""

import json
import os
import pty
import re
import subprocess
import sys
from html.parser import HTMLParser

import numpy as np
import pytest

import graphbuilder as gb
from graphbuilder.tools.commands.running import read_prompt
from tests.support import ROOT
from tests.support.commands import GRAPHBUILDER, command, in_process, refuses, succeeds
from tests.support.tampering import editing


@pytest.mark.slow
def test_demo(tmp_path):
    assert "OK: 18 passed" in succeeds("demo", cwd=tmp_path)
    assert not any(tmp_path.iterdir())


def test_help_imports_nothing_heavy():
    script = "import sys, graphbuilder.tools.cli; print([*{'numpy', 'onnx', 'pydantic'} & {*sys.modules}])"
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "[]\n"
    assert all(verb in succeeds("--help") for verb in ("build", "run", "verify", "inspect", "bench", "demo"))


def test_a_layer_from_a_spec_through_npz(tmp_path):
    (tmp_path / "cross.toml").write_text(
        "hidden_size = 16\nheads = 2\ncontext_size = 6\nprobabilities = true"
    )
    done = command("build", "cross.toml", "-o", "out", "--tp", 2, cwd=tmp_path)
    assert done.returncode == 0 and re.fullmatch(r"note: .* random numbers \(seed 0\)\n", done.stderr)
    random = np.random.default_rng(0)
    start = {"context": random.normal(size=(2, 5, 6)), "context_lengths": [5, 2]}
    feed = {"x": random.normal(size=(2, 3, 16)), "lengths": [1, 3]}
    np.savez(tmp_path / "in.npz", **start, **feed)
    succeeds("run", "out", "--input", "in.npz", "--output", "result.npz", cwd=tmp_path)
    with gb.load(tmp_path / "out") as model:
        for key, expected in zip(("y", "probabilities"), model.start(**start).feed(**feed), strict=True):
            np.testing.assert_allclose(np.load(tmp_path / "result.npz")[key], expected, atol=1e-6)


def test_progress_is_shown_on_a_terminal(tmp_path):
    ours, theirs = pty.openpty()
    words = [*GRAPHBUILDER, "build", ROOT / "examples/mqa.toml", "-o", tmp_path]
    subprocess.run(
        words, stderr=theirs, stdout=subprocess.DEVNULL, check=True, env=os.environ | {"TERM": "xterm"}
    )
    assert b"Writing weights" in os.read(ours, 4096)


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("build missing.toml -o out", "does not exist"),
        ("build chatglm2 -o out --tp 33", "32 query heads"),
        ("build chatglm2 -o in.npz", "is a file"),
        ("build chatglm2", "Missing option"),
        ("run nowhere --prompt x", "does not exist"),
        ("run BUILD", "either --prompt"),
        ("run BUILD --prompt x", "no usable tokenizer"),
        ("run BUILD --input in.npz --output out.npz", "token id 500"),
        ("run BUILD --input long.npz --output out.npz", "cache is full"),
        ("run BUILD --input other.npz --output out.npz", "must have 'input_ids'"),
        ("run BUILD --input cut.npz --output out.npz", "truncated"),
        ("run BUILD --input in.npz --output in.npz", "would overwrite"),
        ("run BUILD --prompt x --device tpu", "not cpu, cuda"),
        ("run BUILD --prompt x --hosts a,b", "needs --launcher mpi"),
    ],
)
def test_refusals(built, tmp_path, words, message):
    np.savez(tmp_path / "in.npz", input_ids=[[500]])
    np.savez(tmp_path / "long.npz", input_ids=[[1] * 257])
    np.savez(tmp_path / "other.npz", ids=[[1]])
    (tmp_path / "cut.npz").write_bytes((tmp_path / "long.npz").read_bytes()[:100])
    before = set(tmp_path.iterdir())
    refuses(
        *(built("llama") if word == "BUILD" else word for word in words.split()), saying=message, cwd=tmp_path
    )
    assert set(tmp_path.iterdir()) == before


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_prompt_file_as_any_editor_saves_it(tmp_path, encoding):
    (tmp_path / "prompt.txt").write_text("Où?\nIci.\n", encoding=encoding, newline="\r\n")
    assert read_prompt(tmp_path / "prompt.txt") == "Où?\nIci."


@pytest.mark.slow
def test_inspect(built):
    folder = built("llama", tp=3, pp=2)
    last = json.loads(succeeds("inspect", folder, "--json"))["ranks"][5]
    assert (last["layers"], last["query_heads"], last["kv_heads"]) == ([2], [3, 4, 5], [1])
    assert last["cache_bytes_per_token"] == 2 * 16 * 4 and last["ops"]["graphbuilder.AllReduce"] == 2
    text = succeeds("inspect", folder)
    assert "past_key_values.[0-1].key" in text and "not folded: groups of fewer than 6" in text


@pytest.mark.slow
@pytest.mark.parametrize("source", ["decoder", "opensora"])
def test_bench(built, tmp_path, source):
    folder = built("llama") if source == "decoder" else gb.build(source, tmp_path)
    figures = json.loads(succeeds("bench", folder, "--json", "--prompt-tokens", 16, "--new-tokens", 2))
    assert list(figures["time_by_op"]) == (["prefill", "decode"] if source == "decoder" else ["prefill"])
    assert all(sum(shares.values()) == pytest.approx(1) for shares in figures["time_by_op"].values())
    assert (figures["bandwidth_share"] is None) == (source == "opensora")
    assert "time to first token" in succeeds(
        "bench", folder, "--prompt-tokens", 4, "--new-tokens", 1, "--repeats", 1
    )


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.attributes, self.text = set(), set(), ""
        self.feed(path.read_text())

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        self.attributes.update(name for name, _ in attributes)

    def handle_data(self, data):
        self.text += data


@pytest.mark.slow
def test_the_page_is_self_contained_and_names_stay_text(checkpoint, tmp_path):
    name = "<script>alert(1)<x onload=y>"
    folder = gb.build(checkpoint("llama")[0], tmp_path / name, tp=2, ring=2)
    with editing(folder / "rank0.onnx") as edit:
        edit.weight("layers.1.mlp.up_proj.weight")[:] *= 1.05
        edit.node("FusedMatMul", "layers.0.mlp").name = "layers.0.<img src=x>/MatMul"
    refuses("verify", folder, "--html", tmp_path / "verify.html", saying="layer 1, MLP", status=1)
    succeeds("inspect", folder, "--html", tmp_path / "inspect.html")
    verified, inspected = Page(tmp_path / "verify.html"), Page(tmp_path / "inspect.html")
    for page in (verified, inspected):
        assert all(text in page.text for text in (name, "<img src=x>", "all-reduce", "attention: ring"))
        assert not page.tags & {"script", "img", "link", "x"} and not page.attributes & {
            "src",
            "href",
            "onload",
        }
    assert "polyline" in verified.tags - inspected.tags and "layer 1, MLP" in verified.text


def test_the_page_of_a_passing_build_has_no_point_above_its_tolerance(built, tmp_path):
    assert (
        in_process("verify", built("qwen2", dtype="fp16"), "--html", tmp_path / "page.html").returncode == 0
    )
    page = (tmp_path / "page.html").read_text()
    (line,) = re.findall(r'y1="([\d.]+)"[^>]*stroke-dasharray', page)
    heights = re.findall(r'cy="([\d.]+)" r="2.5"', page)
    # An SVG's y grows downwards.
    assert heights and min(map(float, heights)) >= float(line)
    assert re.search(r'<td class="short">0\.\d+</td>', page) and "One layer across" in page


def test_a_block_is_not_called_one_layer(tmp_path):
    spec = gb.AttentionSpec(hidden_size=8, heads=2, causal=False)
    weights = {f"{i}.{name}_proj.weight": np.eye(8) for i in "ab" for name in "qkvo"}

    def forward(weights, x, *_):
        return gb.layers.Attention(spec, weights.scope("b"))(gb.layers.Attention(spec, weights.scope("a"))(x))

    in_process(
        "inspect", gb.build(gb.Block(forward, 8, weights), tmp_path / "out"), "--html", tmp_path / "page.html"
    )
    assert "The whole model across" in (tmp_path / "page.html").read_text()


def test_bench_without_the_resource_module(built, monkeypatch):
    monkeypatch.setitem(sys.modules, "resource", None)
    said = in_process("bench", built("llama"), "--prompt-tokens", 4, "--new-tokens", 1, "--repeats", 1).stdout
    assert "time to first token" in said and "peak host memory" not in said


def test_a_clone_needs_no_symlinks():
    assert [path for path in (ROOT / "graphbuilder").rglob("*") if path.is_symlink()] == []


EXAMPLES = [
    pytest.param(
        path, id=path.name, marks=[pytest.mark.download, pytest.mark.full] * ("SmolLM2" in path.read_text())
    )
    for path in sorted(ROOT.glob("examples/*.py"))
    # That one takes a packed folder, and tests/packing runs it.
    if path.name != "generate_in_genai.py"
]


@pytest.mark.parametrize("script", EXAMPLES)
@pytest.mark.slow
@pytest.mark.full
def test_example(script, tmp_path):
    assert "relative error" in subprocess.check_output([sys.executable, script], cwd=tmp_path, text=True)
