"""Numbered server-sent events."""

from collections.abc import Callable

import msgspec

from herder.api.responses.shapes import Json
from herder.api.sse import HOLE

_HOLE = msgspec.Raw(HOLE)


def event(kind: str, number: int | msgspec.Raw, fields: Json) -> bytes:
    data = msgspec.json.encode({"type": kind, "sequence_number": number, **fields})
    return b"event: %b\ndata: %b\n\n" % (kind.encode(), data)


def state_event(response: Json, number: int) -> bytes:
    """The event that announces a response's status. The API has none for `cancelled`."""
    status = response["status"]
    kind = "incomplete" if status == "cancelled" else status
    return event(f"response.{kind}", number, {"response": response})


def delta_template(kind: str, fields: Json) -> bytes:
    """To be filled with `%` from a sequence number and the JSON of a delta."""
    first, middle, last = event(kind, _HOLE, {**fields, "delta": _HOLE}).replace(b"%", b"%%").split(HOLE)
    return first + b"%d" + middle + b"%b" + last


class EventStream:
    """Gathers the events of one step, so that they cost one write. With no `write`, it does nothing."""

    __slots__ = ("_pending", "count", "write")

    def __init__(self, write: Callable[[bytes], None] | None) -> None:
        self.write = write
        self.count = 0
        self._pending: list[bytes] = []

    def add(self, kind: str, **fields: object) -> None:
        if self.write:
            self._pending.append(event(kind, self.count, fields))
            self.count += 1

    def add_state(self, response: Json) -> None:
        if self.write:
            self._pending.append(state_event(response, self.count))
            self.count += 1

    def flush(self) -> None:
        if self.write and self._pending:
            events, self._pending = b"".join(self._pending), []
            self.write(events)
