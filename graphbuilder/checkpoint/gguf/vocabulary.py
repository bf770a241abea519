"""The tokenizer's files that a GGUF file's metadata stands for, and its stop tokens."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from gguf.constants import TokenType

from graphbuilder.checkpoint.config import Config
from graphbuilder.core.source import TOOL_TEMPLATE
from graphbuilder.text.tokenizer_files import framing
from graphbuilder.util.errors import SourceError

Document = dict[str, Any]
_ENDINGS = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)"
_LEAD, _SPACES = r"[^\r\n\p{L}\p{N}]?", r"\s*[\r\n]+|\s+(?!\S)|\s+"
_UPPER, _LOWER = r"\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}", r"\p{Ll}\p{Lm}\p{Lo}\p{M}"
_SIGNS, _THREE_DIGITS = r" ?[^\s\p{L}\p{N}]+", r"\p{N}{1,3}"
_NAMED_TOKENS = {"bos": "bos_token", "eos": "eos_token", "unknown": "unk_token", "padding": "pad_token"}
# The tokens that llama.cpp knows, by their spelling, to end an answer.
_ENDS = """
    <|eot_id|> <|eom_id|> <|eot|> <|im_end|> <|end|> <|return|> <|call|> <end_of_turn> <turn|>
    <|tool_response> <|endoftext|> <|end_of_text|> <|user|> <|observation|> <end_of_utterance>
""".split()  # noqa: SIM905


def _split(pattern: str) -> Document:
    return {"type": "Split", "pattern": {"Regex": pattern}, "behavior": "Isolated", "invert": False}


def _words(letters: str, digits: str, signs: str = _SIGNS) -> Document:
    return _split(rf"{_ENDINGS}|{_LEAD}{letters}+|{digits}|{signs}[\r\n]*|{_SPACES}")


def _cased_words(ending: str, others: str, *, but: str = "") -> str:
    upper, lower = f"[{_UPPER}{but}]", f"[{_LOWER}{but}]"
    return f"{_LEAD}{upper}*{lower}+{ending}|{_LEAD}{upper}+{lower}*{ending}|{others}|{_SPACES}"


_BYTES = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": True, "use_regex": False}
_GPT2_WORDS = _BYTES | {"use_regex": True}
_DIGITS = {"type": "Digits", "individual_digits": True}
_LLAMA3 = (_words(r"\p{L}", _THREE_DIGITS), _BYTES)
_DEEPSEEK_WORDS = (
    r"[!-/:-@\[-`{-~][A-Za-z]+|[^\r\n\p{L}\p{P}\p{S}]?[\p{L}\p{M}]+| ?[\p{P}\p{S}]+[\r\n]*|" + _SPACES
)
_KIMI_WORDS = _cased_words(f"{_ENDINGS}?", rf"{_THREE_DIGITS}|{_SIGNS}[\r\n]*", but=r"&&[^\p{Han}]")


@dataclass(frozen=True)
class _PreTokenizer:
    """How a text is cut into words. With `keeps_words`, a word that is a token is not merged from bytes."""

    steps: Sequence[Document]
    keeps_words: bool = False
    adds_bos: bool = False
    composes: bool = False


_PRE_TOKENIZERS = {
    name: pre_tokenizer
    for names, pre_tokenizer in {
        "gpt-2 phi-2 granite-docling": _PreTokenizer([_GPT2_WORDS]),
        "mpt olmo": _PreTokenizer([_GPT2_WORDS], composes=True),
        "smollm starcoder refact": _PreTokenizer([_DIGITS, _GPT2_WORDS]),
        "llama-bpe llama3 llama-v3 falcon3 lfm2": _PreTokenizer(_LLAMA3, keeps_words=True, adds_bos=True),
        "dbrx smaug-bpe chatglm-bpe": _PreTokenizer(_LLAMA3),
        "glm4 glm5": _PreTokenizer(_LLAMA3, keeps_words=True),
        "qwen2 deepseek-r1-qwen": _PreTokenizer([_words(r"\p{L}", r"\p{N}"), _BYTES], composes=True),
        "qwen35": _PreTokenizer(
            [_words(r"[\p{L}\p{M}]", r"\p{N}", r" ?[^\s\p{L}\p{M}\p{N}]+"), _BYTES], composes=True
        ),
        "tekken pixtral": _PreTokenizer(
            [_split(_cased_words("", rf"\p{{N}}|{_SIGNS}[\r\n/]*")), _BYTES], keeps_words=True, adds_bos=True
        ),
        "gpt-4o minimax-m2": _PreTokenizer(
            [_split(_cased_words(f"{_ENDINGS}?", rf"{_THREE_DIGITS}|{_SIGNS}[\r\n/]*")), _BYTES]
        ),
        "kimi-k2": _PreTokenizer([_split(rf"\p{{Han}}+|{_KIMI_WORDS}"), _BYTES]),
        "deepseek-v3": _PreTokenizer(
            [*map(_split, (_THREE_DIGITS, "[\u4e00-\u9fa5\u3040-\u30ff]+", _DEEPSEEK_WORDS)), _BYTES]
        ),
        "falcon": _PreTokenizer(
            [{"type": "Punctuation", "behavior": "Contiguous"}, _GPT2_WORDS, _split("[0-9][0-9][0-9]")]
        ),
        "bloom": _PreTokenizer(
            [_split(" ?[^(\\s|.,!?\u2026\u3002\uff0c\u3001\u0964\u06d4\u060c)]+"), _BYTES]
        ),
    }.items()
    for name in names.split()
}


class Vocabulary:
    """The tokens of a file's metadata. A file may have none."""

    def __init__(self, metadata: Config) -> None:
        self._metadata, prefix = metadata, "tokenizer.ggml."
        self._stated = stated = Config({key.removeprefix(prefix): x for key, x in metadata.values.items()})
        self._tokens = tokens = stated.typed("tokens", list[str], [])
        self._types: list[int] = stated.typed("token_type", list[int], [TokenType.NORMAL.value] * len(tokens))
        if len(self._types) != len(tokens):
            raise SourceError(f"it has {len(tokens)} tokens, and {len(self._types)} types for them")

    def token(self, name: str) -> int | None:
        """The id of "bos", "eos" and so on."""
        token = self._stated.integer(f"{name}_token_id", -1, least=-1)
        return token if 0 <= token < (len(self._tokens) or token + 1) else None

    def stop_tokens(self) -> tuple[int, ...]:
        added = {self._tokens[token]: token for token in self._added()}
        # In gpt-oss, this ends only a message of the answer.
        names = [name for name in _ENDS if name != "<|end|>" or "<|return|>" not in added]
        stated = [
            *map(self.token, ("eos", "eot", "eom")),
            *self._stated.typed("eos_token_ids", list[int], []),
        ]
        return tuple(dict.fromkeys(x for x in (*stated, *map(added.get, names)) if x is not None))

    def files(self) -> dict[str, bytes]:
        if not self._tokens:
            return {}
        readers = {"gpt2": self._byte_level, "llama": self._sentencepiece, "gemma4": self._sentencepiece}
        if (kind := self._stated.typed("model", str)) not in readers:
            raise SourceError(f"the tokenizer {kind!r:.60} is not one of {', '.join(readers)}")
        # Of two tokens with one spelling, the first counts.
        entries = reversed(list(enumerate(zip(self._tokens, self._types, strict=True))))
        ids = {text: token for token, (text, of_type) in entries if of_type != TokenType.UNUSED}
        document, adds_bos = readers[kind](ids)
        named = {
            key: self._tokens[x] for name, key in _NAMED_TOKENS.items() if (x := self.token(name)) is not None
        }
        config = named | {
            "tokenizer_class": "PreTrainedTokenizerFast",
            "add_bos_token": self._stated.flag("add_bos_token", adds_bos) and "bos_token" in named,
            "clean_up_tokenization_spaces": False,
        }
        document |= {"version": "1.0", "added_tokens": list(map(self._added_token, self._added()))}
        document["post_processor"] = self._with_bos() if config["add_bos_token"] else None
        if template := self._metadata.typed("tokenizer.chat_template", str, ""):
            config["chat_template"] = template
        files = {
            "tokenizer.json": json.dumps(document),
            "tokenizer_config.json": json.dumps(config, indent=2),
        }
        files[TOOL_TEMPLATE] = self._metadata.typed("tokenizer.chat_template.tool_use", str, "")
        return {name: content.encode() for name, content in files.items() if content}

    def _added(self) -> list[int]:
        """The tokens that are matched whole."""
        types = (TokenType.CONTROL, TokenType.USER_DEFINED, TokenType.UNKNOWN)
        return [token for token, kind in enumerate(self._types) if kind in types and self._tokens[token]]

    def _added_token(self, token: int) -> Document:
        text, is_special = self._tokens[token], self._types[token] != TokenType.USER_DEFINED
        # Phi-3's marks of a turn take the white space after them.
        is_phi3 = (self._metadata.get("general.architecture"), self._stated.get("model")) == ("phi3", "llama")
        strips = is_phi3 and text not in ("<unk>", "<s>", "<|endoftext|>")
        options = dict.fromkeys(("single_word", "lstrip", "normalized"), False)
        return options | {"id": token, "content": text, "special": is_special, "rstrip": strips}

    def _with_bos(self) -> Document:
        text = self._tokens[token := self.token("bos") or 0]
        return framing([(text, token)], [])

    def _byte_level(self, ids: Mapping[str, int]) -> tuple[Document, bool]:
        """tokenizer.json's pipeline, and whether a text starts with BOS unless the file says."""
        if (name := self._stated.typed("pre", str, "default")) not in _PRE_TOKENIZERS:
            raise SourceError(
                f"the pre-tokenizer {name!r:.60} is not one of {', '.join(sorted(_PRE_TOKENIZERS))}"
            )
        pre = _PRE_TOKENIZERS[name]
        return {
            "model": {
                "type": "BPE",
                "vocab": ids,
                "merges": self._merges(ids),
                "ignore_merges": pre.keeps_words,
            },
            "normalizer": {"type": "NFC"} if self._stated.flag("normalizer.nfc", pre.composes) else None,
            "pre_tokenizer": {"type": "Sequence", "pretokenizers": pre.steps},
            "decoder": _BYTES,
        }, pre.adds_bos

    def _sentencepiece(self, ids: Mapping[str, int]) -> tuple[Document, bool]:
        self._stated.refuse("remove_extra_whitespaces", "precompiled_charsmap")
        is_spaced, unknown = self._stated.flag("add_space_prefix", True), self.token("unknown")
        model = {"type": "BPE", "vocab": ids, "byte_fallback": True, "fuse_unk": True}
        model["merges"] = (
            self._merges(ids) if self._stated.get("model") == "gemma4" else self._merges_by_score(ids)
        )
        model["unk_token"] = None if unknown is None else self._tokens[unknown]
        normalizers = [{"type": "Prepend", "prepend": "▁"}] * is_spaced + [_replace(" ", "▁")]
        decoders = [_replace("▁", " "), {"type": "ByteFallback"}, {"type": "Fuse"}]
        decoders += [{"type": "Strip", "content": " ", "start": 1, "stop": 0}] * is_spaced
        return {
            "model": model,
            "normalizer": {"type": "Sequence", "normalizers": normalizers},
            "pre_tokenizer": None,
            "decoder": {"type": "Sequence", "decoders": decoders},
        }, True

    def _merges(self, ids: Mapping[str, int]) -> list[tuple[str, str]]:
        pairs = (merge.partition(" ")[::2] for merge in self._stated.typed("merges", list[str]))
        return [
            (left, right) for left, right in pairs if left in ids and right in ids and left + right in ids
        ]

    def _merges_by_score(self, ids: Mapping[str, int]) -> list[tuple[str, str]]:
        """SentencePiece joins whichever two neighbours make the piece with the best score."""
        if len(scores := self._stated.typed("scores", list[float])) != len(self._tokens):
            raise SourceError(f"it has {len(self._tokens)} tokens, and {len(scores)} scores for them")
        normal = {text for text, token in ids.items() if self._types[token] == TokenType.NORMAL}
        return [
            (piece[:cut], piece[cut:])
            for piece in sorted(normal, key=lambda piece: (-scores[ids[piece]], ids[piece]))
            for cut in range(len(piece) - 1, 0, -1)
            if piece[:cut] in normal and piece[cut:] in normal
        ]


def _replace(old: str, new: str) -> Document:
    return {"type": "Replace", "pattern": {"String": old}, "content": new}
