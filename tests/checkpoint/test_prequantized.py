"""GPTQ, AWQ, compressed-tensors and fp8 checkpoints, packed here from their published layouts."""

import numpy as np
import onnx
import pytest
import torch

import graphbuilder as gb
from graphbuilder.folder.reading import read_manifest
from graphbuilder.kernels.swap import preview_swap
from tests.support.checkpoints import assert_same_logits, edit
from tests.support.prequantized import FORMATS, awq, integers, write


@pytest.mark.parametrize("options", [{}, {"target": "portable", "tp": 2}], ids=["cpu", "portable-tp"])
@pytest.mark.parametrize("name", FORMATS)
@pytest.mark.slow
def test_the_logits_are_those_of_codes_times_scales(tmp_path, name, options):
    pack, storage = FORMATS[name]
    folder = assert_same_logits(tmp_path / "source", write(tmp_path / "source", pack), **options)
    assert read_manifest(folder).main.storage.get("layers.1.self_attn.k_proj.weight") == (
        storage and {storage: 64}
    )


@pytest.mark.parametrize(
    "options", [{}, {"quantize": "int4", "calibrate": True, "max_length": 32}], ids=["as it is", "int4"]
)
def test_the_codes_are_kept_and_verify(tmp_path, options):
    write(tmp_path / "source", awq)
    folder = gb.build(tmp_path / "source", tmp_path / "out", **options)
    stored = {tensor.name: tensor for tensor in onnx.load(folder / "model.onnx").graph.initializer}
    octets = onnx.numpy_helper.to_array(stored["layers.0.mlp.down_proj.weight.codes"]).reshape(192, -1)
    codes = integers((192, 320), 4, 32)[0]
    assert np.array_equal(octets, codes[:, ::2] + 16 * codes[:, 1::2])
    assert gb.verify(folder, threads=1).ok
    swapped = preview_swap(onnx.load(folder / "model.onnx", load_external_data=False), folder).model.graph
    assert all(node.op_type != "MatMulNBits" for node in swapped.all_nodes())


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"quant_method": "awq", "version": "gemv"}, "'gemv'"),
        ({"quant_method": "gptq", "checkpoint_format": "marlin"}, "'marlin'"),
        ({"quant_method": "gptq"}, "do not fit"),
        ({"quant_method": "awq", "rotation": "hadamard"}, "rotation"),
        ({"quant_method": "gptq", "adapter": {"name": "lora"}}, "adapter"),
        ({"quant_method": "gptq", "format": "gptq_p"}, "'gptq_p'"),
        ({"quant_method": "auto-round", "data_type": "mx_fp"}, "data_type"),
        ({"quant_method": "compressed-tensors", "sparsity_config": {"format": "sparse-bitmask"}}, "bitmask"),
        ({"quant_method": "hqq"}, "'hqq'"),
        ({"quant_method": "bitsandbytes"}, "'bitsandbytes'"),
        (..., "does not say how"),
    ],
    ids=str,
)
def test_other_layouts_are_refused_by_name(tmp_path, config, message):
    write(tmp_path / "source", awq)
    edit(tmp_path / "source/config.json", quantization_config=config)
    with pytest.raises(gb.SourceError, match=message):
        gb.build(tmp_path / "source", tmp_path / "out")


def test_awqs_divisors_of_an_activation(tmp_path):
    divisors = {f"model.layers.{i}.mlp.act.scales": torch.linspace(0.5, 1.5 + i, 320) for i in range(2)}
    oracle = write(tmp_path / "source", awq, "starcoder2", **divisors)
    for layer, by in zip(oracle.model.layers, divisors.values(), strict=True):
        layer.mlp.c_proj.register_forward_pre_hook(lambda _, x, by=by: x[0] / by)
    assert_same_logits(tmp_path / "source", oracle)
