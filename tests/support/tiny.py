"""Tiny checkpoints written by transformers, made so that faults cannot hide.

Biases are not zero, norms are not one, sizes all differ, and attention is far from flat.
"""

import json

import numpy as np

VOCAB, LENGTH = 101, 256
TEMPLATE = (
    "{% if tools %}w5 {{ tools[0].name }} {% endif %}"
    "{% for m in messages %}"
    "{{ {'system': 'w1', 'user': 'w2', 'assistant': 'w3'}[m.role] }} {{ m.content }} {% endfor %}"
    "w3{% if enable_thinking is false %} w4{% endif %}"
)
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
    "ministral3": (
        "ministral3",
        _LLAMA
        | {"head_dim": 16}
        | _rope("yarn", factor=4.0, original_max_position_embeddings=4, llama_4_scaling_beta=0.3),
    ),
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
_TWO = _LLAMA | {"num_hidden_layers": 2}
_GEMMA = _TWO | {"sliding_window": 5, "query_pre_attn_scalar": 12, "final_logit_softcapping": 3.0}
# Quantized experts need whole blocks for the fused kernel.
_MOE = _TWO | {"hidden_size": 64, "intermediate_size": 128, "num_experts_per_tok": 2}
_GRANITE = {
    "embedding_multiplier": 3.0,
    "logits_scaling": 2.0,
    "residual_multiplier": 0.6,
    "attention_multiplier": 0.3,
}
_FALCON = {"vocab_size": VOCAB, "hidden_size": 96, "num_attention_heads": 6, "num_hidden_layers": 2}
_FALCON |= {"ffn_hidden_size": 136, "max_position_embeddings": LENGTH, "eos_token_id": None}
_DEEPSEEK = {key: value for key, value in _MOE.items() if key != "head_dim"} | {
    "num_key_value_heads": 6,
    "qk_rope_head_dim": 8,
    "qk_nope_head_dim": 12,
    "v_head_dim": 10,
    "kv_lora_rank": 24,
    "q_lora_rank": 40,
    "first_k_dense_replace": 1,
    "moe_intermediate_size": 64,
    "n_routed_experts": 12,
    "n_group": 4,
    "topk_group": 2,
    "num_experts_per_tok": 3,
    "attention_bias": True,
}
CONFIGS |= {
    "gemma2": ("gemma2", _GEMMA | {"attn_logit_softcapping": 2.0}),
    "gemma3_text": (
        "gemma3_text",
        _GEMMA
        | {"layer_types": ["sliding_attention", "full_attention"]}
        | {
            "rope_parameters": {
                "full_attention": {"rope_type": "linear", "factor": 4.0, "rope_theta": 9000.0},
                "sliding_attention": {"rope_type": "default", "rope_theta": 200.0},
            }
        },
    ),
    "gpt_oss": (
        "gpt_oss",
        _MOE
        | _rope("yarn", factor=4.0, truncate=False, **_OLD)
        | {"sliding_window": 5, "num_local_experts": 5, "swiglu_limit": 1.5},
    ),
    "deepseek_v3": (
        "deepseek_v3",
        _DEEPSEEK | _rope("yarn", factor=4.0, mscale=0.7, mscale_all_dim=1.1, **_OLD),
    ),
    "mixtral": ("mixtral", _MOE | {"num_local_experts": 5}),
    "qwen3_moe": (
        "qwen3_moe",
        _MOE | {"num_experts": 5, "moe_intermediate_size": 64, "mlp_only_layers": [0]},
    ),
    "granite": ("granite", _TWO | _GRANITE),
    "granitemoe": ("granitemoe", _MOE | _GRANITE | {"num_local_experts": 5, "tie_word_embeddings": True}),
    "falcon": ("falcon", _FALCON | {"new_decoder_architecture": True, "num_kv_heads": 2, "bias": True}),
    "bloom": (
        "bloom",
        {"vocab_size": VOCAB, "hidden_size": 48, "n_head": 6, "n_layer": 2, "seq_length": LENGTH},
    ),
    "starcoder2": ("starcoder2", _TWO | {"sliding_window": 7, "bos_token_id": None}),
    "smollm3": (
        "smollm3",
        _TWO
        | {
            "no_rope_layer_interval": 2,
            "use_sliding_window": True,
            "sliding_window": 6,
            "bos_token_id": None,
        },
    ),
    "olmo2": ("olmo2", _TWO | {"attention_bias": True}),
    "glm4": ("glm4", _GLM | {"num_hidden_layers": 2}),
}
_DELTA = {
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 16,
    "linear_value_head_dim": 32,
}
_DELTA |= {"head_dim": 32, "layer_types": ["linear_attention", "full_attention"], "bos_token_id": None}
_QWEN_EXPERTS = {"num_experts": 5, "moe_intermediate_size": 64, "shared_expert_intermediate_size": 96}
_MAMBA = {
    "mamba_n_heads": 8,
    "mamba_d_head": 16,
    "mamba_d_state": 32,
    "layer_types": ["full_attention", "linear_attention"],
}
_MAMBA |= _GRANITE | {"shared_intermediate_size": 96, "bos_token_id": None, "mamba_chunk_size": 16}
_GEMMA4 = _LLAMA | {
    "num_hidden_layers": 4,
    "layer_types": ["sliding_attention", "full_attention"] * 2,
    "sliding_window": 5,
    "global_head_dim": 32,
    "hidden_size_per_layer_input": 12,
    "vocab_size_per_layer_input": VOCAB,
    "final_logit_softcapping": 3.0,
}
CONFIGS |= {
    "qwen3_5_text": ("qwen3_5_text", _TWO | _DELTA | {"attention_bias": True}),
    "qwen3_next": (
        "qwen3_next",
        _MOE | _DELTA | _QWEN_EXPERTS | {"mlp_only_layers": [1], "norm_topk_prob": False},
    ),
    "lfm2": (
        "lfm2",
        _LLAMA
        | {"layer_types": ["conv", "full_attention", "conv"], "conv_bias": True, "block_multiple_of": 8},
    ),
    "granitemoehybrid": (
        "granitemoehybrid",
        _MOE | _MAMBA | {"num_local_experts": 5, "mamba_proj_bias": True},
    ),
    "gemma4_text": ("gemma4_text", _GEMMA4 | {"num_kv_shared_layers": 2, "use_double_wide_mlp": True}),
    "gpt_neox": (
        "gpt_neox",
        {key: value for key, value in _FALCON.items() if "ffn" not in key} | {"intermediate_size": 136},
    ),
}
# With many index heads, a score is never exactly 0, whose ties torch would break in its own way.
_DSA = _DEEPSEEK | {"index_topk": 5, "index_head_dim": 16, "index_n_heads": 32}
_QWEN4 = _DELTA | {"hc_count": 3, "hc_lowrank": 8, "indexer_n_heads": 32, "indexer_head_dim": 24}
_QWEN4 |= {"indexer_budget": 6, "indexer_compress_ratio": 3} | _rope("default", partial_rotary_factor=0.5)
_MINIMAX = _MOE | {"num_local_experts": 5, "dense_intermediate_size": 96, "shared_intermediate_size": 64}
_MINIMAX |= {"index_n_heads": 2, "index_head_dim": 24, "index_block_size": 3, "index_topk_blocks": 3}
_MINIMAX |= {"swiglu_limit": 1.5, "mlp_layer_types": ["dense", "sparse"], "bos_token_id": None}
# Those that choose their keys.
SPARSE = {
    "deepseek_v32": (
        "deepseek_v32",
        _DSA | _rope("yarn", factor=4.0, mscale=0.7, mscale_all_dim=1.1, **_OLD),
    ),
    "glm_moe_dsa": (
        "glm_moe_dsa",
        _DSA
        | {
            "num_hidden_layers": 4,
            "indexer_types": ["full", "shared", "full", "shared"],
            "rms_norm_eps": 1e-2,
        },
    ),
    "qwen4_text": ("qwen4_text", _TWO | _QWEN4 | {"output_gate_type": "sigmoid"}),
    "minimax_m3_vl_text": (
        "minimax_m3_vl_text",
        _MINIMAX | {"layer_types": ["indexed_attention"] * 2} | _rope("default", partial_rotary_factor=0.5),
    ),
}
FAMILIES = list(CONFIGS)
# Those with a recurrent state.
HYBRIDS = ["qwen3_5_text", "qwen3_next", "lfm2", "granitemoehybrid"]
# Other settings of the same families, which need no run on every mesh.
VARIANTS = {
    "qwen4_moe_text": ("qwen4_moe_text", _MOE | _QWEN4 | _QWEN_EXPERTS),
    "qwen3_5_moe_text": ("qwen3_5_moe_text", _MOE | _DELTA | _QWEN_EXPERTS),
    "granite-4-dense": (
        "granitemoehybrid",
        _TWO
        | _MAMBA
        | {
            "num_local_experts": 0,
            "mamba_n_groups": 2,
            "mamba_d_head": 18,
            "position_embedding_type": "rope",
        },
    ),
    "gemma4-31b": (
        "gemma4_text",
        _GEMMA4
        | {"attention_k_eq_v": True, "num_global_key_value_heads": 1, "hidden_size_per_layer_input": 0},
    ),
    "gpt_neox-in-turn": ("gpt_neox", CONFIGS["gpt_neox"][1] | {"use_parallel_residual": False}),
    "falcon-7b": ("falcon", _FALCON),
    "falcon-11b": ("falcon", CONFIGS["falcon"][1] | {"num_ln_in_parallel_attn": 1}),
    "falcon-in-turn": ("falcon", _FALCON | {"parallel_attn": False, "multi_query": False}),
    "deepseek-lite": (
        "deepseek_v3",
        _DEEPSEEK
        | {
            "q_lora_rank": None,
            "rope_interleave": False,
            "norm_topk_prob": False,
            "n_group": 1,
            "topk_group": 1,
        },
    ),
    "mixtral-gelu": ("mixtral", CONFIGS["mixtral"][1] | {"hidden_act": "gelu", "sliding_window": 4}),
    "qwen3_moe-odd": (
        "qwen3_moe",
        _TWO
        | {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 44, "norm_topk_prob": True},
    ),
}
_BERT = {"vocab_size": VOCAB, "hidden_size": 48, "intermediate_size": 88, "num_attention_heads": 6}
_BERT |= {"num_hidden_layers": 2, "max_position_embeddings": 66, "layer_norm_eps": 1e-5}
_MODERN = _BERT | {"num_hidden_layers": 3, "local_attention": 8, "global_attn_every_n_layers": 2}
_MODERN |= dict.fromkeys(("pad_token_id", "bos_token_id", "eos_token_id", "cls_token_id", "sep_token_id"), 1)
_DISTILLED = {"vocab_size": VOCAB, "dim": 48, "hidden_dim": 88, "n_heads": 6, "n_layers": 2}
_TEXTS, _TOKENS = "ForSequenceClassification", "ForTokenClassification"
# The kind, what its head classifies, and the config.
ENCODERS = {
    "bert": ("bert", "", _BERT),
    "bert-reranker": ("bert", _TEXTS, _BERT | {"num_labels": 1}),
    "roberta": ("roberta", "", _BERT | {"type_vocab_size": 1}),
    "xlm-roberta": ("xlm-roberta", _TEXTS, _BERT | {"type_vocab_size": 1, "num_labels": 3}),
    "modernbert": ("modernbert", _TEXTS, _MODERN | {"num_labels": 3, "classifier_pooling": "mean"}),
    "mpnet": ("mpnet", _TOKENS, _BERT | {"num_labels": 5}),
    "distilbert": ("distilbert", _TEXTS, _DISTILLED | {"max_position_embeddings": 66}),
    "qwen3-reranker": ("qwen3", _TEXTS, CONFIGS["qwen3"][1] | {"num_labels": 1, "pad_token_id": 1}),
}
_T5 = {"vocab_size": VOCAB, "d_model": 48, "d_ff": 88, "d_kv": 16, "num_heads": 6, "num_layers": 2}
_T5 |= {"relative_attention_num_buckets": 8, "relative_attention_max_distance": 12, "n_positions": 64}
_T5 |= {"decoder_start_token_id": 0}
_WHISPER = {"vocab_size": VOCAB, "d_model": 96, "num_mel_bins": 10, "max_source_positions": 30}
_WHISPER |= {"max_target_positions": 64, "decoder_start_token_id": 91, "begin_suppress_tokens": [90]}
_WHISPER |= dict.fromkeys(("pad_token_id", "bos_token_id", "eos_token_id"), 90)
for _side in ("encoder", "decoder"):
    _WHISPER |= {f"{_side}_layers": 2, f"{_side}_attention_heads": 6, f"{_side}_ffn_dim": 88}
ENCODER_DECODERS = {
    "t5": ("t5", "ForSeq2SeqLM", _T5),
    "flan-t5": (
        "t5",
        "ForSeq2SeqLM",
        _T5 | {"feed_forward_proj": "gated-gelu", "tie_word_embeddings": False, "num_decoder_layers": 3},
    ),
    "whisper": ("whisper", "ForSpeechSeq2Seq", _WHISPER),
}


NAMES = [*CONFIGS, *VARIANTS, *SPARSE, *ENCODERS, *ENCODER_DECODERS]


def make_model(kind, auto_class="AutoModelForCausalLM", seed=0, **config):
    import torch
    import transformers

    torch.manual_seed(seed)
    model = getattr(transformers, auto_class).from_config(
        transformers.AutoConfig.for_model(kind, **config), attn_implementation="eager"
    )
    with torch.no_grad():
        for name, parameter in model.named_parameters():
            if "experts" in name or name.endswith(("gate.weight", "router.weight")):
                parameter.normal_(0, 1.2 / parameter.shape[-1] ** 0.5)
            elif name.endswith("Attention.q.weight"):
                # T5 does not scale its scores.
                parameter.normal_(0, 0.3 / parameter.shape[-1] ** 0.5)
            elif parameter.ndim == 2:
                parameter.normal_(
                    0, 1.0 if "embed" in name or "wte" in name else 1.2 / min(parameter.shape) ** 0.5
                )
            elif parameter.ndim == 3 or name.endswith("A_log"):
                # A state that decays slowly remembers a fault.
                parameter.normal_(-2 * (parameter.ndim == 1), 0.5)
            else:
                # These add one to a norm's weight.
                adds_one = (
                    kind.startswith(("gemma2", "gemma3", "qwen3_5", "qwen3_next", "qwen4", "minimax"))
                    and "linear_attn" not in name
                )
                parameter.normal_(0 if name.endswith("bias") or adds_one else 1, 0.2)
        for name, buffer in model.named_buffers():
            if name.endswith("e_score_correction_bias"):
                buffer.normal_(0, 0.2)
            if name.endswith("layer_scalar"):
                buffer.uniform_(0.6, 0.9)
        if getattr(model.config, "tie_word_embeddings", False):
            model.get_input_embeddings().weight.mul_(0.2)
    return model.eval()


def oracle(name):
    """The transformers model of that name, with the same weights every time."""
    if name in (with_heads := ENCODERS | ENCODER_DECODERS):
        kind, head, config = with_heads[name]
        return make_model(kind, f"AutoModel{head}", **json.loads(json.dumps(config)))
    kind, config = (CONFIGS | VARIANTS | SPARSE)[name]
    return make_model(kind, **json.loads(json.dumps(config)))


def save_checkpoint(name, model, folder):
    if name == "chatglm":
        folder.mkdir(exist_ok=True)
        _save_as_chatglm(model, folder)
    else:
        model.save_pretrained(folder)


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


def encoded(oracle, **inputs):
    """An encoder's last hidden states, and the logits if there are any."""
    import torch

    if not hasattr(oracle.config, "type_vocab_size"):
        inputs.pop("token_type_ids", None)
    with torch.no_grad():
        result = oracle(
            **{name: torch.tensor(np.array(x)) for name, x in inputs.items()}, output_hidden_states=True
        )
    return result.hidden_states[-1].numpy(), result.logits.numpy() if "logits" in result else None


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


def words(tokens):
    return " ".join(f"w{token}" for token in tokens)
