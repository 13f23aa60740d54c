"""gRPC calls with one request message, whose replies are handed over from the socket's own callback."""

import asyncio
import copy
import enum
import struct
from collections.abc import Callable, Mapping
from itertools import starmap
from urllib.parse import unquote

from herder.core.call import Flow
from herder.net.endpoint import CONNECT_TIMEOUT, Endpoint, NetworkError, Unanswered, header_value
from herder.net.hpack import literal
from herder.net.http2 import DEFAULT_WINDOW, Body, Http2Connection, Stream, StreamReset

MESSAGE_HEAD = struct.Struct(">BI")
MAX_MESSAGE_BYTES = 256 * 2**20
MAX_CONNECTIONS = 256
"""A further connection is opened only when the server's stream limit fills the others."""
BULK_WINDOW = 4 * 2**20
GRPC_FIELDS = literal(b"te", b"trailers") + literal(b"content-type", b"application/grpc")
PRINTABLE = bytes(byte if 0x20 <= byte < 0x7F else ord("?") for byte in range(256))


class Code(enum.IntEnum):
    OK = 0
    CANCELLED = 1
    UNKNOWN = 2
    INVALID_ARGUMENT = 3
    DEADLINE_EXCEEDED = 4
    NOT_FOUND = 5
    ALREADY_EXISTS = 6
    PERMISSION_DENIED = 7
    RESOURCE_EXHAUSTED = 8
    FAILED_PRECONDITION = 9
    ABORTED = 10
    OUT_OF_RANGE = 11
    UNIMPLEMENTED = 12
    INTERNAL = 13
    UNAVAILABLE = 14
    DATA_LOSS = 15
    UNAUTHENTICATED = 16


CODES = {b"%d" % code: code for code in Code}


class GrpcError(Exception):
    def __init__(self, code: Code, message: str) -> None:
        super().__init__(message or code.name)
        self.code = code


class _Call:
    __slots__ = ("_buffer", "_fields", "_on_message", "done", "stream")

    stream: Stream

    def __init__(self, on_message: Callable[[bytes], bool]) -> None:
        self._on_message = on_message
        self._buffer = bytearray()
        self._fields: dict[bytes, bytes] = {}
        self.done: asyncio.Future[BaseException | None] = asyncio.get_running_loop().create_future()

    def headers(self, fields: dict[bytes, bytes]) -> None:
        self._fields.update(fields)
        if (status := self._fields.get(b":status", b"")) != b"200":
            self._stop(
                GrpcError(Code.UNAVAILABLE, f"it answered with HTTP status {status.decode('latin-1')}")
            )

    def data(self, data: bytes) -> None:
        try:
            if not self._buffer and len(data) >= 5 and MESSAGE_HEAD.unpack_from(data) == (0, len(data) - 5):
                wanted = self._on_message(data[5:])
            else:
                wanted = self._reassemble(data)
        except Exception as error:
            self._stop(error)
        else:
            if not wanted:
                self._stop(None)

    def _reassemble(self, data: bytes) -> bool:
        buffer = self._buffer
        buffer += data
        while len(buffer) >= 5:
            compressed, length = MESSAGE_HEAD.unpack_from(buffer)
            if compressed or length > MAX_MESSAGE_BYTES:
                raise GrpcError(Code.INTERNAL, "it sent a compressed or oversized message")
            if len(buffer) < 5 + length:
                break
            message = bytes(buffer[5 : 5 + length])
            del buffer[: 5 + length]
            if not self._on_message(message):
                return False
        return True

    def ended(self, error: NetworkError | None) -> None:
        self._finish(error or self._status())

    def close(self) -> None:
        """Cancels the rest. Its stream and its error refer back to it, which would keep the whole request."""
        self.stream.cancel()
        del self.stream, self.done

    def _status(self) -> GrpcError | None:
        status = self._fields.get(b"grpc-status")
        if status is None or (status == b"0" and self._buffer):
            return GrpcError(Code.INTERNAL, "its reply was cut short")
        if status == b"0":
            return None
        return GrpcError(CODES.get(status, Code.UNKNOWN), unquote(self._fields.get(b"grpc-message", b"")))

    def _stop(self, error: BaseException | None) -> None:
        self.stream.cancel()
        self._finish(error)

    def _finish(self, error: BaseException | None) -> None:
        if not self.done.done():
            self.done.set_result(error)


class GrpcChannel:
    """Calls raise `GrpcError` for a status, and `NetworkError` for anything below that."""

    def __init__(self, endpoint: Endpoint) -> None:
        self._endpoint = endpoint
        self._openings: dict[str, bytes] = {}
        """The fields that every call of a method starts with."""
        self._connections: list[Http2Connection] = []
        self._connecting: asyncio.Task[NetworkError | None] | None = None

    @property
    def session(self) -> object | None:
        """Stays the same for as long as the server cannot have been restarted."""
        for connection in self._connections:
            if connection.accepting:
                return connection
        return None

    async def stream(
        self,
        method: str,
        request: Body,
        on_message: Callable[[bytes], bool],
        metadata: Mapping[str, str],
        flow: Flow | None = None,
    ) -> None:
        """Runs until the reply ends, or `on_message` returns False or raises. Leaving cancels the call."""
        connection = self._roomy() or await self._connect()
        # What a paused stream can still deliver is bounded by its window.
        call = self._start(
            connection, method, request, on_message, metadata, DEFAULT_WINDOW if flow else BULK_WINDOW
        )
        if flow:
            flow.attach(call.stream)
        try:
            if error := await call.done:
                raise error
        finally:
            if flow:
                flow.detach(call.stream)
            call.close()
            error = None  # Its traceback holds this frame.

    async def unary(self, method: str, request: bytes, metadata: Mapping[str, str]) -> bytes:
        replies: list[bytes] = []

        def keep(message: bytes) -> bool:
            replies.append(message)
            return len(replies) == 1

        await self.stream(method, request, keep, metadata)
        if len(replies) != 1:
            raise GrpcError(Code.INTERNAL, "it did not send exactly one reply")
        return replies[0]

    def notify(self, method: str, request: bytes, metadata: Mapping[str, str]) -> None:
        """A call whose answer nobody awaits, so that a cancelled task can make it. It never connects."""
        if connection := self._roomy():
            metadata = {**metadata, "grpc-timeout": "10S"}
            call = self._start(connection, method, request, lambda _: True, metadata, DEFAULT_WINDOW)
            call.done.add_done_callback(lambda _: call.close())

    def disconnect(self) -> None:
        """Fails every call in progress."""
        if self._connecting:
            self._connecting.cancel()
            self._connecting = None
        connections, self._connections = self._connections, []
        for connection in connections:
            connection.abort("the connection was closed")

    def _start(
        self,
        connection: Http2Connection,
        method: str,
        request: Body,
        on_message: Callable[[bytes], bool],
        metadata: Mapping[str, str],
        window: int,
    ) -> _Call:
        fields = self._openings.get(method) or self._opening(method)
        for key, text in metadata.items():
            plain = text.isascii() and text.isprintable()
            fields += literal(
                key.encode(), text.encode() if plain else header_value(text).translate(PRINTABLE)
            )
        call = _Call(on_message)
        if isinstance(request, bytes):
            request = MESSAGE_HEAD.pack(0, len(request)) + request
        else:
            request.appendleft(MESSAGE_HEAD.pack(0, sum(map(len, request))))
        call.stream = connection.open(fields, request, call, window)
        return call

    def _opening(self, method: str) -> bytes:
        pseudo = {
            b":method": b"POST",
            b":scheme": b"https" if self._endpoint.tls else b"http",
            b":authority": self._endpoint.authority,
            b":path": method.encode(),
        }
        fields = self._openings[method] = b"".join(starmap(literal, pseudo.items())) + GRPC_FIELDS
        return fields

    def _roomy(self) -> Http2Connection | None:
        for connection in self._connections:
            if connection.has_room:
                return connection
        return None

    async def _connect(self) -> Http2Connection:
        for _ in range(MAX_CONNECTIONS):
            if self._connecting is None or self._connecting.done():
                self._connecting = asyncio.create_task(self._add_connection())
            connecting = self._connecting
            await asyncio.wait([connecting])
            if connecting.cancelled():
                raise NetworkError("the connection was closed")
            if failure := connecting.result():
                raise copy.copy(failure)
            if connection := self._roomy():
                return connection
            if len(self._connections) >= MAX_CONNECTIONS:
                break
        raise StreamReset("it takes no more streams")

    async def _add_connection(self) -> NetworkError | None:
        """Returns why it failed. Many calls may be waiting for it, or none any more."""
        try:
            connection = await self._endpoint.connect(Http2Connection)
        except NetworkError as error:
            return error
        try:
            async with asyncio.timeout(CONNECT_TIMEOUT):
                await connection.greeted.wait()
        except TimeoutError:
            return Unanswered(f"no HTTP/2 greeting within {CONNECT_TIMEOUT:g} s")
        finally:
            if not connection.greeted.is_set():
                connection.abort("it did not greet")
        if connection.failure or not connection.accepting:
            return connection.failure or NetworkError("it is shutting down")
        self._connections = [each for each in self._connections if not each.failure] + [connection]
        return None
