"""One listening port."""

import contextlib
import os
import socket
from collections.abc import AsyncIterator

from aiohttp import web

from herder.core.errors import SetupError
from herder.settings.gateway import RequestSettings

BACKLOG = 8192
MAX_HEADER_BYTES = 65_536
LAST_WRITES_SECS = 0.1
NEVER_SECS = 10 * 365 * 86_400


def bind(host: str, port: int, flag: str) -> socket.socket:
    host = host.strip("[]")
    dual = host == "::" and socket.has_dualstack_ipv6()
    try:
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        return socket.create_server((host, port), family=family, backlog=BACKLOG, dualstack_ipv6=dual)
    except OSError as error:
        cause = os.strerror(error.errno).lower() if error.errno and error.errno > 0 else "unknown host"
        raise SetupError(f"Cannot listen on {host}:{port}: {cause}. {flag} picks another port") from None


def url_of(listening: socket.socket) -> str:
    host, port = listening.getsockname()[:2]
    return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"


@contextlib.asynccontextmanager
async def serving(
    app: web.Application, listening: socket.socket, settings: RequestSettings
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
    try:
        await web.SockSite(runner, listening, backlog=BACKLOG).start()
        yield
    finally:
        await runner.cleanup()
