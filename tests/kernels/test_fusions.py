"""The light kernels between the products."""

import math
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from onnx import shape_inference

from tests.kernels.graphs import (
    RANDOM,
    THREADS,
    assert_close,
    examples,
    model_of,
    node,
    normal,
    run_native,
    session_options,
)
from tests.kernels.test_attention import attention, merged, rotated

ROWS, WIDTHS = st.sampled_from([1, 3, 400]), st.integers(1, 130)


@examples(30)
@given(RANDOM, ROWS, WIDTHS, st.sampled_from([None, ["y"], ["y", "", "", "sum"]]), THREADS)
def test_rms_norm(library, random, rows, width, skip_outputs, threads):
    feeds = {name: normal(random, 1, rows, width) for name in ["x", "residual"][: 1 + bool(skip_outputs)]}
    weight, op = normal(random, width), "com.microsoft.SkipSimplifiedLayerNormalization"
    norm = node(op if skip_outputs else "RMSNormalization", [*feeds, "w"], skip_outputs or ["y"], epsilon=0.1)
    model = model_of([norm], feeds, {"w": weight})
    y, *sums = run_native(library, model, feeds, ops=["RMSNorm"], threads=threads)
    x = sum(feeds.values()).astype(np.float64)
    assert_close(y, x / np.sqrt((x * x).mean(-1, keepdims=True) + 0.1) * weight)
    assert all(np.array_equal(each, x) for each in sums)


@examples(30)
@given(RANDOM, ROWS, WIDTHS, st.sampled_from([1, 200]), st.booleans(), THREADS)
def test_swiglu(library, random, rows, width, magnitude, is_one_tensor, threads):
    gate, up = normal(random, 2, rows, width) * magnitude
    feeds = {"both": np.hstack([gate, up])} if is_one_tensor else {"gate": gate, "up": up}
    nodes = [node("Split", ["both"], ["gate", "up"], axis=-1, num_outputs=2)] * is_one_tensor
    nodes += [
        node("Sigmoid", ["gate"], ["s"]),
        node("Mul", ["gate", "s"], ["silu"]),
        node("Mul", ["up", "silu"]),
    ]
    model = shape_inference.infer_shapes(model_of(nodes, feeds))
    (y,) = run_native(library, model, feeds, ops=["SwiGLU"], threads=threads)
    assert_close(y, gate * np.exp(-np.logaddexp(0, -gate.astype(np.float64))) * up)


@examples(30)
@given(RANDOM, ROWS, WIDTHS, st.sampled_from([None, ["y"], ["y", "", "", "sum"]]), THREADS)
def test_layer_norm(library, random, rows, width, skip_outputs, threads):
    feeds = {name: normal(random, 1, rows, width) + 9 for name in ["x", "residual"][: 1 + bool(skip_outputs)]}
    op = "com.microsoft.SkipLayerNormalization" if skip_outputs else "LayerNormalization"
    weight, bias = normal(random, 2, width)
    model = model_of(
        [node(op, [*feeds, "w", "b"], skip_outputs or ["y"], epsilon=0.1)], feeds, {"w": weight, "b": bias}
    )
    y, *sums = run_native(library, model, feeds, ops=["LayerNorm"], threads=threads)
    x = sum(feeds.values()).astype(np.float64)
    assert_close(y, (x - x.mean(-1, keepdims=True)) / np.sqrt(x.var(-1, keepdims=True) + 0.1) * weight + bias)
    assert all(np.array_equal(each, x) for each in sums)


ACTIVATIONS = {
    "relu": ([node("Relu", ["xw"], ["a"])], lambda x: np.maximum(x, 0)),
    "gelu": ([node("Gelu", ["xw"], ["a"])], lambda x: x / 2 * (1 + np.vectorize(math.erf)(x / 2**0.5))),
    "tanh": (
        [node("Gelu", ["xw"], ["a"], approximate="tanh")],
        lambda x: x / 2 * (1 + np.tanh((2 / np.pi) ** 0.5 * (x + 0.044715 * x**3))),
    ),
    "silu": (
        [node("Sigmoid", ["xw"], ["s"]), node("Mul", ["xw", "s"], ["a"])],
        lambda x: x * np.exp(-np.logaddexp(0, -x)),
    ),
}


@examples(40)
@given(
    RANDOM, st.sampled_from([1, 3, 50]), WIDTHS, st.sampled_from([*ACTIVATIONS]), st.sampled_from([0.3, 30])
)
def test_a_product_with_its_activation_and_residual(library, random, rows, width, name, magnitude):
    feeds = {"x": normal(random, rows, 9) * np.float32(magnitude), "residual": normal(random, rows, width)}
    weights, (activation, expected) = normal(random, 9, width), ACTIVATIONS[name]
    nodes = [node("MatMul", ["x", "w"], ["xw"]), *activation, node("Add", ["residual", "a"])]
    model = shape_inference.infer_shapes(model_of(nodes, feeds, {"w": weights}))
    assert len(library.prepare(model, Path(), session_options())[0].graph.node) == 1
    (y,) = run_native(library, model, feeds, ops=["MatMul"])
    assert_close(y, expected(feeds["x"].astype(np.float64) @ weights) + feeds["residual"])


@pytest.mark.parametrize(
    ("later", "expected"),
    [
        ([node("Add", ["xw", "r"], ["a"]), node("Relu", ["a"])], lambda y, r: np.maximum(y + r, 0)),
        ([node("Relu", ["xw"], ["a"]), node("Add", ["a", "xw"])], lambda y, r: np.maximum(y, 0) + y),
        ([node("Add", ["xw", "r"], ["a"]), node("Add", ["a", "r"])], lambda y, r: y + 2 * r),
        ([node("Add", ["xw", "xw"])], lambda y, r: 2 * y),
        (
            [node("Relu", ["xw"], ["a"]), node("Add", ["a", "column"])],
            lambda y, r: np.maximum(y, 0) + r[:, :1],
        ),
    ],
)
def test_fusing_keeps_the_order_of_the_steps(library, later, expected):
    x, weights, residual = normal(np.random.default_rng(0), 3, 5, 5)
    feeds = {"x": x, "r": residual, "column": residual[:, :1].copy()}
    model = model_of([node("MatMul", ["x", "w"], ["xw"]), *later], feeds, {"w": weights})
    (y,) = run_native(library, shape_inference.infer_shapes(model), feeds, ops=["MatMul"])
    assert_close(y, expected(x @ weights, residual))


@examples(20)
@given(RANDOM, st.integers(1, 60), st.sampled_from([2, 10, 32]), st.booleans(), THREADS)
def test_heads_are_turned_read_and_written_where_they_lie(
    library, random, tokens, size, interleaved, threads
):
    q, k, v = (normal(random, 2, heads, tokens, size) for heads in (4, 2, 2))
    angles, positions = normal(random, 9, size // 2), random.integers(0, 9, (2, tokens))
    feeds = {"x": np.concatenate([merged(v), merged(q), merged(k)], -1), "positions": positions}
    constants = {"widths": np.array([2, 4, 2]) * size, "parted": np.array([0, 0, -1, size])}
    constants |= {"merged": np.array([0, 0, -1]), "cos": np.cos(angles), "sin": np.sin(angles)}
    turning = {"num_heads": 4, "rotary_embedding_dim": size, "interleaved": int(interleaved)}
    nodes = [
        node("Split", ["x", "widths"], ["v", "unturned", "k"], axis=-1),
        node("RotaryEmbedding", ["unturned", "cos", "sin", "positions"], ["q"], **turning),
        *(node("Reshape", [name, "parted"], [f"{name}1"]) for name in "qkv"),
        *(node("Transpose", [f"{name}1"], [f"{name}2"], perm=[0, 2, 1, 3]) for name in "qkv"),
        node("Attention", ["q2", "k2", "v2"], ["y2"]),
        node("Transpose", ["y2"], ["y1"], perm=[0, 2, 1, 3]),
        node("Reshape", ["y1", "merged"]),
    ]
    model = shape_inference.infer_shapes(model_of(nodes, feeds, constants))
    assert len(library.prepare(model, Path(), session_options())[0].graph.node) == 2
    (y,) = run_native(library, model, feeds, ops=["Rotary", "Attention"], threads=threads)
    turn = angles[positions][:, None]
    assert_close(
        y, merged(attention(rotated(q, np.cos(turn), np.sin(turn), interleaved), k, v, 0, size**-0.5))
    )
