"""Three ways to choose keys, each verified on ring x tensor ranks: MoBA, Quest and DeepSeek's indexer."""

import tempfile

import numpy as np

import graphbuilder as gb
from graphbuilder import layers, ops

HIDDEN, INDEX_HEADS, INDEX_SIZE = 64, 4, 16
SPEC = gb.AttentionSpec(hidden_size=HIDDEN, heads=4, kv_heads=2, rotary=gb.RotarySpec(), max_length=256)


def moba(layer, weights):
    """A block's key is the mean of its keys, and a query always sees its own block (Lu et al., 2025)."""
    return layers.Index(
        layer.q, layer.k, top_k=3, block=8, pool=lambda keys, starts: keys.mean(3), recent=1, per_kv_head=True
    )


def quest(layer, weights):
    """A block scores the most that a key within its bounds could (Tang et al., 2024)."""

    def bounds(keys, starts):
        return ops.concat([keys.max(3), -keys.min(3)])

    q = ops.concat([ops.relu(layer.q), ops.relu(-layer.q)])
    return layers.Index(q, layer.k, top_k=3, block=8, pool=bounds, recent=1, per_kv_head=True)


def deepseek(layer, weights):
    """A few small heads of its own score every key, and all heads share the choice (DeepSeek-V3.2)."""

    def project(name, size):
        return layers.Linear(weights.scope(f"index_{name}"), HIDDEN, size)(layer.x)

    def turned(x, heads):
        return ops.rotary(ops.split_heads(x, heads), layer.tokens.positions())

    return layers.Index(
        turned(project("q", INDEX_HEADS * INDEX_SIZE), INDEX_HEADS),
        turned(project("k", INDEX_SIZE), 1),
        top_k=16,
        weights=project("weights", INDEX_HEADS),
        score_mod=lambda score, head, query, key: ops.relu(score),
    )


def block_of(choose, **more_rows):
    def forward(weights, x, tokens, context):
        return layers.Attention(SPEC, weights, choose=lambda layer: choose(layer, weights))(x, tokens)

    random, rows = np.random.default_rng(0), {"q_proj": 64, "k_proj": 32, "v_proj": 32, "o_proj": 64}
    weights = {f"{name}.weight": random.normal(0, 0.2, (n, HIDDEN)) for name, n in (rows | more_rows).items()}
    return gb.Block(forward, HIDDEN, weights, causal=True, max_length=SPEC.max_length)


INDEX_ROWS = {"index_q": INDEX_HEADS * INDEX_SIZE, "index_k": INDEX_SIZE, "index_weights": INDEX_HEADS}
for block in (block_of(moba), block_of(quest), block_of(deepseek, **INDEX_ROWS)):
    with tempfile.TemporaryDirectory() as folder:
        report = gb.verify(gb.build(block, folder, ring=2, tp=2), source=block)
    print(f"{report}\nAgainst one rank: relative error {report['one rank'].error:.1e}")
    assert report.ok
