"""`--runtime`: what it writes and refuses. tests/runtimes opens the results in the real runtimes."""

import json
import shutil

import onnx
import pytest

import graphbuilder as gb
from tests.support import tiny
from tests.support.commands import succeeds
from tests.support.files import download, load_tokenizer
from tests.support.parity import feed_in_steps, label
from tests.support.reports import assert_all_passed
from tests.support.tokenizer_files import write_llama, write_merges

EXPORTS = [
    {"runtime": "onnxruntime-1.22"},
    {"runtime": "onnxruntime-1.22", "cache": "static"},
    {"runtime": "onnxruntime-1.22", "target": "portable", "cache": "static"},
    {"runtime": "genai"},
    {"runtime": "transformers.js"},
    {"runtime": "openvino"},
]


@pytest.mark.slow
@pytest.mark.parametrize("options", EXPORTS, ids=label)
@pytest.mark.parametrize("family", ["qwen2", "glm", "gpt_bigcode"])
def test_our_runtime_and_verify_take_every_export(built, checkpoint, family, options):
    rows = tiny.rows(19, 16, 5)
    with gb.load(built(family, **options), threads=1) as model:
        for row, logits in zip(rows, feed_in_steps(model, rows), strict=True):
            assert tiny.relative_error(logits, tiny.logits(checkpoint(family)[1], row)) < 1e-4
    assert_all_passed(gb.verify(built(family, **options), threads=1))


@pytest.mark.parametrize("runtime", ["onnxruntime-1.22", "genai", "transformers.js", "openvino"])
@pytest.mark.slow
def test_quantized_exports_verify(built, runtime):
    assert_all_passed(gb.verify(built("llama-tied", runtime=runtime, quantize="int4"), threads=1))


@pytest.mark.parametrize(
    ("family", "options", "lowest", "ir_version"),
    [
        ("llama", {}, "1.32", 12),
        ("llama", {"target": "portable"}, "1.25", 12),
        ("llama", {"runtime": "onnxruntime-1.22.1"}, "1.22", 10),
        ("llama", {"runtime": "genai"}, "1.23", 11),
        ("mistral", {"runtime": "genai"}, "1.24", 12),
    ],
)
@pytest.mark.slow
def test_the_lowest_onnxruntime_follows_what_the_graph_uses(built, family, options, lowest, ir_version):
    folder = built(family, **options)
    assert json.loads(succeeds("inspect", folder, "--json"))["lowest_onnxruntime"] == lowest
    assert onnx.load(folder / "model.onnx", load_external_data=False).ir_version == ir_version


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"runtime": "onnxruntime-1.21"}, "oldest onnxruntime"),
        ({"runtime": "tensorrt"}, "not onnxruntime-X.Y or one of"),
        ({"runtime": "onnxruntime"}, "not onnxruntime-X.Y"),
        ({"runtime": "genai", "ring": 2}, "cannot run these"),
        ({"runtime": "genai", "cache": "static"}, "only --cache growing"),
        ({"runtime": "openvino", "target": "cuda"}, "only --target portable"),
        ({"runtime": "onnxruntime-1.26", "target": "cuda", "dtype": "bf16"}, "only --dtype fp32 or fp16"),
        ({"runtime": "transformers.js"}, "only language models"),
    ],
)
def test_what_a_runtime_cannot_do_is_refused(tmp_path, options, message):
    with pytest.raises(gb.Error, match=message):
        gb.build("opensora", tmp_path / "out", **options)
    assert not (tmp_path / "out").exists()


@pytest.mark.slow
def test_the_layout_for_transformers_js_comes_and_goes_whole(checkpoint, tmp_path):
    source, out = shutil.copytree(checkpoint("llama")[0], tmp_path / "source"), tmp_path / "out"
    write_merges(source)
    said = succeeds("build", source, "-o", out, "--runtime", "transformers.js", "--quantize", "int4")
    assert (
        "Opens in: transformers.js" in said and "pipeline(" in said and f"graphbuilder verify {out}" in said
    )
    assert gb.verify(out / "onnx/model_q4.onnx")["files"].status == "passed"
    assert load_tokenizer(out).encode_prompt("the <tool>", chat=True) == load_tokenizer(source).encode_prompt(
        "the <tool>", chat=True
    )
    gb.build(source, out, runtime="transformers.js", force=True)
    assert sorted(path.name for path in (out / "onnx").iterdir()) == ["model.onnx", "model.onnx_data"]
    gb.build(source, out, force=True)
    assert not (out / "onnx").exists() and not (out / "config.json").exists()
    write_llama(source)
    with pytest.raises(gb.Error, match=r"needs a tokenizer\.json"):
        gb.build(source, out, runtime="transformers.js", force=True)


def test_an_old_onnxruntime_is_not_called_damage(built, monkeypatch):
    monkeypatch.setattr("onnxruntime.__version__", "1.26.0")
    with pytest.raises(gb.Error, match=r"needs onnxruntime 1\.32, not 1\.26\.0"):
        gb.verify(built("llama"))


def test_a_library_that_breaks_is_not_blamed_on_the_build_or_the_hub(tmp_path, monkeypatch):
    write_merges(tmp_path)
    monkeypatch.delattr("tokenizers.Tokenizer")
    monkeypatch.setattr("huggingface_hub.hf_hub_download", lambda: None)
    with pytest.raises(AttributeError):
        load_tokenizer(tmp_path)
    with pytest.raises(TypeError):
        download("some/model")


def test_version():
    assert succeeds("--version") == f"graphbuilder {gb.__version__}\n"
