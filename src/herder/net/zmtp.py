"""The binding side of ZeroMQ's wire protocol (ZMTP 3.1, RFC 37), with the NULL mechanism.

libzmq passes every message through a thread of its own, and those wake-ups cost a sixth of a short request.
"""

import asyncio
import logging
import struct
from collections.abc import Callable, Sequence

from herder.net.endpoint import CONNECT_TIMEOUT, as_transport
from herder.net.outbox import ENOUGH_BYTES, Outbox

log = logging.getLogger(__name__)

MECHANISM = b"NULL".ljust(20, b"\0")
GREETING = (b"\xff" + bytes(8) + b"\x7f\x03\x01" + MECHANISM).ljust(64, b"\0")
MORE, LONG, COMMAND = 1, 2, 4
LONG_HEAD = struct.Struct(">BQ")
READY, PING, PONG = b"\x05READY", b"\x04PING", b"\x04PONG"
NO_TIME_TO_LIVE = bytes(2)
FRAME_OVERHEAD = 64
"""Counted for each frame, so that empty ones cannot pile up."""
PARTNERS = {b"ROUTER": b"DEALER", b"PULL": b"PUSH"}
HEARTBEAT_SECS = 1.0


class _ProtocolError(Exception):
    pass


def frame_head(flags: int, size: int) -> bytes:
    return bytes((flags, size)) if size < 256 else LONG_HEAD.pack(flags | LONG, size)


def command(body: bytes) -> bytes:
    return frame_head(COMMAND, len(body)) + body


def ready(properties: dict[bytes, bytes]) -> bytes:
    fields = (
        bytes([len(name)]) + name + len(value).to_bytes(4) + value for name, value in properties.items()
    )
    return command(READY + b"".join(fields))


def _properties(data: bytes) -> dict[bytes, bytes]:
    found, at = {}, 0
    while at < len(data):
        name_end = at + 1 + data[at]
        end = name_end + 4 + int.from_bytes(data[name_end : name_end + 4])
        if end > len(data):
            raise _ProtocolError("its READY command is cut short")
        found[data[at + 1 : name_end].lower()] = data[name_end + 4 : end]
        at = end
    return found


class Socket:
    """A ROUTER or a PULL socket. `receive` gets the sender's identity and the frames of each message.

    `changed` gets the identity of a partner that has come or gone. One that has answered no ping for
    `silence` seconds is dropped; a live one answers from libzmq's own thread, however busy it is.
    """

    def __init__(
        self,
        kind: bytes,
        receive: Callable[[bytes, list[bytes]], None],
        max_message_bytes: int,
        changed: Callable[[bytes], None] = lambda identity: None,
        silence: float | None = None,
    ) -> None:
        self.kind = kind
        self.receive = receive
        self.max_message_bytes = max_message_bytes
        self.changed = changed
        self.silence = silence
        self.connections: set[Connection] = set()
        self.partners: dict[bytes, Connection] = {}
        """By identity, for those that have one."""
        self._server: asyncio.Server | None = None

    async def bind_port(self, host: str, port: int) -> None:
        self._server = await asyncio.get_running_loop().create_server(lambda: Connection(self), host, port)

    async def bind_file(self, path: str) -> None:
        self._server = await asyncio.get_running_loop().create_unix_server(lambda: Connection(self), path)

    def close(self) -> None:
        self.partners.clear()
        if self._server:
            self._server.close()
        for connection in list(self.connections):
            connection.close()


class Connection(asyncio.Protocol):
    def __init__(self, socket: Socket) -> None:
        self._socket = socket
        self._identity = b""
        self._greeted = self._ready = False
        self._partial = bytearray()
        self._needed = len(GREETING)
        self._frames: list[bytes] = []
        self._message_bytes = 0
        self._silent_beats = 0

    @property
    def unsent_bytes(self) -> int:
        return self._transport.get_write_buffer_size()

    def send(self, frames: Sequence[bytes | memoryview]) -> None:
        """Large frames are not copied."""
        pieces: list[bytes | memoryview] = []
        for frame in frames[:-1]:
            pieces += frame_head(MORE, len(frame)), frame
        pieces += frame_head(0, len(frames[-1])), frames[-1]
        if sum(map(len, frames)) < ENOUGH_BYTES:
            self._outbox.post(b"".join(pieces))
        elif not self._transport.is_closing():
            self._outbox.flush()
            self._transport.writelines(pieces)

    def close(self) -> None:
        """What the kernel takes at once is still delivered. A stopped partner is not waited for."""
        self._outbox.flush()
        self._transport.abort()

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = as_transport(transport)
        self._outbox = Outbox(self._transport)
        self._socket.connections.add(self)
        self._timer = asyncio.get_running_loop().call_later(CONNECT_TIMEOUT, self.close)
        self._transport.write(GREETING)

    def connection_lost(self, exc: Exception | None) -> None:
        self._timer.cancel()
        socket = self._socket
        socket.connections.discard(self)
        if socket.partners.get(self._identity) is self:
            del socket.partners[self._identity]
            socket.changed(self._identity)

    def data_received(self, data: bytes) -> None:
        self._silent_beats = 0
        if self._partial or len(data) < self._needed:
            self._partial += data
            if len(self._partial) < self._needed:
                return
            data = bytes(self._partial)
            self._partial.clear()
        try:
            self._read_frames(data if self._greeted else self._after_greeting(data))
        except _ProtocolError as error:
            log.warning("A ZMQ connection was closed: %s", error)
            self.close()

    def _after_greeting(self, data: bytes) -> bytes:
        if data[0] != 0xFF or not data[9] & 1 or data[10] < 3 or data[12:32] != MECHANISM:
            raise _ProtocolError("it does not speak ZMTP 3 with the NULL mechanism")
        self._greeted = True
        self._outbox.post(ready({b"Socket-Type": self._socket.kind}))
        return data[len(GREETING) :]

    def _read_frames(self, data: bytes) -> None:
        offset, size, needed = 0, len(data), 2
        while offset + 2 <= size:
            flags = data[offset]
            if not flags & LONG:
                start, length = offset + 2, data[offset + 1]
            elif (start := offset + LONG_HEAD.size) <= size:
                length = LONG_HEAD.unpack_from(data, offset)[1]
            else:
                break
            if self._message_bytes + length > self._socket.max_message_bytes:
                raise _ProtocolError(f"a message is over {self._socket.max_message_bytes} bytes")
            if (end := start + length) > size:
                needed = end - offset
                break
            offset = end
            if flags & ~LONG or self._frames or not self._ready:
                self._on_other_frame(flags & ~LONG, data[start:end])
            else:
                self._deliver([data[start:end]])
        self._needed = needed
        if offset < size:
            self._partial += memoryview(data)[offset:]

    def _on_other_frame(self, flags: int, body: bytes) -> None:
        if flags == COMMAND:
            self._on_command(body)
        elif flags & ~MORE or not self._ready:
            raise _ProtocolError("a frame is malformed or comes before READY")
        elif flags:
            self._frames.append(body)
            self._message_bytes += len(body) + FRAME_OVERHEAD
        else:
            frames, self._frames, self._message_bytes = [*self._frames, body], [], 0
            self._deliver(frames)

    def _deliver(self, frames: list[bytes]) -> None:
        try:
            self._socket.receive(self._identity, frames)
        except Exception:
            log.exception("A ZMQ message could not be handled")

    def _on_command(self, body: bytes) -> None:
        if not self._ready:
            if not body.startswith(READY):
                raise _ProtocolError("it did not start with READY")
            self._join(_properties(body[len(READY) :]))
        elif body.startswith(PING) and not self.unsent_bytes:
            self._outbox.post(command(PONG + body[len(PING) + len(NO_TIME_TO_LIVE) :][:16]))

    def _join(self, properties: dict[bytes, bytes]) -> None:
        socket = self._socket
        if properties.get(b"socket-type") != (wanted := PARTNERS[socket.kind]):
            raise _ProtocolError(f"it is no {wanted.decode()} socket")
        self._ready, self._identity = True, properties.get(b"identity", b"")
        self._timer.cancel()
        self._beat()
        if self._identity:
            earlier, socket.partners[self._identity] = socket.partners.get(self._identity), self
            if earlier:
                earlier.close()
            socket.changed(self._identity)

    def _beat(self) -> None:
        """Beats are counted, not seconds, so that a pause of the gateway is not held against its partner."""
        if (silence := self._socket.silence) is None:
            return
        if self._silent_beats * HEARTBEAT_SECS >= silence:
            self.close()
        else:
            self._silent_beats += 1
            self._outbox.post(command(PING + NO_TIME_TO_LIVE))
            self._timer = asyncio.get_running_loop().call_later(HEARTBEAT_SECS, self._beat)
