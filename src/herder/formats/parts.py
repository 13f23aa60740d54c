"""The reader's last stage, which divides a choice's text into parts."""

from typing import Protocol

from herder.core.events import TEXT, Events, FinishReason


class PartWriter(Protocol):
    """Gets a choice's text, cut at any stop string, and emits `open`, `delta` and `close`."""

    kept_tokens: frozenset[int]
    """Special tokens whose text it must see, even if the caller skips special tokens."""

    def write(self, text: str) -> None:
        """`text` is never empty."""

    def end(self, reason: FinishReason) -> FinishReason:
        """Closes the open part, and returns the reason to report."""


class PlainText:
    """The whole text as one part, or no part if there is no text."""

    __slots__ = ("_choice", "_events", "_open")

    kept_tokens: frozenset[int] = frozenset()

    def __init__(self, choice: int, events: Events) -> None:
        self._choice = choice
        self._events = events
        self._open = False

    def write(self, text: str) -> None:
        if not self._open:
            self._open = True
            self._events.open(self._choice, TEXT)
        self._events.delta(self._choice, text)

    def end(self, reason: FinishReason) -> FinishReason:
        if self._open:
            self._events.close(self._choice, reason != "length")
        return reason
