"""Renders chat templates, in a process of its own: a line of JSON comes in, and a line goes out.

A template is a stranger's code. Jinja's sandbox keeps it from reaching anything, and this process's limits
keep it from running for ever or filling the memory.
"""

import faulthandler
import json
import sys
from contextlib import suppress
from datetime import datetime
from functools import lru_cache, partial
from typing import NoReturn

from jinja2 import Template, TemplateError, nodes
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment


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
            if len(text := _compile(template).render(variables)) > characters:
                _refuse(f"it wrote more than {characters:,} characters")
            text.encode()  # an escape in the template can spell a lone surrogate
            answer = {"text": text}
        except Exception as error:  # a template's expressions can raise whatever Python's can
            answer = {"error": f"{str(error) or type(error).__name__:.300}"}
        faulthandler.cancel_dump_traceback_later()
        print(json.dumps(answer), flush=True)


if __name__ == "__main__":
    _serve(*map(int, sys.argv[1:]))
