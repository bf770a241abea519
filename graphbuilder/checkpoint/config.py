"""A checkpoint's config.json, read by type."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NoReturn, TypeVar

from graphbuilder.core.errors import SourceError
from graphbuilder.core.specs import MAX_LAYERS, Activation

T = TypeVar("T")
_ACTIVATIONS: dict[str, Activation] = {
    "silu": "silu",
    "swish": "silu",
    "relu": "relu",
    "gelu": "gelu",
    "gelu_python": "gelu",
    "gelu_new": "gelu_tanh",
    "gelu_fast": "gelu_tanh",
    "gelu_pytorch_tanh": "gelu_tanh",
}


@dataclass(frozen=True)
class Config:
    """A key that is absent or null gives the default, and is an error if there is none."""

    values: Mapping[str, Any]

    def with_defaults(self, **defaults: Any) -> "Config":
        """For keys where absence and null mean different things."""
        return Config({**defaults, **self.values})

    def has(self, key: str) -> bool:
        return self.values.get(key) is not None

    def integer(self, key: str, default: int | None = None, *, least: int = 1) -> int:
        value = self.number(key, default)
        if value != int(value) or value < least:
            self._bad(key, f"a whole number from {least} up")
        return int(value)

    def number(self, key: str, default: float | None = None) -> float:
        value = self._get(key, default)
        if isinstance(value, bool) or not isinstance(value, int | float) or not -math.inf < value < 1e300:
            self._bad(key, "a number")
        return float(value)

    def flag(self, key: str, default: bool) -> bool:
        value = self._get(key, default)
        if value not in (True, False):
            self._bad(key, "true or false")
        return bool(value)

    def typed(self, key: str, kind: type[T], default: T | None = None) -> T:
        value = self._get(key, default)
        if not isinstance(value, kind):
            self._bad(key, f"a {kind.__name__}")
        return value

    def layers(self, key: str) -> range:
        if (count := self.integer(key)) > MAX_LAYERS:
            raise SourceError(f"{key} = {count} is past the limit of {MAX_LAYERS}")
        return range(count)

    def activation(self, key: str, default: str) -> Activation:
        if (name := self.typed(key, str, default)) not in _ACTIVATIONS:
            self._bad(key, f"one of {', '.join(_ACTIVATIONS)}")
        return _ACTIVATIONS[name]

    def refuse(self, *keys: str) -> None:
        """These keys change the arithmetic in ways that we do not follow."""
        for key in keys:
            if self.values.get(key):
                raise SourceError(f"{key} = {self.values[key]!r:.60} is not supported")

    def _get(self, key: str, default: object) -> Any:
        value = self.values[key] if self.has(key) else default
        if value is None:
            raise SourceError(f"'{key}' is required")
        return value

    def _bad(self, key: str, expected: str) -> NoReturn:
        raise SourceError(f"{key} = {self.values.get(key)!r:.60} must be {expected}")
