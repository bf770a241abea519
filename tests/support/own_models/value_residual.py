"""A causal Block whose layers mix in the first one's values, with a NumPy reference that names its arrays."""

import numpy as np

import graphbuilder as gb
from graphbuilder import layers, ops

DIM, LAYERS, HEADS, SIZE, WINDOW = 64, 4, 4, 16, 50
SPEC = gb.AttentionSpec(hidden_size=DIM, heads=HEADS, window=WINDOW, max_length=128)
random = np.random.default_rng(0)
WEIGHTS = {
    f"blocks.{i}.{name}.weight": random.normal(0, DIM**-0.5, (DIM, DIM))
    for i in range(LAYERS)
    for name in "qkvo"
}
WEIGHTS |= {f"blocks.{i}.gain": random.uniform(0.5, 1.5, DIM) for i in range(LAYERS)}


def block(weights, x, first, tokens):
    heads = layers.HeadPlan.for_rank(SPEC, gb.current_mesh()).projected.query
    own = range(heads.start * SIZE, heads.stop * SIZE)
    h = x * (x.pow(2).mean(-1, keepdims=True) + 1e-5).rsqrt() * ops.parameter(weights.take("gain", (DIM,)))
    h = ops.tap("normed", h)
    q, k, v = (
        ops.split_heads(layers.Linear(weights.scope(n), DIM, DIM, rows=own)(h), len(heads)) for n in "qkv"
    )
    first = v if first is None else first
    y = ops.tap("attended", layers.attend(SPEC, q, k, (v + first) / 2, tokens))
    return x + layers.Linear(weights.scope("o"), DIM, DIM, columns=own)(ops.merge_heads(y)).tanh(), first


def forward(weights, x, tokens, context):
    return layers.pipeline(
        x,
        tokens,
        lambda index, pair: block(weights.scope(f"blocks.{index}"), *pair, tokens),
        layers=LAYERS,
        hidden_size=DIM,
        embed=lambda x: (x, None),
        head=lambda pair: pair[0],
    )


def reference(x):
    steps, first, distance = {}, None, np.subtract.outer(*[np.arange(len(x))] * 2)
    for i in range(LAYERS):
        h = steps[f"{i}.normed"] = (
            x / np.sqrt((x**2).mean(-1, keepdims=True) + 1e-5) * WEIGHTS[f"blocks.{i}.gain"]
        )
        q, k, v = (
            (h @ WEIGHTS[f"blocks.{i}.{n}.weight"].T).reshape(-1, HEADS, SIZE).swapaxes(0, 1) for n in "qkv"
        )
        first = v if first is None else first
        odds = np.exp(q @ k.mT / SIZE**0.5) * ((distance >= 0) & (distance < WINDOW))
        y = steps[f"{i}.attended"] = odds / odds.sum(-1, keepdims=True) @ ((v + first) / 2)
        x = steps[f"blocks.{i}"] = x + np.tanh(
            y.swapaxes(0, 1).reshape(x.shape) @ WEIGHTS[f"blocks.{i}.o.weight"].T
        )
    return {"y": x, **steps}


model = gb.Block(forward, DIM, WEIGHTS, causal=True, max_length=128, reference=reference)
