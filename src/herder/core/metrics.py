"""Counters and histograms that cost a dictionary update. They are used from the event loop only."""

from bisect import bisect_left
from collections.abc import Callable, Iterable, Sequence

Labels = tuple[str, ...]
Read = Callable[[], Iterable[tuple[Labels, float]]]

MAX_SERIES = 20_000
"""Per metric. Further label sets are counted together, under `OVERFLOW`."""
OVERFLOW = "other"

DURATION_BUCKETS = (
    *(0.001, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 15, 30, 45, 60, 90),
    *(120, 180, 240, 300, 480, 900, 1200, 1800, 2700, 3600, 5400, 7200),
)


class Metric:
    def __init__(self, name: str, description: str, labels: Labels) -> None:
        self.name = name
        self.description = description
        self.labels = labels
        self._overflow = (OVERFLOW,) * len(labels)


class Counter(Metric):
    def __init__(self, name: str, description: str, labels: Labels) -> None:
        super().__init__(name, description, labels)
        self.values: dict[Labels, float] = {}

    def add(self, labels: Labels = (), amount: float = 1) -> None:
        try:
            self.values[labels] += amount
        except KeyError:
            key = labels if len(self.values) < MAX_SERIES else self._overflow
            self.values[key] = self.values.get(key, 0) + amount


class Histogram(Metric):
    def __init__(self, name: str, description: str, labels: Labels, buckets: Sequence[float]) -> None:
        super().__init__(name, description, labels)
        self.buckets = buckets
        self.series: dict[Labels, list[float]] = {}
        """The count in each bucket, the count above the last, and the sum."""

    def observe(self, labels: Labels, value: float) -> None:
        series = self.series.get(labels)
        if series is None:
            key = labels if len(self.series) < MAX_SERIES else self._overflow
            series = self.series.setdefault(key, [0] * (len(self.buckets) + 2))
        series[bisect_left(self.buckets, value)] += 1
        series[-1] += value


class Gauge(Metric):
    """Read from the state that it describes at each scrape, so that it cannot drift."""

    def __init__(self, name: str, description: str, labels: Labels, read: Read, summed: bool) -> None:
        super().__init__(name, description, labels)
        self.read = read
        self.summed = summed
        """Over a gateway's processes. If not, they all see the same thing."""


class Metrics:
    """One gateway's metrics."""

    def __init__(self, duration_buckets: Sequence[float] = ()) -> None:
        self._buckets = sorted(duration_buckets) or DURATION_BUCKETS
        self.all: list[Metric] = []

    def forget(self, label: str, value: str) -> None:
        """Drops the counters of something that is gone for good."""
        for metric in self.all:
            if isinstance(metric, Counter) and label in metric.labels:
                place = metric.labels.index(label)
                metric.values = {key: count for key, count in metric.values.items() if key[place] != value}

    def counter(self, name: str, description: str, *labels: str) -> Counter:
        self.all.append(counter := Counter(name, description, labels))
        return counter

    def histogram(self, name: str, description: str, *labels: str) -> Histogram:
        self.all.append(histogram := Histogram(name, description, labels, self._buckets))
        return histogram

    def gauge(self, name: str, description: str, *labels: str, read: Read, summed: bool = True) -> None:
        self.all.append(Gauge(name, description, labels, read, summed))
