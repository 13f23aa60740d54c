"""What the fleet tells those who keep state about its workers."""

from typing import Protocol

from herder.core.cache_events import CacheBatch
from herder.fleet.worker import Worker


class FleetObserver(Protocol):
    def worker_joined(self, worker: Worker) -> None:
        """Its `info` is known. Called again, after `worker_left`, if that changes."""

    def worker_left(self, worker: Worker) -> None:
        """Leases on it may still be open."""

    def cache_lost(self, worker: Worker) -> None:
        """It was flushed or restarted, or its event stream broke: what is known of its cache is void."""

    def cache_changed(self, worker: Worker, batch: CacheBatch) -> None: ...
