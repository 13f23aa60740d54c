"""An httpx transport that opens every connection through the guard, those of redirects included."""

import ssl
from collections.abc import Iterable
from typing import Any

import httpcore2
import httpx2

from herder.net.guard import Guard

MAX_ADDRESSES = 4
"""How many of a name's addresses are tried."""


class GuardedTransport(httpx2.AsyncHTTPTransport):
    """Raises `Blocked`. It uses no proxy, and certificates are checked against the URL's name."""

    def __init__(self, guard: Guard, tls: ssl.SSLContext, max_connections: int = 100) -> None:
        # httpx has no option for the backend. Its own pool is never built, so nothing can fall back on it.
        self._pool = httpcore2.AsyncConnectionPool(
            ssl_context=tls,
            max_connections=max_connections,
            keepalive_expiry=httpx2.Limits().keepalive_expiry,
            network_backend=_Backend(guard),
        )


class _Backend(httpcore2.AsyncNetworkBackend):
    def __init__(self, guard: Guard) -> None:
        self._guard = guard
        self._sockets = httpcore2.AnyIOBackend()

    async def connect_tcp(
        self,
        host: str,
        port: int,
        timeout: float | None = None,  # noqa: ASYNC109
        local_address: str | None = None,
        socket_options: Iterable[Any] | None = None,
    ) -> httpcore2.AsyncNetworkStream:
        failure: Exception = httpcore2.ConnectError("the host name does not resolve")
        try:
            addresses = await self._guard.addresses(host)
        except (OSError, UnicodeError) as error:
            raise failure from error
        for address in addresses[:MAX_ADDRESSES]:
            try:
                return await self._sockets.connect_tcp(address, port, timeout, local_address, socket_options)
            except (httpcore2.ConnectError, httpcore2.ConnectTimeout) as error:
                failure = error
        raise failure
