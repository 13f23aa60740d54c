"""The listening ports."""

import asyncio
import contextlib
import os
import socket
import ssl
from collections.abc import AsyncIterator, Iterator
from typing import NamedTuple

from aiohttp import web

from herder.core.errors import SetupError
from herder.settings.gateway import ListenSettings, RequestSettings

BACKLOG = 8192
MAX_HEADER_BYTES = 65_536
LAST_WRITES_SECS = 0.1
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
    app: web.Application,
    listening: socket.socket,
    settings: RequestSettings,
    tls: ssl.SSLContext | None = None,
) -> AsyncIterator[None]:
    if hasattr(socket, "TCP_USER_TIMEOUT"):
        # The kernel then also drops a client that vanished, or that leaves the end of a reply unread.
        milliseconds = int(min(settings.client_stall_timeout_secs, 2**20) * 1000)
        listening.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, milliseconds)
    runner = web.AppRunner(
        app,
        access_log=None,
        handler_cancellation=True,
        keepalive_timeout=settings.idle_connection_timeout_secs or NEVER_SECS,
        max_field_size=MAX_HEADER_BYTES,
        shutdown_timeout=LAST_WRITES_SECS,
    )
    await runner.setup()
    assert runner.server
    sweeper = asyncio.create_task(_drop_mute(runner.server, settings.header_read_timeout_secs or NEVER_SECS))
    try:
        await web.SockSite(runner, listening, backlog=BACKLOG, ssl_context=tls).start()
        yield
    finally:
        sweeper.cancel()
        await runner.cleanup()


async def _drop_mute(server: web.Server, seconds: float) -> None:
    """Closes connections that have yet to send a whole request head. A sweep costs requests nothing."""
    sweeps: dict[web.RequestHandler, int] = {}
    while True:
        await asyncio.sleep(seconds / SWEEPS_PER_TIMEOUT)
        sweeps = {one: sweeps.get(one, 0) + 1 for one in server.connections if not one._request_count}
        for connection, count in sweeps.items():
            if count > SWEEPS_PER_TIMEOUT:
                connection.force_close()
