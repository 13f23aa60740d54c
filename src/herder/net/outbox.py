"""Joins the small writes of one turn of the loop, since each write is a system call and wakes the peer."""

import asyncio

ENOUGH_BYTES = 16_384


class Outbox:
    """Whoever writes to the transport directly, or closes it, calls `flush` first."""

    __slots__ = ("_loop", "_transport", "_waiting")

    def __init__(self, transport: asyncio.Transport) -> None:
        self._transport = transport
        self._loop = asyncio.get_running_loop()
        self._waiting = bytearray()

    def post(self, data: bytes) -> None:
        if not self._waiting:
            self._loop.call_soon(self.flush)
        self._waiting += data
        if len(self._waiting) >= ENOUGH_BYTES:
            self.flush()

    def flush(self) -> None:
        data, self._waiting = self._waiting, bytearray()
        if data and not self._transport.is_closing():
            self._transport.write(data)
