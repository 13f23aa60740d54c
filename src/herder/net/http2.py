"""The client side of HTTP/2 (RFC 9113), as far as gRPC needs it.

A general state machine costs more for each frame than all the rest of a token's way through the
gateway, so the framing is done here.
"""

import asyncio
import enum
import struct
from collections import deque
from collections.abc import Sequence
from typing import Protocol

from herder.net.endpoint import NetworkError, as_transport
from herder.net.hpack import EMPTY_TABLE, MAX_HEADER_BYTES, Blocks, MalformedBlock
from herder.net.outbox import Outbox

PREFACE = b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n"
FRAME_HEAD = struct.Struct(">IBI")
"""The length and type in one word, the flags, and the stream."""
WORD = struct.Struct(">I")
SETTING = struct.Struct(">HI")

DATA, HEADERS, _, RST_STREAM, SETTINGS, PUSH_PROMISE, PING, GOAWAY, WINDOW_UPDATE, CONTINUATION = range(10)
END_STREAM = ACK = 0x1
END_HEADERS = 0x4
PADDED = 0x8
PRIORITY = 0x20
CANCEL = 0x8

LARGEST = 2**31 - 1
"""Of stream ids and of windows."""
DEFAULT_WINDOW = 65_535
CONNECTION_WINDOW = 2**30
FRAME_SIZE = 16_384
LONGEST_WORD = FRAME_SIZE << 8 | 0xFF
BURST = 256 * 2**10
"""What one body may write before the loop, and other streams, get a turn."""

Body = bytes | deque[bytes | memoryview]
"""Pieces are not copied, and leave the deque as they are sent."""


class Setting(enum.IntEnum):
    ENABLE_PUSH = 2
    MAX_CONCURRENT_STREAMS = 3
    INITIAL_WINDOW_SIZE = 4
    MAX_FRAME_SIZE = 5


class StreamReset(NetworkError):
    """The server refused or gave up one stream. Others may go on."""


class _ProtocolError(Exception):
    pass


class Receiver(Protocol):
    """Its methods must not raise. Nothing follows `ended`, or a call to `Stream.cancel`."""

    def headers(self, fields: dict[bytes, bytes]) -> None: ...

    def data(self, data: bytes) -> None: ...

    def ended(self, error: NetworkError | None) -> None: ...


def frame(kind: int, flags: int, stream_id: int, payload: bytes | memoryview = b"") -> bytes:
    return FRAME_HEAD.pack(len(payload) << 8 | kind, flags, stream_id) + payload


class Stream:
    __slots__ = (
        "_connection",
        "id",
        "paused",
        "receiver",
        "send_window",
        "unacknowledged",
        "unsent",
        "unsent_bytes",
        "window",
    )

    unsent: deque[bytes | memoryview]
    send_window: int

    def __init__(self, connection: "Http2Connection", id: int, receiver: Receiver, window: int) -> None:
        self._connection = connection
        self.id = id
        self.receiver = receiver
        self.window = window
        self.unacknowledged = self.unsent_bytes = 0
        self.paused = False

    def pause(self) -> None:
        """The server can still send what is left of the window."""
        self.paused = True

    def resume(self) -> None:
        self.paused = False
        self._connection.replenish(self)

    def cancel(self) -> None:
        self._connection.cancel(self)


class Http2Connection(asyncio.Protocol):
    def __init__(self) -> None:
        self._blocks = Blocks()
        self._streams: dict[int, Stream] = {}
        self._blocked: dict[int, Stream] = {}
        self._next_id = 1
        self._partial = b""
        self._header_block = bytearray()
        self._header_start: tuple[int, int] | None = None
        self._unacknowledged = 0
        self._send_window = self._initial_send_window = DEFAULT_WINDOW
        self._max_streams = LARGEST
        self._max_frame = FRAME_SIZE
        self._congested = False
        self._next_turn: asyncio.Handle | None = None
        self.accepting = True
        """False once it will never take another stream."""
        self.greeted = asyncio.Event()
        """Set when the server's settings have come, or the connection has failed."""
        self.failure: NetworkError | None = None

    @property
    def has_room(self) -> bool:
        return self.accepting and len(self._streams) < self._max_streams and not self._transport.is_closing()

    def open(self, block: bytes, body: Body, receiver: Receiver, window: int) -> Stream:
        """Sends a whole request, if it `has_room`. `block` is its fields, each a `literal`."""
        id = self._next_id
        stream = self._streams[id] = Stream(self, id, receiver, window)
        self._next_id = id + 2
        self.accepting = id + 2 < LARGEST
        if id == 1:
            block = EMPTY_TABLE + block
        if len(block) <= FRAME_SIZE:
            opening = FRAME_HEAD.pack(len(block) << 8 | HEADERS, END_HEADERS, id) + block
        else:
            opening = _continued(id, block)
        if window > DEFAULT_WINDOW:
            opening += frame(WINDOW_UPDATE, 0, id, WORD.pack(window - DEFAULT_WINDOW))
        unsent: deque[bytes | memoryview] = deque([body]) if isinstance(body, bytes) else body
        size = sum(map(len, unsent))
        if size <= FRAME_SIZE and size <= self._send_window and size <= self._initial_send_window:
            self._send_window -= size
            self._outbox.post(b"".join([opening, FRAME_HEAD.pack(size << 8, END_STREAM, id), *unsent]))
            unsent.clear()
        else:
            stream.send_window, stream.unsent, stream.unsent_bytes = self._initial_send_window, unsent, size
            self._send_body(stream, [opening])
        return stream

    def replenish(self, stream: Stream) -> None:
        if stream.unacknowledged and not stream.paused and stream.id in self._streams:
            self._send(WINDOW_UPDATE, 0, stream.id, WORD.pack(stream.unacknowledged))
            stream.unacknowledged = 0

    def cancel(self, stream: Stream) -> None:
        if stream.id in self._streams:
            self._send(RST_STREAM, 0, stream.id, WORD.pack(CANCEL))
            self._forget(stream)

    def abort(self, reason: str) -> None:
        self.accepting = False
        self.failure = self.failure or NetworkError(reason)
        self.greeted.set()
        streams, self._streams = self._streams, {}
        self._blocked.clear()
        self._outbox.flush()
        self._transport.abort()
        for stream in streams.values():
            stream.receiver.ended(NetworkError(reason))

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = as_transport(transport)
        self._outbox = Outbox(self._transport)
        self._transport.write(PREFACE)
        self._send(SETTINGS, 0, 0, SETTING.pack(Setting.ENABLE_PUSH, 0))
        self._send(WINDOW_UPDATE, 0, 0, WORD.pack(CONNECTION_WINDOW - DEFAULT_WINDOW))

    def connection_lost(self, exc: Exception | None) -> None:
        self.abort("the connection was lost")

    def pause_writing(self) -> None:
        self._congested = True

    def resume_writing(self) -> None:
        self._congested = False
        self._unblock_soon()

    def data_received(self, data: bytes) -> None:
        try:
            self._read_frames(self._partial + data if self._partial else data)
        except (_ProtocolError, struct.error, MalformedBlock) as error:
            self.abort(f"it does not follow HTTP/2 ({error})")

    def _read_frames(self, data: bytes) -> None:
        offset, size = 0, len(data)
        while (start := offset + 9) <= size:
            word, flags, stream_id = FRAME_HEAD.unpack_from(data, offset)
            end = start + (word >> 8)
            if word > LONGEST_WORD:
                raise _ProtocolError("a frame is too long")
            if end > size:
                break
            offset = end
            if word & 0xFF or self._header_start:
                self._on_control(word & 0xFF, flags, stream_id & LARGEST, data[start:end])
                continue
            self._unacknowledged += (length := end - start)
            if stream := self._streams.get(stream_id & LARGEST):
                stream.unacknowledged += length
                if flags or stream.unacknowledged > stream.window // 2:
                    self._on_rare_data(stream, flags, data[start:end])
                else:
                    stream.receiver.data(data[start:end])
        self._partial = data[offset:]
        if self._unacknowledged > CONNECTION_WINDOW // 2:
            self._send(WINDOW_UPDATE, 0, 0, WORD.pack(self._unacknowledged))
            self._unacknowledged = 0

    def _on_rare_data(self, stream: Stream, flags: int, payload: bytes) -> None:
        if stream.unacknowledged > stream.window // 2:
            if stream.unacknowledged > stream.window:
                raise _ProtocolError("a stream overran its window")
            self.replenish(stream)
        stream.receiver.data(_unpadded(payload) if flags & PADDED else payload)
        if flags & END_STREAM:
            self._end(stream.id)

    def _on_control(self, kind: int, flags: int, stream_id: int, payload: bytes) -> None:
        if self._header_start and kind != CONTINUATION:
            raise _ProtocolError("a header block is interrupted")
        if kind == HEADERS and flags & (END_HEADERS | PADDED | PRIORITY) == END_HEADERS:
            self._on_header_block(stream_id, flags, payload)
        elif kind in (HEADERS, CONTINUATION):
            self._on_headers(kind, flags, stream_id, payload)
        elif kind == WINDOW_UPDATE:
            self._on_window_update(stream_id, WORD.unpack(payload)[0] & LARGEST)
        elif kind == RST_STREAM:
            self._reset(stream_id, f"it reset the stream with HTTP/2 error {WORD.unpack(payload)[0]}")
        elif kind == PING and not flags & ACK:
            self._send(PING, ACK, 0, payload)
        elif kind == SETTINGS and not flags & ACK:
            self._on_settings(payload)
        elif kind == GOAWAY:
            self._on_goaway(WORD.unpack_from(payload)[0] & LARGEST)
        elif kind == PUSH_PROMISE:
            raise _ProtocolError("it pushed a stream")

    def _on_headers(self, kind: int, flags: int, stream_id: int, payload: bytes) -> None:
        if kind == HEADERS:
            self._header_start = stream_id, flags
            payload = (_unpadded(payload) if flags & PADDED else payload)[5 if flags & PRIORITY else 0 :]
        if self._header_start is None or self._header_start[0] != stream_id:
            raise _ProtocolError("a header block continues nothing")
        self._header_block += payload
        if len(self._header_block) > MAX_HEADER_BYTES:
            raise _ProtocolError("a header block is too long")
        if flags & END_HEADERS:
            (_, first_flags), block = self._header_start, bytes(self._header_block)
            self._header_start = None
            self._header_block.clear()
            self._on_header_block(stream_id, first_flags, block)

    def _on_header_block(self, stream_id: int, flags: int, block: bytes) -> None:
        """That of a cancelled stream is decoded too, since it changes the compression table."""
        fields = self._blocks[block]
        if stream := self._streams.get(stream_id):
            stream.receiver.headers(fields)
            if flags & END_STREAM:
                self._end(stream_id)

    def _on_settings(self, payload: bytes) -> None:
        for setting, value in SETTING.iter_unpack(payload):
            if setting == Setting.MAX_CONCURRENT_STREAMS:
                self._max_streams = value
            elif setting == Setting.MAX_FRAME_SIZE:
                self._max_frame = max(value, FRAME_SIZE)
            elif setting == Setting.INITIAL_WINDOW_SIZE:
                for stream in self._blocked.values():
                    stream.send_window += value - self._initial_send_window
                self._initial_send_window = value
        self._send(SETTINGS, ACK, 0)
        self._unblock_soon()
        self.greeted.set()

    def _on_window_update(self, stream_id: int, increment: int) -> None:
        if stream_id == 0:
            self._send_window += increment
            self._unblock_soon()
        elif stream := self._blocked.get(stream_id):
            stream.send_window += increment
            self._unblock_soon()

    def _on_goaway(self, last_id: int) -> None:
        self.accepting = False
        for stream_id in [each for each in self._streams if each > last_id]:
            self._reset(stream_id, "it is shutting down")
        if not self._streams:
            self._close()

    def _unblock_soon(self) -> None:
        if self._blocked and not self._next_turn:
            self._next_turn = asyncio.get_running_loop().call_soon(self._unblock)

    def _unblock(self) -> None:
        """The shortest goes first, so that no ordinary request waits behind a tensor."""
        self._next_turn = None
        for stream in sorted(self._blocked.values(), key=lambda each: each.unsent_bytes):
            self._send_body(stream)

    def _send_body(self, stream: Stream, opening: Sequence[bytes] = ()) -> None:
        """The frames of `opening` go first, in the same system call."""
        self._outbox.flush()
        allowed = min(stream.unsent_bytes, BURST, self._send_window, stream.send_window)
        waits = self._congested and stream.unsent_bytes > FRAME_SIZE
        if allowed <= 0 or waits or self._transport.is_closing():
            self._blocked[stream.id] = stream
            if opening and not self._transport.is_closing():
                self._transport.writelines(opening)
            return
        self._send_window -= allowed
        stream.send_window -= allowed
        pieces: list[bytes | memoryview] = [*opening]
        while size := min(allowed, self._max_frame):
            allowed -= size
            stream.unsent_bytes -= size
            pieces.append(
                FRAME_HEAD.pack(size << 8 | DATA, 0 if stream.unsent_bytes else END_STREAM, stream.id)
            )
            _move(stream.unsent, pieces, size)
        self._transport.writelines(pieces)
        if stream.unsent_bytes:
            self._blocked[stream.id] = stream
            self._unblock_soon()
        else:
            self._blocked.pop(stream.id, None)

    def _end(self, stream_id: int) -> None:
        if stream := self._streams.get(stream_id):
            if not stream.unsent_bytes:
                self._forget(stream)
            else:
                self.cancel(stream)
            stream.receiver.ended(None)

    def _reset(self, stream_id: int, reason: str) -> None:
        if stream := self._streams.get(stream_id):
            self._forget(stream)
            stream.receiver.ended(StreamReset(reason))

    def _forget(self, stream: Stream) -> None:
        del self._streams[stream.id]
        self._blocked.pop(stream.id, None)
        if not self.accepting and not self._streams:
            self._close()

    def _close(self) -> None:
        self._outbox.flush()
        self._transport.close()

    def _send(self, kind: int, flags: int, stream_id: int, payload: bytes | memoryview = b"") -> None:
        self._outbox.post(frame(kind, flags, stream_id, payload))


def _continued(stream_id: int, block: bytes) -> bytes:
    frames = []
    for start in range(0, len(block), FRAME_SIZE):
        flags = END_HEADERS if start + FRAME_SIZE >= len(block) else 0
        frames.append(
            frame(CONTINUATION if start else HEADERS, flags, stream_id, block[start : start + FRAME_SIZE])
        )
    return b"".join(frames)


def _move(source: deque[bytes | memoryview], target: list[bytes | memoryview], size: int) -> None:
    while size:
        piece = source.popleft()
        if len(piece) > size:
            source.appendleft(memoryview(piece)[size:])
            piece = memoryview(piece)[:size]
        if piece:
            target.append(piece)
            size -= len(piece)


def _unpadded(payload: bytes) -> bytes:
    if not payload or payload[0] >= len(payload):
        raise _ProtocolError("a frame's padding is longer than the frame")
    return payload[1 : len(payload) - payload[0]]
