"""How a large request body shares its connection."""

import asyncio
from collections import deque

from herder.net import http2
from herder.net.http2 import Http2Connection, Setting, frame


class Wire:
    """A transport that keeps the DATA frames, for a server that allows `window` bytes."""

    def __init__(self, window):
        self.frames = []
        self.connection = Http2Connection()
        self.connection.connection_made(self)
        settings = http2.SETTING.pack(Setting.INITIAL_WINDOW_SIZE, http2.LARGEST)
        self.connection.data_received(frame(http2.SETTINGS, 0, 0, settings))
        self.grant(window - http2.DEFAULT_WINDOW)

    def grant(self, size):
        self.connection.data_received(frame(http2.WINDOW_UPDATE, 0, 0, http2.WORD.pack(size)))

    def open(self, body):
        return self.connection.open(b"", body, None, http2.DEFAULT_WINDOW).id

    def writelines(self, pieces):
        data = b"".join(pieces)
        while data:
            word, flags, stream_id = http2.FRAME_HEAD.unpack_from(data)
            assert word >> 8 <= http2.FRAME_SIZE
            if word & 0xFF == http2.DATA:
                self.frames.append((stream_id, flags, data[9 : 9 + (word >> 8)]))
            data = data[9 + (word >> 8) :]

    def write(self, data):
        if data != http2.PREFACE:
            self.writelines([data])

    def is_closing(self):
        return False

    def sent(self, stream_id):
        return b"".join(payload for each, _, payload in self.frames if each == stream_id)


async def settle():
    for _ in range(50):
        await asyncio.sleep(0)


async def test_a_large_body_takes_turns_and_waits_for_a_full_buffer():
    wire, pieces = Wire(2**30), [b"head", b"", memoryview(bytes(range(256)) * 4001), b"tail", b""]

    large = wire.open(deque(pieces))
    wire.connection.pause_writing()
    small = wire.open(b"small")
    await settle()

    assert (len(wire.sent(large)), wire.sent(small)) == (http2.BURST, b"small")
    wire.connection.resume_writing()
    await settle()
    assert wire.sent(large) == b"".join(pieces)
    *earlier, last = (flags for each, flags, _ in wire.frames if each == large)
    assert (set(earlier), last) == ({0}, http2.END_STREAM)


async def test_a_small_body_gets_the_window_first():
    wire = Wire(100_000)
    large, small = wire.open(bytes(10**6)), wire.open(b"small")

    wire.grant(1000)
    await settle()

    assert (len(wire.sent(large)), wire.sent(small)) == (100_995, b"small")
