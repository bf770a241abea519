"""The bytes that each rank sends, against the formulas in docs/parallelism.md."""

import numpy as np
import pytest

import graphbuilder as gb
from graphbuilder.tools.commands.inspection import PREFILL_TOKENS, inspect
from tests.support import tiny
from tests.support.internals import cache_buffers

HIDDEN, HEADS, KV_HEADS, SIZE, SEQ, BYTES = 40, 8, 4, 16, 64, 4
Q, KV = HEADS * SIZE, KV_HEADS * SIZE
# Numbers sent by each of n ranks, for each token of a step.
FORMULAS = {
    "tp": lambda n: 2 * (n - 1) / n * HIDDEN,
    "patch": lambda n: (n - 1) / n * 2 * KV,
    "ring": lambda n: (n - 1) / n * 2 * KV,
    "ulysses": lambda n: (n - 1) / n**2 * (2 * Q + 2 * KV),
}


def layer(**fields):
    return gb.AttentionSpec(hidden_size=HIDDEN, heads=HEADS, kv_heads=KV_HEADS, head_dim=SIZE, **fields)


def sent(model, work):
    before = model.bytes_sent
    work()
    return [count - before[rank] for rank, count in model.bytes_sent.items()]


@pytest.mark.parametrize("ranks", [2, 4])
@pytest.mark.parametrize("scheme", FORMULAS)
def test_a_layer(tmp_path, scheme, ranks):
    # A lone layer also gathers its result, since every rank returns all of it.
    result = 0 if scheme == "tp" else (ranks - 1) / ranks * HIDDEN
    with gb.load(gb.build(layer(causal=False), tmp_path, **{scheme: ranks})) as model:
        counts = sent(model, lambda: model.start().feed(np.ones((3, SEQ, HIDDEN))))
    assert counts == [3 * SEQ * BYTES * (FORMULAS[scheme](ranks) + result)] * ranks


def test_ring_decode_sends_the_same_however_long_the_past(tmp_path):
    ranks, slots = 4, 2
    expected = (ranks - 1) * BYTES * (2 * Q + HEADS + slots * HIDDEN)
    with gb.load(gb.build(layer(), tmp_path, ring=ranks)) as model:
        state = model.start()
        for _ in range(2):
            state.feed(np.ones((1, 200, HIDDEN)))
            assert sent(model, lambda: state.feed(np.ones((1, 1, HIDDEN)))) == [expected] * ranks


def test_cross_attention_sends_only_its_result(tmp_path):
    with gb.load(gb.build(layer(context_size=8), tmp_path, patch=2)) as model:
        state = model.start(context=np.ones((1, 5, 8)))
        assert sent(model, lambda: state.feed(np.ones((1, SEQ, HIDDEN)))) == [SEQ // 2 * HIDDEN * BYTES] * 2


def test_a_pipeline_sends_hidden_states_on_and_logits_back(built):
    with gb.load(built("llama", pp=2)) as model:
        assert sent(model, lambda: model.start().feed(tiny.rows(SEQ))) == [
            SEQ * 72 * BYTES,
            tiny.VOCAB * BYTES,
        ]


@pytest.mark.slow
@pytest.mark.parametrize("mesh", [{"tp": 4, "pp": 2}, {"ring": 2, "ulysses": 3}, {"patch": 3}], ids=str)
def test_inspect_foretells_the_traffic(built, mesh):
    folder = built("llama", max_length=600, **mesh)
    ranks = inspect(folder)["ranks"]
    with gb.load(folder, threads=1) as model:
        state = model.start()
        prefill = sent(model, lambda: state.feed(tiny.rows(PREFILL_TOKENS)))
        assert [count // PREFILL_TOKENS for count in prefill] == [
            r["prefill_bytes_sent_per_token"] for r in ranks
        ]
        for _ in range(2):
            assert sent(model, lambda: state.feed([[1]])) == [r["decode_bytes_sent_per_token"] for r in ranks]


@pytest.mark.parametrize(("scheme", "share"), [("ring", 1 / 4), ("ulysses", 1 / 4), ("patch", 1)])
def test_how_much_of_the_cache_a_rank_holds(tmp_path, scheme, share):
    tokens = 4000
    with gb.load(gb.build(layer(), tmp_path, **{scheme: 4}), threads=1) as model:
        state = model.start()
        state.feed(np.ones((1, tokens, HIDDEN)))
        held = [sum(buffer.nbytes for buffer in cache_buffers(state, rank).values()) for rank in range(4)]
    assert all(1 <= count / (share * tokens * 2 * KV * BYTES) < 1.15 for count in held)
