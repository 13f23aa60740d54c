"""The score of `cache_aware`: what placing a request on a worker costs everyone, in tokens of prefill."""

from collections import defaultdict, deque
from collections.abc import Sequence

from herder.routing.candidate import Candidate
from herder.routing.policy import Candidates, Placement
from herder.routing.trail import Run, Trail

MISS_WEIGHT = 3.0
WINDOW = 25
DECODE_WEIGHT = 0.5


class CacheCost:
    def __init__(self) -> None:
        self._working_sets: defaultdict[int, Trail] = defaultdict(Trail)
        self._window: deque[tuple[int, Run]] = deque()

    def score(self, placement: Placement, candidates: Candidates) -> Sequence[float]:
        pace, now, scale = placement.pace, placement.now, placement.scale
        rate, length = pace.prefill_rate.value, len(placement.prompt.ids)
        sets = [self._working_sets[one.seed].size for one in candidates]
        per_block = len(sets) / (sum(sets) or 1)
        loads = [one.worker.load + one.report.others_load for one in candidates]
        per_request = DECODE_WEIGHT * pace.decode_secs.value * rate / (16 + sum(loads) / len(loads))
        return [
            one.backlog.tokens(now, rate)
            + (length - one.cached) * scale * (MISS_WEIGHT + blocks * per_block)
            + load * per_request
            for one, blocks, load in zip(candidates, sets, loads, strict=True)
        ]

    def record(self, placement: Placement, chosen: Candidate) -> None:
        prompt, sets = placement.prompt, self._working_sets
        if sets:
            self._window.append((chosen.seed, sets[chosen.seed].add(prompt.keys, prompt.salt)))
        while len(self._window) > WINDOW * len(sets):
            seed, run = self._window.popleft()
            sets[seed].cut(run)
