"""An export keeps what its runtime reads of the source, as that runtime's own exporter does."""

import json
import shutil

import numpy as np
import onnxruntime_genai as og
import pytest

import graphbuilder as gb
from tests.support import mutations, peers, tiny
from tests.support.checkpoints import edit, with_text_files


def read(path):
    return json.loads(path.read_text())


@pytest.fixture(scope="module")
def padded(tmp_path_factory):
    """A checkpoint whose padding token is not its stop token, and its transformers model."""
    folder = tmp_path_factory.mktemp("padded")
    oracle = mutations.write_checkpoint(folder)
    for name in ("config.json", "generation_config.json"):
        edit(folder / name, pad_token_id=7, bos_token_id=3)
    return folder, oracle


@pytest.mark.slow
def test_genais_config_says_what_its_builders_says(padded, tmp_path):
    ours = read(gb.build(padded[0], tmp_path / "ours", runtime="genai") / "genai_config.json")["model"]
    theirs = read(peers.genai_build(padded[0], tmp_path / "theirs", "fp32") / "genai_config.json")["model"]
    assert theirs.keys() <= ours.keys()
    for key in theirs.keys() - {"type", "decoder"}:
        assert np.ravel(ours[key]).tolist() == np.ravel(theirs[key]).tolist(), key
    for key in theirs["decoder"].keys() - {"session_options", "inputs", "outputs"}:
        assert ours["decoder"][key] == theirs["decoder"][key], key


def test_genai_does_not_take_a_stop_token_in_a_prompt_for_padding(padded, tmp_path):
    model, row = og.Model(str(gb.build(padded[0], tmp_path, runtime="genai"))), [20, 30, 0, 40, 0]
    generator = og.Generator(model, og.GeneratorParams(model))
    generator.append_tokens(row)
    assert tiny.relative_error(np.ravel(generator.get_logits()), tiny.logits(padded[1], row)[-1]) < 1e-4


def test_the_padding_token_may_be_only_the_tokenizers(checkpoint, tmp_path):
    source = shutil.copytree(checkpoint("llama")[0], tmp_path / "source")
    tiny.write_word_tokenizer(source)
    edit(source / "config.json", pad_token_id=-1)
    edit(source / "tokenizer_config.json", pad_token="w9")
    folder = gb.build(source, tmp_path / "out", runtime="genai")
    assert read(folder / "genai_config.json")["model"]["pad_token_id"] == 9


def test_transformers_js_gets_the_tokens_and_both_templates(padded, tmp_path):
    source = shutil.copytree(padded[0], tmp_path / "source")
    (source / "additional_chat_templates").mkdir()
    (source / "additional_chat_templates/tool_use.jinja").write_text(tiny.TEMPLATE)
    folder = gb.build(source, tmp_path / "out", runtime="transformers.js")
    for name in ("config.json", "generation_config.json"):
        assert [read(folder / name)[key] for key in ("bos_token_id", "pad_token_id")] == [3, 7]
    assert read(folder / "tokenizer_config.json")["chat_template"] == [
        {"name": "default", "template": mutations.TEMPLATE},
        {"name": "tool_use", "template": tiny.TEMPLATE},
    ]


def test_transformers_js_gets_a_classifiers_labels(checkpoint, tmp_path):
    source = with_text_files(checkpoint("xlm-roberta")[0], tmp_path / "source")
    labels = {
        "id2label": {"0": "bad", "1": "dull", "2": "good"},
        "label2id": {"bad": 0, "dull": 1, "good": 2},
    }
    edit(source / "config.json", problem_type="multi_label_classification", **labels)
    theirs, ours = (
        read(source / "config.json"),
        read(gb.build(source, tmp_path / "out", runtime="transformers.js") / "config.json"),
    )
    assert all(ours[key] == theirs[key] for key in (*labels, "problem_type", "pad_token_id"))
