"""Counters and histograms that cost an addition. They are used from the event loop only."""

from bisect import bisect_left
from collections.abc import Callable, Collection, Iterable, Sequence
from typing import Any, TypeVar

KeyT = TypeVar("KeyT")
ValueT = TypeVar("ValueT")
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

    def _within_limit(self, labels: Labels, known: Collection[Labels]) -> Labels:
        return labels if labels in known or len(known) < MAX_SERIES else (OVERFLOW,) * len(labels)


class Cell:
    """One series of a counter."""

    __slots__ = ("value",)

    def __init__(self) -> None:
        self.value: float = 0


class Series:
    """One series of a histogram."""

    __slots__ = ("_buckets", "counts", "total")

    def __init__(self, buckets: Sequence[float]) -> None:
        self._buckets = buckets
        self.counts = [0] * (len(buckets) + 1)
        """In each bucket, and above the last."""
        self.total = 0.0

    def observe(self, value: float) -> None:
        self.counts[bisect_left(self._buckets, value)] += 1
        self.total += value


class ByKey(dict[KeyT, ValueT]):
    """Keeps the series that every request adds to, so that all of them cost one look-up."""

    def __init__(self, make: Callable[[KeyT], ValueT]) -> None:
        self._make = make

    def __missing__(self, key: KeyT) -> ValueT:
        if len(self) >= MAX_SERIES:
            self.clear()
        made = self[key] = self._make(key)
        return made


class Counter(Metric):
    def __init__(self, name: str, description: str, labels: Labels) -> None:
        super().__init__(name, description, labels)
        self.cells: dict[Labels, Cell] = {}

    @property
    def values(self) -> dict[Labels, float]:
        return {labels: cell.value for labels, cell in self.cells.items()}

    def add(self, labels: Labels = (), amount: float = 1) -> None:
        (self.cells.get(labels) or self.cell(labels)).value += amount

    def cell(self, labels: Labels) -> Cell:
        return self.cells.setdefault(self._within_limit(labels, self.cells), Cell())


class Histogram(Metric):
    def __init__(self, name: str, description: str, labels: Labels, buckets: Sequence[float]) -> None:
        super().__init__(name, description, labels)
        self.buckets = buckets
        self.series: dict[Labels, Series] = {}

    def observe(self, labels: Labels, value: float) -> None:
        (self.series.get(labels) or self.series_of(labels)).observe(value)

    def series_of(self, labels: Labels) -> Series:
        return self.series.setdefault(self._within_limit(labels, self.series), Series(self.buckets))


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
        self._all: list[Metric] = []
        self._kept: list[ByKey[Any, Any]] = []
        self.before_reading: list[Callable[[], None]] = []
        """For what is counted in batches."""

    def read(self) -> list[Metric]:
        for catch_up in self.before_reading:
            catch_up()
        return self._all

    def by_key(self, make: Callable[[KeyT], ValueT]) -> ByKey[KeyT, ValueT]:
        self._kept.append(kept := ByKey(make))
        return kept

    def forget(self, label: str, value: str) -> None:
        """Drops the counters of something that is gone for good."""
        for kept in self._kept:
            kept.clear()
        for metric in self.read():
            if isinstance(metric, Counter) and label in metric.labels:
                place = metric.labels.index(label)
                metric.cells = {key: cell for key, cell in metric.cells.items() if key[place] != value}

    def counter(self, name: str, description: str, *labels: str) -> Counter:
        self._all.append(counter := Counter(name, description, labels))
        return counter

    def histogram(self, name: str, description: str, *labels: str) -> Histogram:
        self._all.append(histogram := Histogram(name, description, labels, self._buckets))
        return histogram

    def gauge(self, name: str, description: str, *labels: str, read: Read, summed: bool = True) -> None:
        self._all.append(Gauge(name, description, labels, read, summed))
