"""The tokenizer that a GGUF file's metadata stands for, against the one that it was made from."""

import io
import json

import pytest
import sentencepiece
import tokenizers
from gguf import TokenType

from graphbuilder.checkpoint.config import Config
from graphbuilder.checkpoint.gguf.vocabulary import Vocabulary
from graphbuilder.text.tokenizer import tokenizer_from
from graphbuilder.verification.instruments.samples import sample_text

TEXTS = ["Hello world", "  two spaces,\n\nand 12345 lines ", "It's naïve: 日本語 🦙", sample_text()[:900]]
TEMPLATE = "{% for m in messages %}<|im_start|>{{ m.content }}<|im_end|>{% endfor %}<think>"


def vocabulary_of(**keys):
    metadata = {f"tokenizer.ggml.{key}": value for key, value in keys.items()}
    return Vocabulary(Config(metadata | {"tokenizer.chat_template": TEMPLATE}))


@pytest.mark.parametrize("is_spaced", [True, False])
def test_sentencepiece(is_spaced):
    options = {
        "model_type": "bpe",
        "byte_fallback": True,
        "normalization_rule_name": "identity",
        "minloglevel": 2,
    }
    options |= {"remove_extra_whitespaces": False, "add_dummy_prefix": is_spaced, "vocab_size": 600}
    lines, file = iter(sample_text().split(". ")), io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(sentence_iterator=lines, model_writer=file, **options)
    original = sentencepiece.SentencePieceProcessor(model_proto=file.getvalue())
    types = [TokenType.UNKNOWN, *[TokenType.CONTROL] * 2, *[TokenType.BYTE] * 256, *[TokenType.NORMAL] * 341]
    pieces, scores = (list(map(get, range(600))) for get in (original.id_to_piece, original.get_score))
    keys = {"tokens": pieces, "scores": scores, "token_type": types, "bos_token_id": 1, "unknown_token_id": 0}
    ours = tokenizer_from(vocabulary_of(model="llama", add_space_prefix=is_spaced, **keys).files())
    for text in TEXTS:
        assert ours.encode(text) == original.encode(text, add_bos=True)
        assert ours.decode(ours.encode(text)) == text


def test_byte_level_with_both_types_of_added_tokens():
    original = tokenizers.ByteLevelBPETokenizer()
    original.train_from_iterator([sample_text()], vocab_size=500, show_progress=False)
    merges = [" ".join(pair) for pair in json.loads(original.to_str())["model"]["merges"]]
    count = original.get_vocab_size()
    original.add_special_tokens(["<|im_start|>", "<|im_end|>"])
    original.add_tokens(["<think>"])
    types = [*[TokenType.NORMAL] * count, *[TokenType.CONTROL] * 2, TokenType.USER_DEFINED, TokenType.UNUSED]
    tokens = [*map(original.id_to_token, range(count + 3)), "[PAD]"]
    vocabulary = vocabulary_of(
        model="gpt2", pre="gpt-2", tokens=tokens, token_type=types, merges=merges, eos_token_id=7
    )
    ours = tokenizer_from(vocabulary.files())
    for text in TEXTS:
        expected = original.encode(f"<|im_start|>{text}<|im_end|><think>").ids
        assert ours.encode_chat([{"role": "user", "content": text}]) == expected
        assert ours.decode([*expected, count + 3]) == f"{text}<think>"
    assert vocabulary.stop_tokens() == (7, count + 1)
