"""Checkpoints and specs as people really have them."""

import json
import pickle
import shutil
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.numpy import load_file, save_file

import graphbuilder as gb
from graphbuilder import models
from tests.support import ROOT, tiny

(ROW,) = tiny.rows(12)
SPEC = ROOT / "examples" / "mqa.toml"


@pytest.fixture
def source(checkpoint, tmp_path):
    """source(name, **changes) is a copy of a tiny checkpoint with those keys changed. `...` removes one."""

    def copy(name="llama", **changes):
        folder = shutil.copytree(checkpoint(name)[0], tmp_path / "source")
        config = json.loads((folder / "config.json").read_text()) | changes
        (folder / "config.json").write_text(json.dumps({k: v for k, v in config.items() if v is not ...}))
        return folder

    return copy


def assert_matches(folder, oracle=None):
    from transformers import AutoModelForCausalLM

    oracle = oracle or AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    with gb.load(gb.build(folder, folder.with_name("build"))) as model:
        assert (
            tiny.relative_error(model.start().feed([ROW], all_positions=True)[0], tiny.logits(oracle, ROW))
            < 1e-4
        )


def assert_refused(folder, message, **options):
    with pytest.raises(gb.Error, match=message):
        gb.build(folder, Path(folder).with_name("build"), **options)


def change_weights(folder, change):
    save_file(change(load_file(folder / "model.safetensors")), folder / "model.safetensors")


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
@pytest.mark.slow
def test_many_files_behind_the_symlinks_of_a_hub_cache(tmp_path, dtype):
    tiny.make_model("llama", **tiny.CONFIGS["llama"][1]).to(dtype).save_pretrained(
        tmp_path / "blobs", max_shard_size="60KB"
    )
    (tmp_path / "snapshot").mkdir()
    for path in (tmp_path / "blobs").iterdir():
        (tmp_path / "snapshot" / path.name).symlink_to(f"../blobs/{path.name}")
    assert len(list(tmp_path.glob("snapshot/*.safetensors"))) > 3
    assert_matches(tmp_path / "snapshot")


@pytest.mark.parametrize(
    "name", ["../elsewhere.safetensors", "/elsewhere.safetensors", "..\\elsewhere.safetensors"]
)
def test_an_index_may_not_name_a_file_outside(source, name):
    folder = source()
    (folder / "model.safetensors").rename(folder.parent / "elsewhere.safetensors")
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": {"lm_head.weight": name}}))
    assert_refused(folder, "outside the checkpoint")


@pytest.mark.parametrize(("name", "prefix"), [("llama", "model."), ("gpt2", "transformer.")])
def test_without_the_base_prefix_and_with_stored_buffers(source, checkpoint, name, prefix):
    folder, buffers = (
        source(name),
        ["h.0.attn.bias", "h.0.attn.masked_bias", "layers.0.self_attn.rotary_emb.inv_freq"],
    )
    change_weights(
        folder,
        lambda w: {k.removeprefix(prefix): v for k, v in w.items()} | dict.fromkeys(buffers, np.ones(3)),
    )
    assert_matches(folder, checkpoint(name)[1])


@pytest.mark.parametrize(
    "scaling",
    [
        None,
        {"type": "linear", "factor": 2},
        {"type": "yarn", "factor": 4.0},
        {
            "rope_type": "yarn",
            "factor": 8,
            "original_max_position_embeddings": 32,
            "mscale": 0.7,
            "mscale_all_dim": 1.3,
        },
        {
            "rope_type": "yarn",
            "factor": 4,
            "beta_fast": 8,
            "beta_slow": 2,
            "truncate": False,
            "attention_factor": 1.3,
        },
        {
            "rope_type": "llama3",
            "factor": 8,
            "low_freq_factor": 1,
            "high_freq_factor": 4,
            "original_max_position_embeddings": 32,
        },
        {
            "type": "longrope",
            "short_factor": [1.5] * 8,
            "long_factor": [4.0] * 8,
            "original_max_position_embeddings": 64,
        },
    ],
    ids=str,
)
def test_rotary_as_transformers_4_spelled_it(source, scaling):
    assert_matches(source(rope_parameters=..., rope_theta=777.0, rope_scaling=scaling))


@pytest.mark.parametrize(
    ("name", "changes"),
    [
        ("llama", {"hidden_act": "gelu", "rms_norm_eps": 0.1}),
        ("llama", {"rope_parameters": ..., "rms_norm_eps": ..., "tie_word_embeddings": ...}),
        ("llama", {"tie_word_embeddings": True}),
        ("qwen2", {"layer_types": ...}),
        ("qwen2", {"layer_types": ..., "use_sliding_window": False}),
        ("mistral", {"sliding_window": None}),
        ("phi3", {"sliding_window": 3}),
        ("gpt2", {"scale_attn_weights": False, "activation_function": "relu"}),
    ],
    ids=str,
)
def test_keys_that_change_the_maths_are_honoured(source, name, changes):
    assert_matches(source(name, **changes))


def test_a_tied_head_that_is_stored_twice_is_built_once(source):
    folder = source("llama-tied")
    change_weights(folder, lambda w: w | {"lm_head.weight": w["model.embed_tokens.weight"].copy()})
    assert spec_of(folder).tied
    assert_matches(folder)


@pytest.mark.parametrize(
    ("name", "changes", "message"),
    [
        ("llama", {"model_type": "mamba"}, "architecture 'mamba'"),
        ("llama", {"rope_parameters": {"rope_type": "dynamic", "factor": 2}}, "'dynamic'"),
        ("llama", {"rope_parameters": {"rope_type": "spiral"}}, "'spiral'"),
        ("llama", {"hidden_act": "mish"}, "hidden_act"),
        ("llama", {"partial_rotary_factor": 0.5}, "partial_rotary_factor"),
        ("llama", {"num_key_value_heads": 4}, "multiple of kv_heads"),
        ("llama", {"num_attention_heads": "six"}, "num_attention_heads = 'six'"),
        ("llama", {"hidden_size": ...}, "'hidden_size' is required"),
        ("llama", {"num_hidden_layers": 10**9}, "past the limit"),
        ("llama", {"vocab_size": 10**12}, "vocab_size"),
        ("llama", {"num_hidden_layers": 2}, "does not use these weights"),
        ("llama", {"num_hidden_layers": 4}, "layers.3.* is missing"),
        ("llama", {"intermediate_size": 100}, "has shape"),
        ("llama-tied", {"tie_word_embeddings": False}, "lm_head.weight' is missing"),
        ("gpt2", {"add_cross_attention": True}, "add_cross_attention"),
        ("chatglm", {"apply_residual_connection_post_layernorm": True}, "apply_residual"),
        ("chatglm", {"_name_or_path": "THUDM/chatglm2-6b-32k"}, "rope_ratio"),
    ],
    ids=str,
)
def test_what_cannot_be_followed_is_refused_by_name(source, name, changes, message):
    assert_refused(source(name, **changes), message)


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("gpt2", {"max_length": 257}, "256 learned positions"),
        ("llama", {"tp": 7}, "6 query heads"),
        ("llama", {"tp": 0}, "tp"),
        ("llama", {"pp": 4}, "3 layers"),
        ("llama", {"pp": "1,1"}, "lists 2 layers"),
        ("llama", {"pp": [1, 0, 2]}, "first and last"),
        ("llama", {"pp": "two"}, "such as 14,14"),
        ("llama", {"patch": 2, "ring": 2}, "cannot be combined"),
        ("llama", {"dtype": "bf16"}, "no bf16 kernels"),
        ("llama", {"target": "tpu"}, "target = 'tpu'"),
        ("llama", {"prefix": "x"}, "attention spec"),
    ],
    ids=str,
)
def test_impossible_options(source, name, options, message):
    assert_refused(source(name), message, **options)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (lambda data: data[:-5], "truncated"),
        (lambda data: (1 << 60).to_bytes(8, "little") + data[8:], "not a safetensors file"),
        (lambda data: b"version https://git-lfs.github.com/spec/v1", "git lfs pull"),
    ],
)
def test_damaged_weights(source, content, message):
    path = source() / "model.safetensors"
    path.write_bytes(content(path.read_bytes()))
    assert_refused(path.parent, message)


def test_integer_weights_are_refused(source):
    change_weights(folder := source(), lambda w: w | {"lm_head.weight": w["lm_head.weight"].astype(np.int8)})
    assert_refused(folder, "pre-quantized")


def test_pickles_load_only_as_weights_and_only_with_torch(source, checkpoint, tmp_path, monkeypatch):
    folder, oracle = source(), checkpoint("llama")[1]
    (folder / "model.safetensors").unlink()
    assert_refused(folder, "no model.safetensors")

    class Code:
        def __reduce__(self):
            return Path.touch, (tmp_path / "ran",)

    (folder / "pytorch_model.bin").write_bytes(pickle.dumps(Code(), protocol=2))
    assert_refused(folder, "holds more than tensors")
    assert not (tmp_path / "ran").exists()
    torch.save(oracle.state_dict(), folder / "pytorch_model.bin")
    with monkeypatch.context() as without:
        without.setitem(sys.modules, "torch", None)
        assert_refused(folder, "install torch")
    assert_matches(folder, oracle)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_byte_order_marks_and_crlf_change_nothing(source, tmp_path, encoding):
    folder = source()
    for given, path in (
        (folder, folder / "config.json"),
        (shutil.copy(SPEC, tmp_path), tmp_path / SPEC.name),
    ):
        clean = spec_of(given)
        path.write_text(path.read_text().replace(", ", ",\n"), encoding=encoding, newline="\r\n")
        assert spec_of(given) == clean


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("hidden_size = 64\nheads = 4\nhedas = 2", "unknown key 'hedas'"),
        ("hidden_size = 64\nheads = 4\n[rotary]\ntheda = 2", "unknown key 'rotary.theda'"),
        ("hidden_size = 64\nheads = 5", "does not divide into 5 heads"),
        ("hidden_size = 64\nheads = 0", "heads"),
        ("hidden_size = 64\nheads = 4\ncontext_size = 8\ncausal = true", "cannot be causal"),
        ("hidden_size = 200000\nheads = 4", "past the limit"),
        ("hidden_size = 64\nheads = 4\nmax_length = 99999999999", "max_length"),
        ("heads = 4", "'hidden_size' is required"),
        ("hidden_size = ", "not valid TOML"),
        ("heads = 4\nhidden_size =\N{NO-BREAK SPACE}64", r"where it has '\\xa064'"),
        ('{"heads": 4,\n  // wide\n  "hidden_size": 64}', "where it has '// wide'"),
        ('{"hidden_size": 64, "heads": 4, "heads": 8}', "given twice"),
        ('preset = "gpt5"', "not one of chatglm2"),
    ],
)
def test_bad_specs(tmp_path, text, message):
    (tmp_path / "spec").write_text(text)
    assert_refused(tmp_path / "spec", message)


def test_a_spec_may_extend_a_preset(tmp_path):
    (tmp_path / "spec.json").write_text('{"preset": "chatglm2", "mask": true}')
    spec = spec_of(tmp_path / "spec.json")
    assert (spec.kv_heads, spec.mask, spec.rotary.interleaved) == (2, "additive", True)


def spec_of(source):
    (spec,) = models.open_source(source).specs.values()
    return spec
