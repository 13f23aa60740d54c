"""The parts of one gateway, wired together."""

from herder.agent.loop import ToolLoop
from herder.core.metrics import Metrics
from herder.fleet.discovery.service import Discovery
from herder.fleet.registry import Fleet
from herder.peers.peers import Peers
from herder.pipeline.catalog import Catalog
from herder.pipeline.format_loader import FormatLoader
from herder.pipeline.gate import Gate
from herder.pipeline.lanes import Lanes
from herder.pipeline.offload import Offload
from herder.routing.router import Router
from herder.server.approvals import ledger_in
from herder.server.readings import Meter
from herder.settings.gateway import GatewaySettings
from herder.store.backends import store_for


class Services:
    def __init__(self, settings: GatewaySettings) -> None:
        self.settings = settings
        self.metrics = Metrics(settings.prometheus_duration_buckets)
        self.peers = Peers()
        self.meter = Meter(self.metrics, self.peers.bus)
        self.fleet = Fleet(settings, self.metrics)
        self.discovery = Discovery(settings, self.fleet, self.metrics)
        self.router = Router(settings, self.metrics)
        self.formats = FormatLoader(settings, self.fleet)
        self.fleet.observers += [self.router, self.formats]
        self.catalog = Catalog(settings, self.fleet, self.formats)
        self.store = store_for(settings)
        self.offload = Offload()
        self.gate = Gate(settings, self.metrics, self.peers.limits)
        self.lanes = Lanes(settings, self.catalog, self.router, self.offload, self.metrics)
        self.tools = ToolLoop(settings, self.lanes.generate, ledger_in(self.store), self.metrics)

    async def start(self) -> None:
        await self.store.start()
        await self.formats.start()
        await self.fleet.start()
        await self.discovery.start()
        await self.tools.start()

    async def close(self) -> None:
        await self.tools.close()
        await self.discovery.close()
        await self.fleet.close()
        await self.formats.close()
        await self.lanes.media.close()
        await self.store.close()
        self.offload.close()

    def unready_reason(self) -> str | None:
        return "draining" if self.gate.draining else self.catalog.unready_reason()
