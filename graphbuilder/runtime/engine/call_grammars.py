"""The grammar of one tool call in a family's own syntax, for the families that do not write JSON.

Each raises `InexpressibleError` at a schema that its syntax cannot hold a model to. Such a call is written as
JSON inside the family's tags, which its reader takes too.
"""

import json
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from graphbuilder.runtime.engine.lark import Lark, either, json_by
from graphbuilder.text.call_syntax import GEMMA_QUOTE, Syntax, gemma_calls, python_calls, xml_calls
from graphbuilder.text.schemas import Schema

# The keywords that restrict a value of some type, and that only llguidance's JSON follows.
_UNFOLLOWED = {
    "string": {"format", "pattern"},
    "array": {"prefixItems", "contains", "uniqueItems", "unevaluatedItems"},
    "object": {"patternProperties", "propertyNames", "minProperties", "maxProperties", "dependentRequired"},
}
_UNFOLLOWED_EVERYWHERE = {"not", "if", "$ref", "allOf", "anyOf", "oneOf"}
_KEY = r"[A-Za-z0-9_$@.\-]+"
_ANY_KEY = f"/{_KEY}/"


class InexpressibleError(Exception):
    """A schema that a family's own syntax cannot hold a call to."""


@dataclass(frozen=True)
class _Members:
    """How a syntax writes an object: a key and its schema as `member`, with `separator` between two."""

    member: Callable[[str, Schema], str]
    separator: str = ""
    is_sorted: bool = False

    def of(self, lark: Lark, schema: Schema) -> str:
        """An expression for the members of an object of any of the schema's alternatives."""
        return either(*(self._listed(lark, each) for each in schema.alternatives))

    def _listed(self, lark: Lark, schema: Schema) -> str:
        _check(schema, "object")
        declared, required = schema.properties, schema.keywords.get("required", [])
        if not (declared.keys() >= set(required) and all(re.fullmatch(_KEY, key) for key in declared)):
            raise InexpressibleError
        if not declared and (others := schema.keywords.get("additionalProperties", True)) is not False:
            member = lark.rule(self.member(_ANY_KEY, schema.part(others)))
            return f"({member} ({self.separator} {member})*)?"
        # From the last member back: what may follow once one has been written, and what may come first.
        later, first = "", '""'
        for key in reversed(sorted(declared, key=str.lower) if self.is_sorted else declared):
            member = lark.rule(self.member(json.dumps(key), declared[key]))
            first = lark.rule(f"{member} {later}" + ("" if key in required else f" | {first}"))
            later = lark.rule(f"({self.separator} {member}){'' if key in required else '?'} {later}")
        return first


def _check(schema: Schema, kind: str) -> None:
    if schema.keywords.keys() & (_UNFOLLOWED_EVERYWHERE | _UNFOLLOWED.get(kind, set())):
        raise InexpressibleError


def _characters(schema: Schema) -> str:
    """A regular expression for a string of the lengths that a schema allows."""
    _check(schema, "string")
    return f"(?s:.{{{schema.keywords.get('minLength', 0)},{schema.keywords.get('maxLength', '')}}})"


def _as_json(schema: Schema, **changes: Any) -> str:
    """An expression for a part of a schema as JSON, with the definitions that it may refer to."""
    if re.search(r'"\$ref": "(?!#/(\$defs|definitions)/)', json.dumps(schema.root)):
        raise InexpressibleError
    definitions = {key: schema.root[key] for key in ("$defs", "definitions") if key in schema.root}
    return json_by({**definitions, **schema.keywords, **changes}, "a tool's parameter")


def _xml_call(lark: Lark, name: str, arguments: Schema) -> str:
    end = "\n</parameter>\n"

    def member(key: str, schema: Schema) -> str:
        options = []
        for each in schema.alternatives:
            if each.values is not None:
                options += [
                    json.dumps((v if isinstance(v, str) else json.dumps(v)) + end) for v in each.values
                ]
            elif "string" in each.types:
                # No tag inside, which would make the call ambiguous.
                text = rf"(/{_characters(each)}/ & ~/(?s:.*)<\/?(parameter|function|tool_call)(?s:.*)/)"
                options.append(lark.rule(f"{text} {json.dumps(end)}", lazy=True))
            if each.values is None and (others := [kind for kind in each.types if kind != "string"]):
                options.append(f"{_as_json(each, type=others)} {json.dumps(end)}")
        return f'"<parameter=" {key} ">\\n" {either(*options)}'

    opening, closing = f"<tool_call>\n<function={name}>\n", "</function>\n</tool_call>"
    return f"{lark.literal(opening)} {_Members(member).of(lark, arguments)} {lark.literal(closing)}"


def _python_call(lark: Lark, name: str, arguments: Schema) -> str:
    def member(key: str, schema: Schema) -> str:
        named = [json.dumps(repr(value)) for value in (True, False, None) if schema.allows(value)]
        return f'{key} "=" {either(_as_json(schema), *named)}'

    return f'{json.dumps(f"{name}(")} {_Members(member, json.dumps(", ")).of(lark, arguments)} ")"'


class _GemmaValues:
    """Gemma 4's JSON, which has bare keys in the order of the alphabet, and a special token for a quote."""

    def __init__(self, lark: Lark) -> None:
        self._lark, self._quote, self._rules = lark, lark.literal(GEMMA_QUOTE), dict[str, str]()
        self.members = _Members(lambda key, schema: f'{key} ":" {self._value(schema)}', '","', is_sorted=True)

    def _value(self, schema: Schema) -> str:
        if (key := json.dumps(schema.keywords)) not in self._rules:
            self._rules[key] = self._lark.reserve()
            options = [option for each in schema.alternatives for option in self._options(each)]
            self._lark.define(self._rules[key], either(*options))
        return self._rules[key]

    def _options(self, schema: Schema) -> Sequence[str]:
        if schema.values is not None:
            return list(map(self._constant, schema.values))
        return [self._of_type(schema, kind) for kind in schema.types]

    def _constant(self, value: object) -> str:
        if isinstance(value, list | dict):
            raise InexpressibleError
        return (
            f"{self._quote} {json.dumps(value)} {self._quote}"
            if isinstance(value, str)
            else json.dumps(json.dumps(value))
        )

    def _of_type(self, schema: Schema, kind: str) -> str:
        _check(schema, kind)
        if kind == "string":
            return f"{self._quote} /{_characters(schema)}/ {self._quote}"
        if kind == "object":
            return f'"{{" {self.members.of(self._lark, schema)} "}}"'
        if kind != "array":
            return _as_json(schema, type=kind)
        item, least = (
            self._value(schema.part(schema.keywords.get("items"))),
            schema.keywords.get("minItems", 0),
        )
        if (most := schema.keywords.get("maxItems")) == 0:
            return '"[]"'
        more = "" if most == 1 else f'("," {item}){{{max(least - 1, 0)},{most - 1 if most else ""}}}'
        return f'"[" ({item} {more}){"" if least else "?"} "]"'


def _gemma_call(lark: Lark, name: str, arguments: Schema) -> str:
    members = _GemmaValues(lark).members.of(lark, arguments)
    return f"{lark.literal(f'<|tool_call>call:{name}{{')} {members} {lark.literal('}<tool_call|>')}"


# For each reader of calls, what writes the grammar of a call to a function with these arguments.
CALL_GRAMMARS: Mapping[Syntax | None, Callable[[Lark, str, Schema], str]] = {
    xml_calls: _xml_call,
    python_calls: _python_call,
    gemma_calls: _gemma_call,
}
