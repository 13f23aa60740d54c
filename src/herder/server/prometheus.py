"""Serves the gateway's metrics in Prometheus's text format."""

import asyncio
from collections.abc import Iterable
from itertools import accumulate
from typing import TYPE_CHECKING

from herder.core.metrics import Counter, Gauge, Histogram, Labels, Metric, Metrics
from herder.server.visit import Access, Route, Visit

if TYPE_CHECKING:
    from prometheus_client import Metric as Family

Snapshot = list[tuple[Metric, list[tuple[Labels, list[float]]]]]


def metrics_route(metrics: Metrics) -> Route:
    async def scrape(visit: Visit) -> None:
        snapshot = [(metric, _series(metric)) for metric in metrics.all]
        visit.reply.send(await asyncio.to_thread(_render, snapshot), 200, "text/plain; version=0.0.4")

    return Route("GET", "/metrics", scrape, Access.PUBLIC)


def _series(metric: Metric) -> list[tuple[Labels, list[float]]]:
    if isinstance(metric, Histogram):
        return [(labels, counts[:]) for labels, counts in metric.series.items()]
    assert isinstance(metric, Counter | Gauge)
    values = metric.values.items() if isinstance(metric, Counter) else metric.read()
    return [(labels, [float(value)]) for labels, value in values]


def _render(snapshot: Snapshot) -> bytes:
    from prometheus_client import PROCESS_COLLECTOR, core, generate_latest

    class Collected:
        def collect(self) -> Iterable["Family"]:
            yield from PROCESS_COLLECTOR.collect()
            for metric, series in snapshot:
                if isinstance(metric, Histogram):
                    histogram = core.HistogramMetricFamily(
                        metric.name, metric.description, labels=metric.labels
                    )
                    bounds = [*map(str, metric.buckets), "+Inf"]
                    for labels, (*counts, total) in series:
                        histogram.add_metric(
                            labels, list(zip(bounds, accumulate(counts), strict=True)), total
                        )
                    yield histogram
                else:
                    kind = core.CounterMetricFamily if isinstance(metric, Counter) else core.GaugeMetricFamily
                    family = kind(metric.name, metric.description, labels=metric.labels)
                    for labels, (value,) in series:
                        family.add_metric(labels, value)
                    yield family

    return generate_latest(Collected())
