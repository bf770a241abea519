"""A layer that chooses its keys by an index of the user's own, against NumPy on each mesh."""

import numpy as np
import pytest

import graphbuilder as gb
from graphbuilder import layers, ops
from tests.support import tiny
from tests.support.choices import chosen_keys
from tests.support.parity import KERNELS, label

SPEC = gb.AttentionSpec(hidden_size=48, heads=6, kv_heads=2, max_length=400)
_random = np.random.default_rng(0)
ROWS = {"q_proj": 48, "k_proj": 16, "v_proj": 16, "o_proj": 48}
WEIGHTS = {f"{name}.weight": _random.normal(0, 0.2, (rows, 48)) for name, rows in ROWS.items()}
X = _random.standard_normal((2, 330, 48), np.float32)
# An Index's keywords, and those that differ in NumPy.
WAYS = {
    "keys": ({"top_k": 7}, {}),
    "best of a block": ({"top_k": 3, "block": 4, "recent": 1}, {}),
    "pooled": (
        {"top_k": 2, "block": 5, "pool": lambda keys, _: keys.mean(3)},
        {"pool": lambda keys: keys.mean(0)},
    ),
}


def block_of(spec, way):
    def forward(weights, x, tokens, context):
        def choose(layer):
            return layers.Index(layer.q, layer.k, per_kv_head=True, **WAYS[way][0])

        return layers.Attention(spec, weights, choose=choose)(x, tokens)

    return gb.Block(forward, 48, WEIGHTS, causal=spec.causal, max_length=spec.max_length)


def in_numpy(spec, way, x):
    q, k, v = ((x @ WEIGHTS[f"{name}_proj.weight"].T).reshape(len(x), 2, -1, 8) for name in "qkv")
    y = np.zeros_like(q)
    for query, group in np.ndindex(len(x), 2):
        seen, options = query + 1 if spec.causal else len(x), WAYS[way][0] | WAYS[way][1]
        keys = chosen_keys(q[query, group], k[:, group, 0], query, seen, **options)
        if keys := [key for key in keys if abs(query - key) < (spec.window or len(x))]:
            odds = np.exp(q[query, group] @ k[keys, group, 0].T / 8**0.5)
            y[query, group] = odds / odds.sum(1, keepdims=True) @ v[keys, group, 0]
    return y.reshape(len(x), -1) @ WEIGHTS["o_proj.weight"].T


MESHES = [{"tp": 3}, {"ring": 3}, {"ulysses": 2, "ring": 2}, {"patch": 2}, {"ulysses": 3, "tp": 2}]
MESHES += [{"cache": "growing"}, {"target": "portable", "opset": 17}]


@pytest.mark.parametrize(
    "options", [{}, *(pytest.param(each, marks=pytest.mark.slow) for each in MESHES)], ids=label
)
@pytest.mark.parametrize("way", WAYS)
def test_chunks_tokens_and_a_rewind_into_a_block(tmp_path, way, options):
    folder, expected = gb.build(block_of(SPEC, way), tmp_path, **options), in_numpy(SPEC, way, X[0, :45])
    for kernels in KERNELS:
        with gb.load(folder, kernels=kernels, threads=1) as model:
            state = model.start()
            first = state.feed(X[:1, :18])
            state.feed(X[1:, :9])
            state.rewind(18)
            parts = [state.feed(part) for part in np.split(X[:1, 18:45], [1, 2, 3, 20, 21], axis=1)]
            assert tiny.relative_error(np.hstack([first, *parts])[0], expected) < 1e-4


@pytest.mark.slow
@pytest.mark.parametrize("options", [{}, {"ring": 2}], ids=label)
@pytest.mark.parametrize(
    "spec", [SPEC.replace(window=30), SPEC.replace(causal=False)], ids=["window", "both ways"]
)
def test_beside_a_window_that_evicts_and_without_a_cache(tmp_path, monkeypatch, spec, options):
    monkeypatch.setattr("graphbuilder.runtime.backends.cpu.SPARE_SLOTS", 4)
    x = X[:1, : 330 if spec.causal else 43]
    with gb.load(gb.build(block_of(spec, "pooled"), tmp_path, **options), threads=1) as model:
        state = model.start()
        y = np.hstack([state.feed(part) for part in np.array_split(x, 22 if spec.causal else 1, axis=1)])
    assert tiny.relative_error(y[0], in_numpy(spec, "pooled", x[0])) < 1e-4


@pytest.mark.parametrize(
    ("choose", "message"),
    [
        (lambda layer: layers.Index(layer.q, layer.k, 0), "whole numbers from 1"),
        (lambda layer: layers.Index(layer.q, layer.k, 4), "k one or 1"),
        (lambda layer: layers.Index(layer.q, layer.k[:, :1, :, :4], 4), "must have one size"),
        (lambda layer: layers.Index(layer.q, layer.k[:, :1], 4, weights=layer.x), "batch, tokens, heads"),
        (
            lambda layer: layers.Index(layer.q, layer.k[:, :1], 4, block=2, pool=lambda k, _: k),
            "the pool must give",
        ),
        (lambda layer: layers.Index(layer.q, layer.k[:, :1], 1 << 30), "past the limit"),
        (lambda layer: ops.cast(layer.q, "int64"), "the chosen keys must be"),
        (lambda layer: None, "by an Index or an earlier choice"),
        (7, "must be a function"),
    ],
)
def test_a_mistake_is_explained(tmp_path, choose, message):
    def forward(weights, x, tokens, context):
        return layers.Attention(SPEC, weights, choose=choose)(x, tokens)

    with pytest.raises(gb.GraphError, match=message):
        gb.build(gb.Block(forward, 48, WEIGHTS, causal=True), tmp_path)
