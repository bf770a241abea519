"""Writes each kind of tokenizer file."""

import io
import json

import sentencepiece
import tokenizers
from transformers import AutoTokenizer

CORPUS = ["What is gravity? It's the pull of one mass on another.", "the philosophy of people in 2024"] * 5
TEXTS = [
    "What is gravity?",
    " the  mass\n\nIT'S 2024 ",
    "cafe\u0301 重力 🌍",
    "one</s>mass <tool> of<|end|> it",
]
TEMPLATE = "{{ bos_token }}[{{ messages[0].content }}]{% if add_generation_prompt %}<|end|>It{% endif %}"
VOCABULARY = 330
ADDED = {
    str(VOCABULARY): {"content": "<|end|>", "special": True, "rstrip": True, "normalized": False},
    str(VOCABULARY + 1): {"content": "<tool>", "special": False, "normalized": False},
}


def configure(folder, **settings):
    path = folder / "tokenizer_config.json"
    path.write_text(json.dumps((json.loads(path.read_text()) if path.exists() else {}) | settings))


def write_sentencepiece(folder, **settings):
    model = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(CORPUS),
        model_writer=model,
        model_type="bpe",
        vocab_size=VOCABULARY,
        byte_fallback=True,
        normalization_rule_name="identity",
        remove_extra_whitespaces=False,
        num_threads=1,
        minloglevel=2,
    )
    (folder / "tokenizer.model").write_bytes(model.getvalue())
    configure(folder, **settings)
    return sentencepiece.SentencePieceProcessor(model_proto=model.getvalue())


def write_llama(folder, **settings):
    names = {"tokenizer_class": "LlamaTokenizer", "bos_token": "<s>", "eos_token": "</s>"}
    write_sentencepiece(folder, **names, added_tokens_decoder=ADDED, chat_template=TEMPLATE)
    configure(folder, **{"add_bos_token": True} | settings)


def write_converted_llama(folder):
    write_llama(folder)
    AutoTokenizer.from_pretrained(folder).save_pretrained(folder)
    (folder / "tokenizer.model").unlink(missing_ok=True)


def write_merges(folder, **settings):
    trained = tokenizers.ByteLevelBPETokenizer()
    trained.train_from_iterator(CORPUS, 300, show_progress=False, special_tokens=["<|endoftext|>"])
    trained.save_model(str(folder))
    (folder / "added_tokens.json").write_text(json.dumps({"<tool>": 301, "<|end|>": 300}))
    (folder / "special_tokens_map.json").write_text(json.dumps({"bos_token": {"content": "<|end|>"}}))
    configure(folder, **{"tokenizer_class": "GPT2Tokenizer", "chat_template": TEMPLATE} | settings)


WRITERS = {
    "sentencepiece": write_llama,
    "sentencepiece, legacy": lambda folder: write_llama(folder, legacy=True),
    "sentencepiece, eos": lambda folder: write_llama(folder, add_bos_token=False, add_eos_token=True),
    "tokenizer.json": write_converted_llama,
    "merges": write_merges,
    "merges, bos": lambda folder: write_merges(folder, add_bos_token=True, add_prefix_space=True),
    "merges, qwen2": lambda folder: write_merges(folder, tokenizer_class="Qwen2Tokenizer"),
}
