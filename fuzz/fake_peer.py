"""Stands in for a server: its connections get the bytes that a target gives them, with no socket."""

import asyncio

_LOOP = asyncio.new_event_loop()
run = _LOOP.run_until_complete


class FakeConnection:
    """The transport that a client's protocol sees."""

    def __init__(self, protocol):
        self._protocol = protocol
        self._closed = False
        protocol.connection_made(self)

    def deliver(self, pieces):
        for piece in pieces:
            if not self._closed:
                self._protocol.data_received(piece)

    def close(self):
        if not self._closed:
            self._closed = True
            _LOOP.call_soon(self._protocol.connection_lost, None)

    def is_closing(self):
        return self._closed

    def get_write_buffer_size(self):
        return 0

    def _ignore(self, *arguments):
        pass

    abort = close
    write = writelines = resume_reading = _ignore


class FakeEndpoint:
    authority = b"worker"
    tls = None

    def __init__(self, greeting=b""):
        self._greeting = greeting
        self.connections = []

    async def connect(self, factory):
        protocol = factory()
        self.connections.append(FakeConnection(protocol))
        if self._greeting:
            self.connections[-1].deliver([self._greeting])
        return protocol


async def settle(turns=2):
    for _ in range(turns):
        await asyncio.sleep(0)
