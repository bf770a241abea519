"""Readers of the tool calls that are not written in JSON. Each raises ValueError at any other text."""

import ast
import json
import re
from collections.abc import Callable, Container, Iterable, Iterator, Mapping
from contextlib import suppress
from itertools import pairwise
from typing import Any, TypeVar

from graphbuilder.text.schemas import Schema

T = TypeVar("T")

# The tools that were offered, by name.
Functions = Mapping[str, Mapping[str, Any]]
# It gives each call in a text as {"name": ..., "arguments": ...}.
Syntax = Callable[[str, Functions], Iterator[dict[str, Any]]]
GEMMA_QUOTE = '<|"|>'
_XML_FUNCTION = re.compile(r"\s*<function=([^<>\n]+)>(.*?)(?:</function>)?\s*", re.DOTALL)
_XML_NEXT_FUNCTION = re.compile(r"(?<=</function>)\s*(?=<function=)")
_XML_OPENING, _XML_CLOSING = re.compile(r"<parameter=([^<>\n]+)>"), "</parameter>"
_XML_NEXT_PARAMETER = re.compile(r"</parameter>\s*(?=<parameter=|\Z)")
# The names of tools and of their arguments need not be Python's.
_PYTHON_CALL, _PYTHON_KEY = (
    re.compile(r"\s*([\w.:/-]+)\s*\((.*)\)\s*", re.DOTALL),
    re.compile(r"\s*([\w.:$@/-]+)\s*=(.*)", re.DOTALL),
)
_PYTHON_MARK = re.compile(r"""(\"{3}|'{3}|["'])(?:\\.|[^\\])*?\1|[][(){},]""", re.DOTALL)
_GEMMA_CALL = re.compile(r"\s*call:([\w.:-]+)(\{.*\})\s*", re.DOTALL)
_BARE_KEY = re.compile(r"([{,])\s*([^{}\[\],:]+?)\s*:")
_JSON_NAMES = {"true": True, "false": False, "null": None}


def xml_calls(text: str, functions: Functions) -> Iterator[dict[str, Any]]:
    """Reads Qwen3.5's <function=name><parameter=key>value</parameter></function>."""
    for call in _XML_NEXT_FUNCTION.split(text):
        name, body = _whole(_XML_FUNCTION, call).groups()
        declared = Schema.of_arguments(functions.get(name := name.strip(), {})).properties
        texts = _xml_parameters(body, declared)
        yield {
            "name": name,
            "arguments": {key: typed(value, declared.get(key)) for key, value in texts.items()},
        }


def _xml_parameters(body: str, declared: Container[str]) -> dict[str, str]:
    """The text of each parameter. One whose tag was left open ends where the next declared one starts."""
    *closed, last = _XML_NEXT_PARAMETER.split(body.lstrip())
    pairs = []
    for part in [*closed, last] if last.strip() else closed:
        if not (opening := _XML_OPENING.match(part)):
            raise ValueError("this is not a parameter")
        key, value = opening[1].strip(), part[opening.end() :]
        if part is last and _XML_CLOSING in value:
            raise ValueError("something follows the last parameter")
        # A tag inside a value is text if it is closed there, or stands in the middle of a line.
        if len(_XML_OPENING.findall(value)) > value.count(_XML_CLOSING):
            pattern = f"(?<=\n){_XML_OPENING.pattern}" if value.startswith("\n") else _XML_OPENING.pattern
            value, *inner = re.split(pattern, value)
            if not all(name in declared for name in inner[::2]):
                raise ValueError("a tag may be text, or the start of another parameter")
            pairs += [(key, value), *zip(inner[::2], inner[1::2], strict=True)]
        else:
            pairs.append((key, value))
    return once_each((key, value.removeprefix("\n").removesuffix("\n")) for key, value in pairs)


def python_calls(text: str, functions: Functions) -> Iterator[dict[str, Any]]:
    """Reads LFM2's [name(key="value"), ...], which is parsed and never run."""
    text = text.strip()
    for call in _comma_separated(text[1:-1] if text.startswith("[") and text.endswith("]") else text):
        name, body = _whole(_PYTHON_CALL, call).groups()
        pairs = (_whole(_PYTHON_KEY, argument).groups() for argument in _comma_separated(body))
        yield {"name": name, "arguments": once_each((key, _value(value)) for key, value in pairs)}


def _comma_separated(text: str) -> list[str]:
    """The items of a Python list, parted by the commas outside all strings and brackets."""
    depth, cuts = 0, [-1]
    for mark in _PYTHON_MARK.finditer(text):
        depth += (mark[0] in ("(", "[", "{")) - (mark[0] in (")", "]", "}"))
        cuts += [mark.start()] if mark[0] == "," and not depth else []
    *items, last = (text[start + 1 : stop] for start, stop in pairwise([*cuts, len(text)]))
    return [*items, last] if last.strip() else items


def gemma_calls(text: str, functions: Functions) -> Iterator[dict[str, Any]]:
    """Reads Gemma 4's call:name{key:value}: JSON with bare keys, and a special token for a quote."""
    name, body = _whole(_GEMMA_CALL, text).groups()
    parts = body.split(GEMMA_QUOTE)
    parts[::2] = [_BARE_KEY.sub(lambda key: f"{key[1]}{json.dumps(key[2])}:", part) for part in parts[::2]]
    parts[1::2] = map(json.dumps, parts[1::2])
    yield {"name": name, "arguments": json.loads("".join(parts), object_pairs_hook=once_each)}


def once_each(pairs: Iterable[tuple[str, T]]) -> dict[str, T]:
    """The pairs as a dict. A key that comes with two values is ambiguous."""
    found: dict[str, T] = {}
    for key, value in pairs:
        if found.setdefault(key, value) != value:
            raise ValueError(f"{key} has two values")
    return found


def typed(text: str, schema: Schema | None) -> Any:
    """The value that a text stands for. Only a schema tells "1" from 1."""
    try:
        value = _value(text)
    except ValueError:
        return text
    if schema is None or schema.allows_anything:
        return value
    if isinstance(value, float) and value.is_integer() and not schema.allows(value):
        value = int(value)
    # Where both fit, a number is likelier to have been meant as text than a list is.
    is_text = schema.allows(text) and isinstance(value, str | int | float)
    return value if schema.allows(value) and not is_text else text


def _whole(pattern: re.Pattern[str], text: str) -> re.Match[str]:
    if match := pattern.fullmatch(text):
        return match
    raise ValueError("this is not a call")


def _value(text: str) -> Any:
    """A value in JSON, or in Python, as some templates write it."""
    with suppress(ValueError):
        value = json.loads(text, object_pairs_hook=once_each)
        json.dumps(value, allow_nan=False)
        return value
    return _literal(_expression(text))


def _expression(text: str) -> ast.expr:
    try:
        return ast.parse(text.strip(), mode="eval").body
    except (SyntaxError, MemoryError) as error:
        raise ValueError("this is not Python") from error


def _literal(node: ast.expr) -> Any:
    """The value of a constant, a list or a dict, which may have JSON's names in it."""
    match node:
        case ast.Name(id=name) if name in _JSON_NAMES:
            return _JSON_NAMES[name]
        case ast.List(elts=items) | ast.Tuple(elts=items):
            return list(map(_literal, items))
        case ast.Dict(keys=keys, values=values) if all(keys):
            return {
                str(_literal(key)): _literal(value) for key, value in zip(keys, values, strict=True) if key
            }
        case (
            ast.Constant(value=str() | int() | float() | None)
            | ast.UnaryOp(operand=ast.Constant(value=int() | float()))
        ):
            return ast.literal_eval(node)
    raise ValueError("this is not a value")
