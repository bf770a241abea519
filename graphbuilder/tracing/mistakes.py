"""Turns the errors that a wrong argument causes inside an op or a layer into errors that name the call."""

import traceback
from collections.abc import Callable
from functools import wraps
from inspect import isclass, isfunction
from pathlib import Path
from typing import Any, TypeVar, cast

from graphbuilder.util.errors import GraphError

Public = TypeVar("Public", bound=Callable[..., Any])
_PACKAGE = Path(__file__).parents[1]
_SPECIAL_METHODS = ("__init__", "__call__", "__getitem__", "__matmul__", "__rmatmul__")


def explaining_mistakes(public: Public) -> Public:
    """Wraps a function, or a class's public methods, so that a wrong argument raises a GraphError."""
    if isclass(public):
        for name, method in list(vars(public).items()):
            if isfunction(method) and (name in _SPECIAL_METHODS or not name.startswith("_")):
                setattr(public, name, explaining_mistakes(method))
        return cast(Public, public)

    @wraps(public)
    def explained(*arguments: Any, **keywords: Any) -> Any:
        try:
            return public(*arguments, **keywords)
        except (TypeError, AttributeError, ValueError) as error:
            given = [*map(_described, arguments), *(f"{key}={_described(x)}" for key, x in keywords.items())]
            name = getattr(public, "__qualname__", "forward").removesuffix(".__init__")
            raise GraphError(f"{name}({', '.join(given)}): {error}") from error

    return cast(Public, explained)


def users_line(error: BaseException) -> str | None:
    """The innermost line outside this package and other libraries that led to an error, as FILE:LINE."""
    frames = [
        frame
        for each in (error, error.__cause__)
        if each
        for frame in traceback.extract_tb(each.__traceback__)
    ]
    own = [
        f"{frame.filename}:{frame.lineno}"
        for frame in frames
        if (file := Path(frame.filename)).suffix == ".py"
        and not (file.is_relative_to(_PACKAGE) or file.is_relative_to(Path(traceback.__file__).parent))
        and "site-packages" not in file.parts
    ]
    return own[-1] if own else None


def _described(argument: object) -> str:
    return text if len(text := repr(argument)) <= 40 and "\n" not in text else type(argument).__name__
