"""Writes a reply straight to the client's socket, with no `await` between a token and its bytes."""

import asyncio
import contextlib
import math
import struct
import time
from collections.abc import Callable
from email.utils import formatdate
from functools import lru_cache
from http import HTTPStatus

from aiohttp import HttpVersion11, WSCloseCode, WSMsgType, web

from herder.core.call import Call
from herder.core.errors import HerderError
from herder.net.endpoint import header_value

STATUS_LINES = {
    status.value: f"HTTP/1.1 {status.value} {status.phrase}\r\n".encode() for status in HTTPStatus
}
STREAM_HEADERS = b"content-type: text/event-stream\r\ncache-control: no-cache\r\nx-accel-buffering: no\r\n"
CLOSE_SECS = 0.5
MAX_CLOSE_REASON_BYTES = 123


@lru_cache(maxsize=1)
def _date_line(second: int) -> bytes:
    return f"date: {formatdate(second, usegmt=True)}\r\n".encode()


def _frame_head(kind: WSMsgType, size: int) -> bytes:
    """Of a whole message from a server (RFC 6455, 5.2). aiohttp can send one only with an `await`."""
    if size < 126:
        return struct.pack("!BB", 0x80 | kind, size)
    layout, mark = ("!BBH", 126) if size < 2**16 else ("!BBQ", 127)
    return struct.pack(layout, 0x80 | kind, mark, size)


class Written(web.StreamResponse):
    """Tells aiohttp that the reply is already on its way."""

    def __init__(self, keep_alive: bool) -> None:
        super().__init__()
        self._keep_alive = keep_alive

    async def prepare(self, request: web.BaseRequest) -> None:
        pass

    async def write_eof(self, data: bytes = b"") -> None:
        pass


class Reply:
    """A client that reads too slowly pauses the call's upstream streams, and one that stops is dropped."""

    def __init__(self, http: web.Request, call: Call, stall_timeout: float) -> None:
        if http.transport is None:
            raise ConnectionResetError
        self._http = http
        self._call = call
        self._stall_timeout = stall_timeout
        self._transport = http.transport
        self._protocol = http.protocol
        self._chunked = http.version >= HttpVersion11
        self._headers = b""
        self._gathered: list[bytes] | None = None
        self._silent = True
        self._heartbeat: asyncio.TimerHandle | None = None
        self._relief: asyncio.Task[None] | None = None
        self._socket: web.WebSocketResponse[bool] | None = None
        self._farewell: tuple[int, str] = WSCloseCode.INTERNAL_ERROR, ""
        self.keep_alive = http.keep_alive and self._chunked
        self.streaming = False
        self.status = 0
        """0 until the head is written."""

    def add_header(self, name: str, value: str) -> None:
        self._headers += b"%b: %b\r\n" % (name.encode(), header_value(value))

    def write(self, events: bytes) -> None:
        if not self.streaming:
            self.streaming = True
            self.gather()
            self._put(self._head(200, STREAM_HEADERS + b"transfer-encoding: chunked\r\n" * self._chunked))
        self._silent = False
        if events:
            self._put(b"%x\r\n%b\r\n" % (len(events), events) if self._chunked else events)

    def gather(self) -> None:
        """Sends what is written in this turn of the event loop with one system call."""
        if self._gathered is None:
            self._gathered = []
            asyncio.get_running_loop().call_soon(self._flush)

    def send(self, body: bytes, status: int = 200, content_type: str = "application/json") -> None:
        headers = b"content-type: %b\r\ncontent-length: %d\r\n" % (header_value(content_type), len(body))
        self._gathered = [self._head(status, headers), b"" if self._http.method == "HEAD" else body]
        self._flush()

    def send_error(self, error: HerderError, body: bytes) -> None:
        self.add_header("x-smg-error-code", error.code)
        if self._call.ran_tools:
            self.add_header("x-should-retry", "false")  # OpenAI's and Anthropic's SDKs obey it.
        if error.retry_after is not None:
            self.add_header("retry-after", str(math.ceil(error.retry_after)))
        self.send(body, error.status)

    def upgraded(self, socket: "web.WebSocketResponse[bool]") -> None:
        self._socket, self.status = socket, 101

    def send_message(self, message: bytes, binary: bool = False) -> None:
        if self._socket is not None and not self._socket.closed:
            self._silent = False
            self._put(_frame_head(WSMsgType.BINARY if binary else WSMsgType.TEXT, len(message)) + message)

    def close_with(self, code: int, reason: str = "") -> None:
        """Says how `finish` is to close the WebSocket. Without this, it reports a failure."""
        self._farewell = code, reason

    async def flushed(self) -> None:
        """Returns once the client keeps up with what was written, or has been dropped."""
        if self._relief:
            await asyncio.wait([self._relief])

    def keep_open(self, interval: float, heartbeat: Callable[[], None]) -> None:
        """Calls `heartbeat` so that no silence is longer than `interval`. A write only clears a flag."""
        if interval:
            loop = asyncio.get_running_loop()
            self._heartbeat = loop.call_later(interval / 2, self._check_silence, interval, heartbeat, False)

    def _check_silence(self, interval: float, heartbeat: Callable[[], None], due: bool) -> None:
        if due and self._silent and not self._call.flow.paused:
            heartbeat()
        self._silent = True
        loop = asyncio.get_running_loop()
        self._heartbeat = loop.call_later(interval / 2, self._check_silence, interval, heartbeat, True)

    async def finish(self) -> web.StreamResponse:
        self._stop_heartbeat()
        if self._socket is not None:
            return await self._close_socket(self._socket)
        if self.streaming and self._chunked:
            self._put(b"0\r\n\r\n")
        self._flush()
        if self._relief:
            await self._relief
        return Written(self.keep_alive)

    def close(self) -> None:
        self._stop_heartbeat()
        self._gathered = None
        if self._relief:
            self._relief.cancel()
            self._transport.abort()

    async def _close_socket(self, socket: "web.WebSocketResponse[bool]") -> web.StreamResponse:
        await self.flushed()
        code, reason = self._farewell
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(CLOSE_SECS):
                await socket.close(code=code, message=reason.encode()[:MAX_CLOSE_REASON_BYTES])
        return socket

    def _stop_heartbeat(self) -> None:
        if self._heartbeat:
            self._heartbeat.cancel()
            self._heartbeat = None

    def _head(self, status: int, headers: bytes) -> bytes:
        self.status = status
        if self._call.worker_id:
            self.add_header("x-smg-routed-worker-id", self._call.worker_id)
        return b"%b%b%b%bx-request-id: %b\r\n%b\r\n" % (
            STATUS_LINES.get(status) or b"HTTP/1.1 %d Unknown\r\n" % status,
            _date_line(int(time.time())),
            headers,
            self._headers,
            self._call.id.encode(),
            b"" if self.keep_alive else b"connection: close\r\n",
        )

    def _put(self, data: bytes) -> None:
        if self._gathered is not None:
            self._gathered.append(data)
        elif not self._transport.is_closing():
            self._transport.write(data)
            if self._protocol.writing_paused:
                self._hold_back()

    def _flush(self) -> None:
        gathered, self._gathered = self._gathered, None
        if gathered and not self._transport.is_closing():
            self._transport.writelines(gathered)
            if self._protocol.writing_paused:
                self._hold_back()

    def _hold_back(self) -> None:
        if self._relief is None:
            self._call.flow.pause()
            self._relief = asyncio.create_task(self._wait_for_client())

    async def _wait_for_client(self) -> None:
        while self._protocol.writing_paused and self._protocol.connected:
            unsent = self._transport.get_write_buffer_size()
            with contextlib.suppress(TimeoutError, ConnectionError):
                async with asyncio.timeout(self._stall_timeout):
                    await self._http.writer.drain()
                continue
            if self._transport.get_write_buffer_size() >= unsent:
                self._transport.abort()
                break
        self._relief = None
        self._call.flow.resume()
