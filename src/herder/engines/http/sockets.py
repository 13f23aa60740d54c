"""A WebSocket to an HTTP worker or a provider."""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Mapping, Sequence

import aiohttp

from herder.core.errors import Fault, WorkerError
from herder.engines.base import WorkerSocket
from herder.engines.failures import http_refusal
from herder.net.endpoint import CONNECT_TIMEOUT
from herder.net.http1 import HttpClient

HANDSHAKE_SECS = 30.0
CLOSE_SECS = 0.5
MAX_MESSAGE_BYTES = 64 * 2**20
MAX_REFUSAL_BYTES = 2**16


@contextlib.asynccontextmanager
async def open_socket(
    client: HttpClient, target: str, headers: Mapping[str, str], protocols: Sequence[str]
) -> AsyncIterator[WorkerSocket]:
    endpoint = client.endpoint
    url = f"{'wss' if endpoint.tls else 'ws'}://{endpoint.authority.decode()}{target}"
    timeout = aiohttp.ClientTimeout(total=HANDSHAKE_SECS, sock_connect=CONNECT_TIMEOUT)
    async with aiohttp.ClientSession(timeout=timeout, middlewares=[_refuse_unless_upgraded]) as session:
        try:
            socket = await session.ws_connect(
                url,
                headers=headers,
                protocols=protocols,
                ssl=endpoint.tls() if endpoint.tls else True,
                timeout=aiohttp.ClientWSTimeout(ws_close=CLOSE_SECS),
                max_msg_size=MAX_MESSAGE_BYTES,
                decode_text=False,
            )
        except (aiohttp.ClientError, OSError) as error:
            # The exception's own text names the address.
            failure = WorkerError("The worker failed: it opened no WebSocket", Fault.UNREACHABLE)
            failure.dispatched = not isinstance(error, aiohttp.ClientConnectorError)
            raise failure from None
        try:
            yield socket
        finally:
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(CLOSE_SECS):
                    await socket.close()


async def _refuse_unless_upgraded(
    request: aiohttp.ClientRequest, send: aiohttp.ClientHandlerType
) -> aiohttp.ClientResponse:
    """It keeps the worker's reason, and keeps a redirect from being followed."""
    reply = await send(request)
    if reply.status == 101:
        return reply
    async with reply:
        body = await reply.content.read(MAX_REFUSAL_BYTES)
    raise http_refusal(reply.status, body, reply.headers.get("retry-after", "").encode(errors="replace"))
