"""The fleet's metrics, under SMG's names."""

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


def add_fleet_gauges(metrics: Metrics, members: Collection["Member"]) -> None:
    def per_worker(
        name: str, description: str, value: Callable[["Member"], float], summed: bool = False
    ) -> None:
        metrics.gauge(
            name,
            description,
            "worker",
            read=lambda: [((m.worker.url,), value(m)) for m in members],
            summed=summed,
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

    per_worker(
        "smg_worker_health", "1 for a worker that passes its checks.", lambda m: m.health is Status.READY
    )
    per_worker(
        "smg_worker_requests_active", "Requests that a worker holds.", lambda m: m.worker.own_load, True
    )
    per_worker("smg_worker_cb_state", "0 closed, 1 open, 2 half open.", lambda m: m.breaker.state)
    metrics.gauge(
        "smg_worker_pool_size",
        "Registered workers.",
        *("worker_type", "connection_mode", "model"),
        read=lambda: Counter((m.worker.role, m.connection_mode, m.model) for m in members).items(),
        summed=False,
    )
    for name, field in ENGINE_GAUGES.items():
        per_rank(name, field)
