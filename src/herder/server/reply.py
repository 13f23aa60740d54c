"""Writes a reply straight to the client's socket, with no `await` between a token and its bytes."""

import asyncio
import contextlib
import math
import time
from collections.abc import Callable
from email.utils import formatdate
from functools import lru_cache
from http import HTTPStatus

from herder.core.call import Call
from herder.core.errors import HerderError
from herder.net.endpoint import header_value
from herder.server.incoming import Incoming

PHRASES = {status.value: status.phrase for status in HTTPStatus}
EVENT_STREAM = "text/event-stream"
STREAM_HEADERS = b"cache-control: no-cache\r\nx-accel-buffering: no\r\n"


@lru_cache(maxsize=16)
def _opening(status: int, second: int, content_type: str) -> bytes:
    lines = (
        f"HTTP/1.1 {status} {PHRASES.get(status, 'Unknown')}\r\ndate: {formatdate(second, usegmt=True)}\r\n"
    )
    return lines.encode() + (b"content-type: %b\r\n" % header_value(content_type) if content_type else b"")


class Reply:
    """A client that reads too slowly pauses the call's upstream streams, and one that stops is dropped."""

    def __init__(self, http: Incoming, call: Call, stall_timeout: float) -> None:
        self._http = http
        self._call = call
        self._stall_timeout = stall_timeout
        self._connection = http.connection
        self._headers = b""
        self._gathered: list[bytes] | None = None
        self._heartbeat: asyncio.TimerHandle | None = None
        self._relief: asyncio.Task[None] | None = None
        self.streaming = self._chunked = self._silent = False
        self.status = 0
        """0 until the head is written."""

    def add_header(self, name: str, value: str) -> None:
        self._headers += b"%b: %b\r\n" % (name.encode(), header_value(value))

    def write(self, events: bytes) -> None:
        if not self.streaming:
            self.streaming, self._chunked = True, self._http.takes_chunks
            self.gather()
            framing = b"transfer-encoding: chunked\r\n" * self._chunked
            self.put(self._head(200, EVENT_STREAM, STREAM_HEADERS + framing))
        if events:
            self.put(b"%x\r\n%b\r\n" % (len(events), events) if self._chunked else events)

    def gather(self) -> None:
        """Sends what is written in this turn of the event loop with one system call."""
        if self._gathered is None:
            self._gathered = []
            asyncio.get_running_loop().call_soon(self._flush)

    def send(self, body: bytes, status: int = 200, content_type: str = "application/json") -> None:
        head = self._head(status, content_type, b"content-length: %d\r\n" % len(body))
        self._gathered = [head] if self._http.method == "HEAD" else [head, body]
        self._flush()

    def send_error(self, error: HerderError, body: bytes) -> None:
        self.add_header("x-smg-error-code", error.code)
        if self._call.ran_tools:
            self.add_header("x-should-retry", "false")  # OpenAI's and Anthropic's SDKs obey it.
        if error.retry_after is not None:
            self.add_header("retry-after", str(math.ceil(error.retry_after)))
        self.send(body, error.status)

    def switch_protocols(self) -> None:
        self.put(self._head(HTTPStatus.SWITCHING_PROTOCOLS.value, "", b"connection: upgrade\r\n"))

    def put(self, data: bytes) -> None:
        """Writes the bytes as they are."""
        self._silent = False
        connection = self._connection
        if self._gathered is not None:
            self._gathered.append(data)
        elif not connection.transport.is_closing():
            connection.transport.write(data)
            if connection.writing_paused:
                self._hold_back()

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

    def finish(self) -> "asyncio.Task[None] | None":
        """Gives what to wait for, if the client has yet to read much of it."""
        if self._heartbeat:
            self._heartbeat.cancel()
        if self._chunked:
            self.put(b"0\r\n\r\n")
        if self._gathered:
            self._flush()
        return self._relief

    def close(self) -> None:
        if self._heartbeat:
            self._heartbeat.cancel()
        self._gathered = None
        if self._relief:
            self._relief.cancel()
            self._connection.transport.abort()

    def _head(self, status: int, content_type: str, framing: bytes) -> bytes:
        http, call, self.status = self._http, self._call, status
        if not (http.complete and http.keep_alive) and status >= 200:
            http.keep_alive = False
            framing += b"connection: close\r\n"
        if call.worker_id:
            framing += b"x-smg-routed-worker-id: %b\r\n" % call.worker_id.encode()
        opening = _opening(status, int(time.time()), content_type)
        return b"%b%b%bx-request-id: %b\r\n\r\n" % (opening, framing, self._headers, call.id.encode())

    def _flush(self) -> None:
        gathered, self._gathered, connection = self._gathered, None, self._connection
        if gathered and not connection.transport.is_closing():
            connection.transport.writelines(gathered)
            if connection.writing_paused:
                self._hold_back()

    def _hold_back(self) -> None:
        if self._relief is None:
            self._call.flow.pause()
            self._relief = asyncio.create_task(self._wait_for_client())

    async def _wait_for_client(self) -> None:
        connection, transport = self._connection, self._connection.transport
        while connection.writing_paused:
            unsent = transport.get_write_buffer_size()
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(self._stall_timeout):
                    await connection.drained()
                continue
            if transport.get_write_buffer_size() >= unsent:
                transport.abort()
                break
        self._relief = None
        self._call.flow.resume()
