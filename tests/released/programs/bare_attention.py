"""Causal multi-query attention from bare ops, checked against NumPy and saved as standard ONNX."""

import numpy as np

import graphbuilder as gb
from graphbuilder import ops

HIDDEN, HEADS, HEAD_DIM = 96, 4, 16
random = np.random.default_rng(0)
wq = random.normal(0, HIDDEN**-0.5, (HIDDEN, HEADS * HEAD_DIM))
wk, wv = random.normal(0, HIDDEN**-0.5, (2, HIDDEN, HEAD_DIM))

with gb.Graph(target="portable") as graph:
    x = graph.input("x", "float32", ["batch", "seq", HIDDEN])
    q = ops.rotary(ops.split_heads(ops.matmul(x, wq), HEADS))
    k = ops.rotary(ops.split_heads(ops.matmul(x, wk), 1))
    v = ops.split_heads(ops.matmul(x, wv), 1)
    scores = ops.matmul(q, k, transpose_b=True, scale=HEAD_DIM**-0.5)
    earlier = ops.arange("seq") <= ops.unsqueeze(ops.arange("seq"), 1)
    probabilities = ops.softmax(ops.where(earlier, scores, -np.inf))
    graph.output("y", ops.merge_heads(ops.matmul(probabilities, v)))


def in_numpy(x):
    batch, seq, _ = x.shape
    turns = np.exp(1j * np.outer(np.arange(seq), 10000 ** -np.linspace(0, 1, HEAD_DIM // 2, endpoint=False)))

    def turned(projected):
        real, imaginary = np.split(projected.reshape(batch, seq, -1, HEAD_DIM).swapaxes(1, 2), 2, axis=-1)
        return (real + 1j * imaginary) * turns

    scores = (turned(x @ wq) @ turned(x @ wk).conj().swapaxes(2, 3)).real / HEAD_DIM**0.5
    odds = np.tril(np.exp(scores))
    attended = odds / odds.sum(axis=-1, keepdims=True) @ (x @ wv)[:, None]
    return attended.swapaxes(1, 2).reshape(batch, seq, -1)


report = gb.check_graph(graph, in_numpy)
print(f"{report.summary}; relative error {report['y'].error:.1e}")
graph.save("attention.onnx")
raise SystemExit(not report.ok)
