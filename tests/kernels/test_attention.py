"""Both attention kernels, through the stock ops that they stand in for."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.kernels.graphs import (
    RANDOM,
    THREADS,
    assert_close,
    examples,
    model_of,
    node,
    normal,
    run_native,
    run_stock,
    swapped_ops,
)

# On both sides of a vector, a tile of keys and a block of rows.
SIZES = st.sampled_from([1, 2, 7, 16, 24, 64, 70])
QUERIES, KEYS = st.integers(1, 9) | st.sampled_from([1, 50, 150]), st.integers(0, 70) | st.integers(120, 600)
GROUPS, SOFTCAPS = st.sampled_from([1, 2, 3, 7, 48]), st.sampled_from([0.0, 0.0, 1.5])
GROUP_QUERY_INPUTS = ["q", "k", "v", "past_k", "past_v", "last", "total", "cos", "sin", "", ""]
GROUP_QUERY_INPUTS += ["sinks", "k_scale", "v_scale", "", "", "counts"]


def attention(q, k, v, bias, scale, softcap=0.0, sinks=None):
    """Of heads [..., heads, tokens, size], in float64. A query that sees nothing gives zeros."""
    k, v = (np.repeat(x.astype(np.float64), q.shape[-3] // x.shape[-3], axis=-3) for x in (k, v))
    scores = q @ k.swapaxes(-1, -2) * scale
    scores = (softcap * np.tanh(scores / softcap) if softcap else scores) + bias
    peaks = scores.max(-1, keepdims=True, initial=-1e300)
    odds = np.exp(scores - peaks)
    total = odds.sum(-1, keepdims=True) + (0 if sinks is None else np.exp(sinks[:, None, None] - peaks))
    return odds @ v / np.where(total, total, 1)


def hiding(is_visible):
    return np.where(is_visible, 0, -np.inf)


def merged(x):
    return np.ascontiguousarray(x.swapaxes(1, 2)).reshape(len(x), x.shape[2], x.shape[1] * x.shape[3])


def rotated(x, cos, sin, is_interleaved):
    pairs, turned = cos.shape[-1], x.astype(np.float64)
    a, b = (
        (np.s_[: 2 * pairs : 2], np.s_[1 : 2 * pairs : 2])
        if is_interleaved
        else (np.s_[:pairs], np.s_[pairs : 2 * pairs])
    )
    turned[..., a], turned[..., b] = x[..., a] * cos - x[..., b] * sin, x[..., b] * cos + x[..., a] * sin
    return turned


def group_query_model(feeds, **attributes):
    inputs = [name * (name in feeds) for name in GROUP_QUERY_INPUTS]
    while not inputs[-1]:
        inputs.pop()
    return model_of(
        [node("com.microsoft.GroupQueryAttention", inputs, ["y", "keys", "values"], **attributes)], feeds
    )


@examples(150)
@given(RANDOM, st.integers(1, 3), GROUPS, SIZES, QUERIES, SOFTCAPS, THREADS, st.data())
def test_with_a_cache(library, random, kv_heads, group, size, width, softcap, threads, data):
    pasts = np.array(data.draw(st.lists(KEYS, min_size=1, max_size=3)))
    counts = np.array([width, *random.integers(0, width + 1, len(pasts) - 1)])
    window, pairs = data.draw(st.sampled_from([-1, -1, 1, 5, 100])), data.draw(st.integers(0, size // 2))
    is_interleaved, is_packed, is_int8, has_sinks = data.draw(st.tuples(*[st.booleans()] * 4))
    batch, heads, total = len(pasts), kv_heads * group, (pasts + counts).max()
    capacity = data.draw(st.sampled_from([pasts.max(), total + 3]))
    q, (k, v) = normal(random, batch, heads, width, size), normal(random, 2, batch, kv_heads, width, size)
    cache, scales = normal(random, 2, batch, kv_heads, capacity, size), np.ones((2, kv_heads, 1, size))
    angles, sinks = normal(random, total, pairs), normal(random, heads) if has_sinks else None

    feeds = {"q": merged(q), "k": merged(k), "v": merged(v)}
    feeds = {"q": np.concatenate([*feeds.values()], -1)} if is_packed else feeds
    feeds |= {
        "last": np.int32(pasts + counts - 1),
        "total": np.array(total, np.int32),
        "counts": np.int32(counts),
    }
    feeds |= {"cos": np.cos(angles), "sin": np.sin(angles)} if pairs else {}
    feeds |= {"sinks": sinks} if has_sinks else {}
    options = {"num_heads": heads, "kv_num_heads": kv_heads, "softcap": softcap, "local_window_size": window}
    options |= {"do_rotary": int(pairs > 0), "rotary_interleaved": int(is_interleaved)}
    if is_int8:
        scales = random.uniform(0.01, 0.03, scales.shape).astype(np.float32)
        cache = random.integers(-128, 128, cache.shape, np.int8)
        feeds |= {"k_scale": scales[0], "v_scale": scales[1]}
        options |= {"k_quant_type": "PER_CHANNEL", "v_quant_type": "PER_CHANNEL", "kv_cache_bit_width": 8}
    else:
        # Nothing past a row's end may be read.
        for row, past in enumerate(pasts):
            cache[:, row, :, past:] = np.nan
    feeds |= {"past_k": cache[0], "past_v": cache[1]}
    model = group_query_model(feeds, **options)
    y, *present = run_native(library, model, feeds, ops=["GroupQueryAttention"], threads=threads)

    expected = np.zeros(q.shape)
    for row, (past, count) in enumerate(zip(pasts, counts, strict=True)):
        turn = (np.cos(angles[past : past + count]), np.sin(angles[past : past + count]), is_interleaved)
        stored = np.array(present)[:, row, :, : past + count]
        new = np.array([rotated(k[row, :, :count], *turn), v[row, :, :count]]) / scales
        assert np.array_equal(stored[:, :, :past], cache[:, row, :, :past])
        assert np.allclose(stored[:, :, past:], new.clip(-128, 127), atol=0.5001 if is_int8 else 1e-5)
        distance = np.arange(past, past + count)[:, None] - np.arange(past + count)
        bias = hiding((distance >= 0) & ((distance < window) | (window < 0)))
        turned = rotated(q[row, :, :count], *turn)
        expected[row, :, :count] = attention(turned, *(stored * scales), bias, size**-0.5, softcap, sinks)
    assert_close(y, merged(expected), 2e-5)


@pytest.mark.parametrize("dtype", [np.float32, np.float16])
@pytest.mark.parametrize(
    ("lengths", "width", "new_keys"),
    [([5, 2], 5, 5), ([70, 9], 1, 1), ([40], 6, 6), ([40], 1, 0), ([40], 6, 0)],
    ids=["a ragged prompt", "decode", "a chunk", "decode on a shared cache", "a chunk on a shared cache"],
)
def test_lengths_mean_what_they_mean_to_the_stock_kernel(library, lengths, width, new_keys, dtype):
    random, batch, total = np.random.default_rng(0), len(lengths), max(lengths)
    cache = normal(random, 2, batch, 2, total - new_keys, 16)
    feeds = {"q": normal(random, batch, width, 64), "past_k": cache[0], "past_v": cache[1]}
    feeds |= {name: normal(random, batch, new_keys, 32) for name in "kv"}
    feeds = {name: x.astype(dtype) for name, x in feeds.items()}
    feeds |= {"last": np.int32(lengths) - 1, "total": np.array(total, np.int32)}
    model = group_query_model(feeds, num_heads=4, kv_num_heads=2)
    ours, stock = run_native(library, model, feeds, ops=["GroupQueryAttention"]), run_stock(model, feeds)
    for row, length in enumerate(lengths):
        for actual, expected in zip(ours, stock, strict=True):
            assert actual.dtype == dtype
            assert_close(
                actual[row, ..., :length, :], expected[row, ..., :length, :], 10 * np.finfo(dtype).resolution
            )


@examples(120)
@given(
    RANDOM, st.integers(1, 2), GROUPS, SIZES, SIZES, QUERIES, KEYS.filter(bool), SOFTCAPS, THREADS, st.data()
)
def test_without_a_cache(
    library, random, kv_heads, group, size, v_size, queries, keys, softcap, threads, data
):
    batch, heads, scale = (
        data.draw(st.integers(1, 2)),
        kv_heads * group,
        data.draw(st.sampled_from([0.1, 3.0])),
    )
    q, k = normal(random, batch, heads, queries, size), normal(random, batch, kv_heads, keys, size)
    v, lay_out = (
        normal(random, batch, kv_heads, keys, v_size),
        data.draw(st.sampled_from([merged, np.asarray])),
    )
    feeds, bias = {"q": lay_out(q), "k": lay_out(k), "v": lay_out(v)}, np.zeros((queries, keys))
    limit, mask = (
        data.draw(st.sampled_from([None, "causal", "lengths"])),
        data.draw(st.sampled_from([None, bool, float])),
    )
    if limit == "causal":
        bias = hiding(np.tri(queries, keys))
    elif limit == "lengths":
        feeds["lengths"] = random.integers(0, keys + 1, batch)
        bias = hiding(np.arange(keys) < feeds["lengths"][:, None, None, None])
    if mask:
        shape = data.draw(st.sampled_from([(), (batch, 1), (1, heads), (batch, heads)]))
        # Runs of keys are hidden, so that whole tiles are.
        is_visible = (random.random((*shape, queries, 1 + keys // 50)) < 0.4).repeat(50, -1)[..., :keys]
        added = hiding(is_visible) + (normal(random, *is_visible.shape) if mask is float else 0)
        feeds["mask"], bias = is_visible if mask is bool else np.float32(added), bias + added
    inputs = [name * (name in feeds) for name in ("q", "k", "v", "mask", "", "", "lengths")]
    options = {"q_num_heads": heads, "kv_num_heads": kv_heads, "is_causal": int(limit == "causal")}
    model = model_of([node("Attention", inputs, scale=scale, softcap=softcap, **options)], feeds)
    (y,) = run_native(library, model, feeds, ops=["Attention"], threads=threads)
    assert_close(y, lay_out(attention(q, k, v, bias, scale, softcap)), 5e-5)


@pytest.mark.parametrize("lay_out", [merged, np.asarray])
def test_multi_head_attention(library, lay_out):
    random = np.random.default_rng(0)
    q, k, v = normal(random, 2, 3, 170, 10), normal(random, 2, 3, 75, 10), normal(random, 2, 3, 75, 10)
    feeds = {"q": merged(q), "k": lay_out(k), "v": lay_out(v)}
    model = model_of([node("com.microsoft.MultiHeadAttention", [*feeds], num_heads=3)], feeds)
    assert_close(
        run_native(library, model, feeds, ops=["Attention"])[0], merged(attention(q, k, v, 0, 10**-0.5))
    )


@pytest.mark.parametrize("queries", [1, 200])
def test_a_row_depends_on_neither_its_batch_nor_the_threads(library, queries):
    random, results = np.random.default_rng(0), []
    q, (k, v) = normal(random, 3, 4, queries, 24), normal(random, 2, 3, 1, 900, 24)
    for batch, threads in ((1, 1), (1, 7), (3, 2)):
        feeds = {"q": q[:batch], "k": k[:batch], "v": v[:batch]}
        model = model_of([node("Attention", [*feeds])], feeds)
        results.append(run_native(library, model, feeds, ops=["Attention"], threads=threads)[0][0])
    assert all(np.array_equal(result, results[0]) for result in results)


@pytest.mark.parametrize(
    "options", [{"smooth_softmax": 1}, {"causal": 0}, {"qk_output": 1}, {"new_attribute": 0}]
)
def test_a_node_that_asks_for_more_is_left_alone(library, options):
    feeds = dict.fromkeys(("q", "past_k", "past_v"), np.zeros((1, 1, 1, 8), np.float32))
    assert swapped_ops(library, group_query_model(feeds, num_heads=1, kv_num_heads=1))
    assert not swapped_ops(library, group_query_model(feeds, num_heads=1, kv_num_heads=1, **options))
