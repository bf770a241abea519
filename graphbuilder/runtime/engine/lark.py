"""Writes grammars in llguidance's Lark: literal text, JSON by a schema, and named rules."""

import json
import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from graphbuilder.util.errors import OptionError

MAX_SCHEMA_BYTES, MAX_SCHEMA_DEPTH = 1 << 17, 64
# More would fill llguidance's parser in the middle of an answer, while other requests wait.
MAX_OPTIONAL_PROPERTIES = 400
# JSON as `json.dumps` writes it. Given free whitespace, a model can write it for ever.
_LAYOUT = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}


class Lark:
    """A grammar in the making, for a vocabulary with these special tokens."""

    def __init__(self, special_tokens: Mapping[str, int]) -> None:
        self._special_tokens, self._rules = special_tokens, list[str]()

    def literal(self, text: str) -> str:
        """An expression for a text, in which special tokens are themselves."""
        special = {piece: token for piece, token in self._special_tokens.items() if piece in text}
        parts = re.split(f"({'|'.join(map(re.escape, special))})", text) if special else [text]
        return " ".join(
            f"<[{special[part]}]>" if part in special else json.dumps(part) for part in parts if part
        )

    def rule(self, expression: str, *, lazy: bool = False) -> str:
        """The name of a new rule. A `lazy` one is a single lexeme that ends as soon as it can."""
        name = self.reserve()
        self.define(name, expression, lazy=lazy)
        return name

    def reserve(self) -> str:
        """A name for a rule that refers to itself, and so is defined later."""
        self._rules.append("")
        return f"rule_{len(self._rules) - 1}"

    def define(self, name: str, expression: str, *, lazy: bool = False) -> None:
        self._rules[int(name.removeprefix("rule_"))] = f"{name}{'[lazy]' if lazy else ''}: {expression}"

    @contextmanager
    def all_or_nothing(self) -> Iterator[None]:
        """Drops the rules that were added inside, if anything there fails."""
        count = len(self._rules)
        try:
            yield
        except Exception:
            del self._rules[count:]
            raise

    def grammar(self, start: str) -> str:
        return "\n".join([f"start: {start}", *filter(None, self._rules)])


def either(*expressions: str) -> str:
    return f"({' | '.join(expressions)})"


def json_by(schema: Mapping[str, Any], name: str) -> str:
    """An expression for the JSON that a schema allows. Errors call the schema `name`."""
    level: list[Any] = [schema]
    for _ in range(MAX_SCHEMA_DEPTH):
        if any(_optional_properties(each) > MAX_OPTIONAL_PROPERTIES for each in level):
            raise OptionError(f"{name} has an object of over {MAX_OPTIONAL_PROPERTIES} optional properties")
        nested = (each.values() if isinstance(each, dict) else each for each in level)
        level = [value for values in nested for value in values if isinstance(value, dict | list)]
    if level:
        raise OptionError(f"{name} is nested past the limit of {MAX_SCHEMA_DEPTH} levels")
    try:
        text = json.dumps({**schema, "x-guidance": _LAYOUT}, allow_nan=False)
    except (TypeError, ValueError) as error:
        raise OptionError(f"{name} must be plain data, as in JSON: {error}") from None
    if len(text) > MAX_SCHEMA_BYTES:
        raise OptionError(f"{name} is past the limit of {MAX_SCHEMA_BYTES} bytes")
    return f"%json {text}"


def _optional_properties(part: object) -> int:
    match part:
        case {"properties": dict(properties), "required": list(required)}:
            return len(properties) - len(required)
        case {"properties": dict(properties)}:
            return len(properties)
    return 0
