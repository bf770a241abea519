"""The light kernels between the products."""

import numpy as np
from hypothesis import given
from hypothesis import strategies as st
from onnx import shape_inference

from tests.kernels.graphs import RANDOM, THREADS, assert_close, examples, model_of, node, normal, run_native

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
