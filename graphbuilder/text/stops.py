"""Ends a stream of text at a stop string, and never lets any of that string out."""

from collections.abc import Sequence


class StopStrings:
    def __init__(self, stops: str | Sequence[str] | None) -> None:
        self.stops = (stops,) if isinstance(stops, str) else tuple(stops or ())
        self.found, self._held = False, ""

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
