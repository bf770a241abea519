"""Readers of the tool calls that are not written in JSON. Each raises ValueError at any other text."""

import ast
import json
import re
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from typing import Any

# The tools that were offered, by name.
Functions = Mapping[str, Mapping[str, Any]]
# It gives each call in a text as {"name": ..., "arguments": ...}.
Syntax = Callable[[str, Functions], Iterator[dict[str, Any]]]
GEMMA_QUOTE = '<|"|>'
_XML_FUNCTION = re.compile(r"\s*<function=([^>\n]+)>(.*)</function>\s*", re.DOTALL)
_XML_PARAMETER = re.compile(
    r"\s*<parameter=([^>\n]+)>\n?(.*?)\n?</parameter>\s*(?=<parameter=|\Z)", re.DOTALL
)
_GEMMA_CALL = re.compile(r"\s*call:([\w.:-]+)(\{.*\})\s*", re.DOTALL)
_BARE_KEY = re.compile(r"([{,])\s*([^{}\[\],:]+?)\s*:")
_JSON_NAMES = {"true": True, "false": False, "null": None}


def xml_calls(text: str, functions: Functions) -> Iterator[dict[str, Any]]:
    """Qwen3.5's <function=name><parameter=key>value</parameter></function>.

    Only a schema tells "1" from 1.
    """
    name, body = _whole(_XML_FUNCTION, text).groups()
    arguments, at = {}, 0
    while body[at:].strip():
        if not (parameter := _XML_PARAMETER.match(body, at)):
            raise ValueError("this is not a parameter")
        key, value = parameter.groups()
        arguments[key], at = _typed(value, _types(functions.get(name, {}), key)), parameter.end()
    yield {"name": name, "arguments": arguments}


def python_calls(text: str, functions: Functions) -> Iterator[dict[str, Any]]:
    """LFM2's [name(key="value"), ...], which is parsed and never run."""
    tree = _expression(text)
    for call in tree.elts if isinstance(tree, ast.List) else [tree]:
        if not isinstance(call, ast.Call) or call.args or not all(each.arg for each in call.keywords):
            raise ValueError("this is not a call with keywords")
        yield {
            "name": ast.unparse(call.func),
            "arguments": {each.arg: _literal(each.value) for each in call.keywords},
        }


def gemma_calls(text: str, functions: Functions) -> Iterator[dict[str, Any]]:
    """Gemma 4's call:name{key:value}: JSON with bare keys, whose strings stand between special tokens."""
    name, body = _whole(_GEMMA_CALL, text).groups()
    parts = body.split(GEMMA_QUOTE)
    parts[::2] = [_BARE_KEY.sub(lambda key: f"{key[1]}{json.dumps(key[2])}:", part) for part in parts[::2]]
    parts[1::2] = map(json.dumps, parts[1::2])
    yield {"name": name, "arguments": json.loads("".join(parts))}


def _whole(pattern: re.Pattern[str], text: str) -> re.Match[str]:
    if match := pattern.fullmatch(text):
        return match
    raise ValueError("this is not a call")


def _types(function: Mapping[str, Any], key: str) -> list[object]:
    """The JSON types that a parameter's schema names."""
    match function:
        case {"parameters": {"properties": {**properties}}} if isinstance(
            schema := properties.get(key), Mapping
        ):
            options = [schema, *schema.get("anyOf", ()), *schema.get("oneOf", ())]
            named = [each.get("type", []) for each in options if isinstance(each, Mapping)]
            return [kind for each in named for kind in (each if isinstance(each, list) else [each])]
    return []


def _typed(value: str, types: list[object]) -> Any:
    if "string" in types:
        return None if "null" in types and value in ("null", "None") else value
    with suppress(ValueError):
        return json.loads(value)
    # Its chat template writes earlier calls' booleans as Python does.
    with suppress(ValueError):
        return _literal(_expression(value))
    return value


def _expression(text: str) -> ast.expr:
    try:
        return ast.parse(text.strip(), mode="eval").body
    except (SyntaxError, MemoryError) as error:
        raise ValueError("this is not Python") from error


def _literal(node: ast.expr) -> Any:
    """A constant, a list or a dict, which may have JSON's names in it."""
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
