"""Our lists of honoured, harmless and refused keys, against the fields of the libraries that write them."""

import dataclasses
import inspect
import json
import shutil

import compressed_tensors.quantization as compressed
import numpy as np
import peft
import pytest
import torch
from safetensors.numpy import save_file
from sentence_transformers import CrossEncoder, SentenceTransformer
from sentence_transformers.sentence_transformer import modules
from transformers.utils import quantization_config as configs

import graphbuilder as gb
from graphbuilder.checkpoint import adapters, quantization_config, sentence_transformers
from graphbuilder.checkpoint.tensors import read_weights
from graphbuilder.models import open_source
from tests.support import tiny
from tests.support.checkpoints import edit, with_text_files

TABLES = [
    adapters.KEYS,
    *quantization_config.METHODS.values(),
    quantization_config.GROUP_KEYS,
    quantization_config.WEIGHT_KEYS,
    sentence_transformers.MODEL_KEYS,
    *sentence_transformers.MODULE_KEYS.values(),
]


def test_no_key_is_in_two_lists():
    for keys in TABLES:
        assert len(keys.listed) == len(f"{keys.honoured} {keys.harmless} {keys.refused}".split())


def test_pefts_fields():
    assert {field.name for field in dataclasses.fields(peft.LoraConfig)} - adapters.KEYS.listed == set()


@pytest.mark.parametrize(
    ("method", "kind"),
    [
        ("gptq", configs.GPTQConfig),
        ("awq", configs.AwqConfig),
        ("auto-round", configs.AutoRoundConfig),
        ("compressed-tensors", configs.CompressedTensorsConfig),
        ("fp8", configs.FineGrainedFP8Config),
        ("fbgemm_fp8", configs.FbgemmFp8Config),
        ("mxfp4", configs.Mxfp4Config),
    ],
)
def test_transformers_quantization_fields(method, kind):
    fields = inspect.signature(kind.__init__).parameters.keys() - {"self", "kwargs"}
    assert fields and fields - quantization_config.METHODS[method].listed == set()


@pytest.mark.parametrize(
    ("keys", "kind"),
    [
        (quantization_config.METHODS["compressed-tensors"], compressed.QuantizationConfig),
        (quantization_config.GROUP_KEYS, compressed.QuantizationScheme),
        (quantization_config.WEIGHT_KEYS, compressed.QuantizationArgs),
    ],
)
def test_compressed_tensors_fields(keys, kind):
    assert kind.model_fields.keys() - keys.listed == set()


@pytest.mark.parametrize("name", sentence_transformers.MODULE_KEYS)
def test_sentence_transformers_module_fields(name):
    fields = set(getattr(modules, name).config_keys)
    assert fields and fields - sentence_transformers.MODULE_KEYS[name].listed == set()


@pytest.mark.parametrize(
    ("kind", "options"), [(SentenceTransformer, {"truncate_dim": 8}), (CrossEncoder, {})]
)
def test_sentence_transformers_model_fields(checkpoint, tmp_path, kind, options):
    source = with_text_files(checkpoint("bert-reranker")[0], tmp_path / "source")
    kind(str(source), device="cpu", **options).save(str(tmp_path / "saved"), create_model_card=False)
    written = json.loads((tmp_path / "saved/config_sentence_transformers.json").read_text())
    assert written.keys() - sentence_transformers.MODEL_KEYS.listed == set()


@pytest.mark.parametrize(
    ("family", "file", "content"),
    [
        ("bert", "sentence_bert_config.json", {"new_idea": 3}),
        ("llama", "config.json", {"quantization_config": {"quant_method": "gptq", "new_idea": 3}}),
    ],
)
def test_a_key_in_no_list_gets_a_note_that_verify_repeats(
    checkpoint, tmp_path, caplog, family, file, content
):
    edit(shutil.copytree(checkpoint(family)[0], tmp_path / "source") / file, **content)
    folder = gb.build(tmp_path / "source", tmp_path / "out")
    assert "new_idea" in caplog.text
    assert "that were ignored: new_idea" in str(gb.verify(folder, threads=1))


@pytest.mark.parametrize(
    "keys",
    [
        {"use_qk_norm": True},
        {"logit_scale": 0.5},
        {"is_causal": False},
        {"rope_parameters": {"rope_theta": 1e4, "alpha": 3}},
    ],
    ids=str,
)
def test_a_key_that_would_change_the_result_is_refused_by_name(checkpoint, tmp_path, keys):
    source = shutil.copytree(checkpoint("mistral")[0], tmp_path / "source")
    config = json.loads((source / "config.json").read_text())
    (source / "config.json").write_text(json.dumps(config | keys))
    with pytest.raises(gb.SourceError, match=next(iter(keys)).replace("rope_parameters", "alpha")):
        gb.build(source, tmp_path / "out")


@pytest.mark.parametrize("family", [*tiny.FAMILIES, *tiny.ENCODERS, *tiny.ENCODER_DECODERS])
def test_every_key_that_transformers_writes_is_known(checkpoint, family):
    assert not [note for note in open_source(checkpoint(family)[0]).notes if "do not know" in note]


@pytest.mark.parametrize(
    "settings",
    [
        {"suppress_tokens": list(range(0, 101, 2))},
        {"begin_suppress_tokens": list(range(90))},
        {"encoder_no_repeat_ngram_size": 1},
        {"min_new_tokens": 9, "eos_token_id": list(range(70))},
    ],
    ids=lambda settings: next(iter(settings)),
)
def test_generation_settings_give_transformers_tokens(checkpoint, tmp_path, settings):
    (folder, oracle), prompt, settings = (
        checkpoint("llama"),
        list(range(3, 60)),
        {"eos_token_id": 200} | settings,
    )
    (shutil.copytree(folder, tmp_path / "source") / "generation_config.json").write_text(json.dumps(settings))
    expected = oracle.generate(torch.tensor([prompt]), max_new_tokens=9, pad_token_id=0, **settings)[
        0, len(prompt) :
    ]
    with gb.load(gb.build(tmp_path / "source", tmp_path / "out")) as model:
        assert model.generate_tokens([prompt], max_new_tokens=9) == [expected.tolist()]


def test_the_index_says_which_file_holds_a_tensor(tmp_path):
    for name, value in {"a": 1, "b": 2, "c": 3}.items():
        save_file({"w": np.full(2, value, "f"), name: np.zeros(1, "f")}, tmp_path / f"{name}.safetensors")
    places = {name: f"{name}.safetensors" for name in "abc"} | {"w": "b.safetensors"}
    (tmp_path / "model.safetensors.index.json").write_text(json.dumps({"weight_map": places}))
    assert read_weights(tmp_path)["w"].numpy().tolist() == [2, 2]
