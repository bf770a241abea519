"""Chat templates. They are a stranger's code, so they run in Jinja's sandbox."""

import json
from collections.abc import Mapping, Sequence
from datetime import datetime
from functools import lru_cache, partial
from typing import Any, NoReturn

from jinja2 import Template, TemplateError, nodes
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment

from graphbuilder.core.errors import InputError

Conversation = Sequence[Mapping[str, Any]]


def render_chat(template: str, messages: Conversation, special_tokens: Mapping[str, str]) -> str:
    """The conversation, up to where the assistant's next answer starts.

    `special_tokens` are the template's variables `bos_token`, `eos_token` and so on.
    """
    try:
        text = _compile(template).render(
            special_tokens,
            messages=messages,
            add_generation_prompt=True,
            tools=None,
            documents=None,
        )
        text.encode()  # an escape in the template can spell a lone surrogate
    except Exception as error:  # a template's expressions can raise whatever Python's can
        raise _failure(str(error) or type(error).__name__) from None
    if not text.strip():
        raise _failure("it wrote nothing")
    return text


@lru_cache(maxsize=8)
def _compile(template: str) -> Template:
    """Templates are written against transformers, so this is the dialect that it offers."""
    environment = ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=[loopcontrols, _GenerationTag]
    )
    # Jinja's own tojson sorts keys and escapes for HTML.
    environment.filters["tojson"] = partial(json.dumps, ensure_ascii=False)
    return environment.from_string(template, {"raise_exception": _refuse, "strftime_now": _now})


class _GenerationTag(Extension):
    """`{% generation %}` marks the assistant's words for training. Here it only passes them through."""

    tags = {"generation"}  # noqa: RUF012 (Jinja declares it as an instance variable)

    def parse(self, parser: Parser) -> nodes.Node:
        line = next(parser.stream).lineno
        return nodes.Scope(parser.parse_statements(("name:endgeneration",), drop_needle=True), lineno=line)


def _refuse(message: str) -> NoReturn:
    raise TemplateError(message)


def _now(format: str) -> str:
    return datetime.now().strftime(format)


def _failure(reason: str) -> InputError:
    return InputError(f"the chat template failed: {reason:.300}; switch it off to send the prompt as it is")
