"""Renders chat templates, in a process of its own: a line of JSON comes in, and a line goes out.

A template is a stranger's code. Jinja's sandbox keeps it from reaching anything, and this process's limits
keep it from running for ever or filling the memory.
"""

import faulthandler
import json
import sys
from collections.abc import Callable
from contextlib import suppress
from datetime import datetime
from functools import lru_cache, partial
from itertools import product
from typing import Any, NoReturn

from jinja2 import Template, TemplateError, nodes
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment

Content = str | list[dict[str, str]]
# Python spells these characters with an escape, so a list that is printed whole does not show them.
_MARKERS, _OTHER_MARKER = {"user": "\u2063", "system": "\u2062"}, "\u2064"


@lru_cache(maxsize=8)
def _compile(template: str) -> Template:
    """Templates are written against transformers, so this is the dialect that it offers."""
    environment = ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=[loopcontrols, _GenerationTag]
    )
    # Otherwise Jinja writes a repeated string out in the code that it compiles, which can take seconds.
    environment.intercepted_binops = frozenset({"*"})
    # Jinja's own tojson sorts keys and escapes for HTML.
    environment.filters["tojson"] = partial(json.dumps, ensure_ascii=False)
    return environment.from_string(template, {"raise_exception": _refuse, "strftime_now": _now})


def _render(template: Template, variables: dict[str, Any]) -> str:
    """The conversation, in the form that the template reads.

    Some templates read only a string, and some only a list of parts. Given the other they write nothing, or
    Python's spelling of the list. Some take only one system turn, and refuse or drop any other. So each form
    is tried first with a marker in place of every text.
    """
    given, tried = variables["messages"], []
    merged = [_with_one_system_turn(given)] if any(m["role"] == "system" for m in given[1:]) else []
    for messages, form in product([given, *merged], (_as_given, _as_string, _as_parts)):
        marked = [_with_content(form, _with_content(partial(_marked, m["role"]), m)) for m in messages]
        with suppress(Exception):  # the template's own error shows below, if no form suits it
            text = template.render(variables | {"messages": marked})
            has_system = text.count(_MARKERS["system"]) >= _turns_of("system", messages)
            shown = _MARKERS["user"] in text, has_system, _OTHER_MARKER in text
            tried.append((shown, [_with_content(form, m) for m in messages]))
    shown, messages = max(tried, key=lambda each: each[0], default=((True, True, True), given))
    if not shown[0] and _turns_of("user", given):
        _refuse("it wrote nothing of the user's words")
    if not shown[1]:
        _refuse("it has no place for a system prompt")
    return template.render(variables | {"messages": messages})


def _turns_of(role: str, messages: list[dict[str, Any]]) -> int:
    return sum(message["role"] == role and bool(message.get("content")) for message in messages)


def _with_one_system_turn(messages: list[dict[str, Any]]) -> list[dict[str, Any]]:
    prompts = [str(_as_string(m.get("content", ""))) for m in messages if m["role"] == "system"]
    return [
        {"role": "system", "content": "\n\n".join(prompts)},
        *(m for m in messages if m["role"] != "system"),
    ]


def _with_content(change: Callable[[Content], Content], message: dict[str, Any]) -> dict[str, Any]:
    return message | {"content": change(message["content"])} if "content" in message else message


def _marked(role: str, content: Content) -> Content:
    marker = _MARKERS.get(role, _OTHER_MARKER)
    return marker if isinstance(content, str) else [{"type": "text", "text": marker}]


def _as_given(content: Content) -> Content:
    return content


def _as_string(content: Content) -> Content:
    return content if isinstance(content, str) else "\n".join(part["text"] for part in content)


def _as_parts(content: Content) -> Content:
    return [{"type": "text", "text": content}] if isinstance(content, str) else content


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


def _serve(seconds: int, memory: int, characters: int) -> None:
    with suppress(ImportError, ValueError, OSError):
        import resource

        resource.setrlimit(resource.RLIMIT_AS, (memory, memory))
    for line in sys.stdin:
        # This timer ends the process even from inside one long operation.
        faulthandler.dump_traceback_later(seconds, exit=True)
        try:
            template, variables = json.loads(line)
            if len(text := _render(_compile(template), variables)) > characters:
                _refuse(f"it wrote more than {characters:,} characters")
            text.encode()  # an escape in the template can spell a lone surrogate
            answer = {"text": text}
        except Exception as error:  # a template's expressions can raise whatever Python's can
            answer = {"error": f"{str(error) or type(error).__name__:.300}"}
        faulthandler.cancel_dump_traceback_later()
        print(json.dumps(answer), flush=True)


if __name__ == "__main__":
    _serve(*map(int, sys.argv[1:]))
