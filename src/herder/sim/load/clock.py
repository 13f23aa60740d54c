"""A discrete-event clock."""

import heapq
import itertools
from collections.abc import Callable


class VirtualClock:
    """Callbacks that are due at the same time run in the order in which they were scheduled."""

    def __init__(self) -> None:
        self._now = 0.0
        self._due: list[tuple[float, int, Callable[[], None]]] = []
        self._order = itertools.count()

    def time(self) -> float:
        return self._now

    def call_later(self, delay: float, callback: Callable[[], None], /) -> None:
        heapq.heappush(self._due, (self._now + max(delay, 0.0), next(self._order), callback))

    def run_until(self, end: float) -> None:
        due = self._due
        while due and due[0][0] <= end:
            self._now, _, callback = heapq.heappop(due)
            callback()
        self._now = max(self._now, end)
