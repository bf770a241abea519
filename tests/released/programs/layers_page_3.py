import numpy as np
import graphbuilder as gb
from graphbuilder import layers

spec = gb.AttentionSpec(hidden_size=64, heads=4, rotary=gb.RotarySpec())
random = np.random.default_rng(0)
weights = {f"{i}.{name}_proj.weight": random.normal(0, 0.1, (64, 64)) for i in range(2) for name in "qkvo"}
weights["table.weight"] = random.normal(size=(100, 64))


def forward(weights, ids, tokens):
    return layers.pipeline(
        ids,
        tokens,
        lambda index, x: x + layers.Attention(spec, weights.scope(str(index)))(x, tokens),
        layers=2,
        hidden_size=64,
        embed=lambda ids: layers.Embedding(weights.scope("table"), 100, 64)(ids),
        head=lambda x: layers.Head(weights.scope("table"), 100, 64)(x),
    )


with gb.load(gb.build(gb.LanguageModel(forward, 100, weights), "own", tp=2, pp=2)) as model:
    print(model.generate_tokens([[1, 2, 3]], max_new_tokens=4))


def residual_attention(weights, x, tokens, context):
    return x + layers.Attention(spec, weights.scope("0"))(x, tokens)


first = {name: array for name, array in weights.items() if name.startswith("0.")}
block = gb.Block(residual_attention, hidden_size=64, weights=first, causal=True)
with gb.load(gb.build(block, "block", ring=2, tp=2)) as model:
    y = model.start().feed(random.normal(size=(1, 9, 64)))


def denoise(weights, x, timestep):
    tokens = layers.Tokens("batch", "seq")
    h = tokens.split(x) + gb.ops.unsqueeze(timestep, 1, 2)
    return {"noise": tokens.join(layers.Attention(spec.replace(causal=False), weights.scope("0"))(h, tokens))}


inputs = {"x": ("float32", ["batch", "seq", 64]), "timestep": ("float32", ["batch"])}
with gb.load(gb.build(gb.Function(denoise, inputs, first), "function", ulysses=2)) as model:
    noise = model.run({"x": random.normal(size=(1, 9, 64)), "timestep": [0.5]})["noise"]
