"""The base of specs, options and manifests: frozen, validated, and with readable errors."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, ClassVar, Self

from pydantic import BaseModel, ConfigDict, ValidationError

from graphbuilder.util.errors import Error, SourceError


class Record(BaseModel):
    """Rejects unknown keys, and raises one of our errors where pydantic would raise its own."""

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False, defer_build=True)
    error_type: ClassVar[type[Error]] = SourceError

    def __init__(self, /, **fields: Any) -> None:
        with _explained(self.error_type):
            super().__init__(**fields)

    # Without this mark pydantic would call our __init__ for nested records, and lose the key's path.
    __init__.__pydantic_base_init__ = True  # type: ignore[attr-defined]

    def replace(self, **changes: Any) -> Self:
        """A validated copy with some fields changed."""
        return type(self)(**{**dict(self), **changes})


@contextmanager
def _explained(error_type: type[Error]) -> Iterator[None]:
    try:
        yield
    except ValidationError as error:
        problems = [_describe(e) for e in error.errors() if e["type"] != "default_factory_not_called"]
        raise error_type("; ".join(problems[:4])) from None


def _describe(problem: Any) -> str:
    key = ".".join(map(str, problem["loc"]))
    match problem["type"]:
        case "extra_forbidden":
            return f"unknown key '{key}'"
        case "missing":
            return f"'{key}' is required"
        case "value_error":
            reason = str(problem["ctx"]["error"])
            return f"{key}: {reason}" if key else reason
    return f"{key} = {problem['input']!r:.60}: {problem['msg'][0].lower()}{problem['msg'][1:]}"
