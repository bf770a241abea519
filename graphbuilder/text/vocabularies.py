"""The kinds of vocabulary: tokenizers' pipelines, SentencePiece, and ChatGLM's and GLM-4's own."""

import base64
import json
import re
import secrets
from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property
from itertools import count
from typing import Any, Protocol

from graphbuilder.text.tokenizer_files import AddedToken, Document, TokenizerSettings, respelled

# Protobuf for normalizer_spec { add_dummy_prefix: false }. Appended to a model, it overrides that field.
_NO_DUMMY_PREFIX = b"\x1a\x02\x18\x00"
# ChatGLM's code, not its files, numbers these from the end of the vocabulary.
_CHATGLM_MARKS = ("[MASK]", "[gMASK]", "[sMASK]", "sop", "eop")
_GLM4_MARKS = ("<|endoftext|>", "[MASK]", "[gMASK]", "[sMASK]", "<sop>", "<eop>")
_GLM_ROLES = ("<|system|>", "<|user|>", "<|assistant|>", "<|observation|>")
_GLM4_WORDS = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*"
    r"|\s*[\r\n]+|\s+(?!\S)|\s+"
)
BYTE_PIECE = re.compile(r"<0x[0-9A-Fa-f]{2}>")
# A byte-level vocabulary spells printable bytes as themselves, and the others as the letters from 256 on.
_PRINTABLE_BYTES = {*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)}
_BYTE_OF_LETTER = {chr(byte): byte for byte in _PRINTABLE_BYTES} | dict(
    zip(map(chr, count(256)), sorted({*range(256)} - _PRINTABLE_BYTES), strict=False)
)


Parts = Sequence[str | int]


class Vocabulary(Protocol):
    added: dict[int, AddedToken]

    def encode(self, text: str, *, templated: bool) -> list[int]:
        """A template writes its own BOS, so `templated` text gets none."""

    def control_tokens(self) -> dict[str, int]:
        """The special tokens that `encode` finds in a template's text, by their spelling."""

    def encode_parts(self, parts: Parts) -> list[int]:
        """The tokens of a template's control tokens and of plain text, in which it finds no others."""

    def decode(self, ids: list[int]) -> str: ...

    def piece(self, token: int) -> str | None:
        """None for a token with no text: a special one, or a padding row of the model's embedding."""

    def id_of(self, piece: str) -> int | None: ...

    def piece_bytes(self, piece: str) -> bytes:
        """The bytes that a piece, which is not an added token, stands for in running text."""


def compiled(document: Document) -> Any:
    import tokenizers

    loaded: Any = tokenizers.Tokenizer.from_str(json.dumps(document))
    # From version 1.0, only a compiled tokenizer encodes.
    return loaded.compile() if hasattr(loaded, "compile") else loaded


class Pipeline:
    """A pipeline of the tokenizers library."""

    def __init__(self, document: Document, settings: TokenizerSettings) -> None:
        self._pipeline, self._source = compiled(document), json.dumps(document)
        for token in document["added_tokens"]:
            # The library numbers added tokens itself, whatever ids the file states.
            if self.id_of(token["content"]) != token["id"]:
                raise ValueError(f"the added token {token['content']!r} cannot have the id {token['id']}")
        self.added = {
            token["id"]: AddedToken(content=token["content"], special=token["special"])
            for token in document["added_tokens"]
        }
        self._decoder = json.dumps(document.get("decoder"), ensure_ascii=False)
        self._silent = {token["id"] for token in document["added_tokens"] if token["special"]}
        # Authors set add_bos_token by hand, and seldom save tokenizer.json again afterwards.
        bos, wanted = self.id_of(settings.named.get("bos_token", "")), settings.config.get("add_bos_token")
        has_bos = bos in self._pipeline.encode("").ids[:1]
        self._missing_bos = [bos] if wanted is True and bos is not None and not has_bos else []
        self._unwanted_bos = wanted is False and has_bos

    def encode(self, text: str, *, templated: bool) -> list[int]:
        ids = list(self._pipeline.encode(text, add_special_tokens=not templated).ids)
        return ids if templated else self._missing_bos + ids[self._unwanted_bos :]

    def control_tokens(self) -> dict[str, int]:
        return _special(self.added)

    def encode_parts(self, parts: Parts) -> list[int]:
        # Encoded apart, the texts would lose what a token strips beside it, and gain a leading space.
        pipeline, aliases = self._aliased
        text = "".join(aliases[self.added[part].content] if isinstance(part, int) else part for part in parts)
        return list(pipeline.encode(text, add_special_tokens=False).ids)

    @cached_property
    def _aliased(self) -> tuple[Any, dict[str, str]]:
        """The same pipeline, in which each control token has a secret spelling, and those spellings."""
        secret = secrets.token_hex(16)
        aliases = {
            text: f"{secret}x{token}x" for text, token in self.control_tokens().items() if text.strip()
        }
        return compiled(respelled(json.loads(self._source), aliases)), aliases

    def decode(self, ids: list[int]) -> str:
        return str(self._pipeline.decode(ids))

    def piece(self, token: int) -> str | None:
        silent = token in self._silent or not 0 <= token < 1 << 32
        return None if silent else self._pipeline.id_to_token(token)

    def id_of(self, piece: str) -> int | None:
        token: int | None = self._pipeline.token_to_id(piece)
        return token

    def piece_bytes(self, piece: str) -> bytes:
        if "ByteLevel" in self._decoder and set(piece) <= _BYTE_OF_LETTER.keys():
            return bytes(map(_BYTE_OF_LETTER.__getitem__, piece))
        if "▁" in self._decoder:
            return _sentencepiece_bytes(piece)
        # The second of two shows any space that goes between words.
        twice = [self._pipeline.token_to_id(piece)] * 2
        return self.decode(twice)[len(self.decode(twice[:1])) :].encode()


class SentencePiece:
    """A SentencePiece model as Llama's family uses it."""

    def __init__(self, content: bytes, settings: TokenizerSettings) -> None:
        from sentencepiece import SentencePieceProcessor

        self._model = model = SentencePieceProcessor(model_proto=content)
        self._unspaced = SentencePieceProcessor(model_proto=content + _NO_DUMMY_PREFIX)
        self._config = settings.config
        controls = [i for i in range(len(model)) if model.is_control(i) or model.is_unknown(i)]
        self.added = {
            i: AddedToken(content=model.id_to_piece(i), special=True) for i in controls
        } | settings.added

    def encode(self, text: str, *, templated: bool) -> list[int]:
        ids = self._encode(_split(text, self.added))
        bos = not templated and self._config.get("add_bos_token", self._model.bos_id() >= 0)
        eos = not templated and self._config.get("add_eos_token")
        return ([self._model.bos_id()] if bos else []) + ids + ([self._model.eos_id()] if eos else [])

    def control_tokens(self) -> dict[str, int]:
        return _special(self.added)

    def encode_parts(self, parts: Parts) -> list[int]:
        secret = secrets.token_hex(16)
        aliased = {
            index: token.model_copy(update={"content": f"{secret}x{index}x"}) if token.special else token
            for index, token in self.added.items()
        }
        text = "".join(aliased[part].content if isinstance(part, int) else part for part in parts)
        return self._encode(_split(text, aliased))

    def _encode(self, parts: Iterator[str | int]) -> list[int]:
        ids = []
        # A space goes before the text, and in legacy mode after each added token too.
        spaced = self._config.get("add_prefix_space") is not False
        for part in parts:
            if isinstance(part, int):
                ids.append(part)
                spaced = spaced and bool(self._config.get("legacy"))
            else:
                pieces = (self._model if spaced and not part.startswith(" ") else self._unspaced).encode(part)
                ids += [each for piece in pieces for each in self._as_text(piece)]
        return ids

    def _as_text(self, token: int) -> list[int]:
        """The token, or its characters if it is a control token that the model itself finds in text."""
        if self.piece(token) is not None or self._model.is_unknown(token):
            return [token]
        return [each for letter in self._model.id_to_piece(token) for each in self._unspaced.encode(letter)]

    def decode(self, ids: list[int]) -> str:
        # The model passes a piece that it does not know through as text, as added tokens need.
        return str(self._model.decode_pieces([self.piece(token) or "" for token in ids])) if ids else ""

    def piece(self, token: int) -> str | None:
        if added := self.added.get(token):
            return None if added.special else added.content
        return self._model.id_to_piece(token) if 0 <= token < len(self._model) else None

    def id_of(self, piece: str) -> int | None:
        known = self._model.piece_to_id(piece)
        own = known if self._model.id_to_piece(known) == piece else None
        return next((index for index, token in self.added.items() if token.content == piece), own)

    def piece_bytes(self, piece: str) -> bytes:
        return _sentencepiece_bytes(piece)


class ChatGLM(SentencePiece):
    """ChatGLM2 and 3, whose every input starts with the tokens `[gMASK]` and `sop`."""

    def encode(self, text: str, *, templated: bool) -> list[int]:
        roles = {
            token: AddedToken(content=name) for name, token in self.control_tokens().items() if templated
        }
        return self.encode_parts(list(_split(text, roles)))

    def control_tokens(self) -> dict[str, int]:
        # Only a template's roles are looked for in the text: `sop` is also part of "philosophy".
        return {name: self._own_ids()[name] for name in _GLM_ROLES}

    def encode_parts(self, parts: Parts) -> list[int]:
        tokens = [self._own_ids()[name] for name in ("[gMASK]", "sop")]
        for part in (str(parts[0]).removeprefix("[gMASK]sop"), *parts[1:]):
            tokens += [part] if isinstance(part, int) else self._model.encode(part)
        return tokens

    def piece(self, token: int) -> str | None:
        return super().piece(token) if token < len(self._model) else None

    def id_of(self, piece: str) -> int | None:
        return self._own_ids().get(piece, super().id_of(piece))

    def _own_ids(self) -> dict[str, int]:
        return {name: len(self._model) + i for i, name in enumerate(_CHATGLM_MARKS + _GLM_ROLES)}


class GLM4:
    """A tiktoken file.

    Each line has a token in base64, and its id. Every input starts with `[gMASK]<sop>`.
    """

    def __init__(self, content: bytes, settings: TokenizerSettings) -> None:
        from tiktoken import Encoding

        ranks = {
            base64.b64decode(token): int(rank)
            for token, rank in map(bytes.split, content.strip().splitlines())
        }
        if len(set(ranks.values())) < len(ranks) or any(bytes([byte]) not in ranks for byte in range(256)):
            raise ValueError("it must number each token once, and have one for every byte")
        self._pieces = {rank: token for token, rank in ranks.items()}
        usual = {
            index: AddedToken(content=name, special=True)
            for index, name in enumerate(_GLM4_MARKS + _GLM_ROLES, len(ranks))
        }
        added = self.added = usual | settings.added
        self._pieces |= {index: token.content.encode() for index, token in added.items() if not token.special}
        self._added = {token.content: index for index, token in added.items()}
        self._encoding = Encoding(
            "glm-4", pat_str=_GLM4_WORDS, mergeable_ranks=ranks, special_tokens=self._added
        )

    def encode(self, text: str, *, templated: bool) -> list[int]:
        return self._encoding.encode(text if templated else f"[gMASK]<sop>{text}", allowed_special="all")

    def control_tokens(self) -> dict[str, int]:
        return _special(self.added)

    def encode_parts(self, parts: Parts) -> list[int]:
        plain, tokens = self._added.keys() - self.control_tokens().keys(), []
        for part in parts:
            tokens += (
                [part]
                if isinstance(part, int)
                else self._encoding.encode(part, allowed_special=plain, disallowed_special=())
            )
        return tokens

    def decode(self, ids: list[int]) -> str:
        return b"".join(self._pieces[token] for token in ids).decode(errors="replace")

    def piece(self, token: int) -> str | None:
        return self._pieces[token].decode("latin-1") if token in self._pieces else None

    def id_of(self, piece: str) -> int | None:
        return self._added.get(piece)

    def piece_bytes(self, piece: str) -> bytes:
        return piece.encode("latin-1")


def _special(added: Mapping[int, AddedToken]) -> dict[str, int]:
    return {token.content: index for index, token in added.items() if token.special}


def _sentencepiece_bytes(piece: str) -> bytes:
    return bytes.fromhex(piece[3:5]) if BYTE_PIECE.fullmatch(piece) else piece.replace("▁", " ").encode()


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
