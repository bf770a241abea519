"""The cases that the onnx package generates for its own ops, put through ours."""

import numpy as np
import onnxruntime as ort
import pytest

from graphbuilder.runtime.backends.cpu import HOST
from tests.support.onnx_cases import CASES, traced


def test_the_cases_are_all_there():
    kinds = [case.model.graph.node[0].op_type for case in CASES]
    assert kinds.count("Attention") >= 80 and kinds.count("RotaryEmbedding") >= 8 and "TensorScatter" in kinds


@pytest.mark.parametrize("target", ["cpu", "portable"])
@pytest.mark.parametrize("case", CASES, ids=lambda case: case.name)
def test_case(case, target, tmp_path):
    graph, arrays, expected = traced(case, target)
    graph.save(tmp_path / "case.onnx")

    session = ort.InferenceSession(tmp_path / "case.onnx")
    binding = session.io_binding()
    given = {name: HOST.holding(array) for name, array in arrays.items()}
    for name, buffer in given.items():
        buffer.bind_input(binding, name)
    for name in graph.outputs:
        binding.bind_output(name)
    session.run_with_iobinding(binding)
    for value, wanted in zip(binding.get_outputs(), expected, strict=True):
        actual = HOST.adopt(value).read()
        assert actual.dtype == wanted.dtype
        # As in onnx's own runner, bfloat16 gets two units in its last place.
        rtol = 2**-6 if wanted.dtype.name == "bfloat16" else case.rtol
        np.testing.assert_allclose(
            actual.astype(np.float32), wanted.astype(np.float32), rtol=rtol, atol=case.atol
        )
