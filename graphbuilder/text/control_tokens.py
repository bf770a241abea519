"""Keeps users' text from becoming control tokens, by escaping it on its way through a chat template."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

# Rare ideographs. They are printable, so a template's `tojson`, `trim` and `string` leave them alone.
_MARKS = range(0x2A6D6, 0x20000, -1)


class ControlTokens:
    """A vocabulary's control tokens, by their spelling."""

    def __init__(self, ids: Mapping[str, int]) -> None:
        self.ids = {spelling: token for spelling, token in ids.items() if spelling.strip()}

    @cached_property
    def pattern(self) -> re.Pattern[str]:
        """Matches any of them, and the longest where several start at one place."""
        spellings = "|".join(map(re.escape, sorted(self.ids, key=len, reverse=True)))
        return re.compile(f"({spellings or '(?!)'})")

    @cached_property
    def typed(self) -> re.Pattern[str]:
        """Matches the first character of each, and of a start of one that the next text could complete."""
        starts = {each[:end] for each in self.ids if not each[0].isalnum() for end in range(1, len(each))}
        unfinished = "|".join(map(re.escape, sorted(starts)))
        firsts = "".join(map(re.escape, sorted({each[0] for each in self.ids}))) or " "
        return re.compile(rf"(?=[{firsts}])(?={self.pattern.pattern}|(?:{unfinished or '(?!)'})\s*\Z)(?s:.)")

    def escape_for(self, *texts: str) -> "Escape":
        """An escape whose mark is in none of these texts."""
        taken = set().union(*texts)
        return Escape(self, next(mark for mark in map(chr, _MARKS) if mark not in taken))


@dataclass
class Escape:
    """Writes the first character of each control token in users' text as its number, between two marks."""

    tokens: ControlTokens
    mark: str
    is_used: bool = False

    def __call__(self, value: Any) -> Any:
        """Plain data, with every string in it escaped."""
        if isinstance(value, str):
            escaped, count = self.tokens.typed.subn(
                lambda first: f"{self.mark}{ord(first[0])}{self.mark}", value
            )
            self.is_used |= count > 0
            return escaped
        if isinstance(value, Mapping):
            return {self(key): self(each) for key, each in value.items()}
        return list(map(self, value)) if isinstance(value, list | tuple) else value

    def parts(self, rendered: str) -> list[str | int]:
        """What a template wrote, as the ids of its own control tokens and the plain text around them."""
        escaped = re.compile(f"{self.mark}([0-9]{{1,7}}){self.mark}")
        return [
            self.tokens.ids[part] if place % 2 else escaped.sub(lambda number: chr(int(number[1])), part)
            for place, part in enumerate(self.tokens.pattern.split(rendered))
        ]
