"""Follows a relayed stream of `data:` events that ends in `[DONE]`."""

from abc import ABC, abstractmethod

from herder.api.openai_errors import error_event
from herder.api.sse import DONE, HEARTBEAT, split_events
from herder.core.errors import HerderError
from herder.core.events import Usage

_FAILURES = ("error", "abort")


class DoneWatch(ABC):
    """Decides on the end of a stream. A subclass reads its dialect's chunks."""

    def __init__(self, choices: int) -> None:
        self.finished = False
        self.failed = False
        self._choices = choices
        self._ended: set[int] = set()
        self._gives_reasons: bool | None = None
        """A simple worker's chunks have no such field, so only its `[DONE]` can mark the end."""

    @abstractmethod
    def usage(self) -> Usage: ...

    @abstractmethod
    def _read(self, event: bytes, data: bytes) -> None: ...

    def scan(self, events: bytes) -> bytes:
        kept = []
        for event, name, data in split_events(events):
            if name == b"error":
                self._fail()
            elif data.startswith(b"[DONE]"):
                if self.failed or (len(self._ended) < self._choices and self._gives_reasons is not False):
                    continue
                self.finished = True
            elif data:
                self._gives_reasons = self._gives_reasons or b'"finish_reason"' in data
                self._read(event, data)
            kept.append(event)
        return b"".join(kept)

    def missing_end(self) -> bytes:
        return DONE if len(self._ended) >= self._choices and not self.finished else b""

    def heartbeat(self) -> bytes:
        return HEARTBEAT

    def error_event(self, error: HerderError) -> bytes:
        return error_event(error)

    def _end_choice(self, index: int, reason: object) -> None:
        if reason in _FAILURES:
            self.failed = True
        else:
            self._ended.add(index)

    def _fail(self) -> None:
        self.finished = self.failed = True
