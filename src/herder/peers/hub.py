"""The link between one gateway's processes. Their supervisor carries packets, and keeps limits and tables."""

import asyncio
import contextlib
import time
from collections import deque
from collections.abc import AsyncIterator, Callable, Iterable
from functools import partial
from typing import Any, cast

from msgspec import Struct
from msgspec.msgpack import Decoder, encode

from herder.peers.bus import Bus
from herder.peers.door import Door, admitting, entering
from herder.peers.ledger import Batch, Ledger, Outcome
from herder.peers.table import Row, Table, remembered

MAX_UNSENT_BYTES = 256 * 2**20
"""A process that is this far behind has stopped, and its link is cut."""
SETTLE_SECS = 2.0

Rows = dict[str, Row]


class Joined(Struct, array_like=True, tag=0):
    peer: str
    listens: bool = True
    """If not, it only asks questions, and the others do not count it as a peer."""


class Left(Struct, array_like=True, tag=1):
    peer: str


class Post(Struct, array_like=True, tag=2):
    peer: str | None
    """To the hub, the recipient or None for all. From the hub, the sender."""
    packet: bytes


class Settle(Struct, array_like=True, tag=3):
    batch: Batch


class Settled(Struct, array_like=True, tag=4):
    outcome: Outcome


class Kept(Struct, array_like=True, tag=5):
    """To the hub, a write. From the hub, all that was written before the process joined."""

    table: str
    rows: Rows


Frame = Joined | Left | Post | Settle | Settled | Kept
_decode = Decoder(Frame).decode


class _Framed(asyncio.Protocol):
    def __init__(self) -> None:
        self._unread = bytearray()
        self.transport: asyncio.Transport | None = None

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self.transport = cast(asyncio.Transport, transport)

    def data_received(self, data: bytes) -> None:
        unread, start = self._unread, 0
        unread += data
        while (end := start + 4 + int.from_bytes(unread[start : start + 4])) <= len(unread):
            self.take(_decode(unread[start + 4 : end]))
            start = end
        del unread[:start]

    def write(self, frame: Frame) -> None:
        if self.transport and not self.transport.is_closing():
            body = encode(frame)
            self.transport.write(len(body).to_bytes(4) + body)
            if self.transport.get_write_buffer_size() > MAX_UNSENT_BYTES:
                self.transport.abort()

    def take(self, frame: Frame) -> None:
        raise NotImplementedError


class _Spoke(_Framed):
    def __init__(self, spokes: dict[str, "_Spoke"], ledger: Ledger, tables: dict[str, Rows]) -> None:
        super().__init__()
        self._spokes = spokes
        self._ledger = ledger
        self._tables = tables
        self.who = Joined("", False)

    def take(self, frame: Frame) -> None:
        if isinstance(frame, Post):
            post = Post(self.who.peer, frame.packet)
            for name, other in self._spokes.items():
                if name == frame.peer or (frame.peer is None and other is not self and other.who.listens):
                    other.write(post)
        elif isinstance(frame, Settle):
            self.write(Settled(self._ledger.settle(frame.batch, time.monotonic())))
        elif isinstance(frame, Kept):
            rows = self._tables[frame.table] = remembered(self._tables.get(frame.table, {}), time.time())
            for key, row in frame.rows.items():
                rows[key] = max(row, rows.get(key, row))
        elif isinstance(frame, Joined):
            for table, rows in self._tables.items():
                self.write(Kept(table, rows))
            for other in self._spokes.values():
                other.write(frame)
                self.write(other.who)
            self.who, self._spokes[frame.peer] = frame, self

    def connection_lost(self, error: Exception | None) -> None:
        if self._spokes.pop(self.who.peer, None):
            self._ledger.accounts.pop(self.who.peer, None)
            for other in self._spokes.values():
                other.write(Left(self.who.peer))


@contextlib.asynccontextmanager
async def hub_at(door: Door) -> AsyncIterator[None]:
    """Whoever comes through the door is trusted."""
    spokes: dict[str, _Spoke] = {}
    try:
        async with admitting(door, partial(_Spoke, spokes, Ledger(), {})):
            yield
    finally:
        for spoke in spokes.values():
            if spoke.transport:
                spoke.transport.abort()


class HubLink(_Framed):
    """A process's end: a carrier for its bus, an owner of its limits, and a keeper of its tables."""

    near = True

    def __init__(self, bus: Bus) -> None:
        super().__init__()
        self.on_loss: Callable[[], None] = lambda: None
        self.on_death: Callable[[str], None] = lambda _: None
        """Called with another process that has ended."""
        self._bus = bus
        self._unsettled: deque[asyncio.Future[Outcome]] = deque()
        self._tables: dict[str, Table[Any]] = {}

    def keep(self, tables: Iterable[Table[Any]]) -> None:
        """Before `open`, which then fills them with what earlier processes wrote."""
        for table in tables:
            self._tables[table.name] = table
            table.on_write = partial(self._written, table.name)

    async def open(self, door: Door, listens: bool = True) -> None:
        """When it returns, the bus knows the other processes."""
        async with entering(door, self):
            self.write(Joined(self._bus.name, listens))
            await self.settle(Batch(self._bus.name))

    def close(self) -> None:
        self.on_loss = lambda: None
        if self.transport:
            self.transport.close()

    def send(self, packet: bytes, to: str | None) -> None:
        self.write(Post(to, packet))

    async def settle(self, batch: Batch) -> Outcome | None:
        if self.transport is None or (self._unsettled and self._unsettled[0].cancelled()):
            return None  # It has yet to answer one that was given up on.
        answer: asyncio.Future[Outcome] = asyncio.get_running_loop().create_future()
        self._unsettled.append(answer)
        self.write(Settle(batch))
        try:
            async with asyncio.timeout(SETTLE_SECS):
                return await answer
        except TimeoutError:
            return None

    def take(self, frame: Frame) -> None:
        if isinstance(frame, Post):
            self._bus.received(frame.peer or "", frame.packet, self)
        elif isinstance(frame, Settled):
            if not (answer := self._unsettled.popleft()).done():
                answer.set_result(frame.outcome)
        elif isinstance(frame, Kept) and frame.table in self._tables:
            self._tables[frame.table].merge(frame.rows)
        elif isinstance(frame, Left):
            self._bus.left(frame.peer)
            self.on_death(frame.peer)
        elif isinstance(frame, Joined) and frame.listens:
            self._bus.joined(frame.peer, self)

    def connection_lost(self, error: Exception | None) -> None:
        self.transport = None
        for peer in self._bus.processes:
            self._bus.left(peer)
        self.on_loss()

    def _written(self, table: str, key: str, row: Row) -> None:
        self.write(Kept(table, {key: row}))
