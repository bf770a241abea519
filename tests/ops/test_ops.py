"""Each op against NumPy, and what it says to operands that do not fit."""

import math
import re

import numpy as np
import onnx
import onnxruntime as ort
import pytest

import graphbuilder as gb
from graphbuilder import layers, ops

W = np.random.default_rng(1).normal(size=(12, 5))
SCALE, SHIFT = np.linspace(0.5, 2, 12), np.linspace(-1, 1, 12)


def softmax(x, axis=-1):
    return np.exp(x) / np.exp(x).sum(axis, keepdims=True)


def rms(x):
    return x / np.sqrt((x**2).mean(-1, keepdims=True) + 1e-5) * SCALE


def layer_norm(x):
    return rms(x - x.mean(-1, keepdims=True)) + SHIFT


def turned(x, pairs):
    y = x[:, None].copy()
    for j, (a, b) in enumerate(pairs):
        angle = np.arange(x.shape[1]) * 100.0 ** (-j / len(pairs))
        y[:, 0, :, a] = x[..., a] * np.cos(angle) - x[..., b] * np.sin(angle)
        y[:, 0, :, b] = x[..., b] * np.cos(angle) + x[..., a] * np.sin(angle)
    return y


def rotary(x, **spec):
    return ops.rotary(ops.split_heads(x, 1), table=ops.rotary_table(12, gb.RotarySpec(theta=100, **spec), 64))


# For x [batch, seq, 12]: what the graph does, and the same in NumPy.
CASES = {
    "operators": (lambda x: -(2 - x) * x / 3 + 1 / (x * x + 1),) * 2,
    "array operand": (lambda x: SCALE * x,) * 2,
    "where": (
        lambda x: ops.where((x > 0) & ~(x >= 1) | (x < -1), x, 7),
        lambda x: np.where((x > 0) & (x < 1) | (x < -1), x, 7),
    ),
    "equal": (
        lambda x: ops.where(ops.relu(x) == 0, 1, ops.where(x != x, 2, x)),
        lambda x: np.where(x > 0, x, 1),
    ),
    "integers": (
        lambda x: ops.where(ops.equal(abs(ops.arange(12) - 7) % 3, 1), x, 0),
        lambda x: x * (abs(np.arange(12) - 7) % 3 == 1),
    ),
    "powers": (lambda x: ops.sqrt(x**2 + 2**x), lambda x: np.sqrt(x**2 + 2**x)),
    "waves": (
        lambda x: ops.sin(x) * ops.cos(x) + ops.sigmoid(x),
        lambda x: np.sin(2 * x) / 2 + 1 / (1 + np.exp(-x)),
    ),
    "mean": (lambda x: ops.reduce_mean(x, 1), lambda x: x.mean(1, keepdims=True)),
    "top values": (lambda x: ops.top_k(x, 3)[0], lambda x: -np.sort(-x)[..., :3]),
    "top indices": (lambda x: ops.top_k(x, 3)[1], lambda x: np.argsort(-x)[..., :3]),
    "gather": (
        lambda x: ops.gather(x, ops.constant([[3, 0], [3, 11]]), 2),
        lambda x: x[..., [[3, 0], [3, 11]]],
    ),
    "clamp": (lambda x: ops.minimum(ops.maximum(x, -0.5), 0.2), lambda x: x.clip(-0.5, 0.2)),
    "log of exp": (lambda x: ops.log(ops.exp(x) + 1), lambda x: np.log1p(np.exp(x))),
    "relu": (ops.relu, lambda x: np.maximum(x, 0)),
    "silu": (ops.silu, lambda x: x / (1 + np.exp(-x))),
    "gelu": (ops.gelu, lambda x: x * (1 + np.vectorize(math.erf)(x / 2**0.5)) / 2),
    "sum": (lambda x: ops.reduce_sum(x, 1), lambda x: x.sum(1, keepdims=True)),
    "max": (ops.reduce_max, lambda x: x.max(-1, keepdims=True)),
    "argmax": (ops.argmax, lambda x: x.argmax(-1, keepdims=True)),
    "matmul": (lambda x: ops.matmul(x, W), lambda x: x @ W),
    "scores": (lambda x: ops.matmul(x, x, transpose_b=True, scale=0.3), lambda x: 0.3 * x @ x.swapaxes(1, 2)),
    "linear": (lambda x: ops.linear(x, layers.Weight.from_array("w", W.T)), lambda x: x @ W),
    "softmax": (lambda x: ops.softmax(x + 500, 1), lambda x: softmax(x, 1)),
    "unstable softmax": (lambda x: ops.softmax(x, stable=False), softmax),
    "rms_norm": (lambda x: ops.rms_norm(x, ops.constant(SCALE)), rms),
    "layer_norm": (lambda x: ops.layer_norm(x, ops.constant(SCALE), ops.constant(SHIFT)), layer_norm),
    "add_norm": (
        lambda x: ops.concat(ops.add_norm(x, x * x, ops.constant(SCALE))),
        lambda x: np.concatenate([rms(x + x * x), x + x * x], -1),
    ),
    "half-split rotary": (rotary, lambda x: turned(x, [(j, j + 6) for j in range(6)])),
    "partial rotary": (lambda x: rotary(x, fraction=0.5), lambda x: turned(x, [(0, 3), (1, 4), (2, 5)])),
    "interleaved rotary": (
        lambda x: rotary(x, fraction=0.5, interleaved=True),
        lambda x: turned(x, [(0, 1), (2, 3), (4, 5)]),
    ),
    "reshape": (
        lambda x: ops.reshape(x, ["seq", 3, "batch", -1]),
        lambda x: x.reshape(x.shape[1], 3, len(x), 4),
    ),
    "flatten": (lambda x: ops.reshape(x, [-1, 12]), lambda x: x.reshape(-1, 12)),
    "transpose": (lambda x: ops.transpose(x, [2, 0, 1]), lambda x: x.transpose(2, 0, 1)),
    "split and concat": (lambda x: ops.concat(ops.split(x, [5, 7])[::-1]), lambda x: np.roll(x, 7, -1)),
    "concat names": (
        lambda x: ops.concat([x, ops.narrow(x, 1, 2, 3)], 1),
        lambda x: np.concatenate([x, x[:, 2:5]], 1),
    ),
    "pad after a transpose": (
        lambda x: ops.transpose(ops.pad(ops.transpose(x, (0, 2, 1)), 1, 15, before=1), (0, 2, 1)),
        lambda x: np.pad(x, ((0, 0), (0, 0), (1, 2))),
    ),
    "softplus": (lambda x: ops.softplus(9 * x), lambda x: np.logaddexp(0, 9 * x)),
    "causal_conv": (
        lambda x: ops.causal_conv(x, ops.constant(W[:, None, :2], "float32")),
        lambda x: x * W[:, 1] + np.pad(x, ((0, 0), (1, 0), (0, 0)))[:, :-1] * W[:, 0],
    ),
    "linear_attention": (
        lambda x: ops.linear_attention(*[ops.unsqueeze(x, 2)] * 3, ops.narrow(x, 2, 0, 1) * 0 - 1),
        lambda x: (
            np.tril(x @ x.swapaxes(1, 2) * np.exp(-abs(np.subtract.outer(*[range(x.shape[1])] * 2)))) @ x
        )[:, :, None],
    ),
    "pad": (
        lambda x: ops.pad(x, 1, "2*seq", before=1),
        lambda x: np.pad(x, [(0, 0), (1, x.shape[1] - 1), (0, 0)]),
    ),
    "expand": (lambda x: ops.expand(ops.unsqueeze(x, 0), [2, *x.shape]), lambda x: np.stack([x, x])),
    "take": (
        lambda x: ops.take(
            x, ops.expand(ops.unsqueeze(ops.size("seq") - 1 - ops.arange("seq"), 0), x.shape[:2])
        ),
        lambda x: x[:, ::-1],
    ),
    "heads": (lambda x: ops.merge_heads(ops.split_heads(x, 3) * 2), lambda x: x * 2),
}


@pytest.mark.parametrize("target", ["portable", "cpu"])
@pytest.mark.parametrize("name", CASES)
def test_op_matches_numpy(name, target):
    emit, reference = CASES[name]
    with gb.Graph(target) as graph:
        graph.output("y", emit(graph.input("x", "float32", ["batch", "seq", 12])))
    report = gb.check_graph(graph, reference)
    assert report.ok, report.checks


@pytest.mark.parametrize("reduce", ["sum", "mean"])
@pytest.mark.parametrize("axis", range(4))
def test_a_reduction_for_cuda_matches_numpy(reduce, axis):
    with gb.Graph("cuda") as graph:
        graph.output("y", getattr(graph.input("x", "float32", [2, "seq", 4, 5]), reduce)(axis))
    report = gb.check_graph(graph, lambda x: getattr(x, reduce)(axis))
    assert report.ok, report.checks


MISTAKES = {
    "the inner sizes differ: 12 and 5": lambda x: ops.matmul(x, W.T),
    "the dtypes differ": lambda x: x + ops.cast(x, "fp16"),
    "do not broadcast": lambda x: x * ops.transpose(x, [1, 0, 2]),
    "cannot take a fraction": lambda x: ops.cast(x, "int64") * 0.5,
    "it takes float32": lambda x: ops.softmax(ops.cast(x, "int32")),
    "there is no axis 3": lambda x: ops.softmax(x, 3),
    "does not divide into 5 heads": lambda x: ops.split_heads(x, 5),
    "does not fit the shape": lambda x: ops.reshape(x, ["batch", 12]),
    "do not add up": lambda x: ops.split(x, [5, 5]),
    "outside the axis": lambda x: ops.narrow(x, 2, 10, 3),
    "parameters must be [12]": lambda x: ops.rms_norm(x, ops.constant([1.0])),
    "4 axes": lambda x: ops.attention(x, x, x),
    "same head size": lambda x: ops.attention(ops.split_heads(x, 2), *[ops.split_heads(x, 1)] * 2),
    "must be an ops.Mask": lambda x: ops.attention(*[ops.split_heads(x, 2)] * 3, x),
    "mask does not fit": lambda x: ops.attention(*[ops.split_heads(x, 2)] * 3, ops.Mask(dense=x)),
    "turns pairs": lambda x: ops.rotary(ops.split_heads(x, 4)),
    "one start for each row": lambda x: ops.scatter(x, x, ops.constant([0, 0])),
    "no value until the graph runs": lambda x: bool(x > 0),
    "does not have 13 entries": lambda x: ops.top_k(x, 13),
    "rank 0 is not once in": lambda x: ops.all_reduce(x, (1, 2)),
    "two different weights are named 'w'": lambda x: [
        ops.parameter(layers.Weight.from_array("w", values)) for values in (SCALE, SHIFT)
    ],
    "no tensor has the dimension 'time'": lambda x: ops.arange("time"),
}


@pytest.mark.parametrize("message", MISTAKES)
def test_a_mistake_raises_at_the_call_and_names_the_layer(message):
    with gb.Graph() as graph, graph.scope("encoder.3"):
        x = graph.input("x", "float32", ["batch", "seq", 12])
        with pytest.raises(gb.Error, match=rf"in encoder\.3: .*{re.escape(message)}"):
            MISTAKES[message](x)


def test_an_error_shows_both_operands():
    with gb.Graph() as graph, pytest.raises(gb.Error, match=r"given float32\[batch, 4\], float32\[12, 5\]"):
        ops.matmul(graph.input("x", "float32", ["batch", 4]), W)


def test_ops_need_their_own_graph():
    with pytest.raises(gb.Error, match="there is no graph"):
        ops.arange("seq")
    x, y = (gb.Graph().input("x", "float32", [1]) for _ in range(2))
    with pytest.raises(gb.Error, match="not a tensor of this graph"):
        x + y


def test_only_the_stable_softmax_survives_large_scores():
    with gb.Graph() as graph:
        x = graph.input("x", "float32", [2])
        graph.output("stable", ops.softmax(x))
        graph.output("unstable", ops.softmax(x, stable=False))
    report = gb.check_graph(graph, lambda x: (softmax(x - 100),) * 2, {"x": [100, 101]})
    assert [report[name].status for name in graph.outputs] == ["passed", "failed"]


@pytest.mark.parametrize("target", ["portable", "cpu"])
@pytest.mark.parametrize("scores", [False, True])
@pytest.mark.parametrize("hidden_by", ["boolean", "additive", "lengths"])
def test_a_query_that_sees_no_key_gives_exact_zeros(tmp_path, target, scores, hidden_by):
    visible = np.array([False, True]).reshape(2, 1, 1, 1).repeat(3, 3)
    with gb.Graph(target) as graph:
        q = graph.input("q", "float32", [2, 2, 3, 8])
        masks = {
            "boolean": ops.Mask(dense=ops.constant(visible)),
            "additive": ops.Mask(dense=ops.constant(np.where(visible, 0, -np.inf))),
            "lengths": ops.Mask(key_lengths=ops.constant([0, 3])),
        }
        mask = masks[hidden_by]
        graph.output(
            "y", ops.attention_and_scores(q, q, q, mask)[0] if scores else ops.attention(q, q, q, mask)
        )
    graph.save(tmp_path / "graph.onnx")
    (y,) = ort.InferenceSession(tmp_path / "graph.onnx").run(None, {"q": np.ones((2, 2, 3, 8), np.float32)})
    assert not y[0].any()
    np.testing.assert_allclose(y[1], 1, rtol=1e-6)


def test_equal_work_is_emitted_once_but_collectives_never_merge(tmp_path):
    from graphbuilder.core.sharding import Mesh

    with gb.Graph("portable", mesh=Mesh(tp=2)) as graph:
        x = graph.input("x", "float32", [4])
        ops.exp(x), ops.send(x, 1)
        graph.output(
            "y",
            ops.all_reduce(ops.tanh(x), (0, 1))
            + ops.all_reduce(ops.tanh(x), (0, 1))
            + ops.all_reduce(x, (0,)),
        )
    graph.save(tmp_path / "graph.onnx")
    emitted = [node.op_type for node in onnx.load(tmp_path / "graph.onnx").graph.node]
    assert emitted == ["Send", "Tanh", "AllReduce", "AllReduce", "Add", "Add"]


@pytest.mark.parametrize(
    ("fields", "options", "chosen", "reason"),
    [
        ({"kv_heads": 1}, {}, "folded", None),
        ({"kv_heads": 2}, {}, "group_query", "fewer than 6"),
        ({"kv_heads": 2, "head_dim": 128}, {}, "folded", None),
        ({"head_dim": 12}, {}, "standard", "head size 12 does not divide by 8"),
        ({"mask": True}, {}, "standard", "dense mask"),
        ({}, {"target": "portable"}, "standard", "only standard ops"),
        ({"causal": False}, {}, "multi_head", "causal attention with a cache"),
        ({"probabilities": True}, {}, "primitive", "scores are an output"),
    ],
)
def test_the_manifest_says_which_lowering_and_why(tmp_path, fields, options, chosen, reason):
    from graphbuilder.folder.reading import read_manifest

    gb.build(gb.AttentionSpec(hidden_size=128, heads=8, **fields), tmp_path, **options)
    (lowering,) = read_manifest(tmp_path).main.ranks[0].lowerings
    assert lowering.chosen == chosen
    assert reason in " ".join(lowering.declined.values()) if reason else not lowering.declined
