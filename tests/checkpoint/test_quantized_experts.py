"""Stacked experts in each quantized layout, alone and inside a wrapper."""

import json

import numpy as np
import pytest
import torch
from safetensors.torch import save_file

from tests.support import tiny
from tests.support.checkpoints import assert_same_logits
from tests.support.prequantized import FORMATS

SIZES = {"hidden_size": 192, "moe_intermediate_size": 128, "num_hidden_layers": 1, "num_experts": 3}
SIZES |= {"mlp_only_layers": [], "tie_word_embeddings": False}


def as_parameters(name, experts):
    """transformers' names: the codes are the parameter, and each other tensor adds a suffix to it."""
    return {
        name + part.removeprefix("weight") if part.startswith("weight") else f"{name}_{part}": tensor
        for part, tensor in stacked(experts).items()
    }


def as_modules(name, experts):
    return {f"{name}.{part}": tensor for part, tensor in stacked(experts).items()}


def stacked(experts):
    return {part: torch.stack([each[part] for each in experts]) for part in experts[0]}


def packed_experts(pack, count, shape):
    """The tensors of each expert, their weights and the config. No two experts have the same scales."""
    parts, weight, config = pack(shape)
    parts = {part: torch.as_tensor(values) for part, values in parts.items() if part != "bias"}
    factors = 2.0 ** np.arange(count)
    experts = [
        {part: tensor * factor if "scale" in part else tensor.clone() for part, tensor in parts.items()}
        for factor in factors.tolist()
    ]
    return experts, torch.tensor(factors[:, None, None] * weight, dtype=torch.float32), config


def write(folder, pack, naming, wrapper):
    oracle = tiny.make_model("qwen3_moe", **tiny.CONFIGS["qwen3_moe"][1] | SIZES)
    oracle.save_pretrained(folder)
    tensors = dict(oracle.state_dict())
    for name, parameter in oracle.named_parameters():
        if ".experts." in name:
            experts, parameter.data, config = packed_experts(pack, len(parameter), parameter.shape[1:])
            del tensors[name]
            tensors |= naming(name, experts)
    settings = json.loads((folder / "config.json").read_text())
    if wrapper:
        settings = {"model_type": wrapper, "text_config": settings}
        tensors = {name.replace("model.", "model.language_model.", 1): each for name, each in tensors.items()}
    (folder / "config.json").write_text(json.dumps(settings | {"quantization_config": config}))
    save_file({name: each.contiguous() for name, each in tensors.items()}, folder / "model.safetensors")
    return oracle


@pytest.mark.slow
@pytest.mark.parametrize("wrapper", [None, "internvl"])
@pytest.mark.parametrize("naming", [as_parameters, as_modules])
@pytest.mark.parametrize("name", FORMATS)
def test_stacked_experts_give_the_logits_of_codes_times_scales(tmp_path, name, naming, wrapper):
    assert_same_logits(tmp_path / "source", write(tmp_path / "source", FORMATS[name][0], naming, wrapper))
