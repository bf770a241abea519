"""Tiny checkpoints written by transformers, made so that faults cannot hide.

Biases are not zero, norms are not one, sizes all differ, and attention is far from flat.
"""

import json

import numpy as np

VOCAB, LENGTH = 101, 256
_LLAMA = {
    "vocab_size": VOCAB,
    "hidden_size": 72,
    "intermediate_size": 136,
    "num_hidden_layers": 3,
    "num_attention_heads": 6,
    "num_key_value_heads": 2,
    "head_dim": 16,
    "max_position_embeddings": LENGTH,
    "pad_token_id": None,
    "eos_token_id": None,
}
_GPT = {"vocab_size": VOCAB, "n_embd": 48, "n_head": 6, "n_layer": 2, "n_positions": LENGTH, "n_inner": 88}
_GPT |= {"bos_token_id": None, "eos_token_id": None}
_PHI = {key: value for key, value in _LLAMA.items() if key != "head_dim"} | {"hidden_size": 96}
_GLM = _LLAMA | {"head_dim": 32, "rope_parameters": {"rope_theta": 500000.0, "partial_rotary_factor": 0.5}}
_OLD = {"original_max_position_embeddings": 64}


def _rope(kind, **parameters):
    return {"rope_parameters": {"rope_type": kind, "rope_theta": 5000.0, **parameters}}


CONFIGS = {
    "llama": ("llama", _LLAMA | _rope("default") | {"attention_bias": True, "mlp_bias": True}),
    "llama-tied": ("llama", _LLAMA | _rope("linear", factor=3.0) | {"tie_word_embeddings": True}),
    "llama3": (
        "llama",
        _LLAMA | _rope("llama3", factor=8.0, low_freq_factor=1.0, high_freq_factor=4.0, **_OLD),
    ),
    "mistral": ("mistral", _LLAMA | {"sliding_window": 5}),
    "qwen2": (
        "qwen2",
        _LLAMA
        | _rope("yarn", factor=4.0, **_OLD)
        | {"use_sliding_window": True, "sliding_window": 6, "max_window_layers": 1},
    ),
    "qwen3": ("qwen3", _LLAMA | {"head_dim": 24, "num_key_value_heads": 3}),
    "phi3": (
        "phi3",
        _PHI
        | _rope(
            "longrope", short_factor=[1.0, 1.2, 1.5, 2.0], long_factor=[9.0] * 4, partial_rotary_factor=0.5
        )
        | {"max_position_embeddings": 4 * LENGTH, "original_max_position_embeddings": LENGTH},
    ),
    "glm": ("glm", _GLM),
    "chatglm": ("glm", _GLM),
    "gpt2": ("gpt2", _GPT | {"n_embd": 60, "scale_attn_by_inverse_layer_idx": True}),
    "gpt_bigcode": ("gpt_bigcode", _GPT | {"multi_query": True}),
    "gpt_bigcode-mha": ("gpt_bigcode", _GPT | {"multi_query": False, "tie_word_embeddings": False}),
}
FAMILIES = list(CONFIGS)


def make_model(kind, **config):
    import torch
    from transformers import AutoConfig, AutoModelForCausalLM

    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_config(
        AutoConfig.for_model(kind, **config), attn_implementation="eager"
    )
    with torch.no_grad():
        for name, parameter in model.named_parameters():
            if parameter.ndim == 2:
                parameter.normal_(
                    0, 1.0 if "embed" in name or "wte" in name else 1.2 / min(parameter.shape) ** 0.5
                )
            else:
                parameter.normal_(0 if name.endswith("bias") else 1, 0.2)
        if model.config.tie_word_embeddings:
            model.get_input_embeddings().weight.mul_(0.2)
    return model.eval()


def write_checkpoint(name, folder):
    """Returns the transformers model."""
    kind, config = CONFIGS[name]
    model = make_model(kind, **json.loads(json.dumps(config)))
    if name == "chatglm":
        _save_as_chatglm(model, folder)
    else:
        model.save_pretrained(folder)
    return model


def write_word_tokenizer(folder, shift=0):
    """Of the words w0, w1, and so on."""
    from tokenizers import Tokenizer, models, pre_tokenizers

    tokenizer = Tokenizer(models.WordLevel({f"w{i}": (i + shift) % VOCAB for i in range(VOCAB)}, "w0"))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    tokenizer.save(str(folder / "tokenizer.json"))


def logits(model, row):
    import torch

    with torch.no_grad():
        return model(torch.tensor([list(row)])).logits[0].numpy()


def rows(*lengths, seed=0):
    generator = np.random.default_rng(seed)
    return [generator.integers(0, VOCAB, length).tolist() for length in lengths]


def relative_error(actual, expected):
    assert np.shape(actual) == np.shape(expected)
    return float(np.abs(actual - expected).max() / np.abs(expected).max())


def _save_as_chatglm(model, folder):
    import torch
    from safetensors.torch import save_file

    glm, config = model.state_dict(), model.config
    weights = {
        "embedding.word_embeddings.weight": glm["model.embed_tokens.weight"],
        "encoder.final_layernorm.weight": glm["model.norm.weight"],
        "output_layer.weight": glm["lm_head.weight"],
        "rotary_pos_emb.inv_freq": torch.ones(8),
    }
    renamed = {
        "input_layernorm": "input_layernorm",
        "post_attention_layernorm": "post_attention_layernorm",
        "self_attention.dense": "self_attn.o_proj",
        "mlp.dense_h_to_4h": "mlp.gate_up_proj",
        "mlp.dense_4h_to_h": "mlp.down_proj",
    }
    for i in range(config.num_hidden_layers):
        for new, old in renamed.items():
            weights[f"encoder.layers.{i}.{new}.weight"] = glm[f"model.layers.{i}.{old}.weight"]
        for part in ("weight", "bias"):
            fused = torch.cat([glm[f"model.layers.{i}.self_attn.{p}_proj.{part}"] for p in "qkv"])
            weights[f"encoder.layers.{i}.self_attention.query_key_value.{part}"] = fused
    save_file({f"transformer.{name}": value for name, value in weights.items()}, folder / "model.safetensors")
    fields = {
        "model_type": "chatglm",
        "num_layers": config.num_hidden_layers,
        "hidden_size": config.hidden_size,
        "ffn_hidden_size": config.intermediate_size,
        "kv_channels": config.head_dim,
        "num_attention_heads": config.num_attention_heads,
        "multi_query_attention": True,
        "multi_query_group_num": config.num_key_value_heads,
        "padded_vocab_size": VOCAB,
        "seq_length": LENGTH,
        "layernorm_epsilon": config.rms_norm_eps,
        "add_qkv_bias": True,
        "rope_ratio": 50,
    }
    (folder / "config.json").write_text(json.dumps(fields))
