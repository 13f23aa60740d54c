"""The prefix index over one list of candidates."""

from collections.abc import Sequence

from herder.fleet.worker import Worker
from herder.routing.candidate import Candidate
from herder.routing.fingerprint import Fingerprint


class Pool:
    def __init__(self, workers: Sequence[Worker], candidates: list[Candidate]) -> None:
        self.workers = workers
        self.candidates = candidates
        self.worker_ids = [worker.id for worker in workers]
        self._shared_start = 0

    def look_up(self, prompt: Fingerprint, now: float) -> int:
        """Sets each candidate's `cached`, and returns the greatest.

        Most workers have just the shared start of a prompt, so each is first asked about the depth of the
        one before it, and only the others are bisected.
        """
        guess, depths = self._shared_start, []
        for one in self.candidates:
            if one.worker.reports is not one.report.loads:
                one.read_report()
            one.cached = depth = one.cache.depth(prompt, now, guess)
            depths.append(depth)
            guess = depth or guess
        self._shared_start = guess
        # Bisection cannot see a hole, so the worker that looks best is checked more closely.
        while deepest := max(depths):
            place = depths.index(deepest)
            best = self.candidates[place]
            if best.cache.exact:
                best.cached = depths[place] = best.cache.depth(prompt, now, deepest, unbroken=True)
            if best.cached >= deepest:
                return best.cached
        return 0
