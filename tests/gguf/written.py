"""Writes GGUF files whose matrices are random blocks of any type, and gives transformers the same numbers."""

import itertools
import re

import gguf
import numpy as np
import torch
from gguf import GGMLQuantizationType as Kind

from tests.support import tiny

WIDTH, HEADS, EXPERTS = 256, 4, 3
# Where each type's block has its fp16 numbers, and how large those are for weights of about 0.05.
_HALVES = {
    Kind.Q4_0: {0: 0.01},
    Kind.Q4_1: {0: 0.01, 2: -0.075},
    Kind.Q5_0: {0: 0.005},
    Kind.Q5_1: {0: 0.005, 2: -0.078},
    Kind.Q8_0: {0: 7e-4},
    Kind.Q4_K: {0: 2e-4, 2: 1.5e-3},
    Kind.Q5_K: {0: 1e-4, 2: 1.55e-3},
    Kind.Q6_K: {208: 4e-5},
    Kind.IQ4_NL: {0: 7e-4},
}
KEPT = ["Q4_0", "Q4_1", "Q4_K", "Q5_0", "Q5_1", "Q5_K", "Q8_0"]
MIXED = ["Q4_K", "Q5_K", "Q6_K", "Q4_0", "Q8_0"]
_NAMES = {"input_layernorm": "attn_norm", "post_attention_layernorm": "ffn_norm", "mlp.gate": "ffn_gate_inp"}
_NAMES |= {f"self_attn.{part}_proj": f"attn_{part}" for part in "qkv"} | {"self_attn.o_proj": "attn_output"}
_NAMES |= {f"mlp.{part}_proj": f"ffn_{part}" for part in ("gate", "up", "down")}


def blocks(random, kind, *shape):
    size, size_in_bytes = gguf.GGML_QUANT_SIZES[kind]
    content = random.integers(0, 256, (*shape[:-1], shape[-1] // size, size_in_bytes), np.uint8)
    for place, value in _HALVES[kind].items():
        content[..., place : place + 2].view(np.float16)[:] = value * random.uniform(
            0.9, 1.1, (*content.shape[:-1], 1)
        )
    return content.reshape(*shape[:-1], -1)


def write(path, kinds, *, experts=False, metadata=None, more=None, **options):
    """A Llama or a Mixtral, whose matrices take the `kinds` in turn. Returns it as transformers' model."""
    sizes = {
        "hidden_size": WIDTH,
        "intermediate_size": WIDTH,
        "num_attention_heads": HEADS,
        "num_key_value_heads": 2,
    }
    sizes |= {
        "vocab_size": tiny.VOCAB,
        "num_hidden_layers": 2,
        "rms_norm_eps": 1e-5,
        "tie_word_embeddings": True,
    }
    sizes |= {"num_local_experts": EXPERTS, "rope_parameters": {"rope_theta": 1e4}} if experts else {}
    oracle = tiny.make_model("mixtral" if experts else "llama", **sizes)
    writer, random = gguf.GGUFWriter(path, "llama", **options), np.random.default_rng(0)
    kinds = itertools.cycle(Kind[name] for name in kinds)

    def add(name, kind, *shape):
        writer.add_tensor(f"{name}.weight", content := blocks(random, kind, *shape), raw_dtype=kind)
        return torch.tensor(gguf.dequantize(content, kind))

    for name, parameter in oracle.named_parameters():
        layer, module = re.fullmatch(r"model\.(?:layers\.(\d)\.)?(.+?)(?:\.weight)?", name).groups()
        own = (
            f"blk.{layer}.{_NAMES.get(module)}"
            if layer
            else {"norm": "output_norm"}.get(module, "token_embd")
        )
        if parameter.ndim == 1 or module == "mlp.gate":
            writer.add_tensor(f"{own}.weight", parameter.detach().numpy())
        elif parameter.ndim == 3:
            parts, kind = module.split(".")[-1].split("_")[:-1], next(kinds)
            parameter.data = torch.cat(
                [add(f"blk.{layer}.ffn_{x}_exps", kind, EXPERTS, WIDTH, WIDTH) for x in parts], 1
            )
        else:
            values = add(own, next(kinds), *parameter.shape)
            if own.endswith(("attn_q", "attn_k")):
                values = (
                    values.reshape(-1, WIDTH // HEADS // 2, 2, WIDTH).transpose(1, 2).reshape(values.shape)
                )
            parameter.data = values
    keys = {
        "block_count": 2,
        "context_length": tiny.LENGTH,
        "embedding_length": WIDTH,
        "feed_forward_length": WIDTH,
    }
    keys |= {
        "attention.head_count": HEADS,
        "attention.head_count_kv": 2,
        "attention.layer_norm_rms_epsilon": 1e-5,
    }
    keys["vocab_size"] = tiny.VOCAB
    keys |= {"expert_count": EXPERTS, "expert_used_count": 2} if experts else {}
    for name, values in (more or {}).items():
        writer.add_tensor(name, values)
    finish(writer, {f"llama.{key}": value for key, value in keys.items()} | (metadata or {}))
    return oracle


def finish(writer, metadata):
    for key, value in metadata.items():
        kind = gguf.GGUFValueType.get_type(value)
        writer.add_key_value(key, value, kind.UINT32 if kind == kind.INT32 else kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
