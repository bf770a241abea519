"""Edits checkpoints, and compares what is built from them."""

import json
import shutil

import torch

import graphbuilder as gb
from graphbuilder.folder.reading import read_manifest
from tests.support import tiny

(ROW,) = tiny.rows(14)


def edit(path, **changes):
    """`...` removes a key."""
    content = (json.loads(path.read_text()) if path.exists() else {}) | changes
    path.write_text(json.dumps({key: value for key, value in content.items() if value is not ...}))


def assert_same_logits(source, oracle, row=ROW, **options):
    folder = gb.build(source, source.with_name("out"), force=True, **options)
    # Our kernels round the activations that meet a checkpoint's own codes.
    kernels = "stock" if read_manifest(folder).main.storage else "auto"
    with gb.load(folder, threads=1, kernels=kernels) as model, torch.no_grad():
        expected = oracle(input_ids=torch.tensor([row])).logits[0].numpy()
        assert tiny.relative_error(model.start().feed([row], all_positions=True)[0], expected) < 1e-4
    return folder


def with_text_files(source, folder, **files):
    shutil.copytree(source, folder)
    (folder / "vocab.txt").write_text(
        "\n".join(["[PAD]", "[UNK]", "[CLS]", "[SEP]", *(f"w{i}" for i in range(4, 101))])
    )
    for name, content in files.items():
        (path := folder / f"{name}.json").parent.mkdir(exist_ok=True)
        path.write_text(json.dumps(content))
    return folder
