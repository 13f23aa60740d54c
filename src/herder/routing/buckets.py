"""Gives each worker a range of prompt lengths, so that short prompts do not queue behind long ones."""

from bisect import bisect_left, bisect_right
from collections import Counter, deque
from collections.abc import Sequence
from itertools import accumulate

from herder.routing.candidate import Candidate
from herder.routing.policy import Candidates, Placement
from herder.settings.routing import RoutingSettings

MAX_SAMPLES = 4096


class Buckets:
    """The ranges are cut so that each has an equal share of the recent tokens."""

    def __init__(self, settings: RoutingSettings) -> None:
        self._settings = settings
        self._recent: deque[int] = deque(maxlen=MAX_SAMPLES)
        self._lengths: list[int] = []
        self._sums = [0]
        self._adjusted = float("-inf")
        self._sent: Counter[int] = Counter()
        """The tokens that each worker got since the ranges were cut."""

    def owners(self, placement: Placement, candidates: Candidates) -> Candidates:
        """The workers whose range has this length, or all of them while their loads are far apart."""
        settings = self._settings
        if placement.now - self._adjusted >= settings.bucket_adjust_interval_secs:
            self._adjust(placement.now)
        loads = [one.worker.load for one in candidates]
        most, least = max(loads), min(loads)
        if most - least > settings.balance_abs_threshold and most > least * settings.balance_rel_threshold:
            return candidates
        if not (total := self._sums[-1]):
            return candidates
        # A length that is common enough to fill several ranges belongs to them all.
        length, count = placement.prompt.length, len(candidates)
        first = min(self._sums[bisect_left(self._lengths, length)] * count // total, count - 1)
        end = -(-self._sums[bisect_right(self._lengths, length)] * count // total)
        return candidates[first : max(end, first + 1)]

    def recent_tokens(self, _: Placement, candidates: Candidates) -> Sequence[float]:
        return [self._sent[one.seed] for one in candidates]

    def record(self, placement: Placement, chosen: Candidate) -> None:
        self._recent.append(length := placement.prompt.length)
        self._sent[chosen.seed] += length

    def _adjust(self, now: float) -> None:
        self._lengths = sorted(self._recent)
        self._sums = list(accumulate(self._lengths, initial=0))
        self._adjusted = now
        self._sent.clear()
