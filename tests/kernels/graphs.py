"""Small graphs of stock nodes, and running them on our kernels."""

import os
from pathlib import Path

import numpy as np
import onnxruntime as ort
from hypothesis import settings
from hypothesis import strategies as st
from onnx import helper, numpy_helper

from graphbuilder.core.target import MICROSOFT
from graphbuilder.kernels.swap.editing import DOMAIN

THREADS = st.sampled_from([1, 2, 5])
RANDOM = st.integers(0, 2**16).map(np.random.default_rng)


def examples(count):
    """The settings of a property test. An emulator is slow, and runs a third of the examples."""
    return settings(max_examples=count // 3 if os.environ.get("TEST_EMULATOR") else count)


def node(op, inputs, outputs=("y",), **attributes):
    """`op` is a name such as MatMul or com.microsoft.MoE."""
    domain, _, name = op.rpartition(".")
    return helper.make_node(name, inputs, outputs, domain=domain, **attributes)


def model_of(nodes, feeds, constants=(), outputs=None):
    def declare(name, array):
        return helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(array.dtype), array.shape)

    graph = helper.make_graph(
        nodes,
        "test",
        [declare(*each) for each in feeds.items()],
        [helper.make_empty_tensor_value_info(name) for name in outputs or nodes[-1].output if name],
        [numpy_helper.from_array(array, name) for name, array in dict(constants).items()],
    )
    opsets = [helper.make_opsetid(*each) for each in (("", 24), (MICROSOFT, 1))]
    return helper.make_model(graph, opset_imports=opsets, ir_version=10)


def session_options(threads=1):
    options = ort.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = threads, 4
    # Each tensor then has an allocation of its own, whose ends AddressSanitizer watches.
    options.enable_cpu_mem_arena = options.enable_mem_pattern = False
    return options


def native_ops(model):
    graphs = [each.g for parent in model.graph.node for each in parent.attribute if each.HasField("g")]
    return [each.op_type for graph in (model.graph, *graphs) for each in graph.node if each.domain == DOMAIN]


def swapped_ops(library, model):
    return native_ops(library.prepare(model, Path(), session_options())[0])


def run_native(library, model, feeds, *, ops, threads=1, folder=Path(), caches=()):
    """The model's outputs, after checking that exactly these `ops` of ours compute them."""
    options = session_options(threads)
    swapped, _packed = library.prepare(model, folder, options, caches)
    assert native_ops(swapped) == ops
    return ort.InferenceSession(swapped.SerializeToString(), options).run(None, feeds)


def run_stock(model, feeds):
    return ort.InferenceSession(model.SerializeToString(), session_options()).run(None, feeds)


def normal(random, *shape):
    return random.standard_normal(shape, np.float32)


def assert_close(actual, expected, tolerance=1e-5):
    assert actual.shape == expected.shape
    assert np.abs(actual - expected).max(initial=0) <= tolerance * np.abs(expected).max(initial=1e-30)
