"""The attention layers of well-known models, as the keys of a spec."""

from typing import Any

_SDXL = {"hidden_size": 1280, "heads": 20, "causal": False, "out_bias": True}

PRESETS: dict[str, dict[str, Any]] = {
    "chatglm2": {
        "hidden_size": 4096,
        "heads": 32,
        "kv_heads": 2,
        "qkv_bias": True,
        "max_length": 32768,
        "rotary": {"fraction": 0.5, "interleaved": True},
    },
    "starcoder": {"hidden_size": 6144, "heads": 48, "kv_heads": 1, "qkv_bias": True, "out_bias": True},
    "sdxl-self": _SDXL,
    "sdxl-cross": {**_SDXL, "context_size": 2048},
    "opensora": {"hidden_size": 1152, "heads": 16, "causal": False, "qkv_bias": True, "out_bias": True},
}
