"""Server-sent events: writing them, and cutting a byte stream at their boundaries."""

import codecs
import re
from collections.abc import Iterator

import msgspec

from herder.core.errors import WorkerError

DONE = b"data: [DONE]\n\n"
HEARTBEAT = b": keep-alive\n\n"
MAX_EVENT_BYTES = 64 * 2**20
HOLE = b"\0"
"""Marks the place of a value in an event that serves as a template. No JSON text holds a NUL."""

_BLANK_LINES = (b"\n\n", b"\n\r\n")
_DATA = frozenset({b"data", codecs.BOM_UTF8 + b"data"})
_EVENT = re.compile(rb"(?:[^\n]*\n)+?\r?\n|.+", re.DOTALL)


def data_event(value: object) -> bytes:
    return b"data: %b\n\n" % msgspec.json.encode(value)


def split_events(events: bytes) -> Iterator[tuple[bytes, bytes, bytes]]:
    """Each event's own bytes, its name and its data."""
    for event in _EVENT.findall(events):
        name = b""
        data = []
        for line in event.split(b"\n"):
            field, _, value = line.partition(b":")
            if field in _DATA:
                data.append(value)
            elif field == b"event":
                name = value.strip()
        yield event, name, b"\n".join(data).strip()


class EventSplitter:
    """Holds back the unfinished event at the end of each read."""

    __slots__ = ("_held", "_limit")

    def __init__(self, limit: int = MAX_EVENT_BYTES) -> None:
        self._held = bytearray()
        self._limit = limit

    def feed(self, data: bytes) -> bytes:
        """The events that are whole by now and were not yet returned."""
        held = self._held
        if not held and data.endswith(_BLANK_LINES):
            return data
        # A blank line may straddle two reads. Nothing before that is searched twice.
        start = max(len(held) - 2, 0)
        held += data
        end = 0
        for blank in _BLANK_LINES:
            if (at := held.rfind(blank, start)) >= 0:
                end = max(end, at + len(blank))
        events = bytes(held[:end])
        del held[:end]
        if len(held) > self._limit:
            held.clear()
            raise WorkerError(f"The worker sent a stream event of more than {self._limit} bytes.")
        return events

    def rest(self) -> bytes:
        """What followed the last whole event. It stays held, so a blank line can still complete it."""
        return bytes(self._held)
