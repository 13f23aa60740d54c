"""A small map that all peers hold, in which the latest write to each key wins."""

import logging
import time
from collections.abc import Callable, Mapping
from typing import Generic, TypeVar

import msgspec
from msgspec import Struct

from herder.core.errors import HerderError
from herder.peers.bus import Bus

log = logging.getLogger(__name__)

T = TypeVar("T")

DELETION_SECS = 86_400
"""How long a deletion is remembered, for peers that were out of reach."""


class Row(Struct, frozen=True, array_like=True, order=True):
    """Of two, the greater wins."""

    written: float
    """In Unix time."""
    value: bytes
    """JSON, and empty for a deletion."""


class Table(Generic[T]):
    """`changed` is told of other peers' writes: the key, its value or None, and the time of writing."""

    def __init__(self, bus: Bus, name: str, kind: type[T], changed: Callable[[str, T | None, float], None]):
        self.name = name
        self.rows: dict[str, Row] = {}
        self.on_write: Callable[[str, Row], None] = lambda *_: None
        """For whoever keeps the table beyond its peers' lives."""
        self._decoder = msgspec.json.Decoder(kind)
        self._changed = changed
        self._question = bus.question(f"table {name}", bool, bool, _acknowledge)
        self._channel = bus.channel(f"table {name}", dict[str, Row], lambda _, rows: self.merge(rows))
        bus.on_join.append(lambda peer: self._channel.send(self.rows, peer))

    def get(self, key: str) -> T | None:
        row = self.rows.get(key)
        return self._decoder.decode(row.value) if row and row.value else None

    def put(self, key: str, value: T | None) -> None:
        """None deletes."""
        now, before = time.time(), self.rows.get(key)
        written = max(now, before.written + 1e-3) if before else now  # Its writer's clock may be ahead.
        self.rows = remembered(self.rows, now)
        self.rows[key] = row = Row(written, b"" if value is None else msgspec.json.encode(value))
        self._channel.send({key: row})
        self.on_write(key, row)

    async def settled(self) -> None:
        """Returns once the peers within reach have what was put."""
        await self._question.ask(True)

    def merge(self, rows: Mapping[str, Row]) -> None:
        for key, row in sorted(rows.items(), key=lambda pair: pair[1].written):
            own = self.rows.get(key)
            if own is None or row > own:
                try:
                    value = self._decoder.decode(row.value) if row.value else None
                except msgspec.DecodeError as error:
                    log.warning("A shared entry of %s cannot be read: %s", self.name, error)
                    continue
                self.rows[key] = row
                try:
                    self._changed(key, value, row.written)
                except HerderError as error:  # Its writer has other settings.
                    log.warning("A shared entry of %s is left out here: %s", self.name, error.message)


async def _acknowledge(_: bool) -> bool:
    return True


def is_forgotten(row: Row, now: float) -> bool:
    return not row.value and now - row.written > DELETION_SECS


def remembered(rows: Mapping[str, Row], now: float) -> dict[str, Row]:
    return {key: row for key, row in rows.items() if not is_forgotten(row, now)}
