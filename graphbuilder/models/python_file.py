"""Loads the model that `model.py:NAME` names.

Only what a user has typed comes here, and never a manifest's text.
"""

import re
import sys
from contextlib import redirect_stdout
from pathlib import Path
from types import ModuleType
from typing import TypeVar

from graphbuilder.models.custom import Function
from graphbuilder.tracing.mistakes import users_line
from graphbuilder.util.errors import Error, SourceError

T = TypeVar("T")
_NAMED = re.compile(r"(.+\.py)(?::(\w*))?", re.DOTALL)


def named_model(source: T) -> T | Function:
    """The model that `FILE.py:NAME` names, by running that file. Any other source is returned as it is."""
    if not isinstance(source, str | Path) or not (match := _NAMED.fullmatch(str(source))):
        return source
    file, name = Path(match[1]), match[2]
    if not name:
        if file.is_file():
            raise SourceError(f"say which model in {file} you mean, as in {file}:model")
        return source
    if not file.is_file():
        raise SourceError(f"{file} does not exist")
    try:
        # What the file prints must not mix with a command's JSON.
        with redirect_stdout(sys.stderr):
            names = vars(_executed(file))
            model = names.get(name)
            model = model() if callable(model) and not hasattr(model, "parameters") else model
    except (Exception, SystemExit) as error:
        reason = str(error) if isinstance(error, Error) else f"{type(error).__name__}: {error}"
        raise SourceError(f"{users_line(error) or file}: {reason}") from error
    if not isinstance(model, Function):
        known = ", ".join(key for key, value in names.items() if isinstance(value, Function)) or "none"
        found = f"is a {type(model).__name__}" if name in names else "does not exist"
        raise SourceError(f"{source} {found}; the file's LanguageModels, Blocks and Functions are: {known}")
    return model


def _executed(file: Path) -> ModuleType:
    """Runs a file as a module, which can import its neighbours. No cached bytecode can hide an edit."""
    module = sys.modules[f"<{file.stem}>"] = ModuleType(f"<{file.stem}>")
    module.__file__ = str(file)
    if (folder := str(file.resolve().parent)) not in sys.path:
        sys.path.insert(0, folder)
    exec(compile(file.read_bytes(), file, "exec", dont_inherit=True), vars(module))
    return module
