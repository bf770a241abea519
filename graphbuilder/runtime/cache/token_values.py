"""The token inputs of a batch's cached tokens, which mods look up by position."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

# Tables grow by so many tokens at a time, so that most decode steps keep their shapes.
_STRIDE = 256


class TokenValues:
    """For each token input, a table [rows, tokens]. A token that was given no value has 0.

    A few bytes a token is nothing beside its keys, so every rank has them all, and no window drops any.
    """

    def __init__(self, dtypes: Mapping[str, str]) -> None:
        self._tables = {name: np.zeros((0, 0), dtype) for name, dtype in dtypes.items()}

    def write(self, row: int, start: int, values: Mapping[str, NDArray[Any]]) -> None:
        """Sets a row's values from position `start`, and forgets any later ones."""
        for name, own in values.items():
            table = self._grown(name, row + 1, start + len(own))
            table[row, start:] = np.pad(own, (0, table.shape[1] - start - len(own)))

    def of_rows(self, rows: Sequence[int], tokens: int) -> dict[str, NDArray[Any]]:
        """The tables of adjacent rows, with at least so many tokens."""
        return {
            name: self._grown(name, rows[-1] + 1, tokens)[rows[0] : rows[-1] + 1] for name in self._tables
        }

    def _grown(self, name: str, rows: int, tokens: int) -> NDArray[Any]:
        table = self._tables[name]
        missing = max(rows - len(table), 0), max(tokens + -tokens % _STRIDE - table.shape[1], 0)
        if any(missing):
            self._tables[name] = np.pad(table, [(0, count) for count in missing])
        return self._tables[name]
