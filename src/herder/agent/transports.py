"""The SDK's three transports, with bounds on what a server may send."""

import ssl
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from typing import Any

import httpx2
from mcp.client.sse import sse_client
from mcp.client.stdio import StdioServerParameters, stdio_client
from mcp.client.streamable_http import streamable_http_client

from herder.agent.config import Program, Remote
from herder.agent.program_log import program_log
from herder.net.endpoint import CONNECT_TIMEOUT
from herder.net.guard import Guard
from herder.net.guarded_http import GuardedTransport

MAX_MESSAGE_BYTES = 16 * 2**20
MAX_REDIRECTS = 5
MAX_SOCKETS = 256
_EVENTS = "text/event-stream"


class Transports:
    def __init__(self, guard: Guard) -> None:
        """Reads files."""
        self._guard = guard
        self._tls = ssl.create_default_context()

    @asynccontextmanager
    async def open(
        self, address: Program | Remote, note_status: Callable[[int], None], was_called: Callable[[], bool]
    ) -> AsyncIterator[Any]:
        """Gives the SDK's pair of streams."""
        if isinstance(address, Program):
            program = StdioServerParameters(command=address.command, args=address.args, env=address.variables)
            with program_log(address.server, was_called) as errors:
                async with stdio_client(program, errors) as streams:
                    yield streams
            return
        http = self._http_client(address, note_status)
        if address.protocol == "sse":
            async with sse_client(
                address.url,
                httpx_client_factory=lambda headers=None, timeout=None, auth=None: http,
                max_sse_event_size=MAX_MESSAGE_BYTES,
            ) as streams:
                yield streams
            return
        transport = streamable_http_client(
            address.url,
            http_client=http,
            max_sse_event_size=MAX_MESSAGE_BYTES,
            keep_open_on_network_error=True,
        )
        async with http, transport as streams:
            yield streams

    def _http_client(self, remote: Remote, note_status: Callable[[int], None]) -> httpx2.AsyncClient:
        async def inspect(response: httpx2.Response) -> None:
            note_status(response.status_code)
            if response.headers.get("content-encoding", "identity").lower() != "identity":
                raise httpx2.DecodingError("its reply is compressed, which was not asked for")
            if isinstance(response.stream, httpx2.AsyncByteStream):
                response.stream = response.stream if _read_as_events(response) else _Bounded(response.stream)

        transport: httpx2.AsyncBaseTransport
        if remote.guarded:
            transport = GuardedTransport(self._guard, self._tls, MAX_SOCKETS)
        else:
            limits = httpx2.Limits(max_connections=MAX_SOCKETS)
            transport = httpx2.AsyncHTTPTransport(self._tls, limits=limits, proxy=remote.proxy)
        return httpx2.AsyncClient(
            transport=transport,
            headers={"user-agent": "herder", **remote.headers, "accept-encoding": "identity"},
            timeout=httpx2.Timeout(None, connect=CONNECT_TIMEOUT),
            max_redirects=MAX_REDIRECTS,
            event_hooks={"response": [inspect]},
            trust_env=False,
        )


def _read_as_events(response: httpx2.Response) -> bool:
    """Such a stream may last, and the SDK bounds each of its events. It reads any other reply whole."""
    request = response.request
    wanted = _EVENTS in request.headers.get("accept", "") and request.method != "DELETE"
    return wanted and response.is_success and response.headers.get("content-type", "").startswith(_EVENTS)


class _Bounded(httpx2.AsyncByteStream):
    def __init__(self, stream: httpx2.AsyncByteStream) -> None:
        self._stream = stream

    async def __aiter__(self) -> AsyncIterator[bytes]:
        size = 0
        async for chunk in self._stream:
            size += len(chunk)
            if size > MAX_MESSAGE_BYTES:
                raise httpx2.DecodingError(f"its reply is larger than {MAX_MESSAGE_BYTES // 2**20} MiB")
            yield chunk

    async def aclose(self) -> None:
        await self._stream.aclose()
