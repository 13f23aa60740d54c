"""Lets a response that was not stored be continued on the socket that made it."""

import msgspec
from msgspec import Struct

from herder.api.responses.body import Order
from herder.api.responses.shapes import Json

MAX_STREAMS = 64


class Turn(Struct, frozen=True):
    """A response, and all that it rests on."""

    id: str
    stored_parent: str | None
    items: bytes
    """As JSON: all since `stored_parent`."""

    @classmethod
    def of(cls, order: Order, context: list[Json], response: Json) -> "Turn":
        """`context` is all that the model read."""
        unchained = order.items if order.previous_response_id else context
        items = msgspec.json.encode(unchained + response["output"])
        return cls(response["id"], order.previous_response_id, items)

    def precede(self, order: Order) -> None:
        order.previous_response_id = self.stored_parent
        order.items = msgspec.json.decode(self.items) + order.items


class Recall:
    """Holds the latest turn of each stream, and forgets the oldest first."""

    def __init__(self, max_bytes: int) -> None:
        self._max_bytes = max_bytes
        self._latest: dict[str | None, Turn] = {}

    def find(self, id: str | None) -> Turn | None:
        return next((turn for turn in self._latest.values() if turn.id == id), None)

    def keep(self, stream_id: str | None, turn: Turn) -> None:
        latest = self._latest
        latest.pop(stream_id, None)
        latest[stream_id] = turn
        while len(latest) > MAX_STREAMS or sum(len(each.items) for each in latest.values()) > self._max_bytes:
            del latest[next(iter(latest))]
