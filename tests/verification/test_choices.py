"""`verify` on models that choose their keys: no false alarm, and each planted fault placed."""

import json
import shutil
from dataclasses import replace

import pytest

import graphbuilder as gb
from graphbuilder import ops
from graphbuilder.layers import choice
from graphbuilder.verification.metrics import products
from tests.support import tiny
from tests.support.checkpoints import edit
from tests.support.parity import label, matrix
from tests.support.reports import assert_all_passed

pytestmark = pytest.mark.slow
BUILDS = [
    {},
    {"quantize": "int4", "tp": 2, "pp": 2},
    {"quantize": "int4", "ring": 2, "cache_dtype": "int8"},
    {"dtype": "fp16", "ulysses": 2},
]


def verified(source, folder, options):
    """With 5 keys, one near tie changes so much of a result that a quantized build would fail on quality."""
    source = shutil.copytree(source, folder / "source")
    config = json.loads((source / "config.json").read_text())
    budget = next(key for key in ("index_topk", "indexer_budget", "index_topk_blocks") if key in config)
    edit(source / "config.json", **{budget: config[budget] * (12 if "quantize" in options else 1)})
    return gb.verify(gb.build(source, folder / "out", **options), threads=1)


@pytest.mark.parametrize(("family", "options"), matrix(tiny.SPARSE, BUILDS, quick=1))
def test_no_false_alarm(checkpoint, tmp_path, family, options):
    assert_all_passed(report := verified(checkpoint(family)[0], tmp_path, options))
    assert report["choice"].status == "passed"


def test_a_lone_layer_with_seeded_weights(tmp_path):
    indexer = {"heads": 2, "head_dim": 8, "top_k": 3, "block": 4, "rotary": {}, "k_norm": {"kind": "layer"}}
    spec = gb.AttentionSpec(
        hidden_size=32, heads=4, gate=True, relative_bias={}, max_length=300, indexer=indexer
    )
    report = gb.verify(gb.build(spec, tmp_path), threads=1)
    assert report.ok and report["choice"].status == "passed"


def test_the_products_of_a_ranks_share_of_tokens_run_alone(built):
    error, _ = products.worst_product(built("deepseek_v32", quantize="int8", ring=2) / "rank0.onnx")
    assert 0 < error < products.TOLERANCE


def one_key_off(usual, *given, **options):
    chosen = usual(*given, **options)
    return ops.concat(
        [chosen[..., :-1], ops.where(chosen[..., -1:] > 50, chosen[..., -1:] - 1, chosen[..., -1:])]
    )


def one_key_fewer(usual, index, *given, **options):
    return usual(replace(index, top_k=index.top_k - 1), *given, **options)


def a_stale_cache(usual, index, keys, *given, **options):
    """The index keys of the last tokens have not arrived in a step of one token."""
    is_old = ops.arange(keys.shape[2]) < given[1][..., None, None] - 12
    return usual(index, ops.where(is_old.mT | (ops.size("seq") > 1), keys, 0), *given, **options)


def one_ranks_share(usual, index, keys, *given, **options):
    is_held = ((ops.arange(keys.shape[2]) + 1) // 2) % 2 < 1
    return usual(index, ops.where(is_held[:, None], keys, 0), *given, **options)


@pytest.mark.parametrize("fault", [one_key_off, one_key_fewer, a_stale_cache, one_ranks_share])
@pytest.mark.parametrize(
    "options", [{}, pytest.param({"ring": 2, "quantize": "int4"}, marks=pytest.mark.full)], ids=label
)
def test_a_wrong_choice_is_placed(checkpoint, tmp_path, monkeypatch, fault, options):
    usual = choice.best_keys

    def in_layer_1(index, *given, **more):
        return (
            fault(usual, index, *given, **more)
            if index.q.graph.facts.layer == 1
            else usual(index, *given, **more)
        )

    monkeypatch.setattr(choice, "best_keys", in_layer_1)
    report = verified(checkpoint("deepseek_v32")[0], tmp_path, options)
    assert not report.ok and report["choice"].status == "failed"
    assert "layer 1, choice of keys" in str(report.divergence)
