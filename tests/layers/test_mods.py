"""`score_mod` and `mask_mod`, against transformers with an explicit mask, and the spec's other variants."""

import json
import shutil
from functools import partial

import numpy as np
import pytest

import graphbuilder as gb
from graphbuilder import layers, ops
from graphbuilder.tools.commands.inspection import inspect
from tests.support import tiny
from tests.support.layer_cases import layer_error
from tests.support.mods import SLOPES, mask_mod, score_mod
from tests.support.parity import BUILDS, FEEDS, KERNELS, feed_in_steps, label, matrix
from tests.support.reports import assert_all_passed


def with_explicit_mask(oracle, row, window=10**6):
    import torch

    head, query, key = np.ogrid[:6, : len(row), : len(row)]
    bias = -np.array(SLOPES)[head] * np.log(np.maximum(query - key + 1, 1))
    visible = (key <= query) & (query - key < window) & ((key == query) | ((key + head) % 3 != 0))
    mask = torch.tensor(np.where(visible, bias, -np.inf), dtype=torch.float32)[None]
    with torch.no_grad():
        return oracle(torch.tensor([row]), attention_mask=mask).logits[0].numpy()


@pytest.mark.parametrize("options", [*BUILDS, {"runtime": "onnxruntime-1.22"}], ids=label)
@pytest.mark.parametrize("kernels", KERNELS)
@pytest.mark.slow
def test_on_every_target_cache_and_mesh(checkpoint, built, options, kernels):
    rows, folder = (
        tiny.rows(*np.sum(FEEDS, axis=0)),
        built("llama", score_mod=score_mod, mask_mod=mask_mod, **options),
    )
    with gb.load(folder, threads=1, kernels=kernels) as model:
        for row, logits in zip(rows, feed_in_steps(model, rows), strict=True):
            assert tiny.relative_error(logits, with_explicit_mask(checkpoint("llama")[1], row)) < 1e-4


@pytest.mark.parametrize("options", [{}, {"ring": 2}], ids=label)
@pytest.mark.parametrize("kernels", KERNELS)
def test_positions_stay_absolute_in_later_tiles_and_after_eviction(checkpoint, built, options, kernels):
    (row,), feeds = tiny.rows(250), [(100,), (140,), (9,), (1,)]
    folder = built("mistral", score_mod=score_mod, mask_mod=mask_mod, **options)
    with gb.load(folder, threads=1, kernels=kernels) as model:
        (logits,) = feed_in_steps(model, [row], feeds)
    assert tiny.relative_error(logits, with_explicit_mask(checkpoint("mistral")[1], row, window=5)) < 1e-4


@pytest.mark.parametrize(
    ("family", "options"),
    [
        ("gpt_oss", {"ring": 2, "tp": 2}),
        ("bloom", {"target": "cuda"}),
        ("deepseek_v3", {"cache_dtype": "int8"}),
        ("bert", {"quantize": "int4", "ulysses": 2}),
    ],
    ids=str,
)
@pytest.mark.slow
def test_verify_needs_no_help(built, family, options):
    mods = {
        "score_mod": lambda s, h, q, k: s + ops.cast((k - q) // 2 % 5 - h, "float32") * 0.3,
        "mask_mod": mask_mod,
    }
    assert_all_passed(gb.verify(built(family, **mods, **options), threads=1))


@pytest.mark.parametrize("dropped", ["score_mod", "mask_mod"])
def test_verify_fails_a_graph_that_differs_from_the_record(built, tmp_path, dropped):
    folder = shutil.copytree(built("llama", score_mod=score_mod, mask_mod=mask_mod), tmp_path / "out")
    manifest = json.loads((folder / "manifest.json").read_text())
    del manifest["mods"][dropped]
    (folder / "manifest.json").write_text(json.dumps(manifest))
    place = gb.verify(folder, threads=1).divergence
    assert (place.layer, place.step) == (0, "attention")


@pytest.mark.parametrize(
    ("fields", "options"),
    [
        ({}, {}),
        ({}, {"ring": 2}),
        ({"causal": False}, {"ring": 3}),
        ({"mask": True, "probabilities": True}, {"tp": 2}),
    ],
    ids=str,
)
def test_a_query_that_sees_nothing_gives_zeros(tmp_path, fields, options):
    spec = gb.AttentionSpec(hidden_size=16, heads=2, max_length=64, **fields)
    mods = {
        "mask_mod": lambda head, query, key: query != 3,
        "score_mod": lambda score, head, query, key: ops.where(query == 5, -np.inf, score),
    }
    with gb.load(folder := gb.build(spec, tmp_path, **mods, **options), threads=1) as model:
        result = model.start().feed(np.ones((1, 8, 16)))
    y = result[0] if spec.probabilities else result
    assert [bool(token.any()) for token in y[0]] == [index not in (3, 5) for index in range(8)]
    assert gb.verify(folder, threads=1).ok


def test_bare_ops_against_numpy():
    with gb.Graph("portable") as graph:
        q, k, v = (graph.input(name, "float32", [1, 2, 300, 8]) for name in "qkv")
        options = {
            "score_mod": lambda s, h, i, j: s * ops.cast(h, "float32"),
            "mask_mod": lambda h, i, j: j % 2 == 0,
        }
        graph.output(
            "y", ops.attention(q, k, v, scale=0.5, first_head=1, sinks=ops.constant([0.5, 2.0]), **options)
        )

    def reference(q, k, v):
        odds = np.exp(q @ k.swapaxes(2, 3) * 0.5 * np.array([1, 2])[:, None, None]) * (
            np.arange(300) % 2 == 0
        )
        return odds @ v / (odds.sum(-1, keepdims=True) + np.exp([0.5, 2.0])[:, None, None])

    assert gb.check_graph(graph, reference).ok


def test_a_layers_own_mods_and_the_builds_both_apply(checkpoint, tmp_path):
    (folder, oracle), (row,) = checkpoint("llama"), tiny.rows(20)
    attention = partial(layers.Attention, score_mod=score_mod, mask_mod=mask_mod)
    with gb.load(
        gb.build(folder, tmp_path, attention=attention, mask_mod=lambda h, q, k: q - k < 7)
    ) as model:
        logits = model.start().feed([row], all_positions=True)[0]
    assert tiny.relative_error(logits, with_explicit_mask(oracle, row, window=7)) < 1e-4


@pytest.mark.parametrize(
    ("source", "mods", "message"),
    [
        ({}, {"score_mod": lambda s, h, q, k: q - k}, "must return a float32 tensor"),
        ({}, {"mask_mod": lambda h, q, k: True}, "must return a bool tensor"),
        ({}, {"mask_mod": "causal"}, "must be a function"),
        ({}, {"score_mod": lambda s, h, q, k: s - ops.reduce_mean(s)}, "treat each score alone"),
        ({}, {"mask_mod": lambda h, q, k: q > k or h > 0}, "ops.where"),
        ({"context_size": 8}, {"mask_mod": mask_mod}, "this model has none"),
    ],
)
def test_mistakes(tmp_path, source, mods, message):
    with pytest.raises(gb.Error, match=message):
        gb.build(gb.AttentionSpec(hidden_size=16, heads=2, **source), tmp_path, **mods)


SPECS = {
    "alibi": {"alibi": True, "causal": False},
    "sinks": {"sinks": True, "kv_heads": 2, "window": 4},
    "wider values": {"v_head_dim": 20, "kv_heads": 3, "rotary": {}},
    "narrower cross values": {"v_head_dim": 4, "context_size": 14, "sinks": True},
    "norm over the width": {"qk_norm": True, "qk_norm_over": "width", "kv_heads": 2},
    "latent": {"latent": {"kv_rank": 10, "rotary_dim": 4}, "rotary": {}, "v_head_dim": 6, "qkv_bias": True},
}


@pytest.mark.parametrize(
    ("name", "options"),
    matrix(SPECS, [{}, {"tp": 2, "ulysses": 2, "ring": 2}, {"patch": 2, "tp": 5}], quick=1),
)
@pytest.mark.parametrize("kernels", KERNELS)
def test_the_specs_variants(tmp_path, name, options, kernels):
    spec = gb.AttentionSpec(**{"hidden_size": 20, "heads": 6, "head_dim": 8, "max_length": 64} | SPECS[name])
    with gb.load(gb.build(spec, tmp_path, **options), threads=1, kernels=kernels) as model:
        assert layer_error(model, spec, [[9, 4], [2, 3], [1, 1], [1, 1]]) < 2e-5


def test_sinks_use_the_fused_kernel_and_the_latent_is_cached_once(built):
    assert {each["chosen"] for each in inspect(built("gpt_oss"))["ranks"][0]["lowerings"]} == {"group_query"}
    assert inspect(built("deepseek_v3"))["ranks"][0]["cache_bytes_per_token"] == 2 * (24 + 8) * 4


@pytest.mark.parametrize("kernels", KERNELS)
def test_floor_divide_gives_numpys_mask(checkpoint, tmp_path, kernels, caplog):
    import torch

    source, oracle = checkpoint("llama")
    (row,), (query, key) = tiny.rows(30), np.ogrid[:30, :30]
    mask = torch.tensor(np.where((key <= query) & ((key - query) // 5 % 2 == 0), 0, -np.inf)).float()
    folder = gb.build(source, tmp_path, mask_mod=lambda h, q, k: ops.floor_divide(k - q, 5) % 2 == 0)
    with gb.load(folder, threads=1, kernels=kernels) as model, torch.no_grad():
        expected = oracle(torch.tensor([row]), attention_mask=mask[None, None]).logits.numpy()
        assert tiny.relative_error(model.start().feed([row], all_positions=True), expected) < 1e-4
    assert "//" not in caplog.text


@pytest.mark.parametrize("kernels", KERNELS)
@pytest.mark.parametrize(
    "mod",
    [
        lambda h, q, k: (k - q) // 5 > -2,
        lambda h, q, k: k // -5 + 2 > (q - 9) // 4 - 4,
        lambda h, q, k: -40 // (k + 1) < q - 9,
    ],
)
def test_a_division_in_a_mod_rounds_down(tmp_path, mod, kernels):
    x = np.random.default_rng(0).normal(size=(1, 20, 8))
    spec = gb.AttentionSpec(hidden_size=8, heads=2, causal=False)
    with gb.load(gb.build(spec.replace(mask="boolean"), tmp_path / "dense")) as dense:
        expected = dense.start().feed(x, mask=np.broadcast_to(mod(0, *np.ogrid[:20, :20]), (20, 20)))
    with gb.load(gb.build(spec, tmp_path / "mod", mask_mod=mod), kernels=kernels) as model:
        np.testing.assert_allclose(model.start().feed(x), expected, atol=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize("mesh", [{"ring": 3}, {"patch": 3}, {"ring": 2, "ulysses": 3}], ids=label)
@pytest.mark.parametrize("kernels", KERNELS)
def test_a_padded_query_stays_inside_a_table(built, mesh, kernels):
    def logits(**options):
        with gb.load(
            built("llama", max_length=100, score_mod=by_table, **options), threads=1, kernels=kernels
        ) as model:
            (state := model.start()).feed([[1] * 100, [2]])
            return state.feed([[], [3] * 99])

    assert tiny.relative_error(logits(**mesh), logits()) < 1e-4


def by_table(score, head, query, key):
    return score * ops.gather(ops.constant(np.linspace(0.5, 1.5, 100 + 64)), query)
