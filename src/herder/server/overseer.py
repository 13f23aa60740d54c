"""What the supervisor of several gateway processes serves: their link, and the sum of their metrics."""

import asyncio
import contextlib
import socket
from collections.abc import AsyncIterator

from herder.core.metrics import Metrics
from herder.core.reloader import Reloader
from herder.peers.bus import Bus
from herder.peers.door import Door
from herder.peers.hub import HubLink, hub_at
from herder.peers.peers import new_name
from herder.plugins.hooks import Hooks
from herder.server.front import Front
from herder.server.listener import serving
from herder.server.prometheus import metrics_route
from herder.server.readings import Meter, Readings, combined
from herder.settings.gateway import GatewaySettings, RequestSettings


class Totals:
    """Keeps what a dead process had counted at the last scrape, since a counter that falls reads as reset."""

    def __init__(self, bus: Bus) -> None:
        self._bus = bus
        self._question = Meter(Metrics(), bus).question
        self._latest: dict[str, Readings] = {}
        self._retired: Readings = {}
        self._turn = asyncio.Lock()

    async def read(self) -> Readings:
        async with self._turn:
            self._latest |= await self._question.ask(True)
            for gone in self._latest.keys() - self._bus.peers.keys():
                last = self._latest.pop(gone)
                counted = {name: one for name, one in last.items() if one.kind in ("counter", "histogram")}
                self._retired = combined([self._retired, counted])
            return await asyncio.to_thread(combined, [*self._latest.values(), self._retired])


@contextlib.asynccontextmanager
async def overseeing(
    hub: Door, metrics_port: socket.socket, settings: RequestSettings
) -> AsyncIterator[None]:
    bus = Bus(new_name())
    link, totals = HubLink(bus), Totals(bus)

    front = Front(GatewaySettings(), Metrics(), Reloader(), Hooks({}))
    async with hub_at(hub):
        await link.open(hub, listens=False)
        with contextlib.closing(link):
            async with serving(front.handler([metrics_route(totals.read)]), metrics_port, settings):
                yield
