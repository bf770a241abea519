"""Configs as their makers wrote them, shrunk in size only. transformers saves them in another form.

Those of IBM's Granite and EleutherAI's Pythia are the hub's own files. Those of Qwen, Liquid AI's LFM and
Google's Gemma follow public copies; LFM's has fewer layers, and Gemma's lacks its image and sound towers.
"""

import json
from pathlib import Path

import pytest

import graphbuilder as gb
from tests.support import tiny
from tests.support.commands import in_process
from tests.support.parity import assert_matches

CONFIGS = sorted(Path(__file__).with_name("published").glob("*.json"))
SIZES = {
    **dict.fromkeys(("hidden_size", "out_hidden_size", "block_dim", "conv_dim"), 64),
    **dict.fromkeys(("intermediate_size", "shared_intermediate_size", "block_ff_dim"), 96),
    **dict.fromkeys(("moe_intermediate_size", "shared_expert_intermediate_size"), 32),
    **dict.fromkeys(("vocab_size", "vocab_size_per_layer_input"), tiny.VOCAB),
    **dict.fromkeys(("linear_key_head_dim", "linear_value_head_dim", "hidden_size_per_layer_input"), 8),
    **dict.fromkeys(("bos_token_id", "eos_token_id", "pad_token_id", "mamba_d_head", "depth"), 1),
    "num_experts": 12,
    "num_attention_heads": 8,
    "num_hidden_layers": 10,
    "num_kv_shared_layers": 5,
    "sliding_window": 6,
}


def shrunk(config):
    def smaller(key, value):
        if key == "layer_types":
            return value[: SIZES["num_hidden_layers"]]
        return min(value, SIZES[key]) if key in SIZES and isinstance(value, int) else value

    return {
        key: shrunk(value) if isinstance(value, dict) else smaller(key, value)
        for key, value in config.items()
    }


@pytest.mark.slow
@pytest.mark.parametrize("path", CONFIGS, ids=lambda path: path.stem)
def test_a_published_config(tmp_path, path):
    published, source = json.loads(path.read_text()), tmp_path / "source"
    config = shrunk(published)
    kind, head = config.pop("model_type"), "ImageTextToText" if "text_config" in config else "CausalLM"
    oracle = tiny.make_model(kind, f"AutoModelFor{head}", **config).float()
    for name, gain in oracle.named_parameters():
        if kind == "gemma4" and name.endswith("k_norm.weight"):
            # It does not scale its scores, so gains near 1 would blow rounding up from layer to layer.
            gain.data /= len(gain) ** 0.5
    oracle.save_pretrained(source)
    (source / "config.json").write_text(json.dumps(shrunk(published)))
    assert_matches(gb.build(source, tmp_path / "out"), oracle)
    # At its own size, it can at least be traced.
    (tmp_path / "config.json").write_text(path.read_text())
    assert in_process("plan", tmp_path, "--quantize", "int4", "--tp", 2).returncode == 0
