"""What a tool's JSON schema says of its arguments, through `$ref`, `anyOf`, `oneOf` and `allOf`."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from itertools import islice
from typing import Any
from urllib.parse import unquote

_TYPES: dict[str, type] = {
    "null": type(None),
    "boolean": bool,
    "integer": int,
    "number": float,
    "string": str,
    "array": list,
    "object": dict,
}
# A schema may refer to itself, so following it must end somewhere.
_DEEPEST, _MOST_ALTERNATIVES = 12, 256


@dataclass(frozen=True)
class Schema:
    """A part of the schema `root`, in which its references are looked up."""

    keywords: Mapping[str, Any]
    root: Mapping[str, Any]

    @staticmethod
    def of_arguments(function: Mapping[str, Any]) -> "Schema":
        root = function.get("parameters")
        return Schema(root, root) if isinstance(root, Mapping) else Schema({}, {})

    def part(self, keywords: object) -> "Schema":
        return Schema(keywords if isinstance(keywords, Mapping) else {}, self.root)

    @property
    def alternatives(self) -> "list[Schema]":
        """The schemas, each without a reference or a choice at its top, of which a value must fit one."""
        return list(islice(self._flattened(_DEEPEST), _MOST_ALTERNATIVES))

    @property
    def properties(self) -> "dict[str, Schema]":
        """The schema of each property that some alternative declares."""
        found: dict[str, list[object]] = {}
        for each in self.alternatives:
            for name, keywords in self.part(each.keywords.get("properties")).keywords.items():
                found.setdefault(name, []).append(keywords)
        return {name: self.part({"anyOf": options}) for name, options in found.items()}

    @property
    def types(self) -> list[str]:
        """The types that it names at its top, or else all."""
        named = self.keywords.get("type", list(_TYPES))
        return [kind for kind in _TYPES if kind == named or (isinstance(named, list) and kind in named)]

    @property
    def values(self) -> list[Any] | None:
        """The only values that it allows, if it lists any at its top."""
        listed = [self.keywords["const"]] if "const" in self.keywords else self.keywords.get("enum")
        return listed if isinstance(listed, list) else None

    @property
    def allows_anything(self) -> bool:
        return any(each.keywords.keys().isdisjoint(("type", "enum", "const")) for each in self.alternatives)

    def allows(self, value: object) -> bool:
        """Whether the value has one of its types, and is among any values that it lists."""
        return any(
            any(type(value) in (_TYPES[kind], int if kind == "number" else None) for kind in each.types)
            and (each.values is None or value in each.values)
            for each in self.alternatives
        )

    def _flattened(self, depth: int) -> "Iterator[Schema]":
        key = next((key for key in ("$ref", "allOf", "anyOf", "oneOf") if key in self.keywords), None)
        if key is None or not depth:
            yield self
            return
        rest, given = (
            {name: value for name, value in self.keywords.items() if name != key},
            self.keywords[key],
        )
        listed = given if isinstance(given, list) else []
        if key == "$ref":
            listed = [self._target(str(given))]
        elif key == "allOf":
            rest, listed = rest | ({"allOf": listed[1:]} if listed[1:] else {}), listed[:1] or [{}]
        for option in listed:
            for own in self.part(option)._flattened(depth - 1):
                yield from self.part(_merged(own.keywords, rest))._flattened(depth - 1)

    def _target(self, reference: str) -> object:
        if not reference.startswith("#"):
            return None
        target: object = self.root
        for step in unquote(reference).split("/")[1:]:
            target = self.part(target).keywords.get(step.replace("~1", "/").replace("~0", "~"))
        return target


def _merged(first: Mapping[str, Any], second: Mapping[str, Any]) -> dict[str, Any]:
    """The keywords of two schemas that both hold. Their properties and their required ones add up."""
    merged = {**first, **second}
    for key, kind in (("properties", dict), ("required", list)):
        if isinstance(first.get(key), kind) and isinstance(second.get(key), kind):
            merged[key] = first[key] | second[key] if kind is dict else first[key] + second[key]
    return merged
