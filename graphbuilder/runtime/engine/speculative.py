"""Prompt lookup: proposes the next tokens from what followed the same few tokens earlier in the text."""

from collections.abc import Iterable

# The lengths of the matches that are tried, and the fewest and most tokens that are proposed from one.
_MATCHES = (4, 3)
_FEWEST, _MOST = 3, 15
_LONGEST_PAUSE = 32


class NgramProposer:
    """Proposes longer drafts while they are accepted, and pauses for longer each time that one is not."""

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

    def propose(self, most: int) -> list[int]:
        """A draft of up to `most` tokens, which may be empty."""
        if self._silent_for:
            self._silent_for -= 1
            return []
        for size in _MATCHES:
            if (start := self._after.get(tuple(self._tokens[-size:]))) is not None:
                return self._tokens[start : start + min(self._length, most)]
        return []

    def learn(self, proposed: int, accepted: int) -> None:
        self._length = min(2 * self._length + 1, _MOST) if accepted == proposed else max(accepted, _FEWEST)
        self._pause = self._silent_for = 0 if accepted else min(2 * self._pause + 1, _LONGEST_PAUSE)
