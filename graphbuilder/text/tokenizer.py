"""Text to token ids and back, from whichever tokenizer files the checkpoint had."""

import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

from graphbuilder.text import vocabularies
from graphbuilder.text.chat import Messages, images_in, render_chat
from graphbuilder.text.control_tokens import ControlTokens
from graphbuilder.text.formats import OutputFormat
from graphbuilder.text.tokenizer_files import (
    Files,
    TokenizerSettings,
    reading,
    tokenizer_document,
    unusable,
)
from graphbuilder.text.vocabularies import BYTE_PIECE
from graphbuilder.util.errors import InputError

# A long text is tokenized so many characters at a time, and is never read past so many for each token.
PART_CHARACTERS, MOST_CHARACTERS_A_TOKEN = 1 << 16, 64
# Puts the tokens of a conversation's images into the text that its template wrote.
Expand = Callable[[str], str]
# ChatGLM2, and the first release of ChatGLM3, have their formats only in their code.
_CHATGLM3_TEMPLATE = (
    "{% for message in messages %}<|{{ message.role }}|>\n {{ message.content }}{% endfor %}<|assistant|>"
)
_CHATGLM2_TEMPLATE = (
    "{% set round = namespace(number=0) %}{% for message in messages %}"
    "{% if message.role == 'user' %}{% set round.number = round.number + 1 %}"
    "{{ '[Round %d]\\n\\n\\u95ee\\uff1a%s\\n\\n\\u7b54\\uff1a' % (round.number, message.content) }}"
    "{% elif message.role == 'assistant' %}{{ message.content + '\\n\\n' }}"
    "{% else %}{{ raise_exception('ChatGLM2 has only user and assistant turns') }}{% endif %}{% endfor %}"
)


class Tokenizer:
    """A model's vocabulary with its chat template. `encode` and `decode` are public."""

    def __init__(self, vocabulary: vocabularies.Vocabulary, settings: TokenizerSettings) -> None:
        self._vocabulary, self._settings = vocabulary, settings
        is_glm = isinstance(vocabulary, vocabularies.ChatGLM | vocabularies.GLM4)
        # GLM's models end a turn by starting the next one.
        ends = [
            *settings.eos_tokens,
            *(("<|user|>", "<|observation|>") if is_glm else ()),
        ]
        self.ends_of_turn = [token for token in map(vocabulary.id_of, ends) if token is not None]
        self.padding = (
            vocabulary.id_of(settings.named["pad_token"]) if "pad_token" in settings.named else None
        )
        self.template = settings.template
        if isinstance(vocabulary, vocabularies.ChatGLM) and not self.template:
            is_third = "chatglm3" in str(settings.config.get("name_or_path")).lower()
            self.template = _CHATGLM3_TEMPLATE if is_third else _CHATGLM2_TEMPLATE
        self.templates = f"{self.template or ''}\n{settings.tool_template or ''}"
        self.added_tokens = {each.content: token for token, each in vocabulary.added.items() if each.content}
        self.special_tokens = {
            text: token for text, token in self.added_tokens.items() if not vocabulary.piece(token)
        }
        self.output_format = OutputFormat.of(self.templates, self.added_tokens)
        self._control_tokens = ControlTokens(vocabulary.control_tokens())

    def encode(self, text: str) -> list[int]:
        """The text's tokens, after any that the model puts before every text."""
        if not isinstance(text, str):
            raise InputError(f"a tokenizer encodes text, not {type(text).__name__}")
        check_unicode(text)
        return self._vocabulary.encode(text, templated=False)

    def decode(self, ids: Iterable[int]) -> str:
        """The text, without special tokens."""
        return self._vocabulary.decode([token for token in map(int, ids) if self._vocabulary.piece(token)])

    def encode_within(self, text: str) -> list[int]:
        """The text's tokens, with none put before or after them."""
        check_unicode(text)
        return self._vocabulary.encode(text, templated=True)

    def decode_whole(self, ids: Iterable[int]) -> str:
        """The text, with its special tokens spelled out."""
        detokenizer, parts = self.detokenizer(), []
        for token in ids:
            special = "" if self._vocabulary.piece(token) else self.special_text(token)
            parts.append(detokenizer.flush() + special if special else detokenizer.push(token))
        return "".join(parts) + detokenizer.flush()

    def special_text(self, token: int) -> str:
        """How an added token is spelled. It is empty for any other."""
        return added.content if (added := self._vocabulary.added.get(token)) else ""

    def token_bytes(self, token: int) -> bytes:
        """The bytes that a token stands for in running text. A special token has none."""
        if not (piece := self._vocabulary.piece(token)):
            return b""
        return self.special_text(token).encode() or self._vocabulary.piece_bytes(piece)

    def encode_prompt(self, text: str, *, chat: bool) -> list[int]:
        """A prompt's tokens. With `chat`, it is one user turn of the chat template, if there is one."""
        text = checked_prompt(text)
        if chat and self.template:
            return self.encode_chat([{"role": "user", "content": text}])
        if not (ids := self.encode(text)):
            raise InputError("the prompt is empty: this tokenizer makes no tokens of it")
        return ids

    def encode_chat(
        self, messages: Messages, options: Mapping[str, Any] | None = None, expand: Expand | None = None
    ) -> list[int]:
        """A conversation's tokens. `options` are further variables of the template. Images need `expand`.

        Only the template makes control tokens. One that a message or an option spells is text.
        """
        options = options or {}
        if not (template := (options.get("tools") and self._settings.tool_template) or self.template):
            raise InputError("this model has no chat template, so it takes only a plain prompt")
        if options.get("tools") and "tools" not in template:
            raise InputError("this model's chat template has no place for tools")
        if not expand and images_in(messages):
            raise InputError("this build takes no images; build a vision-language model, without --text-only")
        # Granite 3's template leaves it to the caller to write earlier calls into their message.
        calls = None if "tool_calls" in template else self.output_format.tools
        escape = self._control_tokens.escape_for(template, repr(messages), repr(options))
        text = render_chat(template, messages, options, self._settings.named, escape, calls)
        # A processor, unlike a tokenizer, adds the first token that a template leaves out.
        lacks_start = expand and not text.startswith(self._settings.named.get("bos_token", ""))
        start, text = self.encode("") if lacks_start else [], expand(text) if expand else text
        if not escape.is_used:
            return start + self._vocabulary.encode(text, templated=True)
        return start + self._vocabulary.encode_parts(escape.parts(text))

    def encode_long(self, text: str) -> Iterator[list[int]]:
        """The tokens of a text of any size, a part at a time: a tokenizer takes 160 bytes a character."""
        for part in re.finditer(rf"(?s).{{1,{PART_CHARACTERS}}}\S{{0,100}}", text):
            yield self.encode(part[0])

    def detokenizer(self, after: Sequence[int] = ()) -> "IncrementalDetokenizer":
        return IncrementalDetokenizer(self._vocabulary, after)


class IncrementalDetokenizer:
    """Decodes token by token. Its pieces join to what `Tokenizer.decode` gives, and split no character.

    If the text continues the tokens `after`, it keeps the space that it starts with.
    """

    def __init__(self, vocabulary: vocabularies.Vocabulary, after: Sequence[int] = ()) -> None:
        self._vocabulary = vocabulary
        self._window: list[int] = []
        self._sent = 0  # characters of the window's text
        for token in reversed(after):
            piece = vocabulary.piece(token)
            if (
                piece
                and not BYTE_PIECE.fullmatch(piece)
                and (text := vocabulary.decode([token]))
                and "\ufffd" not in text
            ):
                self._window, self._sent = [token], len(text)
                break

    def push(self, token: int) -> str:
        """The text that this token settles, which may be none yet."""
        if not (piece := self._vocabulary.piece(token := int(token))):
            return ""
        self._window.append(token)
        # One bad byte spoils its whole run of byte pieces, so a run waits for its end.
        if BYTE_PIECE.fullmatch(piece) or (text := self._vocabulary.decode(self._window)).endswith("\ufffd"):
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


def check_unicode(text: str) -> None:
    if surrogate := re.search(r"[\ud800-\udfff]", text):
        raise InputError(f"the text is not valid Unicode: character {surrogate.start()} is a surrogate")


def checked_prompt(text: str) -> str:
    """The text without a byte-order mark. Spaces and line ends are tokens like any other."""
    if not (text := text.removeprefix("\ufeff")):
        raise InputError("the prompt is empty")
    check_unicode(text)
    return text


def tokenizer_from(files: Files) -> Tokenizer:
    settings = TokenizerSettings(files)
    if (document := tokenizer_document(files, settings)) is not None:
        with reading("tokenizer.json" if "tokenizer.json" in files else "vocab.json with merges.txt"):
            return Tokenizer(vocabularies.Pipeline(document, settings), settings)
    if "tokenizer.model" not in files:
        raise unusable("its checkpoint had no tokenizer.json, tokenizer.model, or vocab.json with merges.txt")
    if settings.tokenizer_class == "ChatGLM4Tokenizer":
        with reading("tokenizer.model as a tiktoken file"):
            return Tokenizer(vocabularies.GLM4(files["tokenizer.model"], settings), settings)
    with reading("tokenizer.model as a SentencePiece model"):
        kind = (
            vocabularies.ChatGLM
            if settings.tokenizer_class == "ChatGLMTokenizer"
            else vocabularies.SentencePiece
        )
        return Tokenizer(kind(files["tokenizer.model"], settings), settings)
