"""The products by packed weights, dense and by expert."""

import math

import ml_dtypes
import numpy as np
import onnx
import pytest
from hypothesis import given
from hypothesis import strategies as st

import graphbuilder as gb
from graphbuilder import layers, ops
from tests.kernels.graphs import (
    RANDOM,
    THREADS,
    assert_close,
    examples,
    model_of,
    node,
    normal,
    run_native,
    run_stock,
    swapped_ops,
)

# On both sides of a tile, of the switch from streaming to sweeping, and of a task.
ROWS = st.integers(0, 40) | st.sampled_from([1, 73, 265])
BITS, BLOCKS = st.sampled_from([4, 8]), st.sampled_from([32, 32, 64, 128, 256])
FLOATS = st.sampled_from([ml_dtypes.bfloat16, np.float16, np.float32])


def pack(codes, bits):
    if bits == 8:
        return codes.astype(np.uint8)
    codes = np.pad(codes, [(0, 0)] * (codes.ndim - 1) + [(0, codes.shape[-1] % 2)])
    return (codes[..., ::2] | codes[..., 1::2] << 4).astype(np.uint8)


def quantized(random, shape, bits, block, has_zero_points=False):
    """MatMulNBits' operands for a matrix [..., outputs, inputs], and the weights that they stand for."""
    *rows, inputs = shape
    blocks = math.ceil(inputs / block)
    codes = random.integers(0, 1 << bits, (*rows, blocks, block))
    scales = (normal(random, *rows, blocks) / (1 << bits)).astype(np.float16).astype(np.float32)
    zeros = random.integers(0, 1 << bits, scales.shape) if has_zero_points else np.array(1 << bits - 1)
    weights = ((codes - zeros[..., None]) * scales[..., None]).reshape(*rows, -1)[..., :inputs]
    operands = {"codes": pack(codes, bits), "scales": scales}
    return operands | ({"zeros": pack(zeros, bits)} if has_zero_points else {}), weights


def nbits_model(x, operands, bits, block, **changes):
    inputs = [name * (name in operands) for name in ("codes", "scales", "zeros", "groups", "bias")]
    sizes = {"K": x.shape[-1], "N": len(operands["codes"]), "bits": bits, "block_size": block}
    product = node("com.microsoft.MatMulNBits", ["x", *inputs], **sizes | {"accuracy_level": 4} | changes)
    return model_of([product], {"x": x}, operands)


def whole_steps(random, rows, inputs):
    """Activations that rounding to 8 bits does not change: each run of 32 peaks at 127 steps."""
    steps = random.integers(-127, 128, (rows, inputs))
    steps[:, ::32] = random.choice([-127, 127], steps[:, ::32].shape)
    return (steps * 2.0 ** random.integers(-12, 8, (rows, 1))).astype(np.float32)


@examples(120)
@given(RANDOM, ROWS, st.integers(1, 300), st.integers(1, 150), BITS, BLOCKS, st.booleans(), THREADS)
def test_integer_weights(library, random, rows, inputs, outputs, bits, block, has_zero_points, threads):
    operands, weights = quantized(random, (outputs, inputs), bits, block, has_zero_points)
    x, bias = whole_steps(random, rows, inputs), normal(random, outputs)
    model = nbits_model(x, operands | {"bias": bias}, bits, block)
    (y,) = run_native(library, model, {"x": x}, ops=["MatMul"], threads=threads)
    assert y.shape == (rows, outputs)
    assert (np.abs(y - (x @ weights.T + bias)) <= 1e-5 * (np.abs(x) @ (np.abs(weights.T) + 1) + 4)).all()


@pytest.mark.parametrize("rows", [1, 30, 40])
@pytest.mark.parametrize("bits", [4, 8])
def test_the_largest_codes_do_not_saturate(library, bits, rows):
    x = np.outer(np.resize([127, -127], rows), np.ones(512)).astype(np.float32)
    codes = np.broadcast_to(np.array([0, (1 << bits) - 1])[:, None, None], (2, 2, 256))
    model = nbits_model(x, {"codes": pack(codes, bits), "scales": np.ones((2, 2), np.float32)}, bits, 256)
    (y,) = run_native(library, model, {"x": x}, ops=["MatMul"])
    assert_close(y, x @ (codes.reshape(2, -1).T - (1 << bits - 1)))


@pytest.mark.parametrize("magnitude", [1e-20, 1, 1e20])
@pytest.mark.parametrize("bits", [4, 8])
def test_activations_are_rounded_to_nearest_by_block_and_scales_keep_their_range(library, bits, magnitude):
    random = np.random.default_rng(0)
    operands, weights = quantized(random, (70, 256), bits, 32)
    operands["scales"] = operands["scales"] / np.float32(magnitude)
    x = normal(random, 9, 8, 32) * np.float32(magnitude) * 10 ** normal(random, 9, 8, 1)
    steps = np.abs(x).max(-1, keepdims=True).astype(np.float64) / 127
    rounded, x = (np.rint(x / steps) * steps).reshape(9, -1), x.reshape(9, -1)
    (y,) = run_native(library, nbits_model(x, operands, bits, 32), {"x": x}, ops=["MatMul"])
    assert_close(y, rounded @ weights.T / magnitude, 1e-3)


@pytest.mark.parametrize("poison", [np.nan, np.inf])
def test_a_number_that_is_not_finite_spoils_its_own_row_and_no_other(library, poison):
    random = np.random.default_rng(0)
    x = normal(random, 3, 64)
    x[1, 40] = poison
    model = nbits_model(x, quantized(random, (8, 64), 4, 32)[0], 4, 32)
    (y,) = run_native(library, model, {"x": x}, ops=["MatMul"])
    assert np.isfinite(y).sum(1).tolist() == [8, 0, 8]


@pytest.mark.parametrize("bits", [4, 8])
def test_a_row_depends_on_neither_its_batch_nor_the_threads(library, bits):
    random = np.random.default_rng(0)
    x, (operands, _) = normal(random, 300, 200), quantized(random, (333, 200), bits, 32, True)
    results = [
        run_native(library, nbits_model(x[:n], operands, bits, 32), {"x": x[:n]}, ops=["MatMul"], threads=t)
        for n, t in ((300, 1), (1, 1), (1, 7), (5, 2), (19, 3), (300, 7))
    ]
    for (y,) in results:
        assert_close(y, results[0][0][: len(y)], 1e-6)


@examples(80)
@given(RANDOM, ROWS, st.integers(1, 100), st.integers(1, 150), FLOATS, st.booleans(), THREADS)
def test_float_weights(library, random, rows, inputs, outputs, dtype, is_gemm, threads):
    x, bias = normal(random, rows, inputs), normal(random, outputs)
    weights = normal(random, outputs, inputs).astype(dtype).astype(np.float32)
    if is_gemm:
        nodes, stored = [node("Gemm", ["x", "w", "bias"], transB=1, alpha=0.3)], weights
    else:
        nodes, stored = [node("MatMul", ["x", "w"], ["xw"]), node("Add", ["bias", "xw"])], weights.T
    model = model_of(nodes, {"x": x}, {"w": stored, "bias": bias})
    (y,) = run_native(library, model, {"x": x}, ops=["MatMul"], threads=threads)
    assert_close(y, x.astype(np.float64) @ weights.T * (0.3 if is_gemm else 1) + bias)


def test_one_float_weight_that_needs_32_bits_keeps_them(library):
    weights, feeds = np.ones((300, 300), np.float32), {"x": np.eye(300, dtype=np.float32)[-1:]}
    weights[-1, -1] = 1.0001
    model = model_of([node("MatMul", ["x", "w"])], feeds, {"w": weights})
    assert np.array_equal(run_native(library, model, feeds, ops=["MatMul"])[0], weights[-1:])


@pytest.mark.parametrize("rows", [2, 70])
@pytest.mark.parametrize("half", [ml_dtypes.bfloat16, np.float16])
def test_float_weights_that_are_stored_in_16_bits(library, half, rows):
    random = np.random.default_rng(0)
    weights, feeds = normal(random, 50, 37).astype(half), {"x": normal(random, rows, 50)}
    nodes = [node("Cast", ["w"], ["wide"], to=onnx.TensorProto.FLOAT), node("MatMul", ["x", "wide"])]
    model = onnx.shape_inference.infer_shapes(model_of(nodes, feeds, {"w": weights}))
    assert_close(
        run_native(library, model, feeds, ops=["MatMul"])[0], feeds["x"] @ weights.astype(np.float64)
    )


@pytest.mark.parametrize(
    ("operand", "block", "changes"),
    [
        ({}, 32, {"accuracy_level": 1}),
        ({}, 32, {"new_attribute": 1}),
        ({}, 16, {}),
        ({"groups": np.zeros(64, np.int32)}, 32, {}),
        ({"zeros": np.zeros((8, 1), np.float32)}, 32, {}),
        ({"scales": np.zeros((8, 1), np.float32)}, 32, {}),
    ],
)
def test_a_node_that_asks_for_more_is_left_alone(library, operand, block, changes):
    operands, _ = quantized(np.random.default_rng(0), (8, 64), 4, block)
    x = np.ones((1, 64), np.float32)
    assert not swapped_ops(library, nbits_model(x, operands | operand, 4, block, **changes))


@examples(25)
@given(RANDOM, ROWS.filter(bool), st.sampled_from([64, 192, 256, 320, 512]), st.integers(1, 70))
def test_our_int8_with_its_rotation(library, tmp_path_factory, random, rows, inputs, outputs):
    weights, x = normal(random, outputs, inputs), normal(random, 1, rows, inputs)
    with gb.Graph("cpu", quantize="int8") as graph:
        graph.output(
            "y", ops.linear(graph.input("x", "float32", x.shape), layers.Weight.from_array("w", weights))
        )
    graph.save(path := tmp_path_factory.mktemp("int8") / "model.onnx")
    (y,) = run_native(library, onnx.load(path), {"x": x}, ops=["MatMul"])
    # Rounding each side to 8 bits adds about 0.7% of noise.
    assert np.abs(y - x @ weights.T).max() < 0.06 * math.sqrt(inputs)


def mixture(x, logits, top_k, gate_up, down, biases, alpha, beta, limit):
    y = np.zeros(x.shape)
    for token, scores in enumerate(logits.astype(np.float64)):
        chosen = np.argsort(-scores)[:top_k]
        for expert, share in zip(chosen, np.exp(scores[chosen]) / np.exp(scores[chosen]).sum(), strict=True):
            both = gate_up[expert] @ x[token].astype(np.float64) + biases[0][expert]
            gate, up = np.minimum(both[::2], limit), np.clip(both[1::2], -limit, limit)
            activation = gate / (1 + np.exp(-alpha * gate)) * (up + beta)
            y[token] += share * (down[expert] @ activation + biases[1][expert])
    return y


@examples(40)
@given(RANDOM, st.integers(1, 50), st.integers(1, 6), st.sampled_from([4, 8, 16]), THREADS, st.data())
def test_experts(library, random, tokens, experts, bits, threads, data):
    sizes = st.integers(1, 70) if bits == 16 else st.sampled_from([32, 96])
    hidden, inner, top_k = data.draw(sizes), data.draw(sizes), data.draw(st.integers(1, experts))
    alpha, beta, limit = data.draw(st.sampled_from([(1.0, 0.0, math.inf), (1.702, 1.0, 3.0)]))
    constants, matrices, biases = {}, [], []
    for index, shape in enumerate([(experts, 2 * inner, hidden), (experts, hidden, inner)]):
        if bits == 16:
            weights = (normal(random, *shape) / 4).astype(np.float16).astype(np.float32)
            operands = {"weights": weights}
        else:
            operands, weights = quantized(random, shape, bits, 32)
            operands["codes"] = operands["codes"].reshape(*shape[:2], -1)
        matrices.append(weights)
        biases.append(normal(random, *shape[:2]))
        constants |= {f"{name}{index}": x for name, x in (operands | {"bias": biases[-1]}).items()}
    options = {"k": top_k, "activation_alpha": alpha, "activation_beta": beta, "swiglu_limit": limit}
    options |= {"activation_type": "swiglu", "swiglu_fusion": 1, "normalize_routing_weights": 1}
    options |= {} if bits == 16 else {"expert_weight_bits": bits, "block_size": 32, "accuracy_level": 4}
    feeds = {"x": whole_steps(random, tokens, hidden), "logits": normal(random, tokens, experts)}
    feeds["x"] /= np.abs(feeds["x"]).max(1, keepdims=True)
    op = "com.microsoft.MoE" if bits == 16 else "com.microsoft.QMoE"
    model = model_of([node(op, [*feeds, *constants], **options)], feeds, constants)
    (y,) = run_native(library, model, feeds, ops=["MoE"], threads=threads)
    # The second product of a quantized expert rounds its activations to 8 bits.
    expected = mixture(*feeds.values(), top_k, *matrices, biases, alpha, beta, limit)
    assert_close(y, expected, 1e-5 if bits == 16 else 3e-2)


def test_products_of_one_input_are_joined(library):
    random = np.random.default_rng(0)
    x, (operands, _) = whole_steps(random, 21, 64), quantized(random, (37, 64), 4, 32)
    nodes = [
        node("MatMul", ["x", "w"], ["a"]),
        node(
            "com.microsoft.MatMulNBits", ["x", *operands], ["b"], K=64, N=37, block_size=32, accuracy_level=4
        ),
        node("Concat", ["a", "b"], axis=-1),
    ]
    model = model_of(nodes, {"x": x}, operands | {"w": np.eye(64, 5, dtype=np.float32)})
    (y,) = run_native(library, model, {"x": x}, ops=["MatMul"], threads=3)
    assert_close(y, run_stock(model, {"x": x})[0], 1e-2)
