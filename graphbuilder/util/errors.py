"""Every error that graphbuilder raises on purpose."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

# What a bug raises, or a library whose interface has changed. Never to be reported as a fault of the input.
PROGRAMMING_ERRORS = (AttributeError, ImportError, NameError, TypeError)


class Error(Exception):
    """The base of all of graphbuilder's errors. Its message names the cause."""


class GraphError(Error):
    """An op was given operands that do not fit."""


class SourceError(Error):
    """A checkpoint, config or spec cannot be used."""


class OptionError(Error):
    """An option is invalid, or does not suit the model."""


class FolderError(Error):
    """A folder is not a build that this release can open, or cannot take one."""


class DamageError(FolderError):
    """A file inside a build is missing, truncated or altered."""


class InputError(Error):
    """The input to a model is invalid. The state that was given it is unchanged."""


class NumericError(Error):
    """A model produced NaN or infinity."""


class DeviceError(Error):
    """The device that was asked for cannot run the model."""


class RankError(Error):
    """A rank failed, stalled, or disagrees with the others."""


def summary(error: BaseException) -> str:
    """Another library's message, on one line of bounded length."""
    text = " ".join(str(error).split()) or type(error).__name__
    return text if len(text) <= 400 else f"{text[:150]} ... {text[-245:]}"


@contextmanager
def writing(path: Path) -> Iterator[None]:
    """Put only the writing itself inside: any OSError there is blamed on `path`."""
    try:
        yield
    except OSError as error:
        raise FolderError(f"cannot write to {path}: {error.strerror or error}") from None
