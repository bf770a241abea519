"""What builds for WebGPU hold, and that they are right on the CPU too. tests/webgpu runs them on WebGPU."""

from collections import Counter

import pytest

import graphbuilder as gb
from graphbuilder import ops
from graphbuilder.folder.protos import read_model
from graphbuilder.folder.reading import read_manifest
from graphbuilder.runtime.engine.runner import ModelRunner
from tests.support.commands import in_process
from tests.support.parity import assert_matches, matrix
from tests.support.reports import assert_all_passed

BUILDS = [{}, {"cache": "growing"}, {"tp": 2, "ring": 2}]


def squared_distance(score, head, query, key):
    return score - ops.cast((query - key) * (query - key), "float32") / 100


@pytest.mark.parametrize(("family", "options"), matrix(["llama", "gemma2", "gpt_oss"], BUILDS, quick=1))
def test_it_matches_transformers_on_the_cpu(built, checkpoint, family, options):
    assert_matches(built(family, target="webgpu", **options), checkpoint(family)[1])


def test_int4_verifies_on_the_cpu(built):
    assert_all_passed(gb.verify(built("llama-tied", target="webgpu", quantize="int4"), threads=1))


def test_int4_with_fp16_casts_nothing_in_its_layers(built):
    folder = built("llama3", runtime="transformers.js", quantize="int4", dtype="fp16")
    nodes = read_model(folder / "onnx" / "model_q4f16.onnx").graph.node
    in_layers = Counter(node.op_type for node in nodes if "layers." in node.name)
    assert in_layers["MatMulNBits"] and not in_layers["Cast"]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"dtype": "bf16"}, "no bf16 kernels for WebGPU"),
        ({"cache_dtype": "int8"}, "static cache on the CPU"),
        ({"score_mod": squared_distance, "max_length": 100_000}, "lower --max-length"),
        ({"mask_mod": lambda head, query, key: key * 2654435761 % 7 < 5}, r"can pass 2\*\*31"),
    ],
)
def test_what_the_provider_lacks_is_refused(checkpoint, tmp_path, options, message):
    with pytest.raises(gb.Error, match=message):
        gb.build(checkpoint("llama")[0], tmp_path, target="webgpu", **options)


def test_transformers_js_gets_no_graph_that_webgpu_would_overflow(built):
    options = {"runtime": "transformers.js", "score_mod": squared_distance}
    assert read_manifest(built("llama", max_length=1000, **options)).options.target == "webgpu"
    with pytest.raises(gb.GraphError, match="lower --max-length, or use --target cpu"):
        built("llama", max_length=100_000, **options)


@pytest.mark.parametrize(("target", "providers"), [("cpu", "CPU"), ("webgpu", "WebGPU, WebAssembly and CPU")])
def test_build_names_the_providers(checkpoint, tmp_path, target, providers):
    said = in_process("build", checkpoint("llama")[0], "-o", tmp_path, "--target", target).stdout
    assert f"Right on the providers: {providers}\n" in said


def test_a_pick_outside_the_vocabulary_is_an_error(built, monkeypatch):
    run = ModelRunner.run_tokens
    monkeypatch.setattr(ModelRunner, "run_tokens", lambda *given: run(*given) + (1 << 40))
    with gb.load(built("llama", target="webgpu")) as model, pytest.raises(gb.Error, match="NaN or infinity"):
        model.generate_tokens([[1, 2]], max_new_tokens=1)
