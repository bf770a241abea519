"""Diffusion models from diffusers and a real vision transformer, as torch exports them, on every mesh."""

import json
import subprocess
import sys

import numpy as np
import pytest

import graphbuilder as gb
from graphbuilder.tools.commands.inspection import inspect
from tests.support import exports
from tests.support.commands import succeeds
from tests.support.parity import label
from tests.support.tiny import relative_error

pytestmark = pytest.mark.slow
SEQUENCE_MESHES = [{scheme: ranks} for scheme in ("patch", "ulysses", "ring") for ranks in (2, 3, 4)]
MESHES = [
    *SEQUENCE_MESHES,
    *({"tp": ranks} for ranks in (2, 3, 4)),
    {"ring": 2, "ulysses": 2},
    {"tp": 2, "ring": 2},
]
# None is the export's, few divide by the ranks, and some are fewer than them.
SIZES = {
    "wan": [{"batch": 1, "frames": 1, "height": 10, "width": 14, "text": 3}, {"batch": 3, "frames": 2}],
    "flux": [{"batch": 1, "tokens": 37, "text": 2}, {"batch": 3, "tokens": 300, "text": 13}],
    "sdxl": [{"batch": 1, "height": 10, "width": 6, "text": 5}, {"batch": 3, "height": 4, "width": 20}],
    "vit": [{"batch": 1}],
}
REAL_VIT = "google/vit-base-patch16-224"


@pytest.fixture(scope="module")
def exported(made_once):
    """exported(name) is a file, and some inputs with what torch itself gives for them."""

    def export(name, pretrained=None, **options):
        def make(folder):
            import torch

            model = exports.vit(pretrained=pretrained) if pretrained else getattr(exports, name)()
            model.save(folder / "model.onnx", **options)
            for index, sizes in enumerate(SIZES[name] if options.get("free", True) else [{}]):
                inputs = model.inputs(**sizes)
                with torch.no_grad():
                    out = model.module(*map(torch.from_numpy, inputs.values())).numpy()
                np.savez(folder / f"in{index}.npz", **inputs)
                np.save(folder / f"in{index}.npy", out)

        return made_once(("export", name, pretrained, options), make) / "model.onnx"

    return export


def assert_matches(path, folder, kernels="native"):
    with gb.load(folder, threads=1, kernels=kernels) as model:
        for file in sorted(path.parent.glob("in*.npz")):
            inputs = dict(np.load(file))
            actual = model.run(inputs)["out"]
            assert relative_error(actual, exports.in_plain_session(path, inputs)["out"]) < 1e-4
            assert relative_error(actual, np.load(file.with_suffix(".npy"))) < 1e-4


def partition_of(folder):
    return json.loads((folder / "manifest.json").read_text())["partition"]


@pytest.mark.parametrize("mesh", MESHES, ids=label)
@pytest.mark.parametrize("name", ["wan", "flux", "sdxl", pytest.param("vit", marks=pytest.mark.download)])
@pytest.mark.full
def test_every_mesh_matches_the_original(exported, tmp_path, name, mesh):
    path = exported(name, REAL_VIT if name == "vit" else None)
    assert_matches(path, gb.build(path, tmp_path, **mesh), "stock" if 3 in mesh.values() else "native")
    if mesh.keys() != {"tp"}:
        assert partition_of(tmp_path)["split_by_token"] >= 0.9 and len(partition_of(tmp_path)["gathers"]) == 1
    elif name != "sdxl":
        assert partition_of(tmp_path)["split_by_tensor"] >= 0.9


@pytest.mark.parametrize(
    ("name", "pretrained", "mesh"),
    [
        ("wan", None, {"ulysses": 2}),
        ("flux", None, {"ring": 2, "tp": 2}),
        ("sdxl", None, {"patch": 3}),
        pytest.param("vit", REAL_VIT, {"ring": 2}, marks=pytest.mark.download),
    ],
)
@pytest.mark.full
def test_under_mpi(exported, tmp_path, name, pretrained, mesh):
    path = exported(name, pretrained)
    folder, flags = gb.build(path, tmp_path / "out", **mesh), ("--launcher", "mpi", "--threads", 1)
    succeeds("run", folder, "--input", path.with_name("in0.npz"), "--output", tmp_path / "y.npz", *flags)
    assert relative_error(np.load(tmp_path / "y.npz")["out"], np.load(path.with_name("in0.npy"))) < 1e-4
    if name == "sdxl":
        assert "against the original file" in succeeds("verify", folder, *flags)


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("vit", {"opset_version": None}),
        ("flux", {"opset_version": 18, "free": False}),
        ("sdxl", {"dynamo": False}),
        ("vit", {"dynamo": False}),
    ],
    ids=str,
)
@pytest.mark.full
def test_older_exports_are_split_as_well(exported, tmp_path, name, options):
    path = exported(name, **options)
    assert_matches(path, folder := gb.build(path, tmp_path, tp=2, ulysses=2))
    assert len(inspect(folder)["ranks"][0]["lowerings"]) == {"vit": 2, "flux": 2, "sdxl": 8}[name]
    assert partition_of(folder)["split_by_token"] >= 0.9
    assert partition_of(folder)["split_by_tensor"] >= {"vit": 0.8, "flux": 0.9, "sdxl": 0.4}[name]


@pytest.mark.parametrize(
    "options", [{"quantize": "int8", "ring": 2}, {"quantize": "int4", "tp": 3}], ids=label
)
@pytest.mark.full
def test_quantized(exported, tmp_path, options):
    plain, folder = exported("flux"), gb.build(exported("flux"), tmp_path, **options)
    report = gb.verify(folder)
    assert report.ok and {check.status for check in report.checks} == {"passed"} and report["weights"], report
    assert inspect(folder)["ranks"][0]["weight_bytes"] < 0.4 * inspect(plain)["ranks"][0]["weight_bytes"]


@pytest.mark.full
def test_a_diffusers_folder_is_told_how_to_export(tmp_path):
    exports.stable_diffusion_pipeline().save_pretrained(source := tmp_path / "it's a pipeline")
    with pytest.raises(gb.SourceError, match="is from diffusers") as part:
        gb.build(source / "unet", tmp_path / "out")
    with pytest.raises(gb.SourceError, match="is from diffusers") as whole:
        gb.build(source, tmp_path / "out")
    snippet = str(whole.value).partition("\n\n")[2]
    assert str(part.value).endswith(snippet)
    subprocess.run([sys.executable, "-c", snippet], cwd=tmp_path, check=True, capture_output=True)
    assert gb.verify(gb.build(tmp_path / "denoiser.onnx", tmp_path / "out", patch=2)).ok


@pytest.mark.download
@pytest.mark.parametrize("file", ["model.onnx", "model_quantized.onnx"])
@pytest.mark.full
def test_a_published_export_of_opset_11(tmp_path, file):
    from huggingface_hub import hf_hub_download

    folder = gb.build(hf_hub_download("Xenova/all-MiniLM-L6-v2", f"onnx/{file}"), tmp_path, ulysses=2, tp=2)
    assert gb.verify(folder).ok
    if file == "model.onnx":
        assert partition_of(folder)["split_by_token"] == partition_of(folder)["split_by_tensor"] == 1
