"""The score of `cache_aware`: what placing a request on a worker costs everyone, in tokens of prefill."""

from collections import deque
from collections.abc import Sequence

from herder.routing.candidate import Candidate
from herder.routing.policy import Candidates, Placement
from herder.routing.trail import Run, Trail

MISS_WEIGHT = 3.0
"""A missed token is waited for by its own request and by those behind it, and evicts another."""
WORKING_SET_WEIGHT = 0.8
KV_WEIGHT = 0.3
MAX_KV_USAGE = 0.95
POPULAR_WEIGHT = 0.25
"""What is left of a miss on a prefix that very many prompts start with: they will all use the new copy."""
FORKS_TO_COME = 3
"""How many more prompts are expected to start with a prefix, for each that has."""
FORK_BLOCKS = 2
DECODE_WEIGHT = 0.15
BATCH_SCALE = 16
"""About the batch at which a decode step takes twice as long as it does for one request."""
MAX_PREFILL_RATE = 50_000
"""A server that opens its stream before it has read the prompt must not make the cache look worthless."""
WINDOW = 25
"""How many of the latest requests are remembered, for each worker."""


class CacheCost:
    def __init__(self) -> None:
        self._window: deque[tuple[Trail, Run, int | None]] = deque()
        self._forks: dict[int | None, int] = {}
        """For each prefix, the requests in the window that went their own way from there."""
        self._workers = 0

    def score(self, placement: Placement, candidates: Candidates) -> Sequence[float]:
        pace, prompt, now, scale = placement.pace, placement.prompt, placement.now, placement.scale
        rate, deepest, blocks = pace.prefill_rate.value, placement.deepest, len(prompt.keys)
        self._workers = count = len(candidates)

        loads = [one.worker.load + one.report.others_load for one in candidates]
        decode = pace.decode_secs.value * min(rate, MAX_PREFILL_RATE)
        per_request = DECODE_WEIGHT * decode / (BATCH_SCALE + sum(loads) / count)

        # Counting this prompt in keeps the ratio of working sets near 1 while they are still small.
        mean_set = sum([one.working_set.size for one in candidates]) / count + blocks
        per_block = WORKING_SET_WEIGHT / (mean_set or 1)

        own_share = 1 / (1 + FORKS_TO_COME * self._forks.get(_fork_of(placement), 0))
        discounted = POPULAR_WEIGHT * (1 - own_share)
        new = prompt.length - deepest

        scores = []
        for one, load in zip(candidates, loads, strict=True):
            weight = MISS_WEIGHT + (one.working_set.size + blocks) * per_block
            if one.report.kv_usage:
                usage = min(one.kv_usage, MAX_KV_USAGE)
                weight += KV_WEIGHT * usage / (1 - usage)
            misses = new * weight + (deepest - one.cached) * (weight * own_share + discounted)
            waiting = one.backlog.tokens(now, rate) + load * per_request if load else 0.0
            scores.append(waiting + misses * scale)
        return scores

    def record(self, placement: Placement, chosen: Candidate) -> None:
        if not self._workers:
            return  # There has never been a choice to make.
        prompt, window, forks, used = placement.prompt, self._window, self._forks, chosen.working_set
        if (fork := _fork_of(placement)) is not None:
            forks[fork] = forks.get(fork, 0) + 1
        window.append((used, used.add(prompt.keys, prompt.salt, chosen.cached // prompt.grain), fork))
        # It shrinks slowly, since a retry sees fewer workers than there are.
        for _ in range(min(len(window) - WINDOW * self._workers, 2)):
            used, run, fork = window.popleft()
            used.cut(run)
            if fork is not None and (count := forks.pop(fork)) > 1:
                forks[fork] = count - 1


def _fork_of(placement: Placement) -> int | None:
    """The key of the longest cached prefix, unless the prompt hardly goes beyond it."""
    keys, shared = placement.prompt.keys, placement.deepest // placement.prompt.grain
    return keys[shared - 1] if 0 < shared <= len(keys) - FORK_BLOCKS else None
