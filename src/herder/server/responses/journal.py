"""A background response's events, kept so that a client can read them from any point."""

import asyncio
import zlib
from bisect import bisect_right

BLOCK_BYTES = 65_536
_END = b"\n\n"


def unpack(block: bytes) -> list[bytes]:
    return _split(zlib.decompress(block))


def _split(events: bytes) -> list[bytes]:
    return [event + _END for event in events.split(_END)[:-1]]


class Journal:
    """An event's place is its sequence number. Deltas are so alike that blocks of them shrink twentyfold."""

    def __init__(self) -> None:
        self._blocks: list[bytes] = []
        self._starts = [0]
        """The number of each block's first event, and last that of the tail's."""
        self._tail: list[bytes] = []
        self._tail_bytes = 0
        self._grew = asyncio.Event()
        self._closed = False
        self.packed_bytes = 0

    def write(self, events: bytes) -> None:
        if self._tail_bytes >= BLOCK_BYTES:
            self._seal()
        self._tail += _split(events)
        self._tail_bytes += len(events)
        self._grew.set()

    def sealed(self) -> list[bytes]:
        """All events so far, as blocks for `unpack`."""
        if self._tail:
            self._seal()
        return list(self._blocks)

    def close(self) -> None:
        self._closed = True
        self._grew.set()

    async def read(self, first: int) -> list[bytes]:
        """Some of the events from number `first` on. It waits for them, and gives none at the end."""
        while first >= self._starts[-1] + len(self._tail) and not self._closed:
            self._grew.clear()
            await self._grew.wait()
        block = bisect_right(self._starts, first) - 1
        events = unpack(self._blocks[block]) if block < len(self._blocks) else self._tail
        return events[first - self._starts[block] :]

    def _seal(self) -> None:
        self._blocks.append(zlib.compress(b"".join(self._tail), 1))
        self.packed_bytes += len(self._blocks[-1])
        self._starts.append(self._starts[-1] + len(self._tail))
        self._tail, self._tail_bytes = [], 0
