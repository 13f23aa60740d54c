"""The server's end of an HTTP/1.1 connection. `httptools` parses, and one task answers each request.

A general server takes a fifth of a short request's CPU time to build what Herder's routes never use.
"""

import asyncio
import logging
from collections import deque
from collections.abc import Awaitable, Callable

import httptools

from herder.core.errors import HerderError, InvalidRequest
from herder.net.endpoint import as_transport
from herder.server.incoming import Incoming

log = logging.getLogger(__name__)

MAX_HEAD_BYTES = 256 * 2**10
"""Also of what lies between or after a body's chunks."""
MAX_REPEATED_HEADER_CHARS = 16_384
MAX_UNTAKEN_BYTES = 256 * 2**10
"""Of a body whose handler has not asked for it yet. Reading pauses there."""
MAX_PIPELINED = 8
"""Reading pauses there, and no sooner, since a client that is not read cannot be seen to leave."""
LINGER_SECS = 10.0
"""To close on a client that is still sending would reset the connection, and it could lose the reply."""
QUIET_SECS = 1.0
"""TLS cannot close only one direction, so there the lingering ends at a silence of this length."""
LIST_HEADERS = frozenset(
    {
        *("accept", "accept-encoding", "accept-language", "cache-control", "content-encoding"),
        *("connection", "transfer-encoding", "upgrade", "sec-websocket-protocol"),
        *("forwarded", "via", "x-forwarded-for", "baggage", "tracestate"),
        *("access-control-request-headers", "anthropic-beta", "openai-beta"),
    }
)
"""Their repeats are joined. Of any other the first counts: a key or an id, joined, would be another."""

Handler = Callable[[Incoming], Awaitable[None]]


class Connection(asyncio.Protocol):
    """Requests are answered in order. Losing the connection cancels the one that is being answered."""

    _target: bytes
    _headers: dict[str, str]
    _feed: Callable[[bytes], None] | None
    """Gets the client's bytes while the parser does not."""
    _heard = True
    """While it lingers: whether the client has sent anything of late."""

    def __init__(self, handle: Handler, open: "set[Connection]", first_secs: float, idle_secs: float) -> None:
        self._handle = handle
        self._open = open
        self._loop = asyncio.get_running_loop()
        self._idle_secs = idle_secs
        self.patience = first_secs
        """The seconds that it may yet stay without a request."""
        self.task: asyncio.Task[None] | None = None
        self.writing_paused = False
        self._drained: asyncio.Future[None] | None = None
        self._pipelined: deque[Incoming] = deque()
        self._arriving: Incoming | None = None
        self._untaken = self._unparsed = 0
        self._upgrading: Incoming | None = None
        self._early = b""

    async def more_of(self, request: Incoming) -> None:
        """Waits until more of its body has come. The caller has taken the pieces so far."""
        self._untaken = 0
        self.resume_reading()
        request.arrival = self._loop.create_future()
        try:
            await request.arrival
        finally:
            request.arrival = None

    async def drained(self) -> None:
        if self.writing_paused:
            self._drained = self._loop.create_future()
            await self._drained

    def hand_over(self, receive: Callable[[bytes], None]) -> None:
        """After a WebSocket handshake, all that the client sends goes to `receive`."""
        early, self._early, self._feed = self._early, b"", receive
        self.resume_reading()
        if early:
            receive(early)

    def pause_reading(self) -> None:
        if not self.transport.is_closing():
            self.transport.pause_reading()

    def resume_reading(self) -> None:
        if not self.transport.is_closing():
            self.transport.resume_reading()

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self.transport = as_transport(transport)
        self.remote: str = (transport.get_extra_info("peername") or ("",))[0]
        self._open.add(self)
        self._start_parsing()  # No sooner: after a failed TLS handshake, nothing would stop it.

    def connection_lost(self, exc: Exception | None) -> None:
        self._open.discard(self)
        self._stop_parsing()
        self._pipelined.clear()
        self.resume_writing()
        if self.task:
            self.task.cancel()
            self.task = None  # One that has not started would not clear this, and be in a cycle.

    def pause_writing(self) -> None:
        self.writing_paused = True

    def resume_writing(self) -> None:
        self.writing_paused = False
        if self._drained and not self._drained.done():
            self._drained.set_result(None)

    def data_received(self, data: bytes) -> None:
        if self._feed:
            self._feed(data)
            return
        self._unparsed += len(data)
        while True:
            try:
                self._parser.feed_data(data)
            except httptools.HttpParserUpgrade as upgrade:
                if data := self._on_upgrade(data[upgrade.args[0] :]):
                    continue
            except httptools.HttpParserError as error:
                cause = error.__context__
                self._reject(cause if isinstance(cause, HerderError) else _malformed(error))
            else:
                if self._unparsed > MAX_HEAD_BYTES:
                    self._reject(_too_long())
            return

    def on_url(self, piece: bytes) -> None:
        self._target += piece

    def on_header(self, name: bytes, value: bytes) -> None:
        key, text = name.lower().decode(), value.rstrip().decode("utf-8", "surrogateescape")
        if key in self._headers:
            if key == "host":
                raise InvalidRequest("The request has more than one Host header")
            if key not in LIST_HEADERS:
                return
            text = f"{self._headers[key]}, {text}"
            if len(text) > MAX_REPEATED_HEADER_CHARS:
                raise _too_long()
        self._headers[key] = text

    def on_headers_complete(self) -> None:
        parser, headers = self._parser, self._headers
        modern = parser.get_http_version() == "1.1"
        method, target = parser.get_method().decode(), self._target.decode("utf-8", "surrogateescape")
        request = Incoming(self, method, target, headers, modern and parser.should_keep_alive(), modern, [])
        self._target, self._headers, self._unparsed = b"", {}, 0
        if parser.should_upgrade():
            self._upgrading = request
        else:
            self._arriving = request
            self._accept(request)

    def on_body(self, piece: bytes) -> None:
        if request := self._arriving:
            request.pieces.append(piece)
            self._unparsed = 0
            self._untaken += len(piece)
            if request.arrival:
                _wake(request)
            elif self._untaken > MAX_UNTAKEN_BYTES:
                self.pause_reading()

    def on_message_complete(self) -> None:
        if request := self._arriving:
            request.complete = True
            if self._untaken > MAX_UNTAKEN_BYTES and not self._pipelined:
                self.resume_reading()
            self._arriving, self._untaken = None, 0
            self._headers.clear()  # Trailers are not the next request's headers.
            if request.arrival:
                _wake(request)

    def _start_parsing(self) -> None:
        self._parser = httptools.HttpRequestParser(self)
        self._feed, self._target, self._headers = None, b"", {}

    def _stop_parsing(self) -> None:
        """Also breaks the cycles that would keep a closed connection until the next collection."""
        self._feed, self._arriving, self._upgrading = _ignore, None, None
        vars(self).pop("_parser", None)

    def _accept(self, request: Incoming) -> None:
        if self.task is None:
            self.task = self._loop.create_task(self._answer(request))
        else:
            self._pipelined.append(request)
            if len(self._pipelined) >= MAX_PIPELINED:
                self.pause_reading()

    async def _answer(self, request: Incoming) -> None:
        try:
            if not request.complete and request.takes_chunks and _expects_continue(request):
                self.transport.write(b"HTTP/1.1 100 Continue\r\n\r\n")
            await self._handle(request)
        except BaseException as error:
            self.transport.abort()
            if not isinstance(error, Exception):
                raise
            log.exception("A request was not answered")
        finally:
            self.task = None
        self.patience = self._idle_secs
        if not request.keep_alive:
            self._close(lingering=not request.complete or bool(self._pipelined))
        elif self._pipelined and not self.transport.is_closing():
            self._accept(self._pipelined.popleft())
            if not self._pipelined:
                self.resume_reading()

    def _close(self, lingering: bool) -> None:
        self._stop_parsing()
        self._pipelined.clear()
        if self.transport.is_closing():
            return
        if not lingering:
            self.transport.close()
            return
        self.resume_reading()
        if self.transport.can_write_eof():
            self.transport.write_eof()
            self._loop.call_later(LINGER_SECS, self.transport.close)
        else:
            self._feed = self._hear
            self._close_when_quiet(LINGER_SECS)

    def _hear(self, data: bytes) -> None:
        self._heard = True

    def _close_when_quiet(self, seconds_left: float) -> None:
        if self.transport.is_closing():
            return
        if self._heard and seconds_left > 0:
            self._heard = False
            self._loop.call_later(QUIET_SECS, self._close_when_quiet, seconds_left - QUIET_SECS)
        else:
            self.transport.close()

    def _on_upgrade(self, rest: bytes) -> bytes:
        """Gives what is still to be parsed."""
        request, self._upgrading = self._upgrading, None
        assert request
        offer = request.headers.get("upgrade", "").lower()
        if request.method == "CONNECT" or (request.method == "GET" and offer == "websocket"):
            request.complete, request.keep_alive = True, False
            self._stop_parsing()
            self._early = rest
            self._feed = self._keep_early
            self._accept(request)
            return b""
        # Java's client, among others, offers HTTP/2 this way. The parser would skip the request's body.
        lines = [f"{name}: {value}" for name, value in request.headers.items() if name != "upgrade"]
        first = f"{request.method} {request.target} HTTP/1.{int(request.takes_chunks)}"
        self._start_parsing()
        return "\r\n".join([first, *lines, "", ""]).encode("utf-8", "surrogateescape") + rest

    def _keep_early(self, data: bytes) -> None:
        self._early += data
        if len(self._early) > MAX_UNTAKEN_BYTES:
            self.pause_reading()

    def _reject(self, error: HerderError) -> None:
        """The error is that of the request whose body is arriving, or else of one with no route."""
        request = self._arriving
        self._stop_parsing()
        if request is None:
            self._accept(request := Incoming(self, "", "", {}, False, True, []))
        error.__traceback__ = None  # It holds the frame that caught it, and may never be raised again.
        request.fault, request.keep_alive = error, False
        _wake(request)


def _wake(request: Incoming) -> None:
    if request.arrival and not request.arrival.done():
        request.arrival.set_result(None)


def _expects_continue(request: Incoming) -> bool:
    return request.headers.get("expect", "").lower() == "100-continue"


def _ignore(data: bytes) -> None:
    pass


def _malformed(error: Exception) -> HerderError:
    return InvalidRequest(f"The request is not HTTP/1.1: {error}")


def _too_long() -> HerderError:
    return HerderError("The request's headers are too long", status=431, code="headers_too_long")
