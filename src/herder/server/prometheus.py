"""Serves the gateway's metrics in Prometheus's text format."""

import asyncio
from collections.abc import Awaitable, Callable, Iterable
from itertools import accumulate
from typing import TYPE_CHECKING

from herder.server.readings import Reading, Readings
from herder.server.visit import Access, Route, Visit

if TYPE_CHECKING:
    from prometheus_client import Metric as Family

CONTENT_TYPE = "text/plain; version=0.0.4"


def metrics_route(read: Callable[[], Awaitable[Readings]]) -> Route:
    async def scrape(visit: Visit) -> None:
        visit.reply.send(await exposition(await read()), 200, CONTENT_TYPE)

    return Route("GET", "/metrics", scrape, Access.PUBLIC)


async def exposition(readings: Readings) -> bytes:
    return await asyncio.to_thread(rendered, (_family(name, one) for name, one in readings.items()))


def rendered(families: Iterable["Family"]) -> bytes:
    from prometheus_client import generate_latest

    class Collected:
        def collect(self) -> Iterable["Family"]:
            return families

    return generate_latest(Collected())


def _family(name: str, reading: Reading) -> "Family":
    from prometheus_client import core

    if reading.kind == "histogram":
        histogram = core.HistogramMetricFamily(name, reading.description, labels=reading.labels)
        bounds = [*(f"{bound:g}" for bound in reading.buckets), "+Inf"]
        for labels, (*counts, total) in reading.series.items():
            histogram.add_metric(labels, list(zip(bounds, accumulate(counts), strict=True)), total)
        return histogram
    kind = core.CounterMetricFamily if reading.kind == "counter" else core.GaugeMetricFamily
    family = kind(name, reading.description, labels=reading.labels)
    for labels, (value,) in reading.series.items():
        family.add_metric(labels, value)
    return family
