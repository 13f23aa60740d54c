"""The parts of one gateway, wired together."""

import asyncio

from herder.agent.loop import ToolLoop
from herder.core.metrics import Metrics
from herder.core.reloader import Reloader
from herder.fleet.discovery.service import Discovery
from herder.fleet.registrations import Registrations
from herder.fleet.registry import Fleet
from herder.peers.peers import Kinship, Peers
from herder.pipeline.catalog import Catalog
from herder.pipeline.format_loader import FormatLoader
from herder.pipeline.gate import Gate
from herder.pipeline.lanes import Lanes
from herder.pipeline.offload import Offload
from herder.plugins.hooks import Hooks
from herder.plugins.loading import load_plugins
from herder.routing.router import Router
from herder.server.approvals import ledger_in
from herder.server.decisions import Decisions
from herder.server.readiness import Readiness
from herder.server.readings import Meter
from herder.settings.gateway import GatewaySettings
from herder.store.backends import store_for


class Services:
    def __init__(self, settings: GatewaySettings, kinship: Kinship) -> None:
        self.settings = settings
        self.metrics = Metrics(settings.prometheus_duration_buckets)
        self.metrics.gauge(
            "herder_event_loop_tasks", "Unfinished tasks.", read=lambda: [((), len(asyncio.all_tasks()))]
        )
        self.reloader = Reloader()
        self.hooks = hooks = Hooks(load_plugins(settings.plugins))
        self.peers = peers = Peers(settings.state_url, kinship, self.metrics)
        self.meter = Meter(self.metrics, self.peers.bus)
        self.fleet = Fleet(settings, self.metrics, peers.secret)
        self.fleet.follow_certificates(self.reloader)
        self.registrations = Registrations(self.fleet, peers)
        self.discovery = Discovery(settings, self.fleet, self.metrics)
        bus = peers.bus if peers.hub or settings.state_url else None
        self.router = Router(settings, self.metrics, bus=bus, custom=hooks.score)
        if "plugin" in self.router.policy_names.values():
            hooks.require_scorer()
        self.decisions = Decisions(self.router, self.fleet, peers.bus)
        self.formats = FormatLoader(settings, self.fleet)
        self.fleet.observers += [self.router, self.formats]
        self.catalog = Catalog(settings, self.fleet, self.formats)
        self.store = store_for(settings)
        self.store.screen = hooks.store if hooks.on_store else None
        self.offload = Offload()
        self.gate = Gate(settings, self.metrics, peers.limits, self.reloader)
        self.readiness = Readiness(self.gate, self.catalog, peers.bus)
        self.lanes = Lanes(settings, self.catalog, self.router, self.offload, peers, self.metrics)
        self.tools = ToolLoop(settings, self.lanes.generate, ledger_in(self.store), self.metrics)

    async def start(self) -> None:
        await self.reloader.start()
        await self.store.start()
        await self.formats.start()
        await self.fleet.start()
        await self.peers.start()
        await self.discovery.start()
        await self.tools.start()

    async def close(self) -> None:
        await self.reloader.close()
        await self.gate.close()
        await self.tools.close()
        await self.discovery.close()
        await self.peers.close()
        await self.fleet.close()
        await self.formats.close()
        await self.lanes.media.close()
        await self.store.close()
        self.offload.close()
