"""A fault that is planted anywhere between a picture and its tokens fails `verify`."""

import json
import shutil

import numpy as np
import pytest

import graphbuilder as gb
from graphbuilder.runtime.inputs import images
from graphbuilder.runtime.tasks.vision_language import ImageSequence
from tests.support.tampering import editing


def failed(folder):
    return {check.name for check in gb.verify(folder).checks if check.status == "failed"}


@pytest.fixture
def copy_of(built, tmp_path):
    return lambda name, **options: shutil.copytree(built(name, **options), tmp_path / "out")


@pytest.mark.parametrize("options", [{}, pytest.param({"quantize": "int8"}, marks=pytest.mark.slow)])
@pytest.mark.parametrize("op", ["Gelu", "Transpose"], ids=["tower", "projector"])
def test_a_fault_in_the_towers_graph(copy_of, op, options):
    with editing((folder := copy_of("idefics3", **options)) / "vision/model.onnx") as editor:
        if op == "Transpose":
            editor.set(editor.nodes(op)[-1], perm=[0, 3, 1, 2, 4])
        else:
            editor.reroute(editor.nodes(op)[1], 0, "Mul", np.float32(1.2))
    assert {"vision outputs", "vision wiring"} & failed(folder)


def test_a_setting_that_is_not_the_sources(copy_of):
    manifest = json.loads((path := (folder := copy_of("llava")) / "manifest.json").read_text())
    manifest["signature"]["images"]["preprocessing"]["resample"] = 2
    path.write_text(json.dumps(manifest))
    assert failed(folder) == {"preprocessing"}


@pytest.mark.parametrize("fault", [lambda rows: rows[::-1], lambda rows: [row[::-1] for row in rows]])
@pytest.mark.slow
def test_tiles_in_the_wrong_order(built, monkeypatch, fault):
    split = images._split
    monkeypatch.setattr(images, "_split", lambda *given: [*fault((rows := split(*given))[:-1]), rows[-1]])
    assert failed(built("idefics3")) == {"preprocessing"}


def late(sequence):
    sequence._ids = np.roll(sequence._ids, 1)


def one_way(sequence):
    sequence.lookahead[:] = 0


def transposed(sequence):
    sequence.rotary_offsets = sequence.rotary_offsets[:, [0, 2, 1]]


def forgotten(sequence):
    sequence.rotary_offsets[-1] = 0


@pytest.mark.parametrize(
    ("name", "fault"),
    [
        ("llava", late),
        *(
            pytest.param(*case, marks=pytest.mark.slow)
            for case in (("gemma3", one_way), ("qwen3_5", transposed), ("qwen3_5", forgotten))
        ),
    ],
)
def test_image_tokens_in_the_wrong_place(built, monkeypatch, name, fault):
    start = ImageSequence.__init__
    monkeypatch.setattr(ImageSequence, "__init__", lambda own, *given: start(own, *given) or fault(own))
    assert failed(built(name)) == {"image tokens"}
