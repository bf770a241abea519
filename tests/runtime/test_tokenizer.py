"""Every kind of tokenizer file gives transformers' ids, and streams the text that it decodes."""

import base64
import random
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import tokenizers
from huggingface_hub import snapshot_download
from transformers import AutoTokenizer

from graphbuilder.util.errors import InputError
from tests.support import ROOT
from tests.support.files import load_tokenizer
from tests.support.tokenizer_files import (
    CORPUS,
    TEXTS,
    VOCABULARY,
    WRITERS,
    configure,
    write_converted_llama,
    write_merges,
    write_sentencepiece,
)

CHATGLM3_TEMPLATE = "[gMASK]sop<|{{ messages[0].role }}|>\n {{ messages[0].content }}<|assistant|>"


@pytest.fixture(scope="module", params=WRITERS)
def folder(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("tokenizer")
    WRITERS[request.param](folder)
    return folder


def assert_matches(ours, theirs):
    for text in TEXTS:
        chat = plain = theirs(text).input_ids
        if theirs.chat_template:
            turn = [{"role": "user", "content": text}]
            chat = theirs.apply_chat_template(turn, add_generation_prompt=True).input_ids
        assert ours.encode_prompt(text, chat=False) == plain
        if theirs.chat_template and any(token in text for token in theirs.all_special_tokens):
            # transformers would make a control token of it.
            assert text in theirs.decode(ours.encode_prompt(text, chat=True), skip_special_tokens=True)
        else:
            assert ours.encode_prompt(text, chat=True) == chat
        for ids in (plain, chat):
            assert ours.decode(ids) == theirs.decode(ids, skip_special_tokens=True)


def stream(tokenizer, ids):
    decoder = tokenizer.detokenizer()
    return [*map(decoder.push, ids), decoder.flush()]


def test_ids_and_text_match_transformers(folder):
    assert_matches(load_tokenizer(folder), AutoTokenizer.from_pretrained(folder))


@pytest.mark.download
@pytest.mark.parametrize("model", ["HuggingFaceTB/SmolLM2-135M-Instruct", "distilbert/distilgpt2"])
def test_real_tokenizers_match_transformers(model):
    folder = Path(snapshot_download(model, allow_patterns=["config.json", "*token*.json"]))
    assert_matches(load_tokenizer(folder), AutoTokenizer.from_pretrained(folder))


def test_any_ids_stream_to_what_they_decode_to(folder):
    tokenizer, chance = load_tokenizer(folder), random.Random(0)
    # Whole characters and spaces, among stray bytes, special tokens and ids past the vocabulary.
    runs = [
        tokenizer.encode_prompt(text, chat=False)[1:] for text in ("é", "🌍", "a   b", "\ufffd", "a <tool>")
    ]
    for _ in range(300):
        ids = []
        for _ in range(chance.randrange(8)):
            run = chance.choice(runs)
            stray = chance.randrange(-1, VOCABULARY + 9)
            ids += chance.choice([run, run[chance.randrange(len(run)) :], [stray]])
        assert "".join(stream(tokenizer, ids)) == tokenizer.decode(ids)


def test_streaming_is_prompt_and_splits_no_character(folder):
    tokenizer = load_tokenizer(folder)
    pieces = stream(tokenizer, tokenizer.encode_prompt("the 重力 of 🌍 mass", chat=False))
    assert "".join(pieces).strip() == "the 重力 of 🌍 mass"
    assert pieces[-1] == ""
    assert len([piece for piece in pieces if piece]) >= 5


def test_byte_order_marks_and_crlf_change_nothing(folder, tmp_path):
    shutil.copytree(folder, tmp_path, dirs_exist_ok=True)
    for path in tmp_path.iterdir():
        if path.suffix != ".model":
            path.write_bytes(b"\xef\xbb\xbf" + path.read_bytes().replace(b"\n", b"\r\n"))
    expected = load_tokenizer(folder).encode_prompt("the\nmass", chat=True)
    assert load_tokenizer(tmp_path).encode_prompt("\ufeffthe\nmass", chat=True) == expected


def test_stored_truncation_and_padding_are_off(tmp_path):
    write_converted_llama(tmp_path)
    expected = load_tokenizer(tmp_path).encode_prompt(CORPUS[0], chat=False)
    stored = tokenizers.Tokenizer.from_file(str(tmp_path / "tokenizer.json"))
    stored.enable_truncation(3)
    stored.enable_padding(length=99)
    stored.save(str(tmp_path / "tokenizer.json"))
    assert load_tokenizer(tmp_path).encode_prompt(CORPUS[0], chat=False) == expected


def test_template_files_outrank_the_config(tmp_path):
    def rendered():
        tokenizer = load_tokenizer(tmp_path)
        return tokenizer.decode(tokenizer.encode_prompt("mass", chat=True))

    words = " {{ messages[0].content }}"
    named = [{"name": "tool_use", "template": "tools"}, {"name": "default", "template": f"config{words}"}]
    write_merges(tmp_path, chat_template=named)
    assert rendered() == "config mass"
    (tmp_path / "chat_template.json").write_text(f'{{"chat_template": "json{words}"}}')
    assert rendered() == "json mass"
    (tmp_path / "chat_template.jinja").write_text(f"jinja{words}")
    assert rendered() == "jinja mass"


def test_a_broken_template_can_be_switched_off(tmp_path):
    write_merges(tmp_path, chat_template="{% if %}")
    tokenizer = load_tokenizer(tmp_path)
    with pytest.raises(InputError, match="chat template"):
        tokenizer.encode_prompt("mass", chat=True)
    assert tokenizer.decode(tokenizer.encode_prompt("mass", chat=False)) == "mass"


@pytest.mark.parametrize("template", [None, CHATGLM3_TEMPLATE], ids=["chatglm2", "chatglm3"])
def test_chatglm_numbers_its_tokens_after_the_vocabulary(tmp_path, template):
    gmask, sop, user, assistant = (VOCABULARY + offset for offset in (1, 3, 6, 7))
    added = {str(sop): {"content": "sop", "special": False}} if template else {}
    model = write_sentencepiece(
        tmp_path, tokenizer_class="ChatGLMTokenizer", chat_template=template, added_tokens_decoder=added
    )
    tokenizer, text = load_tokenizer(tmp_path), "the philosophy of people"
    plain = [gmask, sop, *model.encode(text)]
    chat = (
        [gmask, sop, user, *model.encode(f"\n {text}"), assistant]
        if template
        else [gmask, sop, *model.encode(f"[Round 1]\n\n问\uff1a{text}\n\n答\uff1a")]
    )
    assert tokenizer.ends_of_turn == [user, VOCABULARY + 8]
    assert tokenizer.encode_prompt(text, chat=False) == plain
    assert tokenizer.encode_prompt(text, chat=True) == chat
    assert tokenizer.decode([*plain, user, model.eos_id()]) == text
    if template:
        configure(tmp_path, chat_template=None, name_or_path="THUDM/chatglm3-6b")
        assert load_tokenizer(tmp_path).encode_prompt(text, chat=True) == chat


@pytest.mark.parametrize(("text", "reason"), [("", "empty"), ("\ufeff", "empty"), ("a\udcff", "surrogate")])
def test_bad_prompts_are_refused(tmp_path, text, reason):
    write_merges(tmp_path)
    with pytest.raises(InputError, match=reason):
        load_tokenizer(tmp_path).encode_prompt(text, chat=True)


def test_whitespace_is_a_prompt_like_any_other(tmp_path):
    write_merges(tmp_path)
    tokenizer = load_tokenizer(tmp_path)
    assert tokenizer.decode(tokenizer.encode_prompt(" \r\n\t", chat=False)) == " \r\n\t"


@pytest.mark.parametrize(
    ("files", "reason"),
    [
        ({}, "no tokenizer.json, tokenizer.model, or vocab.json"),
        ({"vocab.json": "{}"}, "with merges.txt"),
        ({"tokenizer.json": '{"version": '}, "cannot read tokenizer.json"),
        ({"tokenizer.model": "IQ== 0\n"}, "tokenizer.model as a SentencePiece model"),
        ({"tokenizer.model": ""}, "tokenizer.model as a SentencePiece model"),
        ({"vocab.json": "{}", "merges.txt": "a b"}, "cannot read vocab.json with merges.txt"),
        ({"tokenizer_config.json": "[1]"}, "cannot read tokenizer_config.json"),
        ({"tokenizer_config.json": '{"added_tokens_decoder": 3}'}, "settings"),
    ],
)
def test_an_unusable_tokenizer_says_why_and_that_ids_work(tmp_path, files, reason):
    for name, text in files.items():
        (tmp_path / name).write_text(text)
    with pytest.raises(InputError, match=f"{reason}.*Token ids still work"):
        load_tokenizer(tmp_path)


def test_importing_loads_no_tokenizer_library():
    code = "import sys, graphbuilder.text.tokenizer; print(*sys.modules)"
    root = ROOT
    loaded = subprocess.check_output([sys.executable, "-c", code], text=True, cwd=root).split()
    assert {"tokenizers", "sentencepiece", "jinja2"}.isdisjoint(loaded)


def test_glm4s_tiktoken_file(tmp_path):
    pieces = [bytes([byte]) for byte in range(256)] + [b"he", b" t", b" the", b"12", b"123", b"34"]
    (tmp_path / "tokenizer.model").write_bytes(
        b"".join(b"%s %d\n" % (base64.b64encode(p), i) for i, p in enumerate(pieces))
    )
    template = "[gMASK]<sop><|user|>\n{{ messages[0].content }}<|assistant|>"
    configure(
        tmp_path, tokenizer_class="ChatGLM4Tokenizer", chat_template=template, eos_token="<|endoftext|>"
    )
    tokenizer, (end, gmask, sop, user, assistant, observation) = (
        load_tokenizer(tmp_path),
        (262, 264, 266, 269, 270, 271),
    )
    # Digits go three at a time.
    assert tokenizer.encode(" the1234é") == [gmask, sop, 258, 260, ord("4"), *"é".encode()]
    assert tokenizer.encode_prompt("he", chat=True) == [gmask, sop, user, 10, 256, assistant]
    assert tokenizer.decode([gmask, 258, *"é".encode(), user, 10**6]) == " theé"
    assert tokenizer.ends_of_turn == [end, user, observation]


def write_words(folder, adds_bos, **settings):
    from tokenizers import Tokenizer, models, pre_tokenizers, processors

    tokenizer = Tokenizer(models.WordLevel({"a": 0, "<s>": 1, "<spare>": 2, "<end>": 3}, "a"))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    tokenizer.add_special_tokens(["<s>", "<spare>", "<end>"])
    if adds_bos:
        tokenizer.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", 1)])
    tokenizer.save(str(folder / "tokenizer.json"))
    configure(folder, bos_token="<s>", **settings)


@pytest.mark.parametrize("adds_bos", [False, True])
@pytest.mark.parametrize("stated", [False, True, None])
def test_a_stated_add_bos_token_overrules_the_pipeline(tmp_path, adds_bos, stated):
    write_words(tmp_path, adds_bos, add_bos_token=stated)
    assert load_tokenizer(tmp_path).encode("a") == [1] * (adds_bos if stated is None else stated) + [0]


def test_a_token_renamed_in_one_file_and_an_end_of_turn_in_each(tmp_path):
    renamed = {
        "added_tokens_decoder": {"2": {"content": "<|done|>", "special": True}},
        "eos_token": "<|done|>",
    }
    write_words(tmp_path, False, **renamed)
    (tmp_path / "special_tokens_map.json").write_text('{"eos_token": {"content": "<end>"}}')
    tokenizer = load_tokenizer(tmp_path)
    assert tokenizer.encode("a<|done|>") == [0, 2] and tokenizer.ends_of_turn == [2, 3]
    configure(tmp_path, chat_template="<spare>")
    with pytest.raises(InputError, match="token 2 is '<spare>'"):
        load_tokenizer(tmp_path)


@pytest.mark.parametrize("text", ["\n", "  ", "a\r\nb"])
def test_white_space_is_a_prompt_like_any_other(tmp_path, text):
    write_merges(tmp_path)
    expected = AutoTokenizer.from_pretrained(tmp_path)(text).input_ids
    assert load_tokenizer(tmp_path).encode_prompt(text, chat=False) == expected


def test_a_long_text_is_tokenized_in_parts_to_the_same_tokens(tmp_path):
    write_merges(tmp_path)
    tokenizer, text = load_tokenizer(tmp_path), " ".join(CORPUS) * 400
    parts = list(tokenizer.encode_long(text))
    assert len(parts) > 1 and [token for part in parts for token in part] == tokenizer.encode(text)


def test_the_bytes_of_tokens_join_to_their_text(folder):
    tokenizer, text = load_tokenizer(folder), "the café 重力 🌍\nof people"
    assert b"".join(map(tokenizer.token_bytes, tokenizer.encode(text))).decode().strip() == text


def test_whitespace_line_ends_and_added_tokens_match_transformers(folder):
    ours, theirs, chance = load_tokenizer(folder), AutoTokenizer.from_pretrained(folder), random.Random(0)
    pieces = [
        " ",
        "  ",
        "\t",
        "\n",
        "\r\n",
        "\r",
        "\u00a0",
        "\u3000",
        "a",
        "The",
        "1",
        ".",
        *theirs.get_added_vocab(),
    ]
    for text in ("".join(chance.choices(pieces, k=chance.randint(1, 6))) for _ in range(300)):
        assert ours.encode_prompt(text, chat=False) == theirs(text).input_ids, repr(text)
