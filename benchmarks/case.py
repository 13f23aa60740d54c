"""What a benchmark case is given, and what it reports."""

import statistics
from collections.abc import Awaitable, Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field

from benchmarks.processes import GATEWAYS


@dataclass(frozen=True, kw_only=True)
class Options:
    rounds: int = 5
    gateways: Sequence[str] = GATEWAYS

    def turns(self) -> Iterator[tuple[int, str]]:
        """Each round's number with each gateway. Who goes first alternates, so drift favours neither."""
        for number in range(self.rounds):
            for name in self.gateways[:: -1 if number % 2 else 1]:
                yield number, name


@dataclass(frozen=True)
class Figure:
    """One row of the table. Its targets are Herder's, and apply to the medians."""

    name: str
    unit: str
    samples: dict[str, list[float]] = field(default_factory=dict)
    """For each gateway, a value from each round."""
    max_ratio: float | None = None
    """Of Herder's figure to the baseline's."""
    min_ratio: float | None = None
    max_value: float | None = None
    min_value: float | None = None
    baseline: str = "smg"
    binds_all: bool = False
    """Whether `max_value` is a condition of a valid measurement, which every gateway's run must meet."""

    def add(self, gateway: str, value: float) -> None:
        self.samples.setdefault(gateway, []).append(value)

    @property
    def medians(self) -> Mapping[str, float]:
        return {gateway: statistics.median(values) for gateway, values in self.samples.items()}

    @property
    def ratio(self) -> float | None:
        medians = self.medians
        if "herder" not in medians or not medians.get(self.baseline):
            return None
        return medians["herder"] / medians[self.baseline]

    @property
    def passed(self) -> bool | None:
        """None if there is no target, or a gateway that it needs was not run."""
        ratio = self.ratio
        checks = [
            value <= self.max_value
            for gateway, value in self.medians.items()
            if self.max_value is not None and (self.binds_all or gateway == "herder")
        ]
        if "herder" in self.samples and self.min_value is not None:
            checks.append(self.medians["herder"] >= self.min_value)
        if ratio is not None and self.max_ratio is not None:
            checks.append(ratio <= self.max_ratio)
        if ratio is not None and self.min_ratio is not None:
            checks.append(ratio >= self.min_ratio)
        return all(checks) if checks else None


class Invalid(Exception):
    """The figures would mean nothing: a reply was wrong, say. The case fails with this message."""


Case = Callable[[Options], Awaitable[Sequence[Figure]]]
"""Its docstring is shown in `--help`. A module of this package lists its cases by name in `CASES`."""
