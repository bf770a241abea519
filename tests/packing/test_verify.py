"""`verify --trust-library` runs its checks on the packed folder itself."""

import shutil

import numpy as np
import onnx
import pytest

import graphbuilder as gb
from graphbuilder.folder.protos import external_place
from tests.support.parity import label
from tests.support.tampering import refresh_checksums

pytestmark = pytest.mark.slow
BUILDS = [
    ("llama", {}),
    ("llama-tied", {"quantize": "int4"}),
    ("qwen2", {"quantize": "int8", "tp": 2}),
    ("gpt_oss", {"quantize": "int4", "pp": 2}),
    ("mistral", {"ring": 2}),
    ("glm_moe_dsa", {"pp": 2}),
    ("llama", {"runtime": "genai"}),
    ("whisper", {"runtime": "genai", "quantize": "int8"}),
    ("bert", {"quantize": "int8"}),
    ("llama", {"dtype": "fp16", "ring": 2, "pp": 2}),
]


@pytest.mark.parametrize(("family", "options"), BUILDS, ids=lambda x: label(x) if isinstance(x, dict) else x)
def test_a_sound_folder_passes_the_checks_that_its_build_does(built, packed, family, options):
    build = built(family, **options)
    report = gb.verify(packed(build), trust_library=True, threads=1)
    assert report.ok, [check for check in report.checks if check.status != "passed"]
    passed = {check.name.split()[-1] for check in report.checks if check.status == "passed"}
    assert passed >= {"files", "weights", "prefill"}


def tampered(source, tmp_path, change):
    folder = shutil.copytree(source, tmp_path / "copy")
    model = onnx.load(folder / "model.onnx", load_external_data=False)
    change(model.graph, folder)
    onnx.save(model, folder / "model.onnx")
    refresh_checksums(folder)
    return gb.verify(folder, trust_library=True, threads=1)


def test_a_wrong_packed_weight_is_named(built, packed, tmp_path):
    def change(graph, folder):
        tensor = next(
            t for t in graph.initializer if any("layers.1.mlp.down" in x.value for x in t.metadata_props)
        )
        name, offset, size = external_place(tensor)
        np.memmap(folder / name, np.uint8, "r+", offset, size)[300:400] ^= 0x88

    report = tampered(packed(built("llama-tied", quantize="int4")), tmp_path, change)
    assert report["weights"].status == "failed" and "layers.1.mlp.down" in report["weights"].detail


def test_a_wrong_window_in_one_of_our_nodes(built, packed, tmp_path):
    def change(graph, folder):
        node = [each for each in graph.node if each.op_type == "GroupQueryAttention"][1]
        next(each for each in node.attribute if each.name == "window").i = 100

    report = tampered(packed(built("llama")), tmp_path, change)
    assert not report.ok and report.divergence.layer == 1
