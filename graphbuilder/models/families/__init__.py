"""One short file for each `model_type`, with the PREFIX of its base model's weights, and `describe`."""

from importlib import import_module

_MODEL_TYPES = """
    bert bloom chatglm deepseek_v3 deepseek_v32 distilbert falcon gemma2 gemma3_text gemma4_text glm glm4
    glm_moe_dsa gpt2 gpt_bigcode gpt_neox gpt_oss granite granitemoe granitemoehybrid lfm2 llama
    minimax_m3_vl_text ministral3 mistral mixtral modernbert mpnet olmo2 phi3 qwen2 qwen3 qwen3_5_text
    qwen3_moe qwen3_next qwen4_moe_text qwen4_text roberta smollm3 starcoder2 t5 whisper
"""
FAMILIES = {name: import_module(f"{__name__}.{name}") for name in _MODEL_TYPES.split()}
# Other names for the same arithmetic.
_ALIASES = {
    "kimi_k2": "deepseek_v3",
    "ministral": "mistral",
    "qwen3_5_moe_text": "qwen3_next",
    "xlm-roberta": "roberta",
}
FAMILIES |= {alias: FAMILIES[name] for alias, name in _ALIASES.items()}
