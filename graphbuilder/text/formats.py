"""How model families write tool calls and reasoning, and which way a checkpoint's own files point to."""

import json
import re
import secrets
import string
from collections.abc import Container, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any

from graphbuilder.text.call_syntax import (
    GEMMA_QUOTE,
    Functions,
    Syntax,
    gemma_calls,
    once_each,
    python_calls,
    typed,
    xml_calls,
)
from graphbuilder.text.schemas import Schema

# Mistral's templates take only ids of nine letters and digits.
_ID_LENGTH = 9
_NAMED_ARGUMENTS = re.compile(r"\s*(?:\[TOOL_CALLS\])?([\w.-]+)(?:\[CALL_ID\]\w*)?\[ARGS\]\s*")
_BETWEEN_CALLS = re.compile(r"[\s;,]*")


def _new_id() -> str:
    return "".join(secrets.choice(string.ascii_letters + string.digits) for _ in range(_ID_LENGTH))


@dataclass(frozen=True)
class ToolCall:
    """A call of a function that the model asks for."""

    name: str
    arguments: dict[str, Any]
    id: str = field(default_factory=_new_id, compare=False)

    def as_json(self) -> dict[str, Any]:
        """The call as OpenAI's protocol has it."""
        arguments = json.dumps(self.arguments, ensure_ascii=False)
        return {"id": self.id, "type": "function", "function": {"name": self.name, "arguments": arguments}}


@dataclass(frozen=True)
class ToolFormat:
    """A way to write tool calls.

    They are `opening`, then each call as `before` with its name, its arguments in JSON and `after`, with
    `separator` between two, and then `closing`. A format without a separator has one call at a time.
    """

    # A chat template that has all of these speaks the format.
    signs: tuple[str, ...]
    # What a parser takes for the start and the end of calls. Without an end, they last to that of the answer.
    start: str
    before: str
    after: str = ""
    end: str = ""
    opening: str = ""
    separator: str | None = None
    closing: str = ""
    # An answer that is nothing but calls in JSON needs no `start`.
    may_be_bare: bool = False
    # What some of the family's models write in place of `start`.
    other_starts: tuple[str, ...] = ()
    # The reader of the family's own way to write a call, if that is not JSON.
    syntax: Syntax | None = None

    @property
    def starts(self) -> tuple[str, ...]:
        return self.start, *self.other_starts

    def write(self, calls: Sequence[ToolCall]) -> str:
        each = (self.before % call.name + json.dumps(call.arguments, ensure_ascii=False) for call in calls)
        return self.opening + (self.separator or "").join(call + self.after for call in each) + self.closing


_IN_JSON = '{"name": "%s", "arguments": '
HARMONY = ToolFormat(
    ("<|channel|>",), "<|channel|>", "<|channel|>commentary to=functions.%s <|constrain|>json<|message|>"
)
_IN_TAGS = ToolFormat(
    ("<tool_call>", "arguments"),
    "<tool_call>",
    f"<tool_call>\n{_IN_JSON}",
    "}\n</tool_call>",
    end="</tool_call>",
    separator="\n",
)
# The first whose signs a checkpoint has is its format.
TOOL_FORMATS = {
    "Qwen3.5 and Qwen3-Coder": replace(_IN_TAGS, signs=("<tool_call>", "<function="), syntax=xml_calls),
    "Qwen, SmolLM3 and Granite 4": _IN_TAGS,
    "Gemma 4": ToolFormat(
        ("<|tool_call>", GEMMA_QUOTE),
        "<|tool_call>",
        f"<|tool_call>{_IN_JSON}",
        "}<tool_call|>",
        end="<tool_call|>",
        separator="",
        syntax=gemma_calls,
    ),
    "LFM2": ToolFormat(
        ("List of tools: ",),
        "<|tool_call_start|>",
        _IN_JSON,
        "}",
        end="<|tool_call_end|>",
        opening="<|tool_call_start|>[",
        separator=", ",
        closing="]<|tool_call_end|>",
        syntax=python_calls,
    ),
    "Granite 3": ToolFormat(
        ("<|tool_call|>",),
        "<|tool_call|>",
        _IN_JSON,
        "}",
        opening="<|tool_call|>[",
        other_starts=("<tool_call>",),
        separator=", ",
        closing="]",
    ),
    "Mistral from 2506": ToolFormat(
        ("[TOOL_CALLS]", "[ARGS]"), "[TOOL_CALLS]", "[TOOL_CALLS]%s[ARGS]", separator=""
    ),
    "Mistral": ToolFormat(
        ("[TOOL_CALLS]",), "[TOOL_CALLS]", _IN_JSON, "}", opening="[TOOL_CALLS][", separator=", ", closing="]"
    ),
    "Llama 3": ToolFormat(
        ("<|start_header_id|>", '"parameters"'),
        "<|python_tag|>",
        '{"name": "%s", "parameters": ',
        "}",
        may_be_bare=True,
    ),
    "gpt-oss": HARMONY,
}
# GLM-4.5 writes XML of its own inside the same tags.
_OTHER_FORMATS = ("<arg_key>",)
_REASONING_TAGS = (("<think>", "</think>"), ("[THINK]", "[/THINK]"), ("<|channel>thought", "<channel|>"))


@dataclass(frozen=True)
class OutputFormat:
    """The structure of a model's answers. Under HARMONY, reasoning has a channel and no tags."""

    tools: ToolFormat | None = None
    reasoning: tuple[str, str] | None = None

    @staticmethod
    def of(templates: str, added_tokens: Container[str]) -> "OutputFormat":
        """The format that a checkpoint's chat templates and added tokens show."""
        if all(marker in added_tokens for marker in ("<|channel|>", "<|message|>")):
            return OutputFormat(HARMONY)
        known = () if any(sign in templates for sign in _OTHER_FORMATS) else TOOL_FORMATS.values()
        return OutputFormat(
            next((each for each in known if all(sign in templates for sign in each.signs)), None),
            next((tags for tags in _REASONING_TAGS if tags[1] in templates or tags[1] in added_tokens), None),
        )


def read_calls(text: str, syntax: Syntax | None, functions: Functions) -> list[ToolCall]:
    """The calls that make up all of a text, in JSON or in `syntax`, or none if anything else is in it."""
    for calls in (_calls(text), *([map(_call, syntax(text, functions))] if syntax else [])):
        with suppress(ValueError, RecursionError):
            return [_as_declared(call, functions) for call in calls]
    return []


def _as_declared(call: ToolCall, functions: Functions) -> ToolCall:
    """The call, with any number, list or object that the model has put in quotes taken out of them."""
    declared = Schema.of_arguments(functions.get(call.name, {})).properties
    quoted = {
        key: typed(value, declared[key])
        for key, value in call.arguments.items()
        if isinstance(value, str) and key in declared and not declared[key].allows(value)
    }
    return _call({"name": call.name, "arguments": call.arguments | quoted})


def _calls(text: str) -> Iterator[ToolCall]:
    decoder, text, at = json.JSONDecoder(parse_constant=_refuse, object_pairs_hook=once_each), text.strip(), 0
    while at < len(text):
        named = _NAMED_ARGUMENTS.match(text, at)
        value, at = decoder.raw_decode(text, named.end() if named else at)
        for each in (
            [{"name": named[1], "arguments": value}]
            if named
            else value
            if isinstance(value, list)
            else [value]
        ):
            yield _call(each)
        at = _BETWEEN_CALLS.match(text, at).end()  # type: ignore[union-attr]


def _call(value: object) -> ToolCall:
    match value:
        case {"name": str(name), "arguments": dict(arguments)} | {
            "name": str(name),
            "parameters": dict(arguments),
        }:
            # JSON can spell half of a character, which no reply can carry.
            json.dumps(value, ensure_ascii=False, allow_nan=False).encode()
            return ToolCall(name, arguments)
        case {"name": str(name), "arguments": str(arguments)}:
            return _call({"name": name, "arguments": json.loads(arguments)})
    raise ValueError("this is not a call")


def _refuse(constant: str) -> None:
    raise ValueError(f"{constant} is not JSON")
