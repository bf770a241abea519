import numpy as np

import graphbuilder as gb
from graphbuilder import ops

w = np.random.default_rng(0).normal(0, 0.1, (64, 32))

with gb.Graph(target="portable") as graph:
    x = graph.input("x", "float32", ["batch", "seq", 64])
    graph.output("y", ops.softmax(ops.matmul(x, w) * 2))

assert gb.check_graph(graph, lambda x: np.exp(2 * x @ w) / np.exp(2 * x @ w).sum(-1, keepdims=True)).ok
graph.save("softmax.onnx")

with gb.Graph(target="cpu") as graph:
    packed = graph.input("qkv", "float32", ["batch", "seq", 10 * 64])
    q, k, v = map(ops.split_heads, ops.split(packed, [8 * 64, 64, 64]), [8, 1, 1])
    cache = ops.KVCache(ops.Step.declare(), heads=1, head_dim=64)
    table = ops.rotary_table(64, gb.RotarySpec(fraction=0.5, interleaved=True), max_length=2048)
    y = ops.attention(q, k, v, ops.Mask(causal=True), rotary=table, cache=cache)
    graph.output("y", ops.merge_heads(y))
graph.save("mqa.onnx")
