"""A whole gateway, from its listening ports to its workers."""

import asyncio
import contextlib
from typing import Self

from herder.server.dashboard.routes import dashboard_routes
from herder.server.front import Front
from herder.server.health_routes import health_routes
from herder.server.listener import bind, serving, url_of
from herder.server.prometheus import metrics_route
from herder.server.responses.background import Background
from herder.server.routes import api_routes
from herder.server.services import Services
from herder.settings.gateway import GatewaySettings

FAREWELL_SECS = 1.0
"""For requests that outlast the grace period to be told so."""


class Gateway:
    """Listens inside `async with`, which raises `SetupError` if it cannot start.

    Leaving the scope turns readiness off and waits for open requests, up to the grace period.
    """

    url: str
    metrics_url: str

    def __init__(self, settings: GatewaySettings) -> None:
        self._settings = settings
        self._services = Services(settings)
        self.fleet = self._services.fleet  # For `herder serve`; not public.
        self._background = Background(self._services)
        self._front = Front(settings, self._services.metrics)

    async def __aenter__(self) -> Self:
        settings, services = self._settings, self._services
        health = health_routes(services)
        ports = [
            (
                settings.host,
                settings.port,
                "--port",
                health + api_routes(services, self._background) + dashboard_routes(services),
            ),
            (
                settings.prometheus_host,
                settings.prometheus_port,
                "--prometheus-port",
                [metrics_route(services.meter.read)],
            ),
        ]
        if settings.health_check_port is not None:
            ports.append((settings.host, settings.health_check_port, "--health-check-port", health))
        async with contextlib.AsyncExitStack() as stack:
            sockets = [stack.enter_context(bind(host, port, flag)) for host, port, flag, _ in ports]
            self.url, self.metrics_url = url_of(sockets[0]), url_of(sockets[1]) + "/metrics"
            stack.push_async_callback(services.close)
            await services.start()
            for listening, (*_, routes) in zip(sockets, ports, strict=True):
                await stack.enter_async_context(serving(self._front.application(routes), listening, settings))
            stack.push_async_callback(self._background.close)
            self._running = stack.pop_all()
        return self

    async def __aexit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        async with self._running:
            self._services.gate.draining = True
            if error is None:
                await self._wait_until_idle(self._settings.shutdown_grace_period_secs)
            self._services.gate.expire_all()
            await self._wait_until_idle(FAREWELL_SECS)

    async def _wait_until_idle(self, seconds: float) -> None:
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(seconds):
                await self._front.wait_until_idle()
                await self._background.wait_until_idle()

    async def wait_ready(self) -> None:
        """Returns once some model can be served, and no tokenizer is still on its way."""
        services = self._services
        await services.fleet.wait_until(lambda: not services.unready_reason() and not services.formats.busy)
