"""The token inputs of a batch's cached tokens, which mods look up by position."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

# Tables grow by so many tokens at a time, so that most decode steps keep their shapes.
_STRIDE = 256


class TokenValues:
    """For each token input, a table [rows, tokens].

    Padding repeats a value that was given, since a mod may fail on any other, as by dividing by 0.
    A few bytes a token is nothing beside its keys, so every rank has them all, and no window drops any.
    """

    def __init__(self) -> None:
        self._tables: dict[str, NDArray[Any]] = {}

    def write(self, row: int, start: int, values: Mapping[str, NDArray[Any]]) -> None:
        """Sets a row's values from position `start`. The last one stands for every later position."""
        for name, own in values.items():
            if len(own):
                self._tables.setdefault(name, own[None, :1].copy())
                table, stop = self._grown(name, row + 1, start + len(own)), start + len(own)
                table[row, start:stop], table[row, stop:] = own, own[-1]

    def of_rows(self, rows: Sequence[int], tokens: int) -> dict[str, NDArray[Any]]:
        """The tables of adjacent rows, with at least so many tokens."""
        return {
            name: self._grown(name, rows[-1] + 1, tokens)[rows[0] : rows[-1] + 1] for name in self._tables
        }

    def _grown(self, name: str, rows: int, tokens: int) -> NDArray[Any]:
        table = self._tables[name]
        missing = max(rows - len(table), 0), max(tokens + -tokens % _STRIDE - table.shape[1], 0)
        if any(missing):
            self._tables[name] = np.pad(table, [(0, count) for count in missing], "edge")
        return self._tables[name]
