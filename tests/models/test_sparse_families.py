"""The families that choose their keys, against transformers."""

import copy
import json
import shutil

import numpy as np
import pytest

import graphbuilder as gb
from tests.support import tiny
from tests.support.checkpoints import assert_same_logits, edit
from tests.support.parity import BUILDS, assert_matches, label, matrix


@pytest.mark.parametrize(("family", "options"), matrix(tiny.SPARSE, BUILDS[:1] + BUILDS[8:], quick=2))
def test_matches_transformers(checkpoint, built, family, options):
    assert_matches(built(family, **options), checkpoint(family)[1])


@pytest.mark.parametrize("family", tiny.SPARSE)
def test_choosing_changes_the_logits(checkpoint, family):
    kind, config = copy.deepcopy(tiny.SPARSE[family])
    budget = next(key for key in ("index_topk", "indexer_budget", "index_topk_blocks") if key in config)
    (row,), dense = tiny.rows(19), tiny.make_model(kind, **config | {budget: 60})
    assert tiny.relative_error(tiny.logits(dense, row), tiny.logits(checkpoint(family)[1], row)) > 0.05


@pytest.mark.slow
@pytest.mark.parametrize("options", [{"pp": 4}, {"pp": "1,3", "ring": 2}], ids=label)
def test_a_stage_may_begin_at_any_layer(checkpoint, built, options):
    assert_matches(built("glm_moe_dsa", **options), checkpoint("glm_moe_dsa")[1])


@pytest.mark.slow
@pytest.mark.parametrize(
    "schedule",
    [
        {"index_topk_pattern": "FSFS"},
        {"index_topk_pattern": ["full", "shared"] * 2},
        {"index_topk_freq": 2, "index_skip_topk_offset": 1, "index_topk_pattern": None},
    ],
    ids=str,
)
def test_each_spelling_of_which_layers_share(checkpoint, tmp_path, schedule):
    source = shutil.copytree(checkpoint("glm_moe_dsa")[0], tmp_path / "source")
    edit(source / "config.json", indexer_types=..., **schedule)
    assert_same_logits(source, checkpoint("glm_moe_dsa")[1])


@pytest.mark.slow
@pytest.mark.parametrize(("family", "usual"), [("deepseek_v32", False), ("glm_moe_dsa", True)])
def test_the_indexers_own_pairing_of_channels(checkpoint, tmp_path, family, usual):
    """transformers ignores the key, so its model is matched by one whose channels are in the other order."""
    import torch

    oracle = checkpoint(family)[1]
    halves = np.arange(8).reshape(4, 2).T.ravel()
    order, reordered = [*(halves if usual else halves.argsort()), *range(8, 16)], copy.deepcopy(oracle)
    with torch.no_grad():
        for name, weight in reordered.named_parameters():
            if ".indexer." in name and "weights_proj" not in name:
                weight.copy_(weight.unflatten(0, (-1, 16))[:, order].flatten(0, 1))
    reordered.save_pretrained(tmp_path / "source")
    edit(tmp_path / "source/config.json", indexer_rope_interleave=not usual)
    assert_same_logits(tmp_path / "source", oracle)


_PICTURES = {"hidden_size": 32, "intermediate_size": 32}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("wrapper", "vision"),
    [
        ("qwen4", _PICTURES | {"depth": 1, "num_heads": 2, "out_hidden_size": 72}),
        ("minimax_m3_vl", _PICTURES | {"num_hidden_layers": 1, "num_attention_heads": 2}),
    ],
    ids=["qwen4", "minimax"],
)
def test_the_text_model_of_a_wrapper(tmp_path, wrapper, vision):
    text = json.loads(json.dumps(tiny.SPARSE[f"{wrapper}_text"][1]))
    more = {"projector_hidden_size": 32} if "minimax" in wrapper else {}
    oracle = tiny.make_model(
        wrapper, "AutoModelForImageTextToText", text_config=text, vision_config=vision, **more
    )
    oracle.save_pretrained(tmp_path / "source")
    assert_same_logits(tmp_path / "source", oracle)


@pytest.mark.parametrize("options", [{"runtime": "genai"}, {"target": "webgpu"}], ids=label)
def test_a_runtime_that_cannot_choose_is_refused(checkpoint, tmp_path, options):
    with pytest.raises(gb.OptionError, match="keys"):
        gb.build(checkpoint("minimax_m3_vl_text")[0], tmp_path, **options)


def test_phi_3_past_its_switch_point_has_the_long_factors_throughout(checkpoint, tmp_path):
    (source, oracle), (row,) = checkpoint("phi3"), tiny.rows(tiny.LENGTH + 20)
    # Given so many tokens at once, transformers takes the long factors for all of them too.
    expected = tiny.logits(copy.deepcopy(oracle), row)
    with gb.load(gb.build(source, tmp_path, max_length=2 * tiny.LENGTH), threads=1) as model:
        state = model.start()
        logits = np.hstack([state.feed([part], all_positions=True) for part in (row[:9], row[9:])])
    assert tiny.relative_error(logits[0], expected) < 1e-4
    assert tiny.relative_error(tiny.logits(oracle, row[:9]), expected[:9]) > 0.01
