"""Checkpoints as people have them.

With adapters, wrapped by a trainer, inside a multimodal model, or edited.
"""

import json
import shutil

import numpy as np
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

import graphbuilder as gb
from tests.support import tiny
from tests.support.checkpoints import ROW, assert_same_logits, edit
from tests.support.commands import command

EXPERTS = ["mlp.experts.gate_up_proj", "mlp.experts.down_proj"]


def trained(base, folder, *, extra_tokens=0, **config):
    """A real PEFT model, saved to the folder, with every trainable weight moved."""
    from peft import LoraConfig, get_peft_model

    model = transformers.AutoModelForCausalLM.from_pretrained(base, attn_implementation="eager")
    if extra_tokens:
        model.resize_token_embeddings(tiny.VOCAB + extra_tokens, mean_resizing=False)
    model = get_peft_model(
        model, LoraConfig(**{"r": 4, "lora_alpha": 6, "target_modules": "all-linear"} | config)
    )
    for parameter in (parameter for parameter in model.parameters() if parameter.requires_grad):
        parameter.data += 0.1 * torch.randn_like(parameter)
    model.save_pretrained(folder)
    return model.eval()


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    ("family", "config"),
    [
        ("llama", {"use_rslora": True, "bias": "all"}),
        (
            "phi3",
            {
                "rank_pattern": {"o_proj": 2},
                "alpha_pattern": {"layers.1.mlp.down_proj": 20, r".*\.0\..*qkv_proj": 1},
            },
        ),
        ("gpt2", {"target_modules": ["c_attn", "c_proj", "wte"], "fan_in_fan_out": True}),
        ("llama-tied", {"target_modules": ["q_proj", "lm_head"]}),
        ("llama-tied", {"modules_to_save": ["embed_tokens", "input_layernorm"]}),
        ("llama-tied", {"extra_tokens": 3}),
        ("gpt2", {"target_modules": ["wpe"]}),
        ("qwen3_moe", {"target_modules": [], "target_parameters": EXPERTS}),
        ("mixtral", {"target_modules": ["q_proj"], "target_parameters": [EXPERTS[1], "mlp.gate.weight"]}),
        ("mixtral", {"target_modules": ["w1", "w2", "w3"]}),
        ("deepseek_v3", {"target_modules": [], "target_parameters": EXPERTS[:1], "use_rslora": True}),
        (
            "gpt_oss",
            {"target_modules": [], "target_parameters": EXPERTS[::-1], "rank_pattern": {"down_proj": 2}},
        ),
        ("qwen3", {"extra_tokens": 3, "modules_to_save": ["embed_tokens", "lm_head"]}),
    ],
    ids=str,
)
@pytest.mark.slow
def test_an_adapter_alone_matches_peft(checkpoint, tmp_path, family, config):
    oracle = trained(checkpoint(family)[0], tmp_path / "adapter", **config)
    assert_same_logits(
        tmp_path / "adapter", oracle, [*ROW, tiny.VOCAB - 1 + config.get("extra_tokens", 0)], tp=2
    )


def test_an_adapter_beside_its_base_or_given_apart(checkpoint, built, tmp_path):
    base = shutil.copytree(checkpoint("llama")[0], tmp_path / "base")
    oracle = trained(base, tmp_path / "adapter")
    edit(tmp_path / "adapter/adapter_config.json", base_model_name_or_path="/moved/away")
    with pytest.raises(gb.SourceError, match="with --adapter"):
        gb.build(tmp_path / "adapter", tmp_path / "out")
    assert gb.verify(assert_same_logits(base, oracle, adapter=tmp_path / "adapter"), threads=1).ok
    shutil.copytree(tmp_path / "adapter", base, dirs_exist_ok=True)
    assert_same_logits(base, oracle, adapter=base)
    assert gb.verify(built("llama"), source=base, threads=1)["weights"].status == "failed"


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"peft_type": "IA3"}, "'IA3'"),
        ({"use_dora": True}, "use_dora"),
        ({"init_lora_weights": "pissa_niter_4"}, "pissa"),
        ({"alpha_pattern": {"(": 3}}, "not a pattern"),
        ({"base_model_name_or_path": "qwen3"}, "do not fit this base"),
        ({"base_model_name_or_path": "gpt2"}, "which its base lacks"),
    ],
    ids=str,
)
def test_other_adapters_are_refused_by_name(checkpoint, tmp_path, changes, message):
    trained(checkpoint("llama")[0], tmp_path / "adapter")
    bases = {key: str(checkpoint(value)[0]) for key, value in changes.items() if key.startswith("base")}
    edit(tmp_path / "adapter/adapter_config.json", **changes | bases)
    with pytest.raises(gb.SourceError, match=message):
        gb.build(tmp_path / "adapter", tmp_path / "out")


@pytest.fixture
def source(checkpoint, tmp_path):
    return shutil.copytree(checkpoint("llama")[0], tmp_path / "source")


@pytest.mark.parametrize(
    "rename",
    [
        lambda name: f"_orig_mod.{name}",
        lambda name: f"module._orig_mod.pretrained_model.{name}",
        lambda name: name.replace(".mlp.", "._checkpoint_wrapped_module.mlp."),
    ],
)
def test_wrappers_prefixes(checkpoint, source, rename):
    weights = {
        rename(name): weight.clone() for name, weight in load_file(source / "model.safetensors").items()
    }
    save_file(weights, source / "model.safetensors")
    assert_same_logits(source, checkpoint("llama")[1])


def test_the_build_says_what_it_left_out(checkpoint, source):
    weights = {name: weight.clone() for name, weight in load_file(source / "model.safetensors").items()}
    save_file(weights | {"v_head.summary.weight\x1b[2J": torch.ones(1, 72)}, source / "model.safetensors")
    edit(source / "config.json", quantization_config={"quant_method": "bitsandbytes", "load_in_4bit": True})
    edit(source / "generation_config.json", do_sample=True, temperature=0.6, top_p=1.0)
    said = command("build", source, "-o", source.with_name("out")).stderr
    assert (
        all(word in said for word in ("v_head", "bitsandbytes", "do_sample, temperature:"))
        and "\x1b" not in said
    )
    assert_same_logits(source, checkpoint("llama")[1])


SIGLIP = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
PICTURES = SIGLIP | {"image_size": 28, "patch_size": 14}
QWEN_VISION = {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2, "out_hidden_size": 72}


@pytest.mark.parametrize(
    ("wrapper", "family", "vision"),
    [
        ("mistral3", "mistral", PICTURES | {"model_type": "pixtral"}),
        ("llava", "llama-tied", PICTURES | {"model_type": "clip_vision_model"}),
        ("gemma3", "gemma3_text", PICTURES),
        ("idefics3", "llama", PICTURES),
        ("qwen2_5_vl", "qwen2", QWEN_VISION),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_the_text_model_of_a_multimodal_checkpoint(tmp_path, wrapper, family, vision):
    kind, text = json.loads(json.dumps(tiny.CONFIGS[family]))
    if wrapper == "qwen2_5_vl":
        text["rope_parameters"] = {"rope_type": "default", "rope_theta": 900.0, "mrope_section": [2, 3, 3]}
        text |= {"hidden_size": 96, "use_sliding_window": False}
    else:
        text["model_type"] = kind
    text.pop("final_logit_softcapping", None)
    tied = {"tie_word_embeddings": family in ("llama-tied", "gemma3_text")}
    oracle = tiny.make_model(
        wrapper, "AutoModelForImageTextToText", text_config=text, vision_config=vision, **tied
    )
    oracle.save_pretrained(tmp_path / "source")
    assert_same_logits(tmp_path / "source", oracle)


YARN = {"type": "yarn", "factor": 4.0, "original_max_position_embeddings": 64}


def test_yarn_added_to_a_newer_config_keeps_its_theta_and_extends_the_length(source):
    edit(
        source / "config.json",
        max_position_embeddings=64,
        rope_parameters=...,
        rope_theta=5000.0,
        rope_scaling=YARN,
    )
    oracle = transformers.AutoModelForCausalLM.from_pretrained(source)
    edit(
        source / "config.json", rope_theta=..., rope_parameters={"rope_type": "default", "rope_theta": 5000.0}
    )
    assert_same_logits(source, oracle, tiny.rows(256)[0])


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"rope_theta": 777.0}, "rope_theta is both 5000.0 and, in the top level, 777.0"),
        (
            {"rope_scaling": YARN, "rope_parameters": {"rope_type": "linear", "factor": 4.0}},
            "rope_type is both",
        ),
        ({"rope_scaling": {"factor": 2.0}}, "a factor but no type"),
    ],
)
def test_rotary_keys_that_disagree_are_refused(source, changes, message):
    edit(source / "config.json", **changes)
    with pytest.raises(gb.SourceError, match=message):
        gb.build(source, source.with_name("out"))


def test_santacoders_layout(checkpoint, tmp_path):
    """It is GPTBigCode's arithmetic, under GPT-2's name and with GPT-2's transposed matrices."""
    original, oracle = checkpoint("gpt_bigcode")
    folder, weights = shutil.copytree(original, tmp_path / "source"), {}
    for name, weight in load_file(original / "model.safetensors").items():
        weight = weight.T if ".c_" in name and weight.ndim == 2 else weight
        parts = (
            {"q_attn": weight[..., :48], "kv_attn": weight[..., 48:]}
            if "c_attn" in name
            else {"c_attn": weight}
        )
        weights |= {
            name.replace("c_attn", part): values.contiguous().clone() for part, values in parts.items()
        }
    save_file(weights, folder / "model.safetensors")
    edit(folder / "config.json", model_type="gpt2", multi_query=..., attention_head_type="multiquery")
    assert_same_logits(folder, oracle)


@pytest.mark.parametrize(
    "penalties",
    [{"repetition_penalty": 1.7}, {"no_repeat_ngram_size": 2}, {"no_repeat_ngram_size": 1}],
    ids=str,
)
def test_the_checkpoints_penalties_apply_as_in_transformers(checkpoint, tmp_path, penalties):
    source = shutil.copytree(checkpoint("gpt_bigcode")[0], tmp_path / "source")
    edit(source / "generation_config.json", _from_model_config=..., **penalties)
    oracle, prompt = transformers.AutoModelForCausalLM.from_pretrained(source), [5, 6, 5]
    expected = oracle.generate(torch.tensor([prompt]), max_new_tokens=30, do_sample=False)[0, 3:].tolist()
    with gb.load(gb.build(source, tmp_path / "out"), threads=1) as model:
        for lookup in (False, True):
            assert model.generate_tokens([prompt], max_new_tokens=30, lookup=lookup) == [expected]
        off = {"repetition_penalty": 1, "no_repeat_ngram_size": 0}
        assert model.generate_tokens([prompt], max_new_tokens=30, **off) != [expected]
        assert (
            np.bincount(model.generate_tokens([prompt], max_new_tokens=30, presence_penalty=1e4)[0]).max()
            == 1
        )


@pytest.mark.parametrize(("family", "alias"), [("deepseek_v3", "kimi_k2"), ("mistral", "ministral")])
def test_another_name_for_a_family(checkpoint, tmp_path, family, alias):
    edit(shutil.copytree(checkpoint(family)[0], tmp_path / "source") / "config.json", model_type=alias)
    assert_same_logits(tmp_path / "source", checkpoint(family)[1])


def test_ministral_as_transformers_saves_it(tmp_path):
    kinds = ["full_attention", "sliding_attention", "full_attention"]
    oracle = tiny.make_model("ministral", **tiny.CONFIGS["mistral"][1], layer_types=kinds)
    oracle.save_pretrained(tmp_path / "source")
    assert_same_logits(tmp_path / "source", oracle)


def test_verify_keeps_the_adapter_when_the_base_has_moved(source, tmp_path):
    merged = trained(source, tmp_path / "adapter").merge_and_unload()
    merged.save_pretrained(tmp_path / "merged")
    folder = gb.build(source, tmp_path / "out", adapter=tmp_path / "adapter")
    assert gb.verify(folder, source=tmp_path / "merged", threads=1).ok
    assert gb.verify(folder, source=source.rename(tmp_path / "moved"), threads=1).ok


def test_a_tool_template_in_its_own_file(source):
    tiny.write_word_tokenizer(source)
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_file=str(source / "tokenizer.json"))
    tokenizer.chat_template = {"default": "{{ messages[0].content }}", "tool_use": tiny.TEMPLATE}
    tokenizer.save_pretrained(source)
    messages, tools = [{"role": "user", "content": "w7"}], [{"name": "w9"}]
    expected = transformers.AutoTokenizer.from_pretrained(source).apply_chat_template(messages, tools=tools)
    for _ in range(2):
        with gb.load(gb.build(source, source.with_name("out"), force=True)) as model:
            assert model.tokenizer.encode_chat(messages, {"tools": tools}) == expected["input_ids"]
