"""Prints a model's text."""

import sys

from graphbuilder.util.printable import printable


def print_generated(text: str) -> None:
    """Prints the text, made harmless for a terminal. A pipe or a file gets it as it is."""
    print(printable(text) if sys.stdout.isatty() else text, end="", flush=True)
