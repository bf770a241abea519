"""Image encoders against transformers, from pixels and from pictures."""

import json
import shutil

import numpy as np
import pytest
import torch
import transformers

import graphbuilder as gb
from tests.support import pictures, tiny
from tests.support.commands import in_process, refuses
from tests.support.parity import KERNELS, label

PICTURES = [pictures.picture(*size) for size in ((50, 31), (9, 70), (24, 24))]
MESHES = [{"tp": 2}, {"pp": 2}, {"ring": 2}, {"ulysses": 2}, {"patch": 2}, {"tp": 2, "ring": 3, "pp": 2}]
BUILDS = [*MESHES, {"target": "portable"}, {"target": "portable", "opset": 17}]


def expected(oracle, pixels):
    with torch.no_grad():
        outputs = oracle(pixel_values=torch.as_tensor(pixels))
    return {name: value.numpy() for name, value in outputs.items()}


def assert_same_outputs(model, oracle, pixels):
    ours, theirs = model.run({"pixel_values": pixels}), expected(oracle, pixels)
    assert theirs and theirs.keys() <= ours.keys()
    for name, value in theirs.items():
        assert tiny.relative_error(ours[name], value) < 1e-4, name


@pytest.mark.parametrize(
    ("name", "options"),
    [
        *((name, {}) for name in pictures.ENCODERS),
        *(
            pytest.param(name, options, id=f"{name}-{label(options)}", marks=pytest.mark.slow)
            for name in ("vit-classifier", "dinov2", "clip", "siglip")
            for options in BUILDS
        ),
    ],
)
def test_outputs(checkpoint, built, name, options):
    random = np.random.default_rng(0)
    # DINOv2's table is resized, both down and up.
    sizes = [(24, 24), *([(13, 41), (4, 4)] if "dinov2" in name else [])]
    for kernels in KERNELS:
        with gb.load(built(name, **options), threads=1, kernels=kernels) as model:
            for size in sizes:
                assert_same_outputs(
                    model, checkpoint(name)[1], random.standard_normal((2, 3, *size), np.float32)
                )


@pytest.mark.parametrize("name", pictures.ENCODERS)
def test_pictures_are_embedded_or_classified(checkpoint, built, name):
    theirs = expected(
        checkpoint(name)[1], pictures.processor(name)(PICTURES, return_tensors="pt").pixel_values
    )
    with gb.load(built(name), threads=1) as model:
        if "logits" not in theirs:
            assert tiny.relative_error(model.embed(PICTURES), theirs["pooler_output"]) < 1e-4
            return
        for ours, logits in zip(model.classify(PICTURES), theirs["logits"], strict=True):
            shares = dict(zip(("cat", "dog", "fox"), torch.tensor(logits).softmax(0).tolist(), strict=True))
            assert ours == pytest.approx(shares, abs=1e-4) and list(ours) == sorted(ours, key=ours.get)[::-1]


@pytest.mark.parametrize("kind", ["clip", "siglip"])
def test_a_model_that_also_embeds_text_gives_its_tower(tmp_path, kind):
    text = {"vocab_size": 9, "hidden_size": 48, "num_attention_heads": 2, "num_hidden_layers": 1}
    oracle = tiny.make_model(kind, "AutoModel", text_config=text, vision_config=pictures.ENCODERS[kind][2])
    for part in (oracle, processor := pictures.processor(kind)):
        part.save_pretrained(tmp_path / "source")
    with gb.load(gb.build(tmp_path / "source", tmp_path / "out"), threads=1) as model, torch.no_grad():
        theirs = oracle.get_image_features(**processor(PICTURES, return_tensors="pt")).pooler_output
        assert tiny.relative_error(model.embed(PICTURES), theirs.numpy()) < 1e-4


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("dinov2", {}),
        ("siglip", {"quantize": "int8", "tp": 2}),
        *(
            pytest.param(name, options, id=f"{name}-{label(options)}", marks=pytest.mark.slow)
            for name in ("vit", "dinov2-classifier", "clip")
            for options in ({"quantize": "int4"}, {"ring": 2}, {"dtype": "fp16", "target": "portable"})
        ),
    ],
)
@pytest.mark.slow
def test_verify_and_pack(built, tmp_path, name, options):
    report = gb.verify(folder := built(name, **options))
    assert {check.status for check in report.checks} == {"passed"}
    assert {"outputs", "preprocessing", "weights"} <= {check.name for check in report.checks}
    if "target" not in options:
        assert in_process("pack", folder, "-o", tmp_path / "packed").returncode == 0
        assert gb.verify(tmp_path / "packed", trust_library=True).ok


def test_the_command_line(checkpoint, built, tmp_path):
    PICTURES[0].save(path := tmp_path / "a photo.png")
    for name, call in (
        ("clip", lambda model: model.embed([path])[0]),
        ("vit-classifier", lambda model: model.classify([path])[0]),
    ):
        done = in_process("run", built(name), "--image", path, "--image", path)
        with gb.load(built(name), threads=1) as model:
            assert (
                list(map(json.loads, done.stdout.splitlines())) == [pytest.approx(call(model), abs=1e-5)] * 2
            )
    assert in_process("plan", checkpoint("dinov2")[0], "--tp", 2).returncode == 0
    assert in_process("inspect", built("dinov2")).returncode == 0
    refuses("run", built("clip"), "--prompt", "a cat", saying="takes --image")
    refuses("run", built("clip"), "--image", tmp_path / "none.png", saying="cannot read the image")
    refuses("build", checkpoint("clip")[0], "-o", tmp_path / "out", "--max-length", 9, saying="no flag about")


def test_without_a_processor_it_takes_only_pixels(checkpoint, tmp_path):
    source = shutil.copytree(checkpoint("vit")[0], tmp_path / "source")
    (source / transformers.utils.IMAGE_PROCESSOR_NAME).unlink()
    with gb.load(gb.build(source, tmp_path / "out"), threads=1) as model:
        assert_same_outputs(model, checkpoint("vit")[1], np.ones((1, 3, 24, 24), np.float32))
        with pytest.raises(gb.Error, match=r"no preprocessor_config\.json"):
            model.embed(PICTURES)
