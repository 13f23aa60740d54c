"""Placement by what the client's headers say: a routing key, or a worker's number."""

from collections.abc import Sequence

from herder.core.errors import InvalidRequest, Unavailable
from herder.routing.candidate import Candidate
from herder.routing.fingerprint import text_hash
from herder.routing.pins import Pins
from herder.routing.policy import Candidates, Choice, Placement, Policy, Rule

TARGET_HEADER = "x-smg-target-worker"
CLIENT_HEADERS = ("authorization", "x-forwarded-for", "cookie")


def first_header(placement: Placement, names: Sequence[str]) -> str | None:
    headers = placement.call.headers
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

    def __init__(self, headers: Sequence[str], pins: Pins, assign: Policy | None, keyless: Policy) -> None:
        """With no policy to `assign` them, new keys go to the worker that has the fewest."""
        self._headers = headers
        self._pins = pins
        self._assign = assign or Rule(scorer=self._key_counts)
        self._keyless = keyless

    def choose(self, placement: Placement, candidates: Candidates) -> Choice:
        if (name := first_header(placement, self._headers)) is None:
            return self._keyless.choose(placement, candidates)
        key = text_hash(f"{placement.call.tenant}\0{placement.model}\0{name}")
        seeds = self._pins.seeds(key, placement.now)
        if pinned := next((one for seed in seeds for one in candidates if one.seed == seed), None):
            choice = Choice(pinned)
        else:
            choice = self._assign.choose(placement, candidates)
            seeds = (*seeds[-1:], choice.chosen.seed)
        placement.pin = key, seeds
        return choice

    def record(self, placement: Placement, chosen: Candidate) -> None:
        if placement.pin:
            self._pins.put(placement.pin, placement.now)
        self._keyless.record(placement, chosen)

    def _key_counts(self, _: Placement, candidates: Candidates) -> Sequence[float]:
        return [self._pins.counts[one.seed] for one in candidates]
