"""Differential attention (Ye et al., 2024), written from ops, and verified on ring x tensor ranks.

Each head subtracts one softmax from another, which cancels the attention that both pay to noise. As in the
second version of the method, the two have queries of their own and read one KV cache.
"""

import tempfile

import numpy as np

import graphbuilder as gb
from graphbuilder import layers, ops

HIDDEN, HEADS, SIZE = 64, 4, 16
SPEC = gb.AttentionSpec(hidden_size=HIDDEN, heads=HEADS, max_length=512)


def forward(weights, x, tokens, context):
    heads = layers.HeadPlan.for_rank(SPEC, gb.current_mesh()).projected.query
    channels = range(heads.start * SIZE, heads.stop * SIZE)

    def project(name):
        return ops.split_heads(
            layers.Linear(weights.scope(name), HIDDEN, HIDDEN, rows=channels)(x), len(heads)
        )

    k, v = project("k"), project("v")
    signal, noise = (layers.attend(SPEC, project(name), k, v, tokens) for name in ("q1", "q2"))
    factors = ops.unsqueeze(ops.parameter(weights.take("lambda", (HEADS,)).rows(heads)), 1, 2)
    return layers.Linear(weights.scope("o"), HIDDEN, HIDDEN, columns=channels)(
        ops.merge_heads(signal - factors * noise)
    )


random = np.random.default_rng(0)
weights = {f"{name}.weight": random.normal(0, 0.2, (HIDDEN, HIDDEN)) for name in ("q1", "q2", "k", "v", "o")}
weights["lambda"] = random.uniform(0.2, 0.8, HEADS)


def reference(x):
    """One sequence [tokens, hidden], in NumPy."""

    def project(name):
        return (x @ weights[f"{name}.weight"].T).reshape(len(x), HEADS, SIZE).swapaxes(0, 1)

    def softmax(name):
        shares = np.exp(project(name) @ project("k").swapaxes(1, 2) / SIZE**0.5) * np.tri(len(x))
        return shares / shares.sum(axis=-1, keepdims=True)

    attended = (softmax("q1") - weights["lambda"][:, None, None] * softmax("q2")) @ project("v")
    return attended.swapaxes(0, 1).reshape(len(x), HIDDEN) @ weights["o.weight"].T


block = gb.Block(forward, HIDDEN, weights, causal=True, max_length=SPEC.max_length, reference=reference)
with tempfile.TemporaryDirectory() as folder:
    report = gb.verify(gb.build(block, folder, ring=2, tp=2), source=block)
print(f"{report}\nAgainst the reference: relative error {report['prefill'].error:.1e}")
assert report.ok and report.compared
