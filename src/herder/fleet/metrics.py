"""The fleet's metrics, under SMG's names."""

import time
from collections import Counter
from collections.abc import Callable, Collection
from operator import attrgetter
from typing import TYPE_CHECKING

from herder.core.metrics import Labels, Metrics
from herder.fleet.worker import Status

if TYPE_CHECKING:
    from herder.fleet.member import Member

ENGINE_GAUGES = {
    "running_requests": "num_running_reqs",
    "waiting_requests": "num_waiting_reqs",
    "token_usage": "token_usage",
    "gen_throughput": "gen_throughput",
    "cache_hit_rate": "cache_hit_rate",
}

REMOVED_SECS = 300.0
MAX_REMOVED = 1000


class Removed:
    """The URLs of the workers that were removed lately, so that a scrape shows that they went."""

    def __init__(self) -> None:
        self._when: dict[str, float] = {}

    def add(self, url: str) -> None:
        self._when[url] = time.monotonic()
        if len(self._when) > MAX_REMOVED:
            del self._when[next(iter(self._when))]

    def discard(self, url: str) -> None:
        self._when.pop(url, None)

    def readings(self) -> list[tuple[Labels, float]]:
        oldest = time.monotonic() - REMOVED_SECS
        return [((url,), -1) for url, when in self._when.items() if when > oldest]


class FleetCounters:
    def __init__(self, metrics: Metrics) -> None:
        self.transitions = metrics.counter(
            "smg_worker_cb_transitions_total", "Changes of a breaker's state.", "worker", "from", "to"
        )
        self.outcomes = metrics.counter(
            "smg_worker_cb_outcomes_total", "Outcomes that a breaker counted.", "worker", "outcome"
        )
        self.checks = metrics.counter(
            "smg_worker_health_checks_total", "Health checks.", "worker_type", "result"
        )
        self.subscription_failures = metrics.counter(
            "smg_kv_event_subscription_failures_total", "KV event streams that broke.", "worker", "reason"
        )


def add_fleet_gauges(metrics: Metrics, members: Collection["Member"], removed: Removed) -> None:
    def of_each(value: Callable[["Member"], float]) -> list[tuple[Labels, float]]:
        return [((member.worker.url,), value(member)) for member in members]

    def state(name: str, description: str, value: Callable[["Member"], float]) -> None:
        metrics.gauge(
            name,
            f"{description}; -1 for one that was removed.",
            "worker",
            read=lambda: of_each(value) + removed.readings(),
            summed=False,
        )

    def per_rank(name: str, field: str) -> None:
        value = attrgetter(field)

        def read() -> list[tuple[Labels, float]]:
            return [
                ((member.worker.url, member.model, str(load.dp_rank)), value(load))
                for member in members
                for load in member.worker.reports
            ]

        metrics.gauge(
            f"smg_engine_{name}",
            f"The engine's own {field}.",
            "worker",
            "model",
            "dp_rank",
            read=read,
            summed=False,
        )

    state("smg_worker_health", "1 for a worker that passes its checks", lambda m: m.health is Status.READY)
    state(
        "smg_worker_cb_state", "A worker's breaker: 0 closed, 1 open, 2 half open", lambda m: m.breaker.state
    )
    metrics.gauge(
        "smg_worker_requests_active",
        "Requests that a worker holds.",
        "worker",
        read=lambda: of_each(lambda m: m.worker.own_load),
    )
    metrics.gauge(
        "smg_worker_pool_size",
        "Registered workers.",
        *("worker_type", "connection_mode", "model"),
        read=lambda: Counter((m.worker.role, m.connection_mode, m.model) for m in members).items(),
        summed=False,
    )
    for name, field in ENGINE_GAUGES.items():
        per_rank(name, field)
