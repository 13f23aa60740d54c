"""What one request adds to the router's picture of its worker, whichever process placed it."""

from herder.routing.candidate import Candidate
from herder.routing.policy import Placement


class Booking:
    __slots__ = ("_claim", "_pace", "candidate", "waiting")

    def __init__(self, placement: Placement, candidate: Candidate, uncached: float, streams: bool) -> None:
        self.candidate = candidate
        self.waiting = True
        self._pace = placement.pace
        self._claim = candidate.cache.claim(placement.prompt, candidate.cached, placement.now)
        candidate.backlog.add(self, uncached, streams, placement.now)
        candidate.report.requests_since += 1
        candidate.report.tokens_since += placement.tokens

    def prefilled(self, now: float) -> float:
        """Returns the seconds that the worker spent on the prompt."""
        candidate, self.waiting = self.candidate, False
        candidate.read_report()
        candidate.cache.fulfil(self._claim, now)
        return candidate.backlog.remove(self, now, self._pace.prefill_rate.value)

    def released(self, read: bool, now: float) -> None:
        """Called once the load has dropped. `read` says whether the worker started on the prompt."""
        candidate = self.candidate
        candidate.read_report(released=1)
        if self.waiting:
            candidate.backlog.cancel(self)
            (candidate.cache.fulfil if read else candidate.cache.withdraw)(self._claim, now)
