"""A pooled HTTP/1.1 client that hands over a reply's bytes from the socket's own callback."""

import asyncio
from collections.abc import Mapping
from typing import Protocol

import httptools

from herder.core.call import Flow
from herder.net.endpoint import Endpoint, NetworkError, as_transport, one_line

MAX_IDLE_CONNECTIONS = 1024
MAX_HEAD_BYTES = 2**20


class ReplySink(Protocol):
    """An exception from either method ends the request, and is raised to its sender."""

    def head(self, status: int, headers: Mapping[bytes, bytes]) -> None:
        """The headers' names are in lower case."""

    def body(self, data: bytes) -> None: ...


class WholeReply:
    def __init__(self, limit: int = 16 * 2**20) -> None:
        self.status = 0
        self.content = bytearray()
        self._limit = limit

    def head(self, status: int, headers: Mapping[bytes, bytes]) -> None:
        self.status = status

    def body(self, data: bytes) -> None:
        self.content += data
        if len(self.content) > self._limit:
            raise NetworkError(f"its reply is over {self._limit} bytes")


class _ClosedUnanswered(NetworkError):
    pass


class _Connection(asyncio.Protocol):
    def __init__(self, client: "HttpClient") -> None:
        self._client = client
        self.loop = asyncio.get_running_loop()
        self._sink: ReplySink | None = None
        self.paused = False
        self.idle_since = 0.0
        self.reusable = False

    def send(self, head: bytes, body: bytes, sink: ReplySink) -> asyncio.Future[None]:
        done: asyncio.Future[None] = self.loop.create_future()
        self._done = done
        self._sink = sink
        self._head_bytes = 0
        self._headers: dict[bytes, bytes] = {}
        self._in_body = self.reusable = False
        if self.transport.is_closing():
            self._finish(_ClosedUnanswered("it closed the connection"))
        else:
            self.transport.writelines((head, body))
        return done

    def pause(self) -> None:
        self.paused = True
        if not self.transport.is_closing():
            self.transport.pause_reading()

    def resume(self) -> None:
        self.paused = False
        if not self.transport.is_closing():
            self.transport.resume_reading()

    def abort(self, error: BaseException | None = None) -> None:
        self.reusable = False
        self._finish(error or NetworkError("the connection was closed"))
        self.transport.abort()

    def _finish(self, error: BaseException | None = None) -> None:
        if self._sink is None:
            return
        self._sink, done = None, self._done
        del self._done  # An error's traceback leads back here.
        if done.done():
            return
        if error is None:
            done.set_result(None)
        else:
            done.set_exception(error)

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self.transport = as_transport(transport)
        self._parser = httptools.HttpResponseParser(self)
        self._client.connections.add(self)

    def data_received(self, data: bytes) -> None:
        if self._sink is None:
            self.abort()
            return
        try:
            self._parser.feed_data(data)
        except httptools.HttpParserCallbackError as error:
            self.abort(error.__context__)
        except (httptools.HttpParserError, httptools.HttpParserUpgrade):
            self.abort(NetworkError("its reply is not HTTP/1.1"))
        if not self._in_body:
            self._head_bytes += len(data)
            if self._head_bytes > MAX_HEAD_BYTES:
                self.abort(NetworkError("its reply's headers are too long"))

    def connection_lost(self, exc: Exception | None) -> None:
        self._client.connections.discard(self)
        del self._parser  # It refers back to this connection.
        self.reusable = False
        if self._sink is None:
            return
        if not self._in_body:
            kind = NetworkError if self._head_bytes else _ClosedUnanswered
            self._finish(kind("it closed the connection without a reply"))
        elif exc or b"content-length" in self._headers or b"transfer-encoding" in self._headers:
            self._finish(NetworkError("the connection broke in the middle of its reply"))
        else:
            self._finish()

    def on_message_begin(self) -> None:
        if self._sink is None:
            # The rest of a reply that nobody asked for would be read as the next request's.
            raise NetworkError("it sent a second reply")

    def on_header(self, name: bytes, value: bytes) -> None:
        if not self._in_body:
            self._headers[name.lower()] = value

    def on_headers_complete(self) -> None:
        status = self._parser.get_status_code()
        if status < 200:
            self._headers.clear()
        elif self._sink is not None:
            self._in_body = True
            self._sink.head(status, self._headers)

    def on_body(self, data: bytes) -> None:
        if self._sink is not None:
            self._sink.body(data)

    def on_message_complete(self) -> None:
        if self._in_body:
            # A peer that answered early has not read the whole request.
            self.reusable = self._parser.should_keep_alive() and not self.transport.get_write_buffer_size()
            self._finish()


class HttpClient:
    """The connections to one server. Each carries one request at a time."""

    def __init__(self, endpoint: Endpoint, idle_timeout: float = 3.0) -> None:
        self.endpoint = endpoint
        self._host_line = f"host: {endpoint.authority.decode()}"
        self._idle_timeout = idle_timeout
        self._idle: list[_Connection] = []
        self._sweep: asyncio.TimerHandle | None = None
        self.connections: set[_Connection] = set()

    async def request(
        self,
        method: str,
        target: str,
        sink: ReplySink,
        headers: Mapping[str, str],
        body: bytes = b"",
        flow: Flow | None = None,
        resend: bool = True,
    ) -> None:
        """Returns when the reply is whole. Leaving early in any way closes the connection."""
        if not "".join(headers.values()).isprintable():
            headers = {name: one_line(value) for name, value in headers.items()}
        end = "\r\n" if method == "GET" else f"content-length: {len(body)}\r\n\r\n"
        lines = [f"{method} {target} HTTP/1.1", self._host_line, *map(": ".join, headers.items()), end]
        head = "\r\n".join(lines).encode("utf-8", "surrogateescape")
        if connection := self._take_idle():
            try:
                return await self._exchange(connection, head, body, sink, flow)
            except _ClosedUnanswered:
                # Most likely, the server closed the idle connection just as it was reused.
                if not resend:
                    raise
        connection = await self.endpoint.connect(lambda: _Connection(self))
        return await self._exchange(connection, head, body, sink, flow)

    def disconnect(self) -> None:
        """Fails every request in progress."""
        self._idle.clear()
        for connection in tuple(self.connections):
            connection.abort()

    async def _exchange(
        self, connection: _Connection, head: bytes, body: bytes, sink: ReplySink, flow: Flow | None
    ) -> None:
        if flow:
            flow.attach(connection)
        try:
            await connection.send(head, body, sink)
        finally:
            if flow:
                flow.detach(connection)
            if connection.reusable and len(self._idle) < MAX_IDLE_CONNECTIONS:
                self._keep(connection)
            else:
                connection.abort()

    def _take_idle(self) -> _Connection | None:
        while self._idle:
            connection = self._idle.pop()
            if connection.reusable:
                return connection
        return None

    def _keep(self, connection: _Connection) -> None:
        loop = connection.loop
        if connection.paused:
            connection.resume()
        connection.idle_since = loop.time()
        self._idle.append(connection)
        if self._sweep is None and self._idle_timeout:
            self._sweep = loop.call_later(self._idle_timeout, self._close_idle)

    def _close_idle(self) -> None:
        loop = asyncio.get_running_loop()
        self._sweep = None
        while self._idle:
            left = self._idle[0].idle_since + self._idle_timeout - loop.time()
            if left > self._idle_timeout / 10:
                self._sweep = loop.call_later(left, self._close_idle)
                return
            self._idle.pop(0).abort()
