"""A checkpoint's config.json, read by type."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cache
from typing import Annotated, Any, Literal, TypeVar

from pydantic import Field, TypeAdapter, ValidationError

from graphbuilder.specs.layers import MAX_LAYERS, NOT_BOOLEAN, Activation
from graphbuilder.util.errors import SourceError

T = TypeVar("T")
_ACTIVATIONS: dict[str, Activation] = {
    "silu": "silu",
    "swish": "silu",
    "relu": "relu",
    "gelu": "gelu",
    "gelu_python": "gelu",
    "quick_gelu": "quick_gelu",
    "gelu_new": "gelu_tanh",
    "gelu_fast": "gelu_tanh",
    "gelu_pytorch_tanh": "gelu_tanh",
}
_Number = Annotated[float, Field(strict=True, allow_inf_nan=False)]
_adapter = cache(TypeAdapter)


@dataclass(frozen=True)
class Config:
    """A key that is absent or null gives the default, and is an error if there is none.

    `asked` collects the keys that it, or a config derived from it, has been asked about.
    """

    values: Mapping[str, Any]
    asked: set[str] = field(default_factory=set, compare=False)

    def with_values(self, **values: Any) -> "Config":
        return Config({**self.values, **values}, self.asked)

    def with_defaults(self, **defaults: Any) -> "Config":
        """For keys where absence and null mean different things."""
        return Config({**defaults, **self.values}, self.asked)

    def with_aliases(self, **aliases: str) -> "Config":
        """Each keyword is another name for a key, and overrules it, as in transformers."""
        return self.with_values(
            **{key: self.values[alias] for alias, key in aliases.items() if self.has(alias)}
        )

    def optional_number(self, key: str) -> float | None:
        return self.number(key) if self.has(key) else None

    def get(self, key: str) -> Any:
        """A key's value, unchecked, or None."""
        self.asked.add(key)
        return self.values.get(key)

    def has(self, key: str) -> bool:
        return self.get(key) is not None

    def integer(self, key: str, default: int | None = None, *, least: int = 1) -> int:
        return int(self._read(key, _whole_number(least), default))

    def number(self, key: str, default: float | None = None) -> float:
        return float(self._read(key, _Number, default))

    def flag(self, key: str, default: bool) -> bool:
        return self.typed(key, bool, default)

    def typed(self, key: str, kind: type[T], default: T | None = None) -> T:
        value: T = self._read(key, kind, default)
        return value

    def choice(self, key: str, options: Mapping[str, T], default: str) -> T:
        return options[self._read(key, Literal[tuple(options)], default)]

    def layers(self, key: str) -> range:
        if (count := self.integer(key)) > MAX_LAYERS:
            raise SourceError(f"{key} = {count} is past the limit of {MAX_LAYERS}")
        return range(count)

    def activation(self, key: str, default: str) -> Activation:
        return self.choice(key, _ACTIVATIONS, default)

    def refuse(self, *keys: str) -> None:
        """These keys change the arithmetic in ways that we do not follow."""
        for key in keys:
            if self.has(key) and self.values[key]:
                raise SourceError(f"{key} = {self.values[key]!r:.60} is not supported")

    def require(self, **only: object) -> None:
        """Any other value of these keys changes the arithmetic in a way that we do not follow."""
        for key, value in only.items():
            self.require_one_of(key, [value])

    def require_one_of(self, key: str, allowed: Sequence[object]) -> None:
        if self.has(key) and self.values[key] not in allowed:
            only = " or ".join(map(repr, allowed))
            raise SourceError(f"{key} = {self.values[key]!r:.60} is not supported, only {only}")

    def _read(self, key: str, kind: Any, default: object) -> Any:
        value = self.values[key] if self.has(key) else default
        if value is None:
            raise SourceError(f"'{key}' is required")
        try:
            return _adapter(kind).validate_python(value)
        except ValidationError as error:
            problem = error.errors()[0]["msg"]
            raise SourceError(f"{key} = {value!r:.60}: {problem[0].lower()}{problem[1:]}") from None


@cache
def _whole_number(least: int) -> Any:
    return Annotated[int, Field(ge=least), NOT_BOOLEAN]
