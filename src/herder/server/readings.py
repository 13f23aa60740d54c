"""The gateway's metrics at one moment, summed over its processes."""

import asyncio
from collections.abc import Iterable
from typing import Literal

from msgspec import Struct

from herder.core.metrics import Counter, Gauge, Histogram, Labels, Metric, Metrics
from herder.peers.bus import Bus


class Reading(Struct, array_like=True):
    kind: Literal["counter", "histogram", "gauge", "view"]
    """A view is a gauge of something that all processes see, so it is not summed."""
    description: str
    labels: Labels
    series: dict[Labels, list[float]]
    """One value each. A histogram has the count in each bucket, the count above the last, and the sum."""
    buckets: tuple[float, ...] = ()


Readings = dict[str, Reading]
"""By the metric's name."""


class Meter:
    def __init__(self, metrics: Metrics, bus: Bus) -> None:
        self._metrics = metrics
        self.question = bus.question("metrics", bool, Readings, self._own)

    async def read(self) -> Readings:
        return combined(await self.question.ask_processes(True))

    async def _own(self, _: bool) -> Readings:
        readings = {metric.name: _reading(metric) for metric in self._metrics.read()}
        return readings | await asyncio.to_thread(_process_readings)


def combined(parts: Iterable[Readings]) -> Readings:
    total: Readings = {}
    for readings in parts:
        for name, one in readings.items():
            fresh = Reading(one.kind, one.description, one.labels, {}, one.buckets)
            series, merge = total.setdefault(name, fresh).series, max if one.kind == "view" else sum
            for labels, values in one.series.items():
                known = series.get(labels)
                series[labels] = list(map(merge, zip(known, values, strict=True))) if known else values
    return total


def _reading(metric: Metric) -> Reading:
    if isinstance(metric, Histogram):
        series = {labels: [*one.counts, one.total] for labels, one in metric.series.items()}
        return Reading("histogram", metric.description, metric.labels, series, tuple(metric.buckets))
    if isinstance(metric, Counter):
        series = {labels: [value] for labels, value in metric.values.items()}
        return Reading("counter", metric.description, metric.labels, series)
    assert isinstance(metric, Gauge)
    series = {labels: [float(value)] for labels, value in metric.read()}
    return Reading("gauge" if metric.summed else "view", metric.description, metric.labels, series)


def _process_readings() -> Readings:
    from prometheus_client import PROCESS_COLLECTOR

    readings = {}
    for family in PROCESS_COLLECTOR.collect():
        name, _, value, *_ = family.samples[0]
        reading = readings[name] = Reading("gauge", family.documentation, (), {(): [value]})
        if family.type == "counter":
            reading.kind = "counter"
        elif name == "process_start_time_seconds":
            reading.kind = "view"
    return readings
