"""Ends a stream of text at a stop string, and never lets any of that string out."""

from collections.abc import Sequence

from graphbuilder.core.errors import OptionError

MAX_STOPS, MAX_STOP_LENGTH = 64, 1024


class StopStrings:
    def __init__(self, stops: str | Sequence[str] | None) -> None:
        listed = [stops] if isinstance(stops, str) else () if stops is None else stops
        fits = isinstance(listed, list | tuple) and len(listed) <= MAX_STOPS
        if not (fits and all(isinstance(stop, str) and 0 < len(stop) <= MAX_STOP_LENGTH for stop in listed)):
            raise OptionError(f"stop must be up to {MAX_STOPS} strings of 1 to {MAX_STOP_LENGTH} characters")
        self.stops, self.found, self._held = tuple(listed), False, ""

    def push(self, text: str) -> str:
        """The text that can no longer be part of a stop string."""
        if not self.stops:
            return text
        held = self._held + text
        if places := [place for stop in self.stops if (place := held.find(stop)) >= 0]:
            self.found, self._held = True, ""
            return held[: min(places)]
        open_from = next(
            i for i in range(len(held) + 1) if any(stop.startswith(held[i:]) for stop in self.stops)
        )
        self._held = held[open_from:]
        return held[:open_from]

    def flush(self) -> str:
        held, self._held = self._held, ""
        return held
