"""What the router knows of one worker."""

from collections.abc import Sequence

from herder.core.capabilities import Load
from herder.fleet.worker import Worker
from herder.routing.backlog import Backlog
from herder.routing.cache import WorkerCache
from herder.routing.fingerprint import text_hash
from herder.routing.trail import Trail


class Report:
    """A worker's own figures over all its ranks, beside what we had sent it when they came."""

    def __init__(self, loads: Sequence[Load], our_load: int, our_waiting: int) -> None:
        self.loads = loads
        self.waiting = sum(load.num_waiting_reqs for load in loads)
        self.waiting_tokens = sum(load.num_waiting_uncached_tokens for load in loads)
        self.throughput = sum(load.gen_throughput for load in loads)
        self.capacity = sum(load.max_total_num_tokens for load in loads)
        self.kv_usage = sum(load.token_usage for load in loads) / len(loads) if loads else 0.0
        self.our_load = our_load
        self.our_waiting = our_waiting
        self.others_load = max(sum(load.num_running_reqs for load in loads) + self.waiting - our_load, 0)
        """The requests that reached it by another way than this gateway."""
        self.requests_since = 0
        self.tokens_since = 0.0


class Candidate:
    __slots__ = ("backlog", "cache", "cached", "last_turn", "report", "seed", "worker", "working_set")

    def __init__(self, worker: Worker, cache: WorkerCache) -> None:
        self.worker = worker
        self.cache = cache
        self.backlog = Backlog()
        self.working_set = Trail()
        """The blocks of its share of the fleet's latest requests."""
        self.report = Report((), 0, 0)
        self.seed = text_hash(worker.url)
        """The same in every gateway, and after a restart."""
        self.last_turn = 0
        """The number of the last decision that chose it."""
        self.cached = 0
        """How much it has of the prompt that is being placed."""

    def read_report(self, released: int = 0) -> None:
        """Called before anything changes our counts, so that a report meets the counts of its own time."""
        if self.worker.reports is not self.report.loads:
            self.report = Report(self.worker.reports, self.worker.load + released, len(self.backlog))
            self.cache.capacity = self.report.capacity

    @property
    def waiting(self) -> int:
        """The reported queue, less what we have seen leave it since."""
        return self.report.waiting - max(self.report.our_waiting - len(self.backlog), 0)

    @property
    def kv_usage(self) -> float:
        """The reported share of the cache in use, less that of the requests that have ended since."""
        report = self.report
        if self.worker.load >= report.our_load:
            return report.kv_usage
        return (
            report.kv_usage * (self.worker.load + report.others_load) / (report.our_load + report.others_load)
        )
