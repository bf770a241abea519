"""Attention in 16-bit products, and caches of codes with a scale for each token."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from graphbuilder.kernels.swap.narrowing import mark_as_narrow
from tests.kernels.graphs import RANDOM, THREADS, assert_close, examples, model_of, node, normal, run_native
from tests.kernels.test_attention import SOFTCAPS, attention, group_query_model, hiding, merged

SIZES = st.sampled_from([1, 7, 16, 24, 64, 70, 128])
# Five times what 16-bit codes lose, and a tenth of what 8-bit ones would.
TOLERANCE = 2e-3


def attend(library, q, k, v, *, threads=1, mask=None, **options):
    feeds = {"q": q, "k": k, "v": v} | ({} if mask is None else {"mask": mask})
    mark_as_narrow(model := model_of([node("Attention", [*feeds], **options)], feeds))
    copies = {name: x.copy() for name, x in feeds.items()}
    (y,) = run_native(library, model, copies, ops=["Attention"], threads=threads)
    assert all(np.array_equal(copies[name], x, equal_nan=True) for name, x in feeds.items())
    return y


def step(library, q, k, v, cache, past, *, threads=1, scales=None, **options):
    """Runs one row's step on codes [2, 1, heads, capacity, width]. Gives its output and the cache."""
    total, size = past + q.shape[2], q.shape[3]
    feeds = {"q": merged(q), "k": merged(k), "v": merged(v), "last": np.int32([total - 1])}
    feeds |= {"total": np.array(total, np.int32)}
    declared = np.zeros((*cache.shape[1:-1], size), np.float32 if scales is None else np.int8)
    if scales is not None:
        feeds |= {"k_scale": scales[0], "v_scale": scales[1]}
        options |= {"k_quant_type": "PER_CHANNEL", "v_quant_type": "PER_CHANNEL", "kv_cache_bit_width": 8}
    options |= {"num_heads": q.shape[1], "kv_num_heads": k.shape[1]}
    model = group_query_model(feeds | {"past_k": declared, "past_v": declared}, **options)
    for output, like in zip(model.graph.output[1:], model.graph.input[-2:], strict=True):
        output.type.CopyFrom(like.type)
    mark_as_narrow(model)
    feeds |= {"past_k": cache[0], "past_v": cache[1]}
    y, *present = run_native(
        library, model, feeds, ops=["GroupQueryAttention"], threads=threads, caches=(("past_k", "past_v"),)
    )
    return y, np.array(present)


def decoded(cache, size):
    """Each token's codes, times the float that follows them."""
    return cache[..., :size] * np.ascontiguousarray(cache[..., size:]).view(np.float32).astype(np.float64)


@examples(75)
@given(RANDOM, SIZES, SIZES, st.integers(24, 75), st.integers(1, 200), SOFTCAPS, THREADS, st.data())
def test_without_a_cache(library, random, size, v_size, queries, keys, softcap, threads, data):
    q, k, v = (
        normal(random, 1, 4, queries, size),
        normal(random, 1, 2, keys, size),
        normal(random, 1, 2, keys, v_size),
    )
    is_causal, has_mask = data.draw(st.tuples(st.booleans(), st.booleans()))
    is_visible = random.random((queries, keys)) < 0.6 if has_mask else np.ones((queries, keys), bool)
    options = {"is_causal": int(is_causal), "softcap": softcap, "threads": threads}
    y = attend(library, q, k, v, mask=is_visible if has_mask else None, **options)
    bias = hiding(is_visible & (np.tri(queries, keys, dtype=bool) | (not is_causal)))
    assert_close(y, attention(q, k, v, bias, size**-0.5, softcap), TOLERANCE)


@examples(75)
@given(RANDOM, st.sampled_from([1, 2, 3, 8]), SIZES, st.booleans(), THREADS, st.data())
def test_on_a_cache_of_codes(library, random, group, size, is_int8, threads, data):
    past = data.draw(st.sampled_from([1, 63, 130, 530]))
    count, window = data.draw(st.sampled_from([1, 1, 2, 5, 40])), data.draw(st.sampled_from([-1, -1, 100]))
    q, kv = normal(random, 1, 2 * group, past + count, size), normal(random, 2, 1, 2, past + count, size)
    kv[1] *= 10 ** normal(random, 1, 2, past + count, 1)
    # Far too small for these values, which must not be clipped.
    scales = random.uniform(1e-3, 3e-3, (2, 2, 1, size)).astype(np.float32) if is_int8 else None
    cache = np.zeros((2, 1, 2, past + count, size + (4 if is_int8 else 2)), np.int8 if is_int8 else np.int16)
    # The first step only fills the cache, which a short window makes quick.
    for part, reach in ((np.s_[:past], 1), (np.s_[past:], window)):
        options = {"threads": threads, "scales": scales, "local_window_size": reach}
        y, cache = step(library, q[:, :, part], *kv[..., part, :], cache, part.start or 0, **options)

    stored = decoded(cache, size) * (scales[:, None] if is_int8 else 1)
    lengths = np.linalg.norm(kv, axis=-1, keepdims=True)
    assert (np.abs(stored - kv) <= lengths * (3 / 254 if is_int8 else 1.6e-5)).all()
    distance = np.arange(past, past + count)[:, None] - np.arange(past + count)
    bias = hiding((distance >= 0) & ((distance < window) | (window < 0)))
    assert_close(y, merged(attention(q[:, :, past:], *stored, bias, size**-0.5)), TOLERANCE)


@pytest.mark.parametrize("keys", [3, 300])
def test_keys_with_a_few_huge_channels(library, keys):
    random = np.random.default_rng(0)
    q, (k, v) = normal(random, 1, 1, 50, 64), normal(random, 2, 1, 1, keys, 64)
    k[..., [3, 35, 40]] += np.float32([150, -90, 60])
    assert_close(attend(library, q, k, v), attention(q, k, v, 0, 1 / 8), 10 * TOLERANCE)


@pytest.mark.parametrize("size", [64, 576])
def test_the_largest_sums_do_not_overflow(library, size):
    q = np.ones((1, 1, 50, size), np.float32)
    k = np.ones((1, 1, 128, size), np.float32) * np.float32(np.resize([1, -1], 128))[:, None]
    v = np.zeros_like(k)
    v[..., 0] = 1e12
    assert_close(attend(library, q, k, v), attention(q, k, v, 0, size**-0.5), TOLERANCE)


@pytest.mark.parametrize("size", [0, 1e-25, 1e-10])
@pytest.mark.parametrize("part", range(3))
def test_zeros_and_tiny_numbers(library, part, size):
    q, k, v = operands = normal(np.random.default_rng(0), 3, 1, 1, 70, 32)
    v[..., 5] = 0
    operands[part] *= np.float32(size)
    y, expected = attend(library, q, k, v), attention(q, k, v, 0, 32**-0.5)
    assert np.abs(y - expected).max() <= TOLERANCE * np.abs(expected).max() + 1e-20
    assert not y[expected == 0].any()


@pytest.mark.parametrize("poison", [np.nan, np.inf])
@pytest.mark.parametrize("part", range(3))
def test_a_number_that_is_not_finite_is_not_lost(library, part, poison):
    operands = normal(np.random.default_rng(0), 3, 1, 2, 70, 32)
    operands[part, 0, 1, 9, 4] = poison
    y = attend(library, *operands)
    assert np.isfinite(y[0, 0]).all() and not np.isfinite(y[0, 1, 9]).all()


def test_a_row_depends_on_no_later_token_and_not_on_the_threads(library):
    operands = normal(np.random.default_rng(0), 3, 1, 1, 300, 32)
    first = attend(library, *operands, is_causal=1)
    operands[..., 170:, :] *= 50
    assert np.array_equal(
        attend(library, *operands, is_causal=1, threads=5)[..., :170, :], first[..., :170, :]
    )
