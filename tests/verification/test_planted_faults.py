"""Faults planted in the emitted files, with checksums brought up to date, must be found and placed."""

import numpy as np
import pytest

import graphbuilder as gb
from tests.support import tiny
from tests.support.tampering import Editor, editing

ATTENTION, MLP = "layers.1.self_attn", "layers.1.mlp"
FAULTS = {}


def fault(layer, step, *, rank=None, caught_by=None, family="llama", files="*.onnx", **options):
    """Registers a function that spoils each of `files`, and where `verify` must place the fault."""

    def register(plant):
        FAULTS[plant.__name__] = (plant, family, options, files, (layer, step), rank, caught_by)

    return register


@fault(1, "rotary")
def wrong_theta(edit):
    angles = np.outer(np.arange(320), 10000.0 ** -(np.arange(8) / 8)).astype(np.float32)
    edit.node("GroupQueryAttention", ATTENTION).input[7:9] = map(
        edit.constant, (np.cos(angles), np.sin(angles))
    )


@fault(1, "rotary")
def other_rotary_pairing(edit):
    edit.set(edit.node("GroupQueryAttention", ATTENTION), rotary_interleaved=1)


@fault(1, "attention", target="portable")
def tiled_kv_heads(edit):
    for operand in (1, 2):
        edit.reroute(edit.node("Attention", ATTENTION), operand, "Tile", [1, 3, 1, 1])
        del edit.graph.value_info[-1]


@fault(2, "attention")
def missing_scale(edit):
    edit.set(edit.node("GroupQueryAttention", "layers.2"), scale=1.0)


@fault(1, "attention", target="portable", caught_by="causality")
def mask_off_by_one(edit):
    attention = edit.node("Attention", ATTENTION)
    edit.reroute(attention, 3, "Pad", [0, 0, 0, 1, 0, 0, 0, -1])


@fault(1, "attention", family="mistral")
def window_off_by_one(edit):
    edit.set(edit.node("GroupQueryAttention", ATTENTION), local_window_size=6)


@fault(1, "cache", target="portable")
def cache_index_off_by_one(edit):
    for node in edit.nodes("TensorScatter", ATTENTION):
        edit.reroute(node, 2, "Add", 1)


@fault(1, "MLP", tp=2)
def dropped_all_reduce(edit):
    node = edit.node("AllReduce", MLP)
    node.op_type, node.domain = "Identity", ""
    node.ClearField("attribute")


@fault(1, "output projection", tp=2)
def bias_added_on_every_rank(edit):
    bias = edit.weight(f"{ATTENTION}.o_proj.bias")
    edit.reroute(edit.node("AllReduce", ATTENTION), 0, "Add", bias.copy())
    bias[:] = 0


@fault(1, "projection", tp=2, files="rank0.onnx")
def two_ranks_weights_swapped(edit):
    mine, theirs = (
        e.weight(f"{ATTENTION}.q_proj.weight") for e in (edit, Editor(edit.path.with_name("rank1.onnx")))
    )
    mine[:], theirs[:] = theirs.copy(), mine.copy()


@fault(2, "MLP")
def one_matrix_five_percent_off(edit):
    edit.weight("layers.2.mlp.up_proj.weight")[:] *= 1.05


@fault(1, "MLP", caught_by="finite")
def a_nan(edit):
    edit.weight(f"{MLP}.down_proj.weight")[3, 5] = np.nan


@fault(2, "projection", rank=3, tp=2, pp=2, files="rank3.onnx")
def one_rank_of_four(edit):
    edit.weight("layers.2.self_attn.q_proj.weight")[:] *= 1.05


@fault(0, "rotary", caught_by="far positions")
def rotary_table_wrong_only_far_out(edit):
    edit.weight(".sin")[tiny.LENGTH - 20 :] = 0


@fault(0, "rotary", caught_by="last slot")
def rotary_table_wrong_only_in_the_last_slot(edit):
    edit.weight(".sin")[tiny.LENGTH - 1] = 0


@fault(1, "attention", family="gpt_bigcode", caught_by="decode")
def scale_missing_only_in_folded_decode(edit):
    edit.set(edit.nodes("FusedMatMul", f"{ATTENTION}/")[-1], alpha=1.0)


@fault(None, "head")
def one_row_of_the_head(edit):
    edit.weight("lm_head.weight")[7] *= -1


@fault(None, "embedding", family="gpt2")
def positions_off_by_one(edit):
    table = edit.weight("embed_positions")
    table[:] = np.roll(table, 1, axis=0)


@fault(1, "MLP", quantize="int4")
def nibbles_packed_in_the_wrong_order(edit):
    codes = edit.weight(f"{MLP}.down_proj.weight.codes")
    codes[:] = (codes >> 4) | (codes << 4)


@fault(1, "MLP", quantize="int8", caught_by="layers")
def one_quantized_matrix_five_percent_off(edit):
    edit.weight(f"{MLP}.down_proj.weight.scales")[:] *= 1.05


@fault(1, "attention", rank=1, ring=2, files="rank1.onnx")
def ring_rank_with_the_wrong_scale(edit):
    edit.set(edit.nodes("FusedMatMul", f"{ATTENTION}/")[-1], alpha=0.5)


@pytest.mark.parametrize("name", FAULTS)
def test_is_caught_and_placed(checkpoint, tmp_path, name):
    plant, family, options, files, place, rank, caught_by = FAULTS[name]
    gb.build(checkpoint(family)[0], tmp_path, **options)
    for path in sorted(tmp_path.glob(files)):
        with editing(path) as edit:
            plant(edit)
    report = gb.verify(tmp_path)
    assert [report[check].status for check in ("files", "onnx")] == ["passed", "passed"], report["onnx"]
    assert not report.ok
    assert (report.divergence.layer, report.divergence.step) == place
    assert rank in (None, report.divergence.rank)
    assert caught_by is None or report[caught_by].status == "failed"


def test_padding_that_leaks_is_caught_only_by_the_ragged_batch(tmp_path):
    gb.build(gb.AttentionSpec(hidden_size=24, heads=2, causal=False), tmp_path, target="portable")
    with editing(tmp_path / "model.onnx") as edit:
        del edit.node("Attention").input[3:]
    assert [check.name for check in gb.verify(tmp_path).checks if check.status == "failed"] == ["batching"]


@pytest.mark.parametrize("change", ["dropped", "regrouped", "reshaped"])
def test_ranks_that_disagree_are_found_without_running(checkpoint, tmp_path, change):
    gb.build(checkpoint("llama")[0], tmp_path, tp=3)
    with editing(tmp_path / "rank1.onnx") as edit:
        node = edit.node("AllReduce", MLP)
        if change == "dropped":
            node.op_type, node.domain = "Identity", ""
            node.ClearField("attribute")
        elif change == "regrouped":
            edit.set(node, group=[0, 1])
        else:
            value = next(value for value in edit.graph.value_info if value.name == node.input[0])
            value.type.tensor_type.shape.dim[2].dim_value = 7
    report = gb.verify(tmp_path)
    assert report["collectives"].status == "failed" and MLP in report["collectives"].detail
    assert report["prefill"].status == "skipped"


def test_a_portable_graph_with_a_fused_op_breaks_its_promise(checkpoint, tmp_path):
    gb.build(checkpoint("llama")[0], tmp_path, target="portable")
    with editing(tmp_path / "model.onnx") as edit:
        node = edit.node("MatMul", MLP)
        node.op_type, node.domain = "FusedMatMul", "com.microsoft"
        edit.model.opset_import.add(domain="com.microsoft", version=1)
    assert [check.name for check in gb.verify(tmp_path).checks if check.status == "failed"] == ["target"]
