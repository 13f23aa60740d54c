"""Placement by what the client's headers say: a routing key, or a worker's number."""

from collections import Counter, OrderedDict
from collections.abc import Sequence

from herder.core.errors import InvalidRequest, Unavailable
from herder.routing.candidate import Candidate
from herder.routing.fingerprint import text_hash
from herder.routing.policy import Candidates, Choice, Placement, Policy, Rule

TARGET_HEADER = "x-smg-target-worker"
CLIENT_HEADERS = ("authorization", "x-forwarded-for", "cookie")
MAX_KEYS = 100_000


def first_header(placement: Placement, names: Sequence[str]) -> str | None:
    headers = placement.query.call.headers
    for name in names:
        if value := headers.get(name, "").strip():
            return value
    return None


def target(placement: Placement, candidates: Candidates, pool: Candidates) -> Candidate | None:
    """The worker that the client named by its place in `pool`, which has the unavailable ones too."""
    text = first_header(placement, (TARGET_HEADER,))
    if text is None:
        return None
    if not (text.isascii() and text.isdigit() and len(text) < 10):
        raise InvalidRequest(
            f"{TARGET_HEADER} must be a worker's number, counted from 0.", param=TARGET_HEADER
        )
    number = int(text)
    if number >= len(pool) or pool[number] not in candidates:
        raise Unavailable(f"Worker {number}, which {TARGET_HEADER} names, is not available.")
    return pool[number]


class Sticky:
    """Keeps each routing key on its worker, and on one stand-in while that is unavailable."""

    def __init__(
        self, headers: Sequence[str], idle_secs: float, assign: Policy | None, keyless: Policy
    ) -> None:
        """With no policy to `assign` them, new keys go to the worker that has the fewest."""
        self._headers = headers
        self._idle_secs = idle_secs
        self._assign = assign or Rule(scorer=self._key_counts)
        self._keyless = keyless
        self._pins: OrderedDict[int, tuple[float, tuple[int, ...]]] = OrderedDict()
        """When each key was last used, and the seeds of its workers, which outlast a re-registration."""
        self._counts: Counter[int] = Counter()

    def choose(self, placement: Placement, candidates: Candidates) -> Choice:
        query, name = placement.query, first_header(placement, self._headers)
        if name is None:
            return self._keyless.choose(placement, candidates)
        self._expire(placement.now)
        key = text_hash(f"{query.call.tenant}\0{query.model}\0{name}")
        _, seeds = self._pins.get(key, (0, ()))
        pinned = next((one for seed in seeds for one in candidates if one.seed == seed), None)
        if pinned is not None:
            choice = Choice(pinned)
        else:
            choice = self._assign.choose(placement, candidates)
            self._uncount(seeds[:-1])
            seeds = (*seeds[-1:], choice.chosen.seed)
            self._counts[choice.chosen.seed] += 1
        self._pins[key] = placement.now, seeds
        self._pins.move_to_end(key)
        return choice

    def record(self, placement: Placement, chosen: Candidate) -> None:
        self._keyless.record(placement, chosen)

    def _key_counts(self, _: Placement, candidates: Candidates) -> Sequence[float]:
        return [self._counts[one.seed] for one in candidates]

    def _expire(self, now: float) -> None:
        while self._pins:
            used, seeds = next(iter(self._pins.values()))
            if now - used <= self._idle_secs and len(self._pins) < MAX_KEYS:
                return
            self._pins.popitem(last=False)
            self._uncount(seeds)

    def _uncount(self, seeds: Sequence[int]) -> None:
        for seed in seeds:
            if (count := self._counts.pop(seed)) > 1:
                self._counts[seed] = count - 1
