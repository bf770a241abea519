import numpy as np

import graphbuilder as gb
from graphbuilder import layers

spec = gb.AttentionSpec(hidden_size=64, heads=4, rotary=gb.RotarySpec())
random = np.random.default_rng(0)
weights = {f"attn.{name}_proj.weight": random.normal(0, 0.1, (64, 64)) for name in "qkvo"}


def forward(weights, x, tokens, context):
    return x + layers.Attention(spec, weights.scope("attn"))(x, tokens)


block = gb.Block(forward, hidden_size=64, weights=weights, causal=True)
with gb.load(gb.build(block, "block", ring=2, tp=2)) as model:
    y = model.start().feed(random.normal(size=(1, 9, 64)))
