"""A rank costs the same however many others there are."""

from collections import Counter

import onnx
import pytest

import graphbuilder as gb
from graphbuilder.util.cores import fair_share
from tests.support import tiny
from tests.support.parity import assert_matches, label
from tests.support.tampering import editing


@pytest.mark.parametrize(("scheme", "many"), [("ring", 16), ("ulysses", 6), ("patch", 16)])
@pytest.mark.slow
def test_a_ranks_graph_does_not_grow_with_its_group(built, checkpoint, scheme, many):
    small, large = (
        len(onnx.load(built("llama", **{scheme: ranks}) / "rank2.onnx", load_external_data=False).graph.node)
        for ranks in (3, many)
    )
    assert large <= small + 5
    assert_matches(built("llama", **{scheme: many}), checkpoint("llama")[1])


@pytest.mark.slow
@pytest.mark.parametrize("quantize", [None, "int4"])
@pytest.mark.parametrize("mesh", [{"ring": 4}, {"patch": 4}, {"ulysses": 4}, {"ring": 2, "tp": 2}], ids=label)
def test_ranks_that_share_a_file_load_each_matrix_once(built, mesh, quantize, monkeypatch):
    from graphbuilder.runtime.execution import sharing

    loads, open_session = Counter(), sharing.open_session

    def counting(model, *arguments):
        matrices = [t for t in model.graph.initializer if "_proj" in t.name and len(t.dims) > 1]
        loads.update((t.name, t.external_data[0].value) for t in matrices)
        return open_session(model, *arguments)

    monkeypatch.setattr(sharing, "open_session", counting)
    gb.load(built("llama", quantize=quantize, **mesh)).close()
    assert set(loads.values()) == {1}


def test_ranks_whose_graphs_differ_share_no_session(built, checkpoint, tmp_path):
    gb.build(checkpoint("llama")[0], tmp_path, ring=2)
    with editing(tmp_path / "rank1.onnx") as edit:
        edit.set(edit.nodes("FusedMatMul", "layers.1.self_attn/")[-1], alpha=0.5)
    (row,) = tiny.rows(9)
    with gb.load(tmp_path) as model:
        logits = model.start().feed([row], all_positions=True)[0]
    assert tiny.relative_error(logits, tiny.logits(checkpoint("llama")[1], row)) > 1e-3


@pytest.mark.parametrize(
    ("everyones", "share"),
    [
        ([range(8)] * 2, 4),
        ([range(4), range(4, 8)], 4),
        ([range(6)] * 3 + [range(6, 12)], 2),
        ([range(2)] * 3, 1),
    ],
    ids=["unbound", "bound", "bound to sockets", "more ranks than cores"],
)
def test_cores_are_divided_once(everyones, share):
    assert fair_share(set(everyones[0]), list(map(set, everyones))) == share
