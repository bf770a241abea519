"""Text to token ids and back, from whichever tokenizer files the checkpoint had."""

import json
import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple, Protocol

from graphbuilder.core.errors import InputError

_BYTE_PIECE = re.compile(r"<0x[0-9A-Fa-f]{2}>")
_QWEN_WORDS = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*"
    r"|\s*[\r\n]+|\s+(?!\S)|\s+"
)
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

    def __init__(self, vocabulary: _Vocabulary, settings: "_Settings") -> None:
        self._vocabulary = vocabulary
        self._settings = settings

    def encode(self, text: str, *, chat: bool) -> list[int]:
        """With `chat`, the text is one user turn of the chat template, if the model has one."""
        text = text.removeprefix("\ufeff").replace("\r\n", "\n")
        if not text.strip():
            raise InputError("the prompt is empty")
        if surrogate := re.search(r"[\ud800-\udfff]", text):
            raise InputError(f"the prompt is not valid Unicode: character {surrogate.start()} is a surrogate")
        template = self._settings.template if chat else None
        if template:
            from graphbuilder.runtime.chat import render_chat

            text = render_chat(template, text, self._settings.named)
        return self._vocabulary.encode(text, templated=bool(template))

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


def load_tokenizer(folder: Path) -> Tokenizer:
    with _reading("the tokenizer's settings"):
        settings = _Settings(folder)
    if (path := folder / "tokenizer.json").is_file():
        with _reading(path.name):
            return Tokenizer(_Pipeline.from_json(path, settings), settings)
    if (path := folder / "tokenizer.model").is_file():
        with _reading(f"{path.name} as a SentencePiece model"):
            kind = _ChatGLM if settings.tokenizer_class == "ChatGLMTokenizer" else _SentencePiece
            return Tokenizer(kind(path, settings), settings)
    if (folder / "vocab.json").is_file() and (folder / "merges.txt").is_file():
        with _reading("vocab.json with merges.txt"):
            return Tokenizer(_Pipeline.from_merges(folder, settings), settings)
    raise _unusable("its checkpoint had no tokenizer.json, tokenizer.model, or vocab.json with merges.txt")


class _Added(NamedTuple):
    """A token that is matched whole, before the text is cut into pieces."""

    content: str
    special: bool = True
    lstrip: bool = False
    rstrip: bool = False
    single_word: bool = False
    normalized: bool = False


class _Settings:
    """What the small files beside the vocabulary say, ranked as transformers ranks them."""

    def __init__(self, folder: Path) -> None:
        config, older = _json(folder / "tokenizer_config.json"), _json(folder / "special_tokens_map.json")
        self.config = config = older | config if "added_tokens_decoder" in config else config | older
        self.tokenizer_class = str(config.get("tokenizer_class"))

        def content(token: Any) -> str:
            return str(token["content"] if isinstance(token, dict) else token)

        self.named = {
            key: content(token)
            for key, token in config.items()
            if key.endswith("_token") and isinstance(token, str | dict)
        }
        extra = config.get("extra_special_tokens") or config.get("additional_special_tokens") or []
        extra = extra.values() if isinstance(extra, dict) else extra
        self.special = {*self.named.values(), *map(content, extra)}

        self.added = {
            int(index): _Added(text, special=text in self.special)
            for text, index in _json(folder / "added_tokens.json").items()
        }
        for index, entry in config.get("added_tokens_decoder", {}).items():
            special = entry.get("special", False) or entry["content"] in self.special
            fields = {key: entry[key] for key in _Added._fields if key in entry}
            self.added[int(index)] = _Added(**fields)._replace(special=special)

        if (path := folder / "chat_template.jinja").is_file():
            template: Any = _text(path)
        else:
            template = _json(folder / "chat_template.json").get("chat_template", config.get("chat_template"))
        if isinstance(template, list):
            template = {entry["name"]: entry["template"] for entry in template}
        self.template: str | None = template.get("default") if isinstance(template, dict) else template


class _Pipeline:
    """A pipeline of the tokenizers library."""

    def __init__(self, pipeline: Any, settings: _Settings) -> None:
        from tokenizers import AddedToken

        known = pipeline.get_added_tokens_decoder()
        for index, token in sorted(settings.added.items()):
            if index not in known:
                pipeline.add_tokens([AddedToken(**token._asdict())])
                if pipeline.token_to_id(token.content) != index:
                    raise ValueError(f"the added token {token.content!r} cannot have the id {index}")
        special = {pipeline.token_to_id(text): text for text in settings.special}
        special.pop(None, None)
        pipeline.add_special_tokens([text for index, text in special.items() if index not in known])
        self._silent = {*special, *(i for i, t in pipeline.get_added_tokens_decoder().items() if t.special)}
        pipeline.no_truncation()
        pipeline.no_padding()
        self._pipeline = pipeline

    @classmethod
    def from_json(cls, path: Path, settings: _Settings) -> "_Pipeline":
        import tokenizers

        return cls(tokenizers.Tokenizer.from_str(_text(path)), settings)

    @classmethod
    def from_merges(cls, folder: Path, settings: _Settings) -> "_Pipeline":
        """Byte-level BPE, as GPT-2 and Qwen2 have."""
        import tokenizers
        from tokenizers.pre_tokenizers import ByteLevel, Sequence, Split

        merges = re.findall(r"^(?!#version)([^ \n]+) ([^ \n]+)$", _text(folder / "merges.txt"), re.MULTILINE)
        pipeline = tokenizers.Tokenizer(tokenizers.models.BPE(_json(folder / "vocab.json"), merges))
        pipeline.decoder = tokenizers.decoders.ByteLevel()
        spaced = bool(settings.config.get("add_prefix_space"))
        if settings.tokenizer_class.startswith("Qwen2"):
            words = Split(tokenizers.Regex(_QWEN_WORDS), "isolated")
            pipeline.normalizer = tokenizers.normalizers.NFC()
            pipeline.pre_tokenizer = Sequence([words, ByteLevel(add_prefix_space=spaced, use_regex=False)])
        else:
            pipeline.pre_tokenizer = ByteLevel(add_prefix_space=spaced)
        if pipeline.token_to_id(end := "<|endoftext|>") is not None:
            pipeline.add_special_tokens([end])
        if settings.config.get("add_bos_token"):
            bos = settings.named.get("bos_token", end)
            pipeline.add_special_tokens([bos])
            pipeline.post_processor = tokenizers.processors.TemplateProcessing(
                [bos, "$A"], special_tokens=[(bos, pipeline.token_to_id(bos))]
            )
        return cls(pipeline, settings)

    def encode(self, text: str, *, templated: bool) -> list[int]:
        return list(self._pipeline.encode(text, add_special_tokens=not templated).ids)

    def decode(self, ids: list[int]) -> str:
        return str(self._pipeline.decode(ids))

    def piece(self, token: int) -> str | None:
        silent = token in self._silent or not 0 <= token < 1 << 32
        return None if silent else self._pipeline.id_to_token(token)


class _SentencePiece:
    """A SentencePiece model as Llama's family uses it."""

    def __init__(self, path: Path, settings: _Settings) -> None:
        from sentencepiece import SentencePieceProcessor

        self._model = model = SentencePieceProcessor(model_proto=path.read_bytes())
        self._unspaced = SentencePieceProcessor(model_proto=path.read_bytes() + _NO_DUMMY_PREFIX)
        self._config = settings.config
        controls = [i for i in range(len(model)) if model.is_control(i) or model.is_unknown(i)]
        self._added = {i: _Added(model.id_to_piece(i)) for i in controls} | settings.added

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
        roles = {ids[name]: _Added(name) for name in _CHATGLM_ROLES if templated}
        tokens = [ids["[gMASK]"], ids["sop"]]
        for part in _split(text.removeprefix("[gMASK]sop"), roles):
            tokens += [part] if isinstance(part, int) else self._model.encode(part)
        return tokens

    def piece(self, token: int) -> str | None:
        return super().piece(token) if token < len(self._model) else None


def _split(text: str, added: dict[int, _Added]) -> Iterator[str | int]:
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


def _text(path: Path) -> str:
    return path.read_text(encoding="utf-8-sig")


def _json(path: Path) -> dict[str, Any]:
    with _reading(path.name):
        return {**json.loads(_text(path))} if path.is_file() else {}


@contextmanager
def _reading(what: str) -> Iterator[None]:
    try:
        yield
    except InputError:
        raise
    except Exception as error:  # the tokenizers library raises nothing narrower
        raise _unusable(f"cannot read {what} ({error!s:.200})") from None


def _unusable(reason: str) -> InputError:
    return InputError(f"this build has no usable tokenizer: {reason}. Token ids still work as its input")
