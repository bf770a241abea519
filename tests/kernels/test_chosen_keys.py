"""Choosing keys, and attention over the chosen ones, against NumPy."""

import tempfile
from pathlib import Path

import numpy as np
import onnx
import onnxruntime as ort
import pytest
from hypothesis import given
from hypothesis import strategies as st

import graphbuilder as gb
from graphbuilder import layers, ops
from graphbuilder.kernels.swap.narrowing import mark_as_narrow
from graphbuilder.ops.choice import best_keys
from tests.kernels.graphs import RANDOM, THREADS, assert_close, examples, native_ops, normal, session_options
from tests.support.choices import chosen_keys


def results_of(function, feeds, library, op, threads=2, is_narrow=False):
    """A traced function's result on our `op`, and on stock kernels."""
    with tempfile.TemporaryDirectory() as scratch:
        with gb.Graph("cpu") as graph:
            graph.output("y", function(*(graph.input(name, x.dtype, x.shape) for name, x in feeds.items())))
        graph.save(path := Path(scratch) / "model.onnx")
        model, options = onnx.load(path, load_external_data=False), session_options(threads)
        if is_narrow:
            mark_as_narrow(model)
        swapped, _packed = library.prepare(model, path.parent, options)
        assert native_ops(swapped) == [op]
        onnx.save(swapped, ours := path.with_name("ours.onnx"))
        feeds = {each.name: feeds[each.name] for each in model.graph.input}
        return [ort.InferenceSession(each, options).run(None, feeds)[0] for each in (ours, path)]


def as_sets(listed):
    return [set(keys) - {-1} for keys in listed.tolist()]


@examples(30)
@given(
    RANDOM,
    THREADS,
    st.sampled_from([1, 7, 70, 150]),
    st.sampled_from([(1, 1, 1), (4, 1, 1), (6, 2, 1), (6, 2, 2), (50, 1, 1)]),
    st.sampled_from([(1, 9, False), (4, 3, False), (4, 3, True), (5, 1, True), (1, 200, False)]),
    st.tuples(st.booleans(), st.booleans(), st.booleans(), st.integers(0, 1)),
)
def test_the_choice(library, random, threads, tokens, heads, blocks, switches):
    (heads, groups, key_heads), (block, top_k, is_pooled), size = (
        heads,
        blocks,
        int(random.choice([3, 16, 40])),
    )
    causal, has_mod, has_weights, recent = switches
    # Small whole numbers give exact scores, and many ties.
    shapes = {"q": (2, heads, tokens, size), "k": (2, key_heads, tokens, size), "w": (2, tokens, heads)}
    feeds = {name: random.integers(-2, 3, shape).astype(np.float32) for name, shape in shapes.items()}
    spec = gb.AttentionSpec(hidden_size=8, heads=groups, causal=causal)

    def choose(q, k, w):
        index = layers.Index(
            q,
            k,
            top_k,
            weights=w if has_weights else None,
            score_mod=(lambda s, head, query, key: ops.relu(s) + (key % 3).float()) if has_mod else None,
            block=block,
            pool=(lambda keys, _: keys.max(3)) if is_pooled else None,
            recent=recent,
            per_kv_head=True,
        )
        return layers.choose_keys(spec, index)

    results = results_of(choose, feeds, library, "ChooseKeys", threads)
    for group in range(groups):
        own = np.array_split(range(heads), groups)[group]
        expected = [
            chosen_keys(
                feeds["q"][1, own, query],
                feeds["k"][1, group % key_heads],
                query,
                query + 1 if causal else tokens,
                top_k,
                weights=feeds["w"][1, query, own] if has_weights else None,
                mod=(lambda s, head, query, key: np.maximum(s, 0) + key % 3) if has_mod else None,
                block=block,
                pool=(lambda keys: keys.max(0)) if is_pooled else None,
                recent=recent,
            )
            for query in range(0, tokens, 3)
        ]
        for listed in results:
            assert as_sets(listed[1, group, ::3]) == expected


def last_querys_choice(library, q, k, top_k, is_narrow=False):

    def choose(q, k):
        index, end = layers.Index(q, q[:, :1], top_k), ops.constant([[k.shape[2]]])
        return best_keys(
            index, k, ops.expand(end - 1, q.shape[::2]), end, groups=1, first_head=0, causal=True
        )

    ours, _ = results_of(choose, {"q": q, "k": k}, library, "ChooseKeys", is_narrow=is_narrow)
    return as_sets(ours[0, 0])[-1]


@pytest.mark.parametrize("middle", [1.0, -7e4, -3e37, 1e-39])
def test_the_set_is_exact_among_32000_nearly_equal_scores(library, middle):
    steps = np.random.default_rng(0).integers(0, 9000, 32000, np.int32)
    scores = (np.float32(middle).view(np.int32) + steps).view(np.float32)
    found = last_querys_choice(library, np.ones((1, 1, 1, 1), "f"), scores.reshape(1, 1, -1, 1), 2048)
    assert found == set(np.argsort(-scores, kind="stable")[:2048].tolist())


@pytest.mark.parametrize("queries", [1, 30])
@pytest.mark.parametrize("is_narrow", [False, True])
def test_equal_keys_tie_and_the_earlier_win(library, queries, is_narrow):
    random = np.random.default_rng(0)
    q, k = normal(random, 1, 4, queries, 40), np.tile(normal(random, 1, 1, 1, 40), (1, 1, 1500, 1))
    assert last_querys_choice(library, q, k, 100, is_narrow) == set(range(100))


def test_narrow_scores_lose_only_near_ties(library):
    random = np.random.default_rng(0)
    q, k = normal(random, 1, 4, 30, 64), normal(random, 1, 1, 3000, 64)
    scores = k[0, 0] @ q[0, :, -1].sum(0)
    found = list(last_querys_choice(library, q, k, 256, is_narrow=True))
    assert len(found) == 256 and np.delete(scores, found).max() < scores[found].min() + 1e-3 * scores.max()


@examples(24)
@given(
    RANDOM,
    THREADS,
    st.sampled_from([(1, 1500, 1200), (1, 9, 4), (40, 300, 70), (130, 130, 3)]),
    st.sampled_from([(1, 1, 1), (6, 2, 2), (6, 2, 1), (52, 1, 1)]),
    st.booleans(),
    st.booleans(),
)
def test_attention_over_chosen_keys(library, random, threads, sizes, heads, has_mod, is_narrow):
    (queries, keys, count), (heads, kv_heads, groups) = sizes, heads
    feeds = {"q": normal(random, 2, heads, queries, 24), "k": normal(random, 2, kv_heads, keys, 24)}
    feeds |= {"v": normal(random, 2, kv_heads, keys, 10), "sinks": normal(random, heads)}
    # They repeat, and some stand for no key.
    feeds["chosen"] = random.integers(-3, keys + 3, (2, groups, queries, count))

    def attend(q, k, v, sinks, chosen):
        mod = (lambda s, head, query, key: s + (head * key).float() / 5000) if has_mod else None
        mask = ops.Mask(causal=True, query_offset=ops.constant([keys - queries]), chosen=chosen)
        return ops.attention(q, k, v, mask, score_mod=mod, sinks=sinks)

    q, k, v, sinks, chosen = feeds.values()
    scores = q @ k.repeat(heads // kv_heads, 1).swapaxes(2, 3) / 24**0.5
    scores += has_mod * np.outer(range(heads), range(keys))[:, None] / 5000
    is_seen = (chosen[..., None] == np.arange(keys)).any(3) & np.tri(queries, keys, keys - queries, bool)
    odds = np.exp(scores.astype(float)) * is_seen.repeat(heads // groups, 1)
    expected = (
        odds / (odds.sum(3, keepdims=True) + np.exp(sinks)[:, None, None]) @ v.repeat(heads // kv_heads, 1)
    )
    ours, stock = results_of(attend, feeds, library, "Attention", threads, is_narrow)
    assert_close(ours, expected, 2e-3 if is_narrow else 1e-5)
    assert_close(stock, expected)
