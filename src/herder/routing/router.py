"""Chooses a worker for each attempt."""

import time
from collections.abc import Callable, Sequence
from itertools import count

from msgspec import Struct

from herder.core.cache_events import CacheBatch
from herder.core.metrics import Metrics
from herder.fleet.lease import Lease
from herder.fleet.worker import Worker
from herder.routing.query import Query
from herder.settings.routing import RoutingSettings


class Router:
    def __init__(
        self, settings: RoutingSettings, metrics: Metrics, clock: Callable[[], float] = time.monotonic
    ) -> None:
        self.policy_name: str = settings.policy
        self._turns = count()

    def study(self, query: Query) -> None:
        """Hashes the prompt ahead of `lease`. It may be called from any thread."""

    def lease(self, query: Query, candidates: Sequence[Worker]) -> Lease:
        return Lease(candidates[next(self._turns) % len(candidates)])

    def recent(self, limit: int) -> list[Struct]:
        return []

    def explain(self, request_id: str) -> Struct | None:
        return None

    def worker_joined(self, worker: Worker) -> None: ...

    def worker_left(self, worker: Worker) -> None: ...

    def cache_lost(self, worker: Worker) -> None: ...

    def cache_changed(self, worker: Worker, batch: CacheBatch) -> None: ...
