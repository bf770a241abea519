"""From what a user passes as a prompt to its tokens."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from graphbuilder.core.errors import InputError, OptionError
from graphbuilder.runtime.answer import Generation
from graphbuilder.runtime.text.chat import Messages
from graphbuilder.runtime.text.tokenizer import Decoder, Tokenizer, checked_prompt

TEMPLATE_OPTIONS = ("system", "tools", "enable_thinking", "template_options")


@dataclass(frozen=True)
class Prompt:
    """The answer either `continues` its text, or is a new turn of a conversation."""

    tokens: list[int]
    continues: bool

    def decoder(self, tokenizer: Tokenizer) -> Decoder:
        return tokenizer.decoder(self.tokens if self.continues else ())


def is_conversation(prompt: object) -> bool:
    return isinstance(prompt, list | tuple) and bool(prompt) and isinstance(prompt[0], Mapping)


def encode_prompt(tokenizer: Tokenizer, prompt: str | Messages, chat: bool, options: Generation) -> Prompt:
    if not (isinstance(prompt, str) or is_conversation(prompt)):
        raise InputError(
            f"a prompt is text or messages, not {type(prompt).__name__}; generate_tokens takes token ids"
        )
    given: dict[str, Any] = {
        name: value for name, value in options.items() if name in TEMPLATE_OPTIONS and value is not None
    }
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
    if not isinstance(others := given.pop("template_options", {}), Mapping):
        raise OptionError("template_options must map the template's variables to their values")
    return Prompt(tokenizer.encode_chat(messages, {**others, **given}), continues=False)
