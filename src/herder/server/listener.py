"""The listening ports."""

import asyncio
import contextlib
import os
import socket
import ssl
from collections.abc import AsyncIterator, Iterator
from functools import partial
from typing import NamedTuple

from herder.core.errors import SetupError
from herder.server.connection import Connection, Handler
from herder.settings.gateway import ListenSettings, RequestSettings

BACKLOG = 8192
LAST_WRITES_SECS = 0.1
CLEAN_UP_SECS = 2.0
MAX_HANDSHAKE_SECS = 60.0
NEVER_SECS = 10 * 365 * 86_400
SWEEPS_PER_TIMEOUT = 4


class Ports(NamedTuple):
    main: socket.socket
    health: socket.socket | None
    metrics: socket.socket | None


@contextlib.contextmanager
def bound(settings: ListenSettings) -> Iterator[Ports]:
    with contextlib.ExitStack() as stack:
        main = stack.enter_context(bind(settings.host, settings.port, "--port"))
        metrics = stack.enter_context(
            bind(settings.prometheus_host, settings.prometheus_port, "--prometheus-port")
        )
        health = None
        if settings.health_check_port is not None:
            health = stack.enter_context(
                bind(settings.host, settings.health_check_port, "--health-check-port")
            )
        yield Ports(main, health, metrics)


def bind(host: str, port: int, flag: str) -> socket.socket:
    host = host.strip("[]")
    dual = host == "::" and socket.has_dualstack_ipv6()
    try:
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        return socket.create_server((host, port), family=family, backlog=BACKLOG, dualstack_ipv6=dual)
    except OSError as error:
        cause = os.strerror(error.errno).lower() if error.errno and error.errno > 0 else "unknown host"
        raise SetupError(f"Cannot listen on {host}:{port}: {cause}. {flag} picks another port") from None


def url_of(listening: socket.socket, secure: bool = False) -> str:
    host, port = listening.getsockname()[:2]
    return f"{'https' if secure else 'http'}://{f'[{host}]' if ':' in host else host}:{port}"


@contextlib.asynccontextmanager
async def serving(
    handle: Handler,
    listening: socket.socket,
    settings: RequestSettings,
    tls: ssl.SSLContext | None = None,
) -> AsyncIterator[None]:
    # Connections inherit these. uvloop would set the first by itself, but not asyncio's own loop.
    listening.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    listening.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    if hasattr(socket, "TCP_USER_TIMEOUT"):
        # The kernel then also drops a client that vanished, or that leaves the end of a reply unread.
        milliseconds = int(min(settings.client_stall_timeout_secs, 2**20) * 1000)
        listening.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, milliseconds)
    first_secs = settings.header_read_timeout_secs or NEVER_SECS
    idle_secs = settings.idle_connection_timeout_secs or NEVER_SECS
    handshake_secs = min(first_secs, MAX_HANDSHAKE_SECS) if tls else None
    connections: set[Connection] = set()
    accept = partial(Connection, handle, connections, first_secs, idle_secs)
    server = await asyncio.get_running_loop().create_server(
        accept, sock=listening, backlog=BACKLOG, ssl=tls, ssl_handshake_timeout=handshake_secs
    )
    sweeper = asyncio.create_task(_close_idle(connections, min(first_secs, idle_secs) / SWEEPS_PER_TIMEOUT))
    try:
        yield
    finally:
        sweeper.cancel()
        server.close()
        await _close_all(connections)


async def _close_idle(connections: set[Connection], interval: float) -> None:
    """A sweep costs requests nothing, where a timer for each would."""
    while True:
        await asyncio.sleep(interval)
        for connection in [each for each in connections if each.task is None]:
            if connection.patience <= 0 and not connection.transport.is_closing():
                connection.transport.close()
            connection.patience -= interval


async def _close_all(connections: set[Connection]) -> None:
    if tasks := [each.task for each in connections if each.task]:
        await asyncio.wait(tasks, timeout=LAST_WRITES_SECS)
    for connection in tuple(connections):
        # After a second `close`, asyncio's TLS transport ignores `abort`.
        if not connection.transport.is_closing():
            connection.transport.close()
    await asyncio.sleep(0)
    if connections:
        await asyncio.sleep(LAST_WRITES_SECS)
    for connection in tuple(connections):
        connection.transport.abort()
    if tasks:
        await asyncio.wait(tasks, timeout=CLEAN_UP_SECS)
