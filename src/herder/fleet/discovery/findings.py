"""What a source of workers last said."""

import logging
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Literal

from herder.core.metrics import Metrics
from herder.engines.urls import WorkerUrl, parse_worker_url
from herder.fleet.spec import WorkerSpec

log = logging.getLogger(__name__)

Place = tuple[str, int, str]


def place_of(url: WorkerUrl) -> Place:
    """One server has one place, whatever scheme or rank a URL gives it."""
    return url.host, url.port, url.prefix


@dataclass(frozen=True)
class Found:
    instance: str
    """Another one at the same address is another worker, with an empty cache and perhaps another model."""
    spec: WorkerSpec
    created: str = ""
    """Of two that claim one place, the later has it."""
    warnings: tuple[str, ...] = ()

    @cached_property
    def place(self) -> Place:
        return place_of(parse_worker_url(self.spec.url))

    @cached_property
    def origin(self) -> str:
        """All that cannot change in a registered worker."""
        return f"{self.instance} {self.spec.worker_type} {self.spec.url}"


class Findings:
    """A source has parts that fail on their own: a watch for each role, or the one file."""

    def __init__(self, source: str, metrics: Metrics, changed: Callable[[], None]) -> None:
        self.source = source
        self._changed = changed
        self._parts: dict[str, dict[str, list[Found]]] = {}
        self._problems: dict[str, str] = {}
        self._errors = metrics.counter(
            "smg_discovery_snapshot_errors_total", "Failed reads of the source.", "source", "reason"
        )

    def all(self) -> list[Found]:
        return [found for part in self._parts.values() for entry in part.values() for found in entry]

    def replace(self, part: str, entries: Mapping[str, list[Found]]) -> None:
        kept = {key: workers for key, workers in entries.items() if workers}
        if kept != self._parts.setdefault(part, {}):
            self._parts[part] = kept
            self._changed()

    def update(self, part: str, key: str, workers: list[Found]) -> None:
        entries = self._parts[part]
        before = entries.pop(key, [])
        if workers:
            entries[key] = workers
        if workers != before:
            self._changed()

    def failed(self, part: str, reason: Literal["unreadable", "invalid"], problem: str) -> None:
        """What the part said before stands. A problem is logged once, however long it lasts."""
        self._errors.add((self.source, reason))
        if problem not in self._problems.values():
            log.warning("Discovery keeps the workers that it has. %s", problem)
        self._problems[part] = problem

    def succeeded(self, part: str) -> None:
        if self._problems.pop(part, None) and not self._problems:
            log.info("Discovery works again")
