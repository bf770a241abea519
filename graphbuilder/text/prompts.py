"""From what a user passes as a prompt to its tokens."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray

from graphbuilder.text.chat import Messages
from graphbuilder.text.tokenizer import Expand, IncrementalDetokenizer, Tokenizer, checked_prompt
from graphbuilder.util.errors import InputError, OptionError

_TAG_TOKENS = 12


@dataclass(frozen=True, eq=False)
class Tile:
    """A picture, or a part of one, whose vectors take the place of the prompt's `tokens`."""

    tokens: range
    pixels: NDArray[np.uint8]
    digest: bytes


@dataclass(frozen=True)
class Prompt:
    """A prompt's tokens. The answer either `continues` its text, or is a new turn of a conversation."""

    tokens: list[int]
    continues: bool = True
    # A value for each token, by the name of the build's token input.
    token_inputs: Mapping[str, NDArray[Any]] = field(default_factory=dict)
    # Only prompts with the same salt share cached prefixes.
    cache_salt: bytes = b""
    tiles: Sequence[Tile] = ()

    def detokenizer(self, tokenizer: Tokenizer) -> IncrementalDetokenizer:
        return tokenizer.detokenizer(self.tokens if self.continues else ())

    def opens_reasoning(self, tokenizer: Tokenizer) -> bool:
        """True if the chat template has begun the answer's reasoning itself, as DeepSeek-R1's does."""
        return self._ends_with_tag(tokenizer, 0)

    def closes_reasoning(self, tokenizer: Tokenizer) -> bool:
        """True if the chat template has ended the reasoning already, as Qwen3's does to switch it off."""
        return self._ends_with_tag(tokenizer, 1)

    def _ends_with_tag(self, tokenizer: Tokenizer, which: int) -> bool:
        if self.continues or (tags := tokenizer.output_format.reasoning) is None:
            return False
        return tokenizer.decode_whole(self.tokens[-_TAG_TOKENS:]).rstrip().endswith(tags[which])


def is_conversation(prompt: object) -> bool:
    return isinstance(prompt, list | tuple) and bool(prompt) and isinstance(prompt[0], Mapping)


def encode_prompt(
    tokenizer: Tokenizer,
    prompt: str | Messages,
    chat: bool,
    options: Mapping[str, Any],
    expand: Expand | None = None,
) -> Prompt:
    """Tokenizes text or messages. `options` and `expand` are for the chat template."""
    if not (isinstance(prompt, str) or is_conversation(prompt)):
        raise InputError(
            f"a prompt is text or messages, not {type(prompt).__name__}; generate_tokens takes token ids"
        )
    if chat not in (True, False, None):
        raise OptionError(f"chat must be True or False, not {chat!r:.60}")
    given = dict(options)
    if isinstance(prompt, str) and not given:
        return Prompt(tokenizer.encode_prompt(prompt, chat=chat), continues=not (chat and tokenizer.template))
    if not chat:
        raise OptionError(
            f"{min(given, default='a list of messages')} needs the chat template, which is switched off"
        )
    messages = (
        [{"role": "user", "content": checked_prompt(prompt)}] if isinstance(prompt, str) else list(prompt)
    )
    if "system" in given:
        if messages[0].get("role") == "system":
            raise OptionError("the messages have a system prompt already")
        messages = [{"role": "system", "content": given.pop("system")}, *messages]
    others = given.pop("template_options", {})
    return Prompt(tokenizer.encode_chat(messages, {**others, **given}, expand), continues=False)
