"""Guesses the next tokens from what followed the same few tokens earlier in the text."""

from collections.abc import Iterable

# The lengths of the matches that are tried, and the fewest and most tokens that are guessed from one.
_MATCHES = (4, 3)
_FEWEST, _MOST = 3, 15
_LONGEST_PAUSE = 32


class Guesser:
    """It guesses further while guesses hold, and pauses for longer each time that they fail."""

    def __init__(self, tokens: Iterable[int]) -> None:
        self._tokens: list[int] = []
        # Where the token after each short run was, the last time.
        self._after: dict[tuple[int, ...], int] = {}
        self._length, self._pause, self._silent_for = 7, 0, 0
        for token in tokens:
            self.add(token)

    def add(self, token: int) -> None:
        for size in _MATCHES:
            self._after[tuple(self._tokens[-size:])] = len(self._tokens)
        self._tokens.append(token)

    def guess(self, most: int) -> list[int]:
        if self._silent_for:
            self._silent_for -= 1
            return []
        for size in _MATCHES:
            if (start := self._after.get(tuple(self._tokens[-size:]))) is not None:
                return self._tokens[start : start + min(self._length, most)]
        return []

    def learn(self, guessed: int, accepted: int) -> None:
        self._length = min(2 * self._length + 1, _MOST) if accepted == guessed else max(accepted, _FEWEST)
        self._pause = self._silent_for = 0 if accepted else min(2 * self._pause + 1, _LONGEST_PAUSE)
