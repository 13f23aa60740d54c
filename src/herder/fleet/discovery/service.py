"""Runs the source that the settings choose."""

import asyncio
import logging
from collections.abc import Awaitable, Callable

from herder.core.errors import SetupError
from herder.core.metrics import Metrics
from herder.fleet.discovery.file import WorkerFile
from herder.fleet.discovery.findings import Findings
from herder.fleet.discovery.reconciler import Reconciler
from herder.fleet.registry import Fleet
from herder.settings.gateway import GatewaySettings

log = logging.getLogger(__name__)

RESTART_SECS = 5.0

Duty = Callable[[], Awaitable[None]]


class Discovery:
    def __init__(self, settings: GatewaySettings, fleet: Fleet, metrics: Metrics) -> None:
        self._settings = settings
        self._fleet = fleet
        self._metrics = metrics
        self._tasks: list[asyncio.Task[None]] = []

    async def start(self) -> None:
        """Raises `SetupError` for what waiting cannot mend. It does not wait for the first workers."""
        settings = self._settings
        if not (provider := _provider(settings)):
            return
        findings = Findings(provider, self._metrics, self._fleet.changed)
        duties: list[Duty] = [Reconciler(self._fleet, findings, self._metrics).run]
        if path := settings.discovery_file:
            duties.append(WorkerFile(path, settings.discovery_check_interval_secs, findings).follow)
        else:
            from herder.fleet.discovery.watch import pod_watches

            duties += [watch.follow for watch in await pod_watches(settings, findings)]
        self._tasks = [asyncio.create_task(_keep_running(duty)) for duty in duties]

    async def close(self) -> None:
        for task in self._tasks:
            task.cancel()
        await asyncio.gather(*self._tasks, return_exceptions=True)


def _provider(settings: GatewaySettings) -> str | None:
    provider = settings.discovery_provider or ("kubernetes" if settings.service_discovery else None)
    if provider == "file" and settings.service_discovery:
        raise SetupError("Give --service-discovery or --discovery-provider file, not both")
    if (provider == "file") != bool(settings.discovery_file):
        raise SetupError("--discovery-provider file and --discovery-file need each other")
    selects = (
        settings.selector + settings.encode_selector + settings.prefill_selector + settings.decode_selector
    )
    if selects and provider != "kubernetes":
        log.warning("Selectors have no effect without --service-discovery")
    return provider


async def _keep_running(duty: Duty) -> None:
    while True:
        try:
            await duty()
        except Exception:
            log.exception("Discovery failed, and starts again")
            await asyncio.sleep(RESTART_SECS)
