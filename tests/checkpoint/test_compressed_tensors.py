"""Checkpoints that compressed-tensors itself quantized and saved, against its own decompression."""

import pytest
from compressed_tensors import ModelCompressor
from compressed_tensors.quantization import (
    QuantizationConfig,
    apply_quantization_config,
    preset_name_to_scheme,
)
from compressed_tensors.quantization.utils import calculate_qparams
from safetensors.torch import save_file

import graphbuilder as gb
from graphbuilder.folder.reading import read_manifest
from tests.support import tiny
from tests.support.checkpoints import assert_same_logits

CONFIG = tiny.CONFIGS["llama"][1] | {"hidden_size": 256, "intermediate_size": 384, "num_hidden_layers": 1}
CONFIG |= {"num_attention_heads": 4, "head_dim": 64}


def extremes(weight, args):
    """The least and the largest of each part of the weight that shares a scale."""
    rows, columns = weight.shape
    sizes = {"tensor": (rows, columns), "channel": (1, columns), "block": args.block_structure}
    height, width = sizes.get(args.strategy) or (1, args.group_size)
    parts = weight.reshape(rows // height, height, columns // width, width)
    return parts.amin((1, 3)), parts.amax((1, 3))


def write(folder, preset):
    """Returns the model with the weights that the library reads back."""
    model, oracle = tiny.make_model("llama", **CONFIG), tiny.make_model("llama", **CONFIG)
    model.config.save_pretrained(folder)
    scheme = preset_name_to_scheme(preset, ["Linear"])
    apply_quantization_config(
        model, QuantizationConfig(config_groups={"group_0": scheme}, ignore=["lm_head"])
    )
    linears = {name: module for name, module in model.named_modules() if name.endswith("_proj")}
    for module in linears.values():
        scale, zero = calculate_qparams(*extremes(module.weight.data, scheme.weights), scheme.weights)
        module.weight_scale.data.copy_(scale.reshape(module.weight_scale.shape))
        if not scheme.weights.symmetric:
            module.weight_zero_point.data.copy_(zero)
    compressor = ModelCompressor.from_pretrained_model(model)
    compressor.compress_model(model)
    save_file(
        {name: tensor.contiguous() for name, tensor in model.state_dict().items()},
        folder / "model.safetensors",
    )
    compressor.update_config(str(folder))
    compressor.decompress_model(model)
    for name, module in linears.items():
        oracle.get_submodule(name).weight.data = module.weight.data.float()
    return oracle


@pytest.mark.parametrize(
    ("preset", "storage"),
    [
        ("W4A16", "int4"),
        ("W4A16_ASYM", "int4-asymmetric"),
        ("W8A16", "int8"),
        ("W8A8", "int8"),
        ("W2A16", None),
        ("FP8", None),
        ("FP8_DYNAMIC", None),
        ("FP8_BLOCK", None),
        ("MXFP8", None),
    ],
)
def test_the_logits_are_those_of_the_librarys_weights(tmp_path, preset, storage):
    manifest = read_manifest(assert_same_logits(tmp_path / "source", write(tmp_path / "source", preset)))
    assert manifest.main.storage.get("layers.0.mlp.up_proj.weight") == (storage and {storage: 384})
    assert not any("do not know" in note for note in manifest.notes)


@pytest.mark.parametrize(
    ("preset", "message"), [("W3A16", "num_bits = 3"), ("W6A16", "num_bits = 6"), ("MXFP4A16", "mxfp4-pack")]
)
def test_other_presets_are_refused_by_name(tmp_path, preset, message):
    write(tmp_path / "source", preset)
    with pytest.raises(gb.SourceError, match=message):
        gb.build(tmp_path / "source", tmp_path / "out")
