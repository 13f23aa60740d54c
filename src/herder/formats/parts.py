"""The reader's last stage, which divides a choice's text into parts."""

from typing import Protocol

from herder.core.events import TEXT, Events, FinishReason


class PartWriter(Protocol):
    """Gets a choice's text, cut at any stop string, and emits `open`, `delta` and `close`."""

    kept_tokens: frozenset[int]
    """Special tokens whose text it must see, even if the caller skips special tokens."""
    reasoning_tokens: int

    def write(self, pieces: list[str]) -> bool:
        """The text of each token, which may be empty. Returns False to end the choice."""

    def end(self, reason: FinishReason) -> FinishReason:
        """Closes the open part, and returns the reason to report."""


class PlainText:
    """The whole text as one part, or no part if there is no text."""

    __slots__ = ("_choice", "_events", "_open", "reasoning_tokens")

    kept_tokens: frozenset[int] = frozenset()

    def __init__(self, choice: int, events: Events) -> None:
        self._choice = choice
        self._events = events
        self._open = False
        self.reasoning_tokens = 0

    def write(self, pieces: list[str]) -> bool:
        if text := "".join(pieces):
            if not self._open:
                self._open = True
                self._events.open(self._choice, TEXT)
            self._events.delta(self._choice, text)
        return True

    def end(self, reason: FinishReason) -> FinishReason:
        if self._open:
            self._events.close(self._choice, reason != "length")
        return reason
