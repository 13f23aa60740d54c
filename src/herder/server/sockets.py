"""The client's end of a WebSocket (RFC 6455). `websockets` does the framing."""

import asyncio
import base64
import contextlib
import hashlib
from collections import deque

from websockets.frames import EXTERNAL_CLOSE_CODES, CloseCode, Frame, Opcode
from websockets.protocol import Protocol, Side, State

from herder.core.errors import HerderError
from herder.server.visit import Visit

MAX_MESSAGE_BYTES = 64 * 2**20
MAX_UNREAD_BYTES = 256 * 2**10
FRAME_BYTES = 64
"""What an unread message counts for, beside its content."""
CLOSE_SECS = 0.5
MAX_CLOSE_REASON_BYTES = 123
ACCEPT_SUFFIX = b"258EAFA5-E914-47DA-95CA-C5AB0DC85B11"


class ClientSocket:
    """Until `accept`, an error still reaches the client as an HTTP reply. The visit's end closes it."""

    def __init__(self, visit: Visit, max_payload_size: int) -> None:
        self._visit = visit
        self._reply = visit.reply
        self._connection = visit.http.connection
        self.max_bytes = min(max_payload_size, MAX_MESSAGE_BYTES)
        offers = visit.http.headers.get("sec-websocket-protocol", "").split(",")
        self.protocols = [name for offer in offers if (name := offer.strip())]
        self.accepted = False
        self.flushed = self._reply.flushed
        self._frames = Protocol(Side.SERVER, max_size=self.max_bytes)
        self._messages: deque[tuple[bytes, bool]] = deque()
        self._unread_bytes = 0
        self._fragments, self._binary = bytearray(), False
        self._news = asyncio.Event()
        self._farewell: tuple[int, str] = CloseCode.INTERNAL_ERROR, ""
        if not _is_handshake(visit.http.headers):
            self._reply.add_header("upgrade", "websocket")
            self._reply.add_header("sec-websocket-version", "13")
            message = f"GET {visit.http.path} takes only a WebSocket handshake"
            raise HerderError(message, status=426, code="upgrade_required")

    def __del__(self) -> None:
        self._frames.parser.close()  # The generator is in a cycle, which would keep half a message.

    async def accept(self, protocol: str | None = None) -> None:
        reply, key = self._reply, self._visit.http.headers["sec-websocket-key"].encode()
        proof = hashlib.sha1(key + ACCEPT_SUFFIX, usedforsecurity=False).digest()
        reply.add_header("upgrade", "websocket")
        reply.add_header("sec-websocket-accept", base64.b64encode(proof).decode())
        if protocol:
            reply.add_header("sec-websocket-protocol", protocol)
        reply.switch_protocols()
        self.accepted, self._visit.farewell = True, self._close
        self._connection.hand_over(self._read)

    def send(self, message: bytes, binary: bool = False) -> None:
        if self.accepted and self._frames.state is State.OPEN:
            (self._frames.send_binary if binary else self._frames.send_text)(message)
            self._write()

    async def receive(self) -> tuple[bytes, bool] | None:
        """A message and whether it is binary, or None once the client has closed."""
        while not self._messages:
            if self._frames.eof_sent:
                return None
            self._unread_bytes = 0
            await self.flushed()
            self._connection.resume_reading()
            if not (self._messages or self._frames.eof_sent):
                self._news.clear()
                await self._news.wait()
        return self._messages.popleft()

    def close_with(self, code: int, reason: str = "") -> None:
        """Says how it is to be closed. Without this, it reports a failure."""
        self._farewell = code, reason

    def close_for_shutdown(self) -> None:
        self.close_with(CloseCode.GOING_AWAY, "The gateway is shutting down")

    def _read(self, data: bytes) -> None:
        self._frames.receive_data(data)
        self._frames.parser_exc = None  # Its traceback would be a cycle.
        for frame in self._frames.events_received():
            if isinstance(frame, Frame) and frame.opcode in (Opcode.TEXT, Opcode.BINARY, Opcode.CONT):
                self._assemble(frame)
        self._write()
        # Pongs are written too, so a client that does not read must not be read.
        if self._unread_bytes > MAX_UNREAD_BYTES or self._connection.writing_paused:
            self._connection.pause_reading()
        self._news.set()

    def _assemble(self, frame: Frame) -> None:
        if frame.opcode is not Opcode.CONT:
            self._binary = frame.opcode is Opcode.BINARY
        self._fragments += frame.data
        if frame.fin:
            self._messages.append((bytes(self._fragments), self._binary))
            self._unread_bytes += len(self._fragments) + FRAME_BYTES
            self._fragments.clear()

    def _write(self) -> None:
        if data := b"".join(self._frames.data_to_send()):
            self._reply.put(data)

    async def _close(self) -> None:
        await self.flushed()
        code, reason = self._farewell
        if self._frames.state is State.OPEN:
            sendable = code in EXTERNAL_CLOSE_CODES or 3000 <= code < 5000
            reason = reason.encode(errors="replace")[:MAX_CLOSE_REASON_BYTES].decode(errors="ignore")
            self._frames.send_close(code if sendable else CloseCode.INTERNAL_ERROR, reason)
            self._write()
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(CLOSE_SECS):
                while await self.receive():
                    pass
        # A client that has not answered may still be sending.
        self._visit.http.complete = self._frames.close_rcvd is not None


def _is_handshake(headers: dict[str, str]) -> bool:
    try:
        key = base64.b64decode(headers.get("sec-websocket-key", ""), validate=True)
    except ValueError:
        return False
    return (
        headers.get("upgrade", "").lower() == "websocket"
        and "upgrade" in map(str.strip, headers.get("connection", "").lower().split(","))
        and headers.get("sec-websocket-version") == "13"
        and len(key) == 16
    )
