"""Files that llama.cpp itself converted and quantized, against it and against their originals."""

import pytest

import graphbuilder as gb
from tests.gguf import peer
from tests.gguf.converted import CHANGES, ROW, converted, tolerance_beside_llama_cpp
from tests.support import tiny

pytestmark = pytest.mark.llama_cpp


def our_logits(path, kernels="stock", **options):
    with gb.load(
        gb.build(path, path.with_name("out"), force=True, **options), threads=1, kernels=kernels
    ) as model:
        return model.start().feed([ROW], all_positions=True)[0]


@pytest.mark.parametrize("name", CHANGES)
def test_each_architecture(tmp_path, name):
    path, oracle = converted(name, tmp_path)
    ours = our_logits(path)
    assert tiny.relative_error(ours, tiny.logits(oracle, ROW)) < 1e-4
    # llama.cpp aborts on an index this small.
    if name not in tiny.SPARSE:
        assert tiny.relative_error(ours, peer.logits(path, ROW)) < tolerance_beside_llama_cpp(path)
