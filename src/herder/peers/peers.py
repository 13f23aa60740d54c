"""One process's ties to the others."""

import uuid
from collections.abc import Callable
from typing import Any, TypeVar

from herder.peers.bus import Bus
from herder.peers.limits import Limits
from herder.peers.table import Table

T = TypeVar("T")


class Peers:
    def __init__(self) -> None:
        self.bus = Bus(uuid.uuid4().hex[:12])
        self.limits = Limits()
        self._tables: list[Table[Any]] = []

    def table(self, name: str, kind: type[T], changed: Callable[[str, T | None, float], None]) -> Table[T]:
        """Declared before `start`."""
        self._tables.append(table := Table(self.bus, name, kind, changed))
        return table
