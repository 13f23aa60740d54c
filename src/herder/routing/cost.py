"""The score of `cache_aware`: what placing a request on a worker costs everyone, in tokens of prefill."""

from collections import deque
from collections.abc import Sequence

from herder.routing.candidate import Candidate
from herder.routing.policy import Candidates, Placement
from herder.routing.trail import Run, Trail

MISS_WEIGHT = 3.0
"""A missed token is waited for by its own request and by those behind it, and evicts another."""
WORKING_SET_WEIGHT = 0.5
WINDOW = 25
"""Working sets are taken over this many of the latest requests for each worker."""
KV_WEIGHT = 0.3
MAX_KV_USAGE = 0.95
DECODE_WEIGHT = 1.0
BATCH_SCALE = 16
"""About the batch at which a decode step takes twice as long as it does for one request."""


class CacheCost:
    def __init__(self) -> None:
        self._window: deque[tuple[Trail, Run]] = deque()
        self._workers = 0

    def score(self, placement: Placement, candidates: Candidates) -> Sequence[float]:
        pace, now, scale, count = placement.pace, placement.now, placement.scale, len(candidates)
        rate, length, blocks = pace.prefill_rate.value, len(placement.prompt.ids), len(placement.prompt.keys)
        self._workers = count
        loads = [one.worker.load + one.report.others_load for one in candidates]
        least = min(loads)
        # Squared, so that a few more requests cost less than a short queue, and many more cost a miss.
        per_excess = DECODE_WEIGHT * pace.decode_secs.value * rate / (BATCH_SCALE + sum(loads) / count) ** 2
        # Counting this prompt in keeps the ratio near 1 while the sets are still small.
        mean_set = sum([one.working_set.size for one in candidates]) / count + blocks
        per_block = WORKING_SET_WEIGHT / (mean_set or 1)
        base_weight = MISS_WEIGHT + blocks * per_block
        scores = []
        for one, load in zip(candidates, loads, strict=True):
            weight = base_weight + one.working_set.size * per_block
            if one.report.kv_usage:
                usage = min(one.kv_usage, MAX_KV_USAGE)
                weight += KV_WEIGHT * usage / (1 - usage)
            excess = load - least
            backlog = one.backlog.tokens(now, rate) if load else 0.0
            scores.append(backlog + (length - one.cached) * scale * weight + excess * excess * per_excess)
        return scores

    def record(self, placement: Placement, chosen: Candidate) -> None:
        if not self._workers:
            return  # There has never been a choice to make.
        prompt, window, used = placement.prompt, self._window, chosen.working_set
        window.append((used, used.add(prompt.keys, prompt.salt, chosen.cached // prompt.grain)))
        # It shrinks slowly, since a retry sees fewer workers than there are.
        for _ in range(min(len(window) - WINDOW * self._workers, 2)):
            used, run = window.popleft()
            used.cut(run)
