"""`/engine_metrics`: the workers' own Prometheus metrics, merged."""

import asyncio
import logging
from collections.abc import Mapping
from typing import TYPE_CHECKING

from herder.core.errors import Unavailable, WorkerError
from herder.engines.base import ExportsMetrics
from herder.fleet.health import within
from herder.server.profile_routes import servers_of
from herder.server.prometheus import CONTENT_TYPE, rendered
from herder.server.services import Services
from herder.server.visit import Access, Route, Visit

if TYPE_CHECKING:
    from prometheus_client import Metric as Family

log = logging.getLogger(__name__)

WORKER_LABEL = "worker_addr"
SCRAPE_SECS = 5.0
SCRAPES_AT_ONCE = 32
MAX_TOTAL_BYTES = 32 * 2**20


def engine_metrics_route(services: Services) -> Route:
    return Route("GET", "/engine_metrics", _Scraper(services).answer, Access.ADMIN)


class _Scraper:
    """Requests that overlap share one round, so that their number does not add to the work."""

    def __init__(self, services: Services) -> None:
        self._services = services
        self._round: asyncio.Task[bytes] | None = None

    async def answer(self, visit: Visit) -> None:
        if self._round is None or self._round.done():
            self._round = asyncio.create_task(self._collect())
        if not (text := await asyncio.shield(self._round)):
            raise Unavailable("No worker gave any metrics", code="no_engine_metrics", retry_after=1)
        visit.reply.send(text, 200, CONTENT_TYPE)

    async def _collect(self) -> bytes:
        texts: dict[str, bytes] = {}
        slots, room = asyncio.Semaphore(SCRAPES_AT_ONCE), MAX_TOTAL_BYTES

        async def scrape(address: str, engine: object) -> None:
            nonlocal room
            if not isinstance(engine, ExportsMetrics):
                return
            try:
                async with slots:
                    text = await within(SCRAPE_SECS, engine.metrics())
            except WorkerError as error:
                log.debug("No metrics from worker %s: %s", address, error.message)
                return
            if len(text) > room:
                log.warning(
                    "The metrics of worker %s are left out: all are over %d bytes", address, MAX_TOTAL_BYTES
                )
            else:
                texts[address], room = text, room - len(text)

        servers = servers_of(list(self._services.fleet.members.values()))
        await asyncio.gather(*(scrape(address, member.engine) for address, member in servers.items()))
        return await asyncio.to_thread(merged, texts)


def merged(texts: Mapping[str, bytes]) -> bytes:
    from prometheus_client.parser import text_string_to_metric_families

    families: dict[str, Family] = {}
    for address, text in sorted(texts.items()):
        try:
            own = list(text_string_to_metric_families(text.decode()))
        except (ValueError, IndexError):
            log.warning("The metrics of worker %s are not in Prometheus's text format", address)
            continue
        for family in own:
            samples, family.samples = family.samples, []
            families.setdefault(family.name, family).samples += (
                sample._replace(labels={**sample.labels, WORKER_LABEL: address}) for sample in samples
            )
    return rendered(families.values())
