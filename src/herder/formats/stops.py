"""Finding stop strings in text that arrives in pieces."""

from collections.abc import Iterable


class StopMatcher:
    """Passes text through, up to the first stop string.

    The stop that ends first wins, and the longest of those that end together, so the result depends
    neither on the order of the stops nor on how the text was split.
    """

    __slots__ = ("_held", "_include_stop", "_initials", "_longest", "_stops", "matched")

    def __init__(self, stops: Iterable[str], include_stop: bool = False) -> None:
        self._stops = sorted(filter(None, stops), key=len, reverse=True)
        self._initials = frozenset(stop[0] for stop in self._stops)
        self._longest = max(map(len, self._stops), default=0)
        self._include_stop = include_stop
        self._held = ""
        self.matched: str | None = None

    def feed(self, text: str, armed: bool = True) -> str:
        """The text that is now safe to show. A stop that ends in `text` counts only if `armed`."""
        if not self._held and self._initials.isdisjoint(text):
            return text
        seen = len(self._held)
        text = self._held + text
        if armed:
            end = len(text) + 1
            for stop in self._stops:
                start = text.find(stop, max(0, seen - len(stop) + 1), end - 1)
                if start >= 0:
                    self.matched, end = stop, start + len(stop)
            if self.matched is not None:
                self._held = ""
                return text[: end if self._include_stop else end - len(self.matched)]
        safe = self._partial_match(text)
        self._held = text[safe:]
        return text[:safe]

    def flush(self) -> str:
        """The start of a stop string that was never completed."""
        held, self._held = self._held, ""
        return held

    def _partial_match(self, text: str) -> int:
        for start in range(max(0, len(text) - self._longest + 1), len(text)):
            if text[start] in self._initials:
                tail = text[start:]
                for stop in self._stops:
                    if stop.startswith(tail):
                        return start
        return len(text)
