"""Text to token ids and back, from whichever tokenizer files the checkpoint had."""

import json
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, Protocol

from graphbuilder.core.errors import InputError
from graphbuilder.core.source import read_text_files
from graphbuilder.runtime.text.tokenizer_files import (
    AddedToken,
    Document,
    Files,
    TokenizerSettings,
    reading,
    tokenizer_document,
    unusable,
)

_BYTE_PIECE = re.compile(r"<0x[0-9A-Fa-f]{2}>")
# Protobuf for normalizer_spec { add_dummy_prefix: false }. Appended to a model, it overrides that field.
_NO_DUMMY_PREFIX = b"\x1a\x02\x18\x00"
# ChatGLM's code, not its files, numbers these from the end of the SentencePiece vocabulary.
_CHATGLM_MARKS = ("[MASK]", "[gMASK]", "[sMASK]", "sop", "eop")
_CHATGLM_ROLES = ("<|system|>", "<|user|>", "<|assistant|>", "<|observation|>")


class _Vocabulary(Protocol):
    def encode(self, text: str, *, templated: bool) -> list[int]:
        """A template writes its own BOS, so `templated` text gets none."""

    def decode(self, ids: list[int]) -> str: ...

    def piece(self, token: int) -> str | None:
        """None for a token with no text: a special one, or a padding row of the model's embedding."""


class Tokenizer:
    """A model's vocabulary with its chat template."""

    def __init__(self, vocabulary: _Vocabulary, settings: TokenizerSettings) -> None:
        self._vocabulary = vocabulary
        self._settings = settings

    def encode(self, text: str, *, chat: bool) -> list[int]:
        """With `chat`, the text is one user turn of the chat template, if the model has one."""
        text = text.removeprefix("\ufeff").replace("\r\n", "\n")
        if not text.strip():
            raise InputError("the prompt is empty")
        _check_unicode(text)
        if chat and self._settings.template:
            return self.encode_chat([{"role": "user", "content": text}])
        return self._vocabulary.encode(text, templated=False)

    def encode_chat(self, messages: Sequence[Mapping[str, Any]]) -> list[int]:
        from graphbuilder.runtime.text.chat import render_chat

        if not self._settings.template:
            raise InputError("this model has no chat template")
        return self._vocabulary.encode(
            render_chat(self._settings.template, messages, self._settings.named), templated=True
        )

    def decode(self, ids: Iterable[int]) -> str:
        """The text, without special tokens."""
        return self._vocabulary.decode([token for token in map(int, ids) if self._vocabulary.piece(token)])

    def decoder(self) -> "Decoder":
        return Decoder(self._vocabulary)


class Decoder:
    """Decodes token by token. Its pieces join to what `Tokenizer.decode` gives, and split no character."""

    def __init__(self, vocabulary: _Vocabulary) -> None:
        self._vocabulary = vocabulary
        self._window: list[int] = []
        self._sent = 0  # characters of the window's text

    def push(self, token: int) -> str:
        """The text that this token settles, which may be none yet."""
        if not (piece := self._vocabulary.piece(token := int(token))):
            return ""
        self._window.append(token)
        # One bad byte spoils its whole run of byte pieces, so a run waits for its end.
        if _BYTE_PIECE.fullmatch(piece) or (text := self._vocabulary.decode(self._window)).endswith("\ufffd"):
            return ""
        fresh, self._sent = text[self._sent :], len(text)
        # Decoding drops the spaces that a text starts with, so some sent text stays in front.
        if alone := self._vocabulary.decode([token]):
            self._window, self._sent = [token], len(alone)
        return fresh

    def flush(self) -> str:
        """Whatever was held back. The next token starts a new text."""
        rest = self._vocabulary.decode(self._window)[self._sent :]
        self._window, self._sent = [], 0
        return rest


class PairTokenizer:
    """An encoder's: a text or a pair of them to ids and token types. The longer text is cut first to fit."""

    def __init__(self, files: Files, length: int) -> None:
        if (document := tokenizer_document(files, TokenizerSettings(files))) is None:
            raise unusable("its checkpoint had no tokenizer.json or vocab.txt")
        truncation = {"max_length": length, "strategy": "LongestFirst", "stride": 0, "direction": "Right"}
        with reading("tokenizer.json"):
            self._pipeline = _compiled(document | {"truncation": truncation})

    def encode(self, *texts: str) -> tuple[list[int], list[int]]:
        for text in texts:
            _check_unicode(text)
        encoding = self._pipeline.encode(*texts)
        return list(encoding.ids), list(encoding.type_ids)


def _check_unicode(text: str) -> None:
    if surrogate := re.search(r"[\ud800-\udfff]", text):
        raise InputError(f"the text is not valid Unicode: character {surrogate.start()} is a surrogate")


def _compiled(document: Document) -> Any:
    import tokenizers

    loaded: Any = tokenizers.Tokenizer.from_str(json.dumps(document))
    # From version 1.0, only a compiled tokenizer encodes.
    return loaded.compile() if hasattr(loaded, "compile") else loaded


def load_tokenizer(folder: Path) -> Tokenizer:
    return tokenizer_from(read_text_files(folder))


def tokenizer_from(files: Files) -> Tokenizer:
    settings = TokenizerSettings(files)
    if (document := tokenizer_document(files, settings)) is not None:
        with reading("tokenizer.json" if "tokenizer.json" in files else "vocab.json with merges.txt"):
            return Tokenizer(_Pipeline(document), settings)
    if "tokenizer.model" in files:
        with reading("tokenizer.model as a SentencePiece model"):
            kind = _ChatGLM if settings.tokenizer_class == "ChatGLMTokenizer" else _SentencePiece
            return Tokenizer(kind(files["tokenizer.model"], settings), settings)
    raise unusable("its checkpoint had no tokenizer.json, tokenizer.model, or vocab.json with merges.txt")


class _Pipeline:
    """A pipeline of the tokenizers library."""

    def __init__(self, document: Document) -> None:
        self._pipeline = _compiled(document)
        for token in document["added_tokens"]:
            # The library numbers added tokens itself, whatever ids the file states.
            if self._pipeline.token_to_id(token["content"]) != token["id"]:
                raise ValueError(f"the added token {token['content']!r} cannot have the id {token['id']}")
        self._silent = {token["id"] for token in document["added_tokens"] if token["special"]}

    def encode(self, text: str, *, templated: bool) -> list[int]:
        return list(self._pipeline.encode(text, add_special_tokens=not templated).ids)

    def decode(self, ids: list[int]) -> str:
        return str(self._pipeline.decode(ids))

    def piece(self, token: int) -> str | None:
        silent = token in self._silent or not 0 <= token < 1 << 32
        return None if silent else self._pipeline.id_to_token(token)


class _SentencePiece:
    """A SentencePiece model as Llama's family uses it."""

    def __init__(self, content: bytes, settings: TokenizerSettings) -> None:
        from sentencepiece import SentencePieceProcessor

        self._model = model = SentencePieceProcessor(model_proto=content)
        self._unspaced = SentencePieceProcessor(model_proto=content + _NO_DUMMY_PREFIX)
        self._config = settings.config
        controls = [i for i in range(len(model)) if model.is_control(i) or model.is_unknown(i)]
        self._added = {
            i: AddedToken(content=model.id_to_piece(i), special=True) for i in controls
        } | settings.added

    def encode(self, text: str, *, templated: bool) -> list[int]:
        ids = []
        # A space goes before the text, and in legacy mode after each added token too.
        spaced = self._config.get("add_prefix_space") is not False
        for part in _split(text, self._added):
            if isinstance(part, int):
                ids.append(part)
                spaced = spaced and bool(self._config.get("legacy"))
            else:
                ids += (self._model if spaced and not part.startswith(" ") else self._unspaced).encode(part)
        bos = not templated and self._config.get("add_bos_token", self._model.bos_id() >= 0)
        eos = not templated and self._config.get("add_eos_token")
        return [self._model.bos_id()] * bool(bos) + ids + [self._model.eos_id()] * bool(eos)

    def decode(self, ids: list[int]) -> str:
        # The model passes a piece that it does not know through as text, as added tokens need.
        return str(self._model.decode_pieces([self.piece(token) or "" for token in ids])) if ids else ""

    def piece(self, token: int) -> str | None:
        if added := self._added.get(token):
            return None if added.special else added.content
        return self._model.id_to_piece(token) if 0 <= token < len(self._model) else None


class _ChatGLM(_SentencePiece):
    """ChatGLM2 and 3, whose every input starts with the tokens `[gMASK]` and `sop`."""

    def encode(self, text: str, *, templated: bool) -> list[int]:
        ids = {name: len(self._model) + i for i, name in enumerate(_CHATGLM_MARKS + _CHATGLM_ROLES)}
        # Only a template's roles are looked for in the text: `sop` is also part of "philosophy".
        roles = {ids[name]: AddedToken(content=name) for name in _CHATGLM_ROLES if templated}
        tokens = [ids["[gMASK]"], ids["sop"]]
        for part in _split(text.removeprefix("[gMASK]sop"), roles):
            tokens += [part] if isinstance(part, int) else self._model.encode(part)
        return tokens

    def piece(self, token: int) -> str | None:
        return super().piece(token) if token < len(self._model) else None


def _split(text: str, added: dict[int, AddedToken]) -> Iterator[str | int]:
    """The ids of the added tokens in `text`, and the stretches before, between and after them."""
    present = [(i, token) for i, token in added.items() if token.content and token.content in text]
    patterns = [
        r"\s*" * token.lstrip + f"(?P<_{i}>{re.escape(token.content)})" + r"\s*" * token.rstrip
        for i, token in sorted(present, key=lambda item: -len(item[1].content))
    ]
    done = 0
    for match in re.finditer("|".join(patterns), text) if patterns else ():
        yield from (text[done : match.start()], int(str(match.lastgroup)[1:]))
        done = match.end()
    yield text[done:]
