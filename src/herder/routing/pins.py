"""The worker of each routing key."""

from collections import Counter, OrderedDict

from herder.routing.policy import Pin

MAX_KEYS = 100_000


class Pins:
    def __init__(self, idle_secs: float) -> None:
        self._idle_secs = idle_secs
        self._pins: OrderedDict[int, tuple[float, tuple[int, ...]]] = OrderedDict()
        """When each key was last used, and its seeds."""
        self.counts: Counter[int] = Counter()
        """The keys of each seed."""

    def seeds(self, key: int, now: float) -> tuple[int, ...]:
        self._expire(now)
        return self._pins.get(key, (0, ()))[1]

    def all(self) -> list[Pin]:
        return [(key, seeds) for key, (_, seeds) in self._pins.items()]

    def put(self, pin: Pin, now: float) -> None:
        key, seeds = pin
        known = self.seeds(key, now)
        if len(known) == len(seeds) == 1:
            seeds = min(known, seeds)  # Peers that met a new key at the same moment come to one worker.
        if seeds != known:
            self._uncount(known)
            self.counts.update(seeds)
        self._pins[key] = now, seeds
        self._pins.move_to_end(key)

    def _expire(self, now: float) -> None:
        while self._pins:
            used, seeds = next(iter(self._pins.values()))
            if now - used <= self._idle_secs and len(self._pins) < MAX_KEYS:
                return
            self._pins.popitem(last=False)
            self._uncount(seeds)

    def _uncount(self, seeds: tuple[int, ...]) -> None:
        for seed in seeds:
            if (count := self.counts.pop(seed)) > 1:
                self.counts[seed] = count - 1
