"""Tiny checkpoints with only such settings as a GGUF file can hold, converted by llama.cpp.

`python -m tests.gguf.converted` writes the files in recorded/ again.
"""

import json
import shutil
import tempfile
from pathlib import Path

import numpy as np
from safetensors.numpy import load_file, save_file

from graphbuilder.folder.reading import read_manifest
from tests.gguf import peer
from tests.support import tiny
from tests.support.checkpoints import edit

(ROW,) = tiny.rows(24)
_PLAIN = {"head_dim": 12, "attention_bias": False}
_GPT = {"n_inner": None, "n_ctx": tiny.LENGTH, "scale_attn_by_inverse_layer_idx": False}
_GEMMA3 = {"num_hidden_layers": 6, "layer_types": None, "query_pre_attn_scalar": 16, "intermediate_size": 40}
_SQUARE = {"linear_value_head_dim": 16, "attention_bias": False}
_LATENT = {"attention_bias": False, "scoring_func": "sigmoid", "num_nextn_predict_layers": 0}
_LATENT |= {
    "rope_parameters": {"rope_type": "yarn", "factor": 4.0, "mscale": 1.0, "mscale_all_dim": 1.0} | tiny._OLD
}
_MAMBA = {"mamba_proj_bias": False, "head_dim": 16, "hidden_size": 96, "mamba_n_heads": 12}
# What to change in each of tiny's configs. `...` removes a key.
CHANGES = {
    "llama": {},
    "llama-tied": {},
    "llama3": {},
    "mistral": {"sliding_window": None},
    "ministral3": {
        "rope_parameters": tiny.CONFIGS["ministral3"][1]["rope_parameters"]
        | {"mscale": 1.0, "mscale_all_dim": 1.0}
    },
    "mixtral": {},
    "qwen2": {"use_sliding_window": False, "head_dim": 12},
    "qwen3": {},
    "qwen3_moe": {"mlp_only_layers": [], "norm_topk_prob": True},
    "qwen3_5_text": _SQUARE,
    "qwen3_5_moe_text": _SQUARE,
    "qwen3_next": _SQUARE | {"mlp_only_layers": [], "norm_topk_prob": True},
    "phi3": {},
    "glm": {
        "head_dim": 12,
        "rms_norm_eps": 1e-5,
        "rope_parameters": {"rope_theta": 1e4, "partial_rotary_factor": 0.5},
    },
    "glm4": {},
    "gpt2": _GPT,
    "gpt_bigcode": _GPT,
    "gpt_neox": {},
    "gpt_neox-in-turn": {},
    "bloom": {},
    "falcon": {"bias": False, "ffn_hidden_size": ...},
    "starcoder2": {"sliding_window": None, "head_dim": 12},
    "smollm3": {
        "num_hidden_layers": 4,
        "no_rope_layer_interval": 4,
        "use_sliding_window": False,
        "sliding_window": None,
    },
    "olmo2": _PLAIN,
    "gemma2": {"query_pre_attn_scalar": 16},
    "gemma3_text": _GEMMA3,
    "gemma4_text": {},
    "granite": _PLAIN,
    "granitemoe": {"head_dim": 16, "hidden_size": 96},
    "granitemoehybrid": _MAMBA,
    "lfm2": _PLAIN | {"conv_bias": False},
    # llama.cpp truncates YaRN's range whatever the file says.
    "gpt_oss": {"swiglu_limit": 7.0} | tiny._rope("yarn", factor=4.0, truncate=True, **tiny._OLD),
    "deepseek_v3": _LATENT,
    "deepseek_v32": _LATENT,
    "glm_moe_dsa": {
        "attention_bias": False,
        "scoring_func": "sigmoid",
        "num_nextn_predict_layers": 0,
        "rms_norm_eps": 1e-6,
    },
    "minimax_m3_vl_text": {"swiglu_limit": 7.0, "shared_intermediate_size": 128},
    # These layer counts select another scale.
    "gemma2 27B": {"num_hidden_layers": 46, "intermediate_size": 8, "query_pre_attn_scalar": 12},
    "gemma3_text 27B": _GEMMA3
    | {"num_hidden_layers": 62, "intermediate_size": 8, "query_pre_attn_scalar": 12},
}


_SMALL = {"hidden_size": 32, "intermediate_size": 32, "num_attention_heads": 2, "num_key_value_heads": 1}
_RECORDED = {
    "llama3": _SMALL,
    "gemma3_text": _SMALL,
    "qwen3_5_moe_text": _SMALL | {"moe_intermediate_size": 8, "shared_expert_intermediate_size": 16},
}
RECORDED = Path(__file__).with_name("recorded")


def converted(name, folder, *flags, **changes):
    """The file, and the transformers model that it was made from."""
    kind, config = (tiny.CONFIGS | tiny.VARIANTS | tiny.SPARSE)[name.split()[0]]
    config = {key: value for key, value in (config | CHANGES[name] | changes).items() if value is not ...}
    oracle = tiny.make_model(kind, **json.loads(json.dumps(config)))
    for key, parameter in oracle.named_parameters():
        # Dozens of random layers at full gain would magnify any rounding.
        if "27B" in name and ".post_" in key:
            parameter.data.fill_(-0.9)
    oracle.save_pretrained(folder / "source")
    if kind == "minimax_m3_vl_text":
        _rename_as_minimax_does(folder / "source/model.safetensors")
    edit(folder / "source/config.json", **_as_published(kind, oracle.config))
    if kind.startswith(("gemma3", "gemma4")):
        vocabulary = {"model": {"vocab": dict.fromkeys(range(tiny.VOCAB), 0)}, "added_tokens": []}
        (folder / "source/tokenizer.json").write_text(json.dumps(vocabulary))
    has_drafts = kind.startswith(("qwen3_5", "qwen3_next"))
    flags = [*(flags or ["--outtype", "f32"]), *["--no-mtp"] * has_drafts]
    return peer.convert_without_tokenizer(folder / "source", folder / "model.gguf", *flags), oracle


def tolerance_beside_llama_cpp(folder):
    """llama.cpp takes GELU from a table of fp16."""
    has_gelu = read_manifest(folder).main.decoder.mlp.activation.startswith("gelu")
    return 5e-3 if has_gelu else 1e-4


def record(folder):
    """Writes a few small files, and llama.cpp's logits for them, for the tests that run without it."""
    logits = {}
    for name, changes in _RECORDED.items():
        with tempfile.TemporaryDirectory() as scratch:
            path, _ = converted(name, Path(scratch), "--outtype", "f16", **changes)
            shutil.copy(path, folder / f"{name}.gguf")
            logits[name] = peer.logits(peer.quantize(path, path.with_name("wide.gguf"), "ALL_F32"), ROW)
    np.savez(folder / "logits.npz", **logits)


def _rename_as_minimax_does(path):
    weights = {}
    for name, x in load_file(path).items():
        name = name.replace("indexer.", "index_").replace("1.mlp.", "1.block_sparse_moe.")
        name = name.replace("gate.e_score", "e_score")
        if ".experts." in name:
            scope, fused = name.rsplit(".", 1)
            parts = (
                {"w2": x} if fused == "down_proj" else dict(zip(("w1", "w3"), np.split(x, 2, 1), strict=True))
            )
            weights |= {
                f"{scope}.{e}.{w}.weight": y[e].copy() for w, y in parts.items() for e in range(len(x))
            }
        elif "gate_up" in name:
            weights |= {
                name.replace("gate_up", p): y for p, y in zip(("gate", "up"), np.split(x, 2), strict=True)
            }
        else:
            weights[name] = x
    save_file(weights, path)


def _as_published(kind, config):
    """The keys that the converter needs, and that transformers no longer writes."""
    match kind:
        case "gpt_neox":
            # The converter reads a config through transformers if it can, which drops the old key.
            return {"rotary_pct": 0.25, "model_type": "unknown"}
        case "granitemoehybrid":
            return {"layer_types": ["attention", "mamba"]}
        case "minimax_m3_vl_text":
            index = {
                "num_index_heads": 2,
                "index_dim": 24,
                "topk_blocks": 3,
                "block_size": 3,
                "local_block": 1,
            }
            table = {f"sparse_{key}": value for key, value in (index | {"attention_freq": [1, 1]}).items()}
            own = {"sparse_attention_config": table, "moe_layer_freq": [0, 1], "n_shared_experts": 1}
            own |= {"scoring_func": "sigmoid", "rotary_dim": 8}
            return own | {"architectures": ["MiniMaxM3SparseForCausalLM"]}
    return {}


if __name__ == "__main__":
    record(RECORDED)
