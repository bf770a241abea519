"""Embedders and rerankers that sentence-transformers itself saved, against its own results."""

import json
import shutil

import numpy as np
import peft
import pytest
import tokenizers
import torch
import transformers
from sentence_transformers import CrossEncoder, SentenceTransformer
from sentence_transformers.sentence_transformer import modules

import graphbuilder as gb
from graphbuilder.util.sample import sample_text
from tests.support import tiny
from tests.support.checkpoints import edit, with_text_files
from tests.support.reports import assert_all_passed

TEXTS = ["w5 W9 w7", " The value\n", "w8", "w6 w7 w9 " * 40]
WIDTH = 48


@pytest.fixture
def bert(checkpoint, tmp_path):
    return with_text_files(checkpoint("bert")[0], tmp_path / "bert")


def saved(base, folder, *after, text=None, **options):
    torch.manual_seed(0)
    model = SentenceTransformer(
        modules=[modules.Transformer(str(base), **text or {}), *after], device="cpu", **options
    )
    model.save(str(folder), create_model_card=False)
    return folder


def assert_same_embeddings(source, expected=None, **options):
    expected = SentenceTransformer(str(source), device="cpu").encode(TEXTS) if expected is None else expected
    folder = gb.build(source, source.with_name("out"), force=True, **options)
    with gb.load(folder, threads=1) as model:
        assert tiny.relative_error(model.embed(TEXTS), expected) < 1e-4
    return folder


@pytest.mark.parametrize("mode", [*modules.Pooling.POOLING_MODES, ("mean", "cls")], ids=str)
@pytest.mark.slow
def test_each_pooling(bert, tmp_path, mode):
    folder = assert_same_embeddings(saved(bert, tmp_path / "source", modules.Pooling(WIDTH, mode)))
    assert gb.verify(folder, threads=1)["embed"].status == "passed"


def test_dense_modules_normalisation_and_truncate_dim(bert, tmp_path):
    after = [
        modules.Pooling(WIDTH, "cls"),
        modules.Dense(WIDTH, 72),
        modules.Dropout(),
        modules.Dense(72, 40, bias=False, activation_function=None),
        modules.Normalize(),
    ]
    folder = assert_same_embeddings(saved(bert, tmp_path / "source", *after, truncate_dim=16), tp=2)
    report = gb.verify(folder, threads=1)
    assert_all_passed(report)
    assert report["embed"].status == "passed" and "do not know" not in str(report)


@pytest.mark.parametrize(
    "options",
    [
        {"text": {"processing_kwargs": {"text": {"max_length": 6}}}},
        {"text": {"max_seq_length": 9}},
        {"text": {"max_seq_length": 9, "processor_kwargs": {"truncation_side": "left"}}},
        {"prompts": {"query": "w99 "}, "default_prompt_name": "query"},
    ],
    ids=str,
)
def test_text_settings(bert, tmp_path, options):
    assert_same_embeddings(saved(bert, tmp_path / "source", modules.Pooling(WIDTH), **options))


@pytest.mark.parametrize("in_config", [True, False])
def test_the_tokenizers_config_decides_on_lower_case(bert, tmp_path, in_config):
    source = saved(bert, tmp_path / "source", modules.Pooling(WIDTH))
    normalizer = json.loads((source / "tokenizer.json").read_text())["normalizer"]
    edit(source / "tokenizer.json", normalizer=normalizer | {"lowercase": not in_config})
    edit(source / "tokenizer_config.json", do_lower_case=in_config)
    assert_same_embeddings(source)


def write_roberta(folder, auto_class="AutoModel"):
    """With only vocab.json and merges.txt, as roberta-base was first published."""
    config = tiny.ENCODERS["roberta"][2] | {"vocab_size": 300, "max_position_embeddings": 400}
    tiny.make_model("roberta", auto_class, **config).save_pretrained(folder)
    trained, marks = tokenizers.ByteLevelBPETokenizer(), ["<s>", "<pad>", "</s>", "<unk>", "<mask>"]
    trained.train_from_iterator([sample_text()], 300, show_progress=False, special_tokens=marks)
    trained.save_model(str(folder))
    return folder


def test_roberta_gets_its_end_tokens_and_keeps_the_spaces_around_a_text(tmp_path):
    assert_same_embeddings(write_roberta(tmp_path / "source"))
    assert_same_embeddings(saved(tmp_path / "source", tmp_path / "saved", modules.Pooling(WIDTH)))


def with_trained_lora(model):
    for name, parameter in model.named_parameters():
        if "lora_" in name:
            parameter.data += 0.1 * torch.randn_like(parameter)
    return model.eval()


def test_an_adapter_brings_its_own_pooling(bert, tmp_path):
    after = [modules.Pooling(WIDTH, "cls"), modules.Normalize()]
    model = SentenceTransformer(modules=[modules.Transformer(str(bert)), *after], device="cpu")
    model.add_adapter(
        peft.LoraConfig(r=4, target_modules=["value", "word_embeddings", "position_embeddings"])
    )
    with_trained_lora(model).save(str(tmp_path / "source"), create_model_card=False)
    assert not (tmp_path / "source/model.safetensors").exists()
    assert_same_embeddings(tmp_path / "source", model.encode(TEXTS))


@pytest.mark.parametrize("square", [False, True])
def test_an_adapter_of_a_pretrained_encoder_and_of_its_positions(tmp_path, square):
    config = tiny.ENCODERS["bert"][2] | {"max_position_embeddings": WIDTH if square else 66}
    tiny.make_model("bert", "AutoModelForMaskedLM", **config).save_pretrained(tmp_path / "base")
    lora = peft.LoraConfig(r=4, target_modules=["query", "position_embeddings"])
    oracle = with_trained_lora(
        peft.get_peft_model(transformers.AutoModel.from_pretrained(tmp_path / "base"), lora)
    )
    oracle.save_pretrained(tmp_path / "source")
    with gb.load(gb.build(tmp_path / "source", tmp_path / "out"), threads=1) as model, torch.no_grad():
        expected = oracle(input_ids=torch.tensor(tiny.rows(20))).last_hidden_state.numpy()
        assert tiny.relative_error(model.start().feed(tiny.rows(20)), expected) < 1e-4


def test_a_cross_encoder(checkpoint, tmp_path):
    oracle = CrossEncoder(
        str(with_text_files(checkpoint("bert-reranker")[0], tmp_path / "base")), device="cpu"
    )
    oracle.save(str(tmp_path / "source"), create_model_card=False)
    expected = oracle.predict([("w4 w5", text) for text in TEXTS], activation_fn=torch.nn.Identity())
    with gb.load(gb.build(tmp_path / "source", tmp_path / "out"), threads=1) as model:
        assert np.abs(model.rerank("w4 w5", TEXTS) - expected).max() < 1e-4
    assert gb.verify(tmp_path / "out", threads=1)["rerank"].status == "passed"


@pytest.mark.parametrize(
    ("after", "text", "message"),
    [
        ([modules.LayerNorm(WIDTH)], {}, "module 'LayerNorm'"),
        ([modules.Normalize(), modules.Dense(WIDTH, 8)], {}, "module 'Dense'"),
        ([modules.Dense(WIDTH, WIDTH, use_residual=True)], {}, "use_residual"),
        ([modules.Dense(WIDTH, 8, activation_function=torch.nn.Softplus())], {}, "activation_function"),
        ([modules.Normalize("token_embeddings")], {}, "module_input_name"),
        ([], {"processing_kwargs": {"text": {"add_special_tokens": False}}}, "add_special_tokens"),
        ([], {"query_length": 8}, "query_length"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_we_do_not_follow_is_refused_by_name(bert, tmp_path, after, text, message):
    source = saved(bert, tmp_path / "source", modules.Pooling(WIDTH), *after, text=text)
    with pytest.raises(gb.SourceError, match=message):
        gb.build(source, tmp_path / "out")


def test_a_build_needs_no_source_for_its_dense_module(bert, tmp_path):
    source = saved(bert, tmp_path / "source", modules.Pooling(WIDTH), modules.Dense(WIDTH, 8))
    folder = assert_same_embeddings(source)
    shutil.rmtree(source)
    with gb.load(folder) as model:
        assert model.embed([]).shape == (0, 8)
    (folder / "dense.safetensors").unlink()
    with gb.load(folder) as model, pytest.raises(gb.DamageError, match="dense"):
        model.embed(TEXTS)
