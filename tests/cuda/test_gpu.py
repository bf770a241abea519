"""Parity on a real GPU, from tiny generated checkpoints."""

import numpy as np
import pytest

import graphbuilder as gb
from graphbuilder.models.presets import PRESETS
from graphbuilder.runtime.backends import choose_device
from graphbuilder.verification.report import TOLERANCES
from tests.cuda.builds import MESHES, PRECISIONS
from tests.support import tiny
from tests.support.parity import FEEDS, feed_in_steps, label
from tests.support.reports import LAYERS, assert_all_passed

pytestmark = pytest.mark.gpu


@pytest.fixture(scope="module", autouse=True)
def gpu():
    try:
        choose_device("cuda")
    except gb.Error as error:
        pytest.skip(f"needs a GPU: {error}")


@pytest.mark.parametrize("options", [*PRECISIONS, {"cache": "growing"}], ids=label)
@pytest.mark.parametrize("family", tiny.FAMILIES)
def test_family_verifies(built, family, options):
    assert_all_passed(gb.verify(built(family, target="cuda", **options), device="cuda"), on_gpu=True)


@pytest.mark.parametrize("mesh", [{}, *MESHES], ids=label)
def test_mesh_matches_transformers(built, checkpoint, mesh):
    rows = tiny.rows(*np.sum(FEEDS, axis=0))
    with gb.load(built("qwen2", target="cuda", **mesh), device="cuda") as model:
        for row, logits in zip(rows, feed_in_steps(model, rows), strict=True):
            assert tiny.relative_error(logits, tiny.logits(checkpoint("qwen2")[1], row)) < TOLERANCES["fp16"]


@pytest.mark.parametrize("dtype", ["fp16", "bf16"])
@pytest.mark.parametrize("name", [*PRESETS, *LAYERS])
def test_layer_verifies(tmp_path, name, dtype):
    source = name if name in PRESETS else gb.AttentionSpec(**{"hidden_size": 48, "heads": 4, **LAYERS[name]})
    assert_all_passed(
        gb.verify(gb.build(source, tmp_path, target="cuda", dtype=dtype), device="cuda"), on_gpu=True
    )


def test_a_captured_graph_follows_the_lengths_and_the_caches_growth(built, checkpoint):
    with gb.load(built("llama", target="cuda"), device="cuda") as model:
        (tokens,) = model.generate_tokens([[1, 2, 3]], max_new_tokens=250)
    logits = tiny.logits(checkpoint("llama")[1], [1, 2, 3, *tokens])[2:-1]
    # Rounding may swap two close logits, so each token need only be among the likeliest.
    shortfall = logits.max(axis=1) - logits[np.arange(len(tokens)), tokens]
    assert shortfall.max() < TOLERANCES["fp16"] * np.abs(logits).max()
