"""A page of English, for when a model has to read something."""

from importlib.resources import files


def sample_text() -> str:
    return files(__package__).joinpath("sample.txt").read_text(encoding="utf-8")
