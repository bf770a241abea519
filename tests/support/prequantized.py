"""Writes tiny checkpoints in the formats of other tools' quantizers."""

import numpy as np
import torch
from safetensors.torch import save_file

from tests.support import tiny
from tests.support.checkpoints import edit

CONFIG = tiny.CONFIGS["phi3"][1] | {"hidden_size": 192, "intermediate_size": 320, "num_hidden_layers": 2}
CONFIG |= {"rope_parameters": None, "num_attention_heads": 6}


def words(codes, bits, order=None):
    """Packs the last axis into int32, the first code in the lowest bits."""
    count = 32 // bits
    grouped = codes.reshape(*codes.shape[:-1], -1, count).astype(np.uint32)
    packed = sum(
        grouped[..., (order or range(count))[place]] << np.uint32(bits * place) for place in range(count)
    )
    return packed.astype(np.uint32).view(np.int32)


def integers(shape, bits, group, *, symmetric=False, shuffled=False):
    """Random codes [out, in], their scales and zeros [out, groups], each column's group, and the weight."""
    random = np.random.default_rng(shape)
    groups = np.arange(shape[1]) // group
    groups = random.permutation(groups) if shuffled else groups
    codes, size = random.integers(0, 2**bits, shape), (shape[0], groups.max() + 1)
    scales = (random.uniform(0.1, 0.3, size) / 2**bits).astype(np.float16)
    zeros = np.full(size, 2 ** (bits - 1)) if symmetric else random.integers(0, 2**bits, size)
    return codes, scales, zeros, groups, (codes - zeros[:, groups]) * scales[:, groups].astype(np.float32)


def gptq(shape, bits=4, group=64, v2=False, **options):
    codes, scales, zeros, groups, weight = integers(shape, bits, group, **options)
    # The first format takes the ones from each whole word, so a zero of 0 borrows from its neighbour.
    stored_zeros = words(zeros.T, bits) - words(np.full_like(zeros.T, not v2), bits)
    tensors = {"qweight": words(codes, bits).T, "qzeros": stored_zeros, "scales": scales.T}
    config = {"quant_method": "gptq", "group_size": group, "checkpoint_format": "gptq_v2" if v2 else "gptq"}
    return (
        tensors | {"g_idx": groups.astype(np.int32), "bias": np.zeros(shape[0], np.float16)},
        weight,
        config,
    )


def awq(shape):
    (codes, scales, zeros, _, weight), order = integers(shape, 4, 32), [0, 2, 4, 6, 1, 3, 5, 7]
    tensors = {"qweight": words(codes.T, 4, order), "qzeros": words(zeros.T, 4, order), "scales": scales.T}
    return tensors, weight, {"quant_method": "awq", "version": "GEMM", "group_size": 32}


def packed(shape, bits=4, symmetric=True):
    codes, scales, zeros, _, weight = integers(shape, bits, 64, symmetric=symmetric)
    tensors = {"weight_packed": words(codes, bits), "weight_scale": scales, "weight_shape": np.array(shape)}
    tensors |= {} if symmetric else {"weight_zero_point": words(zeros.T, bits).T}
    return tensors, weight, {"quant_method": "compressed-tensors", "format": "pack-quantized"}


def int8_by_channel(shape):
    codes, scales, _, _, weight = integers(shape, 8, shape[1], symmetric=True)
    tensors = {
        "weight": (codes - 128).astype(np.int8),
        "weight_scale": scales,
        "input_scale": np.ones(1, "f"),
    }
    return tensors, weight, {"quant_method": "compressed-tensors", "format": "int-quantized"}


def fp8(shape, block):
    torch.manual_seed(shape[0])
    codes = (torch.randn(shape) * 50).to(torch.float8_e4m3fn)
    size = block or shape
    scales = torch.rand(-(-shape[0] // size[0]), -(-shape[1] // size[1])) / 1000 + 1e-3
    weight = codes.float() * torch.kron(scales, torch.ones(*size))[: shape[0], : shape[1]]
    tensors = (
        {"weight": codes, "weight_scale_inv": scales}
        if block
        else {"weight": codes, "weight_scale": scales[0, 0]}
    )
    return tensors, weight.numpy(), {"quant_method": "fp8", "weight_block_size": block}


def restated(pack, **config):
    return lambda shape: (*pack(shape)[:2], config)


def auto_round(pack, packing_format):
    return restated(pack, quant_method="auto-round", packing_format=packing_format, data_type="int")


# Each with the way in which a build stores it.
FORMATS = {
    "gptq": (gptq, "int4-asymmetric"),
    "gptq symmetric, with a short last group": (lambda s: gptq(s, group=128, symmetric=True), "int4"),
    "gptq v2 in 8 bits": (lambda s: gptq(s, bits=8, v2=True), "int8-asymmetric"),
    "gptq in act order": (lambda s: gptq(s, shuffled=True), None),
    "gptq in 2 bits": (lambda s: gptq(s, bits=2), None),
    "awq": (awq, "int4-asymmetric"),
    "gptq v2 under GPTQModel's key": (
        restated(lambda s: gptq(s, v2=True), quant_method="gptq", format="gptq_v2"),
        "int4-asymmetric",
    ),
    "auto-round as gptq": (auto_round(gptq, "auto_round:auto_gptq"), "int4-asymmetric"),
    "auto-round as gptq v2": (auto_round(lambda s: gptq(s, v2=True), "auto_round"), "int4-asymmetric"),
    "auto-round as awq": (auto_round(awq, "auto_round:auto_awq"), "int4-asymmetric"),
    "packed": (packed, "int4"),
    "packed with zeros": (lambda s: packed(s, symmetric=False), "int4-asymmetric"),
    "packed in 8 bits": (lambda s: packed(s, bits=8), "int8"),
    "int8 by channel": (int8_by_channel, "int8"),
    "fp8": (lambda s: fp8(s, None), None),
    "fp8 in blocks": (lambda s: fp8(s, [128, 128]), None),
}


def write(folder, pack, family="phi3", **more_tensors):
    oracle = tiny.make_model(family, **CONFIG | {"tie_word_embeddings": False})
    oracle.save_pretrained(folder)
    tensors = dict(oracle.state_dict()) | more_tensors
    for name, module in oracle.named_modules():
        if name.endswith("_proj"):
            parts, weight, config = pack(tuple(tensors.pop(f"{name}.weight").shape))
            tensors |= {
                f"{name}.{part}": torch.as_tensor(values).contiguous() for part, values in parts.items()
            }
            module.weight.data = torch.tensor(weight, dtype=torch.float32)
    save_file(tensors, folder / "model.safetensors")
    edit(folder / "config.json", quantization_config=config)
    return oracle
