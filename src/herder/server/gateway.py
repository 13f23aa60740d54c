"""A whole gateway, from its listening ports to its workers."""

import asyncio
import contextlib
from typing import Self

from herder.core.errors import SetupError
from herder.net.tls import ServerTls
from herder.peers.peers import Kinship
from herder.server.dashboard.routes import dashboard_routes
from herder.server.front import Front
from herder.server.health_routes import health_routes
from herder.server.listener import Ports, bound, serving, url_of
from herder.server.prometheus import metrics_route
from herder.server.responses.background import Background
from herder.server.routes import api_routes
from herder.server.services import Services
from herder.settings.gateway import GatewaySettings
from herder.settings.pipes import refuse_pipes
from herder.settings.unused import warn_of_unused

FAREWELL_SECS = 1.0
"""For requests that outlast the grace period to be told so."""
WARM_UP_SECS = 10.0


class Gateway:
    """Listens inside `async with`, which raises `SetupError` if it cannot start.

    Leaving the scope turns readiness off and waits for open requests, up to the grace period.
    """

    url: str
    metrics_url: str

    def __init__(self, settings: GatewaySettings) -> None:
        refuse_pipes(settings)
        warn_of_unused(settings)
        self._settings = settings
        self._services = services = Services(settings, self._kinship(settings))
        self.fleet, self.formats = services.fleet, services.formats  # For `herder serve`; not public.
        self._background = Background(services)
        self._front = Front(settings, services.metrics, services.reloader, services.hooks)
        self._tls = ServerTls.of(settings.tls_cert_path, settings.tls_key_path, services.reloader)
        self._health = health_routes(services)
        self._routes = self._health + api_routes(services, self._background) + dashboard_routes(services)

    async def __aenter__(self) -> Self:
        settings, services, front = self._settings, self._services, self._front
        async with contextlib.AsyncExitStack() as stack:
            ports = stack.enter_context(self._ports())
            self.url = url_of(ports.main, secure=self._tls is not None)
            if ports.metrics:
                self.metrics_url = url_of(ports.metrics) + "/metrics"
            stack.push_async_callback(services.close)
            stack.push_async_callback(front.close)
            await self._start()
            for listening, routes, tls in (
                (ports.main, self._routes, self._tls.context if self._tls else None),
                (ports.health, self._health, None),
                (ports.metrics, [metrics_route(services.meter.read)], None),
            ):
                if listening:
                    await stack.enter_async_context(serving(front.handler(routes), listening, settings, tls))
            services.readiness.listening = True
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

    async def wait_ready(self) -> None:
        """Returns once some model can be served, and no tokenizer is still on its way."""
        services = self._services
        await services.fleet.wait_until(
            lambda: not services.readiness.own_objection() and not services.formats.busy
        )

    def _kinship(self, settings: GatewaySettings) -> Kinship:
        if settings.processes != "1":
            raise SetupError("Only `herder launch` runs several processes (--processes)")
        return Kinship()

    def _ports(self) -> contextlib.AbstractContextManager[Ports]:
        return bound(self._settings)

    async def _start(self) -> None:
        await self._services.start()

    async def _wait_until_idle(self, seconds: float) -> None:
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(seconds):
                await self._front.wait_until_idle()
                await self._background.wait_until_idle()


class GatewayProcess(Gateway):
    """One of several, on ports that their supervisor has bound. It sets `stopping` if it is cut off."""

    def __init__(self, settings: GatewaySettings, kinship: Kinship, ports: Ports, stopping: asyncio.Event):
        self._given = kinship, ports
        super().__init__(settings)
        assert self._services.peers.hub
        self._services.peers.hub.on_loss = stopping.set

    def _kinship(self, settings: GatewaySettings) -> Kinship:
        return self._given[0]

    def _ports(self) -> contextlib.AbstractContextManager[Ports]:
        return contextlib.nullcontext(self._given[1])

    async def _start(self) -> None:
        """While others serve, it takes no connection until it has met the workers that they know."""
        await super()._start()
        services = self._services
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(WARM_UP_SECS if services.peers.bus.processes else 0):
                while not await services.decisions.knows_what_others_do() or services.formats.busy:  # noqa: ASYNC110
                    await asyncio.sleep(0.05)
