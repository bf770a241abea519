"""The kernels that carry a state from token to token."""

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from tests.kernels.graphs import RANDOM, THREADS, assert_close, examples, model_of, node, normal, run_native

ROWS, WIDTHS = st.sampled_from([1, 3, 400]), st.integers(1, 130)


@examples(40)
@given(RANDOM, ROWS, WIDTHS, st.integers(2, 6), st.booleans(), st.sampled_from(["none", "silu"]), THREADS)
def test_causal_conv(library, random, tokens, width, taps, has_bias, activation, threads):
    feeds = {"x": normal(random, 2, tokens, width), "earlier": normal(random, 2, taps - 1, width)}
    weights = {"w": normal(random, width, 1, taps), "b": normal(random, width) * has_bias}
    inputs, options = ["x", "w", "b" * has_bias, "earlier"], {"channels_last": 1, "activation": activation}
    model = model_of(
        [node("com.microsoft.CausalConvWithState", inputs, ["y", "state"], **options)], feeds, weights
    )
    del model.graph.output[1:]
    (y,) = run_native(library, model, feeds, ops=["CausalConv"], threads=threads)
    whole = np.concatenate([feeds["earlier"], feeds["x"]], 1, dtype=np.float64)
    sums = (np.lib.stride_tricks.sliding_window_view(whole, taps, 1) * weights["w"][:, 0]).sum(-1) + weights[
        "b"
    ]
    assert_close(y, sums / (1 + np.exp(-sums)) if activation == "silu" else sums)


@examples(40)
@given(
    RANDOM,
    st.sampled_from([1, 9]),
    st.integers(1, 3),
    st.integers(1, 20),
    st.integers(1, 9),
    st.booleans(),
    THREADS,
)
def test_linear_attention(library, random, tokens, group, key_dim, sixteens, is_delta, threads):
    heads, value_dim = 2 * group, 16 * sixteens
    q, k = normal(random, 2, 2, tokens, 2, key_dim) / np.float32(key_dim**0.5)
    v, past = normal(random, 2, tokens, heads, value_dim), normal(random, 2, heads, key_dim, value_dim)
    log_decay, beta = -random.random((2, 2, tokens, heads), np.float32) * np.float32([[[[1]]], [[[-1]]]])
    feeds = {name: x.reshape(2, tokens, -1) for name, x in {"q": q, "k": k, "v": v}.items()}
    feeds |= {"past": past, "decay": log_decay} | ({"beta": beta} if is_delta else {})
    options = {
        "q_num_heads": 2,
        "kv_num_heads": heads,
        "scale": 0.5,
        "update_rule": "gated" + "_delta" * is_delta,
    }
    model = model_of([node("com.microsoft.LinearAttention", [*feeds], ["y", "present"], **options)], feeds)
    y, present = run_native(library, model, feeds, ops=["LinearAttention"], threads=threads)
    state, results = past.astype(np.float64), []
    for token in range(tokens):
        query, key = (x[:, token].repeat(group, 1)[:, :, None] for x in (q, k))
        state = state * np.exp(log_decay[:, token, :, None, None])
        update = v[:, token, :, None]
        state += key.swapaxes(2, 3) * (
            beta[:, token, :, None, None] * (update - key @ state) if is_delta else update
        )
        results.append((0.5 * query @ state).reshape(2, -1))
    assert_close(y, np.stack(results, 1))
    assert_close(present, state)
