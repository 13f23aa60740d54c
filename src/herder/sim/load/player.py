"""Plays a workload on any clock, and keeps a sample of each request."""

from collections.abc import Callable, Iterator
from functools import partial

from herder.sim.engine import Clock
from herder.sim.load.stats import Sample, Summary, summarize
from herder.sim.load.workload import Turn, Workload

Send = Callable[[Turn, Sample, Callable[[], None]], None]
"""Starts a request, fills in its sample as the answer comes, and then calls back, once."""

DRAIN = 60.0
"""Seconds to wait, after the run, for the requests that are still open."""
PAUSE_AFTER_ERROR = 0.1
"""Keeps closed-loop users from spinning on a server that refuses them."""
LOOKAHEAD = 0.01
ROUNDING = 1e-6


class Player:
    def __init__(self, workload: Workload, clock: Clock, send: Send, drain: float) -> None:
        self.samples: list[Sample] = []
        self.in_flight = 0
        self.errors = 0
        self._workload = workload
        self._clock = clock
        self._send = send
        self._deadline = workload.duration + drain
        self._sessions = iter(workload.sessions())
        self._upcoming = next(self._sessions, None)
        self._stopped = False
        self._unsent = 0
        self._origin = clock.time()
        self._start_sessions()

    def now(self) -> float:
        return self._clock.time() - self._origin

    @property
    def done(self) -> bool:
        """Whether the run is over, and every request has been answered or the wait for them has run out."""
        now = self.now()
        if self._unsent or self._upcoming is not None or now < self._workload.duration:
            return now > self._deadline + LOOKAHEAD
        return not self.in_flight or now >= self._deadline

    def stop(self) -> Summary:
        self._stopped = True
        return summarize(self.samples, self._workload.warmup, self._workload.duration, self.now())

    def _start_sessions(self) -> None:
        while self._upcoming is not None and not self._stopped:
            wait = self._upcoming.start - self.now()
            if wait > 2 * LOOKAHEAD:
                self._clock.call_later(wait - LOOKAHEAD, self._start_sessions)
                return
            self._schedule(iter(self._upcoming.turns), self._upcoming.start)
            self._upcoming = next(self._sessions, None)

    def _schedule(self, turns: Iterator[Turn], since: float) -> None:
        turn = next(turns, None)
        if turn is not None and (due := since + turn.think) <= self._workload.duration + ROUNDING:
            self._unsent += 1
            self._clock.call_later(max(due - self.now(), 0.0), partial(self._start, turns, turn, due))

    def _start(self, turns: Iterator[Turn], turn: Turn, due: float) -> None:
        self._unsent -= 1
        if self._stopped:
            return
        sample = Sample(due, self.now())
        self.samples.append(sample)
        self.in_flight += 1
        self._send(turn, sample, partial(self._answered, turns, sample))

    def _answered(self, turns: Iterator[Turn], sample: Sample) -> None:
        self.in_flight -= 1
        if sample.error is not None:
            self.errors += 1
        sample.end = self.now()
        self._schedule(turns, sample.end + (0.0 if sample.error is None else PAUSE_AFTER_ERROR))
