"""Quantized builds on our kernels: 16-bit attention and caches, on each kind of layer and each mesh."""

import copy
import shutil

import numpy as np
import onnx
import pytest
import torch

import graphbuilder as gb
from graphbuilder.folder.reading import read_manifest
from graphbuilder.kernels.swap import narrowing, preview_swap
from graphbuilder.kernels.swap.editing import DOMAIN, set_attributes
from graphbuilder.runtime.cache.batch import BatchCache
from tests.support import tiny
from tests.support.checkpoints import edit
from tests.support.mods import mask_mod
from tests.support.parity import label

LAYER = gb.AttentionSpec(hidden_size=64, heads=4, kv_heads=2, max_length=256, rotary={})


def held_types(model):
    return {tensor.dtype.name for kind in BatchCache(model._executor).kinds for tensor in kind.tensors}


def in_steps(model, row):
    state = model.start()
    return np.concatenate(
        [state.feed([part], all_positions=True)[0] for part in (row[:60], row[60:61], row[61:])]
    )


@pytest.mark.parametrize(
    ("family", "options"),
    [
        ("llama", {}),
        ("llama", {"mask_mod": mask_mod}),
        ("deepseek_v3", {}),
        *(
            pytest.param(*each, marks=pytest.mark.slow)
            for each in [
                ("gemma2", {"tp": 2}),
                ("bloom", {"pp": 2}),
                ("gpt_oss", {}),
                ("gemma4_text", {}),
                ("llama", {"cache": "growing"}),
            ]
        ),
    ],
    ids=lambda each: label(dict.fromkeys(each, "")) if isinstance(each, dict) else each,
)
def test_a_quantized_build_keeps_16_bits_of_cache_and_verifies(built, family, options):
    folder = built(family, quantize="int8", **options)
    with gb.load(folder, threads=1) as ours, gb.load(folder, threads=1, kernels="stock") as stock:
        assert (held_types(ours), held_types(stock)) == ({"int16"}, {"float32"})
        assert (
            BatchCache(ours._executor).kinds[0].slot_bytes
            < 0.7 * BatchCache(stock._executor).kinds[0].slot_bytes
        )
    report = gb.verify(folder, threads=1)
    assert report.ok and report["narrow attention"].error > 2e-6


def test_an_fp32_build_stays_exact(built):
    with gb.load(built("llama"), threads=1) as model:
        assert held_types(model) == {"float32"}


@pytest.mark.slow
@pytest.mark.parametrize("options", [{"ring": 2}, {"ulysses": 2}, {"patch": 2}], ids=label)
def test_ranks_that_share_tokens_are_narrow_too(tmp_path, options):
    report = gb.verify(
        gb.build(LAYER.replace(heads=16, kv_heads=2, head_dim=16), tmp_path, quantize="int8", **options)
    )
    assert report.ok and report["narrow attention"].error > 2e-6


def test_verify_catches_a_fault_in_narrow_attention(built, monkeypatch):
    def faulty(swap, narrow=narrowing.narrow_attention):
        narrow(swap)
        for node in swap.model.graph.all_nodes():
            if node.op_type == "GroupQueryAttention":
                set_attributes(node, scale=node.attributes.get_float("scale") * 1.02)

    monkeypatch.setattr(narrowing, "narrow_attention", faulty)
    assert gb.verify(built("llama", quantize="int4"), threads=1)["narrow attention"].status == "failed"


def test_values_past_the_range_of_fp16(tmp_path):
    folder = gb.build(LAYER.replace(qk_norm=True), tmp_path, quantize="int8")
    x = np.random.default_rng(0).standard_normal((1, 70, 64), np.float32) * 1e7
    ours, stock = (gb.load(folder, kernels=kernels).start() for kernels in ("native", "stock"))
    for part in (x[:, :69], x[:, 69:]):
        assert tiny.relative_error(ours.feed(part), stock.feed(part)) < 0.05


@pytest.mark.parametrize("options", [{}, {"mask_mod": mask_mod}], ids=["plain", "with a mod"])
def test_an_int8_cache_clips_nothing_that_its_sample_lacked(tmp_path, options):
    x = np.random.default_rng(0).standard_normal((1, 70, 64), np.float32) * 30
    spec = LAYER.replace(qk_norm=True)
    coded, exact = (
        gb.load(gb.build(spec, tmp_path / str(dtype), cache_dtype=dtype, **options)).start()
        for dtype in ("int8", None)
    )
    for part in (x[:, :69], x[:, 69:]):
        assert tiny.relative_error(coded.feed(part), exact.feed(part)) < 0.03


def test_no_stock_node_touches_the_heads_of_attention_with_mods(tmp_path):
    folder = gb.build(LAYER.replace(alibi=True, sinks=True), tmp_path, mask_mod=mask_mod)
    graph = preview_swap(onnx.load(folder / "model.onnx", load_external_data=False), folder).model.graph
    ours = [node for node in graph.all_nodes() if node.domain == DOMAIN]
    assert sorted({node.op_type for node in ours}) == ["Attention", "CacheWrite", "MatMul", "Rotary"]
    assert all(user.domain == DOMAIN for node in ours for user in node.successors())


@pytest.mark.parametrize("half", [torch.bfloat16, torch.float16], ids=str)
def test_the_default_build_keeps_16_bit_weights_in_16_bits(checkpoint, built, tmp_path, half):
    oracle = copy.deepcopy(checkpoint("llama")[1])
    frequencies = oracle.model.rotary_emb.inv_freq
    oracle.to(half).save_pretrained(tmp_path / "source")
    oracle.float().model.rotary_emb.inv_freq = frequencies
    folder, (row,) = gb.build(tmp_path / "source", tmp_path / "out"), tiny.rows(70)
    sizes = [read_manifest(each).main.ranks[0].weight_bytes for each in (folder, built("llama"))]
    assert sizes[0] < 0.6 * sizes[1] and gb.verify(folder).ok
    for kernels in ("native", "stock"):
        expected = oracle(torch.tensor([row])).logits[0].detach().numpy()
        assert tiny.relative_error(in_steps(gb.load(folder, kernels=kernels), row), expected) < 1e-4


def test_a_config_that_claims_16_bits_loses_no_digit(checkpoint, built, tmp_path):
    source = shutil.copytree(checkpoint("llama")[0], tmp_path / "source")
    edit(source / "config.json", dtype="bfloat16")
    folder, (row,) = gb.build(source, tmp_path / "out"), tiny.rows(70)
    assert np.array_equal(in_steps(gb.load(folder), row), in_steps(gb.load(built("llama")), row))
