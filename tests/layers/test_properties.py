"""Seeded property tests: any layer, on any mesh, fed in any steps, agrees with the reference."""

import tempfile

import numpy as np
import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st

import graphbuilder as gb
from graphbuilder.core.sharding import Mesh, deal_heads, ring_count, ring_position, tokens_per_rank
from tests.support.layer_cases import layer_error, schedules, specs
from tests.support.parity import KERNELS

TARGETS = st.sampled_from(["cpu", "cpu", "portable", "cuda"])
CACHES = st.sampled_from(["static", "static", "growing"])
RANKS = st.integers(2, 4)
SCHEMES = {
    "patch": st.fixed_dictionaries({"patch": RANKS, "tp": st.integers(1, 2), "cache": CACHES}),
    "ulysses": st.fixed_dictionaries({"ulysses": RANKS, "cache": CACHES}),
    "ring": st.fixed_dictionaries({"ring": RANKS}),
    "mesh": st.fixed_dictionaries(
        {"ring": st.integers(1, 3), "ulysses": st.integers(2, 3), "tp": st.integers(1, 2)}
    ),
}


def error_of(spec, schedule, magnitude=1.0, **options):
    with tempfile.TemporaryDirectory() as folder:
        gb.build(spec, folder, dtype="fp32", **options)
        errors = []
        for kernels in KERNELS:
            with gb.load(folder, threads=1, kernels=kernels) as model:
                errors.append(layer_error(model, spec, schedule, magnitude))
        return np.max(errors)


@pytest.mark.slow
@pytest.mark.full
@settings(max_examples=150)
@given(specs(), schedules(), TARGETS, CACHES, st.sampled_from([False, False, False, True]), st.data())
def test_any_layer_on_any_number_of_tensor_ranks(spec, schedule, target, cache, probabilities, data):
    tp = data.draw(st.just(1) | st.integers(1, spec.heads))
    assert (
        error_of(spec.replace(probabilities=probabilities), schedule, target=target, cache=cache, tp=tp)
        < 1e-4
    )


@pytest.mark.slow
@pytest.mark.full
@pytest.mark.parametrize("scheme", SCHEMES)
@settings(max_examples=40)
@given(st.data())
def test_sequence_parallel_layers(scheme, data):
    mesh = data.draw(SCHEMES[scheme])
    spec = data.draw(specs(extras=mesh.get("ring", 1) == 1))
    assume(mesh.get("tp", 1) * mesh.get("ulysses", 1) <= spec.heads)
    schedule = data.draw(schedules(longest=data.draw(st.sampled_from([2, 23]))))
    assert error_of(spec, schedule, target=data.draw(TARGETS), **mesh) < 1e-4


@pytest.mark.slow
@settings(max_examples=40)
@given(specs(groups=(6, 7, 16), extras=False), schedules(longest=90))
def test_folded_decode(spec, schedule):
    assume(spec.causal)
    assert error_of(spec.replace(window=None, head_dim=16), schedule) < 1e-4


@pytest.mark.slow
@pytest.mark.parametrize("causal", [True, False])
@pytest.mark.parametrize("mesh", [{"ring": 2}, {"ring": 3, "ulysses": 2}, {"patch": 2}, {}], ids=str)
def test_many_tiles_and_chunks(mesh, causal):
    spec = gb.AttentionSpec(hidden_size=20, heads=4, kv_heads=2, head_dim=16, causal=causal, rotary={})
    assert error_of(spec, [[1100, 517], [301, 7], [1, 1], [1, 1]], **mesh) < 1e-4


@pytest.mark.slow
@pytest.mark.parametrize("magnitude", [3.0, 5.0, 12.0])
@pytest.mark.parametrize(("causal", "window"), [(True, 2), (False, 2), (False, None)])
def test_ring_merges_huge_scores_and_wholly_masked_blocks(causal, window, magnitude):
    # Scores reach the hundreds, where exp() overflows, and the window hides whole blocks from most queries.
    spec = gb.AttentionSpec(hidden_size=20, heads=2, head_dim=8, causal=causal, window=window)
    for lengths in ([19, 2], [19, 13]):
        assert error_of(spec, [lengths, [3, 1], [1, 1]], magnitude, ring=4) < 1e-4


@given(st.integers(1, 8), st.integers(1, 8), st.data())
def test_dealt_heads_cover_each_head_once_and_keep_their_kv_head(kv_heads, group, data):
    heads = kv_heads * group
    plan = deal_heads(heads, kv_heads, data.draw(st.integers(1, heads)))
    assert [head for share in plan for head in share.query] == list(range(heads))
    for share in plan:
        local_group = len(share.query) // len(share.kv)
        assert [share.kv[i // local_group] for i in range(len(share.query))] == [
            h // group for h in share.query
        ]


@given(st.integers(1, 40), st.data())
def test_stages_cover_each_layer_once(layers, data):
    stages = Mesh(pp=data.draw(st.integers(1, layers))).stages(layers)
    assert [layer for stage in stages for layer in stage] == list(range(layers))
    assert max(map(len, stages)) - min(map(len, stages)) <= 1


@given(st.integers(2, 6), st.integers(0, 50), st.integers(1, 50))
def test_zigzag_covers_each_position_once_and_fits_its_padding(ring, past, seq):
    held = [
        [ring_position(slot, m, ring) for slot in range(ring_count(past + seq, m, ring))] for m in range(ring)
    ]
    assert sorted(p for positions in held for p in positions) == list(range(past + seq))
    assert max(sum(p >= past for p in positions) for positions in held) <= tokens_per_rank(
        seq, Mesh(ring=ring)
    )


def test_zigzag_evens_out_causal_work():
    work = [sum(ring_position(slot, member, 4) + 1 for slot in range(16)) for member in range(4)]
    assert len(set(work)) == 1
